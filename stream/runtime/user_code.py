"""Users' own Python files, named as FILE.py:NAME, and the modules that those import.

Python imports a name once a process, but a notebook or a Dask worker outlives an edit, and two
folders may each have a `helper.py`. So a user's file gets the modules of its own folder, as they
are now. Installed packages come first, and are never imported twice. A name here is always a
top-level one: a package is kept or forgotten whole.
"""

import ast
import builtins
import hashlib
import importlib
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from stream.errors import InputError, suggest
from stream.runtime.hashing import PACKAGES, digest_of

_NEVER_THE_USERS = {*sys.stdlib_module_names, *PACKAGES, "__main__", ""}
_digests: WeakKeyDictionary[ModuleType, str] = WeakKeyDictionary()  # Of each one's code, as it ran.


def _top(name: str) -> str:
    return name.partition(".")[0]


def is_users(name: str) -> bool:
    """Whether the module of that name, which has been imported, is the user's own code."""
    if _top(name) in _NEVER_THE_USERS:
        return name == "__main__"
    spec = getattr(sys.modules.get(_top(name)), "__spec__", None)
    return spec is None or not _is_installed(spec)


def _take_out(name: str) -> dict[str, ModuleType]:
    """Remove a module and its submodules from `sys.modules`."""
    return {key: sys.modules.pop(key) for key in list(sys.modules) if _top(key) == name}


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
    if not places or any({"site-packages", "dist-packages"} & {*place.parts} for place in places):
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


class _Loader(SourceFileLoader):
    """Runs the source, since a .pyc misses an edit that keeps the size, within one second."""

    def __init__(self, name: str, path: str, importer: "_Importer") -> None:
        super().__init__(name, path)
        self.importer = importer

    def exec_module(self, module: ModuleType) -> None:
        self.importer.run(module, Path(self.path).read_bytes())


