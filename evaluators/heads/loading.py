"""Users' own files of heads, and tracebacks that show their code alone."""

import hashlib
import sys
import traceback
from pathlib import Path
from types import ModuleType

from stream.errors import InputError, suggest

_OURS = Path(__file__).resolve().parents[1]


def own_traceback(error: BaseException) -> str:
    """The traceback from the first frame that is not the driver's."""
    if isinstance(error, InputError):
        return str(error)
    frames = error.__traceback__
    while frames and _OURS in Path(frames.tb_frame.f_code.co_filename).resolve().parents:
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


def _module(path: Path) -> ModuleType:
    """Run the file as a module. As for a script, its own folder is searched for imports."""
    source = path.read_bytes()
    name = f"{path.stem}_{hashlib.sha256(bytes(path) + source).hexdigest()[:12]}"
    module = sys.modules[name] = ModuleType(name)  # Registered, since dataclasses look there.
    module.__file__ = str(path)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    try:
        exec(compile(source, path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise InputError(f"{path} failed while it was loaded:\n{own_traceback(error)}") from None
    return module


class HeadFiles:
    """Runs each file once a replay, so that an edit shows in the next."""

    def __init__(self) -> None:
        self._modules: dict[Path, ModuleType] = {}

    def load(self, address: str) -> tuple[Path, object]:
        """The file and the object that FILE.py:NAME names."""
        file, _, name = (
            address.rpartition(":") if not address.endswith(".py") else (address, "", "")
        )
        if not (path := Path(file).expanduser().resolve()).is_file():
            raise InputError(f"{file} does not exist. Write your own head as --head FILE.py:NAME.")
        if path not in self._modules:
            self._modules[path] = _module(path)
        defined = vars(self._modules[path])
        if name not in defined:
            public = [
                k for k, v in defined.items() if k[0] != "_" and not isinstance(v, ModuleType)
            ]
            problem = f"defines no '{name}'" if name else "needs a name, as FILE.py:NAME"
            raise InputError(f"{file} {problem}. {suggest(name, public)}")
        return path, defined[name]
