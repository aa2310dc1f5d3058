"""Users' own losses and networks, given as FILE.py:NAME."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from extract.sources.source import digest_of_file
from stream.errors import InputError
from stream.runtime.user_code import defined_in, file_and_name, run_file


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
    file, name = file_and_name(address)
    with blamed(file):
        module = run_file(file)
    if not callable(found := defined_in(module, name)):
        raise InputError(f"'{name}' in {file} is not a class or function. Name one.")
    return file, found, digest_of_file(file)