class _Importer:
    """Imports for the files of one folder. While it is in force, it leads `sys.meta_path`."""

    def __init__(self, folder: Path) -> None:
        importlib.invalidate_caches()
        self._folder = folder
        self._specs: dict[str, ModuleSpec | None] = {}
        self.set_aside: dict[str, dict[str, ModuleType]] = {}  # While others have their names.

    def _spec(self, name: str) -> ModuleSpec | None:
        """Where the user's module of that name is. None if it is installed, or is nowhere."""
        if name in _NEVER_THE_USERS or name in self._specs:
            return self._specs.get(name)
        usual = getattr(sys.modules.get(name), "__spec__", None)
        for finder in sys.meta_path:
            if usual is None and hasattr(finder, "find_spec") and not isinstance(finder, _Importer):
                usual = finder.find_spec(name, None)
        own = PathFinder.find_spec(name, [str(self._folder)])
        if own and own.origin is None:  # A plain folder gives way to any real module.
            own.submodule_search_locations = [str(self._folder / name)]
            own = None if usual and usual.origin else own
        if found := own or usual:
            installed = _is_installed(found) or (usual and _is_installed(usual))
            self._specs[name] = None if installed else found
        return self._specs.get(name)

    def users(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if self._spec(name)]

    def in_folder(self) -> list[str]:
        files = [file.stem for file in self._folder.glob("*.py")]
        folders = [folder.name for folder in self._folder.glob("*/")]
        return self.users(filter(str.isidentifier, {*files, *folders}))

    def _has_own(self, name: str) -> bool:
        """Whether `sys.modules` has, under this name, the module that this folder means by it."""
        present = _places(getattr(sys.modules.get(name), "__spec__", None))
        meant = _places(self._spec(name))
        return present == meant or [*map(Path.resolve, present)] == [*map(Path.resolve, meant)]

    def sources(self, names: Iterable[str]) -> dict[str, list[bytes]]:
        """The source of the user's modules among `names`, and of all that those import."""
        found: dict[str, list[bytes]] = {}
        waiting = self.users(names)
        while waiting:
            if (name := waiting.pop()) not in found:
                places = _places(self._spec(name))
                files = [file for place in places for file in (place, *sorted(place.rglob("*.py")))]
                found[name] = [file.read_bytes() for file in files if file.is_file()]
                waiting += self.users(set[str]().union(*map(_imported_names, found[name])))
        return found

    def digest(self, names: Iterable[str]) -> str:
        sources = sorted(self.sources(names).items())
        return digest_of([(n, [hashlib.sha256(s).hexdigest() for s in own]) for n, own in sources])

    def forget_edited(self, names: Iterable[str]) -> None:
        """The others stay, with whatever the user's own program has set in them."""
        for name in filter(self._has_own, names):
            digest = self.digest([name])
            if _digests.setdefault(sys.modules[name], digest) != digest:
                _take_out(name)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = self._spec(_top(name))
        if spec and path is not None:
            spec = PathFinder.find_spec(name, path)
        if spec and spec.origin and spec.origin.endswith(".py"):
            loader = _Loader(name, spec.origin, self)
            return spec_from_file_location(name, spec.origin, loader=loader)
        return spec

    @contextmanager
    def in_force(self, names: Sequence[str]) -> Iterator[None]:
        """Within the block, these names mean this folder's modules."""
        programs: dict[str, dict[str, ModuleType]] = {}  # What the user's own program imported.
        for name in names:
            if name in sys.modules and not self._has_own(name):
                loader = getattr(sys.modules[name], "__loader__", None)
                owner = loader.importer.set_aside if isinstance(loader, _Loader) else programs
                owner[name] = _take_out(name)
            if name not in sys.modules:
                sys.modules.update(self.set_aside.pop(name, {}))
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            for name in names:
                if name in sys.modules and sys.modules[name] not in _digests:
                    _digests[sys.modules[name]] = self.digest([name])
            for name, modules in programs.items():
                self.set_aside[name] = _take_out(name)
                sys.modules.update(modules)

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        names = self.users([_top(globals.get("__package__") or "" if level else name)])
        if not names:
            return builtins.__import__(name, globals, locals, fromlist, level)
        with self.in_force(names):
            return builtins.__import__(name, globals, locals, fromlist, level)

    def run(self, module: ModuleType, source: bytes) -> None:
        """Its import statements come back here, even those in functions that are called later."""
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
        exec(compile(source, str(module.__file__), "exec", dont_inherit=True), vars(module))


def file_and_name(address: str) -> tuple[Path, str]:
    file, _, name = (address, "", "") if address.endswith(".py") else address.rpartition(":")
    if not (path := Path(file).expanduser().resolve()).is_file():
        raise InputError(f"{file or address} does not exist. Name your own code as FILE.py:NAME.")
    return path, name


def run_file(path: Path, source: bytes | None = None) -> ModuleType:
    """Run the file as a module. As for a script, its own folder is searched for imports.

    `source` is what the file held earlier, for a caller that must not see an edit.
    """
    source = path.read_bytes() if source is None else source
    name = f"{path.stem}_{hashlib.sha256(bytes(path) + source).hexdigest()[:12]}"
    module = sys.modules[name] = ModuleType(name)  # Registered, since dataclasses look there.
    module.__file__ = str(path)
    if str(path.parent) not in sys.path:  # For the processes that it may start.
        sys.path.append(str(path.parent))
    importer, imported = _Importer(path.parent), _imported_names(source)
    beside = importer.in_folder()
    importer.forget_edited({*beside, *importer.sources(imported)})
    with importer.in_force(beside):
        importer.run(module, source)
    _digests[module] = digest_of(hashlib.sha256(source).hexdigest(), importer.digest(imported))
    return module


def code_digest(module: ModuleType) -> str:
    """A hash of the file that `run_file` ran, and of the user's modules that it imports."""
    return _digests[module]


def defined_in(module: ModuleType, name: str) -> object:
    defined = vars(module)
    if name not in defined:
        public = [k for k, v in defined.items() if k[0] != "_" and not isinstance(v, ModuleType)]
        problem = f"defines no '{name}'" if name else "needs a name, as FILE.py:NAME"
        raise InputError(f"{module.__file__} {problem}. {suggest(name, public)}")
    return defined[name]
