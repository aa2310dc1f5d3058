"""Users' own losses and networks, given as FILE.py:NAME."""

import runpy
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from extract.sources.source import digest_of_file
from stream.errors import InputError, suggest


@contextmanager
def blamed(file: Path | None) -> Iterator[None]:
    """Reports a failure that passed through `file` with the traceback from there on."""
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != str(file):
            frames = frames.tb_next
        if file is None or (frames is None and not isinstance(error, SyntaxError)):
            raise
        lines = traceback.format_exception(type(error), error, frames)
        raise InputError(f"{file} failed:\n{''.join(lines).rstrip()}") from None


def loaded(address: str) -> tuple[Path, Any, str]:
    """The file, what NAME is in it, and the file's digest."""
    text, _, name = address.partition(".py")
    file, name = Path(f"{text}.py").expanduser().resolve(), name.removeprefix(":")
    if not file.is_file():
        raise InputError(f"{text}.py does not exist. Write your own code as FILE.py:NAME.")
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    with blamed(file):
        defined = runpy.run_path(str(file), run_name="own_code")
    if not callable(defined.get(name)):
        own = [k for k, v in defined.items() if getattr(v, "__module__", "") == "own_code"]
        raise InputError(f"{text}.py defines no class or function '{name}'. {suggest(name, own)}")
    return file, defined[name], digest_of_file(file)
