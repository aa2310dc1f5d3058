"""Users' own Python files, named as FILE.py:NAME."""

import hashlib
import sys
from pathlib import Path
from types import ModuleType

from stream.errors import InputError, suggest


def file_and_name(address: str) -> tuple[Path, str]:
    file, _, name = (address, "", "") if address.endswith(".py") else address.rpartition(":")
    if not (path := Path(file).expanduser().resolve()).is_file():
        raise InputError(f"{file or address} does not exist. Name your own code as FILE.py:NAME.")
    return path, name


def run_file(path: Path) -> ModuleType:
    """Run the file as a module. As for a script, its own folder is searched for imports."""
    source = path.read_bytes()
    name = f"{path.stem}_{hashlib.sha256(bytes(path) + source).hexdigest()[:12]}"
    module = sys.modules[name] = ModuleType(name)  # Registered, since dataclasses look there.
    module.__file__ = str(path)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    exec(compile(source, path, "exec"), vars(module))
    return module


def defined_in(module: ModuleType, name: str) -> object:
    defined = vars(module)
    if name not in defined:
        public = [k for k, v in defined.items() if k[0] != "_" and not isinstance(v, ModuleType)]
        problem = f"defines no '{name}'" if name else "needs a name, as FILE.py:NAME"
        raise InputError(f"{module.__file__} {problem}. {suggest(name, public)}")
    return defined[name]
