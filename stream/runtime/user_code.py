"""Users' own Python files, named as FILE.py:NAME, and the modules that those import.

Python imports a name once a process, but a notebook outlives an edit, and two folders may each have
a `helper.py`. So running a file first forgets the modules that it imports from its own folder, and
importlib then finds them there, as they are now. Installed packages come first, and are never
imported twice. A name here is always a top-level one: a package is kept or forgotten whole.
"""

import ast
import hashlib
import importlib
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import cache_from_source
from pathlib import Path
from types import ModuleType

from stream.errors import InputError, suggest
from stream.runtime.hashing import PACKAGES, digest_of

_NEVER_THE_USERS = {*sys.stdlib_module_names, *PACKAGES, "__main__", ""}
Sources = dict[str, dict[Path, bytes]]  # By module, the contents of its files.
_last_seen: Sources = {}


def _top(name: str) -> str:
    return name.partition(".")[0]


def is_users(name: str) -> bool:
    """Whether the module of that name, which has been imported, is the user's own code."""
    if _top(name) in _NEVER_THE_USERS:
        return name == "__main__"
    spec = getattr(sys.modules.get(_top(name)), "__spec__", None)
    return spec is None or not _is_installed(spec)


def in_site_packages(path: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def _places(spec: ModuleSpec | None) -> list[Path]:
    """A package's folders, or a module's file."""
    if spec is None:
        return []
    return [
        Path(place) for place in spec.submodule_search_locations or [spec.origin or ""] if place
    ]


def _is_installed(spec: ModuleSpec) -> bool:
    """Compiled code counts as installed wherever it lies, since it cannot be imported twice."""
    places = _places(spec)
    if not places or any(map(in_site_packages, places)):
        return True
    if spec.origin is None:  # A plain folder of modules.
        return False
    return not spec.origin.endswith(".py") or any(places[0].glob("*.so"))


@lru_cache(1024)
def _imported_names(source: bytes) -> frozenset[str]:
    """What the import statements name, those inside functions too."""
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):  # Importing it will say so.
        return frozenset()
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [n.module or "" for n in nodes if isinstance(n, ast.ImportFrom) and not n.level]
    return frozenset(map(_top, names))


def _usual_spec(name: str) -> ModuleSpec | None:
    finders = (one for one in sys.meta_path if one is not _Beside and hasattr(one, "find_spec"))
    imported = getattr(
        sys.modules.get(name), "__spec__", None
    )  # Its folder may have left the path.
    return next(filter(None, (finder.find_spec(name, None) for finder in finders)), imported)


class _Beside:
    """Leads `sys.meta_path`, so that the latest file's folder is the first of the user's."""

    folder = Path()

    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if path is not None or name in _NEVER_THE_USERS or str(cls.folder) not in sys.path:
            return None
        if not (own := PathFinder.find_spec(name, [str(cls.folder)])):
            return None
        if own.origin is None:
            own.submodule_search_locations = [str(cls.folder / name)]
        usual = _usual_spec(name)  # It wins if it is installed, or if this is a plain folder.
        wins = usual and (_is_installed(usual) or (usual.origin and not own.origin))
        return None if wins else own


def _sources(source: bytes) -> Sources:
    """Those of the user's modules that `source` imports, and of all that these import."""
    found: Sources = {}
    waiting, seen = set(_imported_names(source)), set(_NEVER_THE_USERS)
    while waiting := waiting - seen:
        seen.add(name := waiting.pop())
        if (spec := _Beside.find_spec(name) or _usual_spec(name)) and not _is_installed(spec):
            files = [f for place in _places(spec) for f in (place, *sorted(place.rglob("*.py")))]
            found[name] = {file: file.read_bytes() for file in files if file.is_file()}
            waiting.update(*map(_imported_names, found[name].values()))
    return found


def _forget_stale(sources: Sources) -> None:
    """Those in the file's folder always go. Others may be large, and go once any is edited."""
    stale = {name for name in sources if _Beside.find_spec(name)}
    if any(_last_seen.get(name, files) != files for name, files in sources.items()):
        stale |= {*sources, *_last_seen}
    _last_seen.update(sources)
    for key in [key for key in list(sys.modules) if _top(key) in stale]:
        del sys.modules[key]
    for file in (file for name in stale for file in _last_seen[name]):
        with suppress(OSError):  # A .pyc misses an edit that keeps the size, within one second.
            Path(cache_from_source(file)).unlink()


def file_and_name(address: str) -> tuple[Path, str]:
    file, _, name = (address, "", "") if address.endswith(".py") else address.rpartition(":")
    if not (path := Path(file).expanduser().resolve()).is_file():
        raise InputError(f"{file or address} does not exist. Name your own code as FILE.py:NAME.")
    return path, name


def run_file(path: Path, source: bytes | None = None) -> tuple[ModuleType, str]:
    """The file, run as a module; and a digest of it and of the user's modules that it imports.

    `source` is what the file held earlier, for a caller that must not see an edit.
    """
    source = path.read_bytes() if source is None else source
    name = f"{path.stem}_{hashlib.sha256(bytes(path) + source).hexdigest()[:12]}"
    module = sys.modules[name] = ModuleType(name)  # Registered, since dataclasses look there.
    module.__file__, _Beside.folder = str(path), path.parent
    if _Beside not in sys.meta_path:
        sys.meta_path.insert(0, _Beside)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    importlib.invalidate_caches()
    _forget_stale(sources := _sources(source))
    _execute(source, module)
    hashes = [
        (name, [hashlib.sha256(text).hexdigest() for text in sources[name].values()])
        for name in sorted(sources)
    ]
    return module, digest_of(hashlib.sha256(source).hexdigest(), digest_of(hashes))


def _execute(source: bytes, module: ModuleType) -> None:
    """What is opened under a frame of this name was opened by the user's code."""
    exec(compile(source, str(module.__file__), "exec", dont_inherit=True), vars(module))


def defined_in(module: ModuleType, name: str) -> object:
    defined = vars(module)
    if name not in defined:
        public = [k for k, v in defined.items() if k[0] != "_" and not isinstance(v, ModuleType)]
        problem = f"defines no '{name}'" if name else "needs a name, as FILE.py:NAME"
        raise InputError(f"{module.__file__} {problem}. {suggest(name, public)}")
    return defined[name]
