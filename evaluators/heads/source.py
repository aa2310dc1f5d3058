"""What tells one user's head from another: a digest of its code and of the values that it holds.

The user's own classes, functions and modules count by their contents, and installed ones by their
names. Equal digests mean equal heads. Equal heads may, rarely, get different ones.
"""

import hashlib
import os
import pickle
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from evaluators.heads.apart import globals_named
from stream.runtime.hashing import PACKAGES
from stream.runtime.user_code import is_users


class Source(NamedTuple):
    digest: str | None  # None for what holds something that cannot be read, such as a lock.
    packages: frozenset[str]  # The installed ones that it names.
    files: frozenset[str]  # Those that its strings and paths name.


def _members(thing: object) -> dict[str, Any]:
    """Without those that Python adds."""
    return {
        name: value
        for name, value in vars(thing).items()
        if not name.startswith(("__", "_abc_")) or isinstance(value, FunctionType)
    }


class _Describer(pickle.Pickler):
    """Its pickles are only ever hashed."""

    def __init__(self) -> None:
        self.hash, self.packages, self.texts = hashlib.sha256(), set[str](), set[str]()
        self._met: dict[object, int] = {}
        super().__init__(SimpleNamespace(write=self.hash.update), 5)
        self.fast = True  # Equal values count alike, whether or not they are one object.

    def _of_code(self, thing: type | FunctionType | ModuleType) -> object:
        module = thing.__name__ if isinstance(thing, ModuleType) else thing.__module__ or ""
        name = getattr(thing, "__qualname__", module)
        if not is_users(module):
            self.packages.add(module.partition(".")[0])
            return f"{module}:{name}"
        if thing in self._met:
            return self._met[thing]
        self._met[thing] = len(self._met)
        if isinstance(thing, FunctionType):
            cells = [cell.cell_contents for cell in thing.__closure__ or ()]
            defaults = thing.__defaults__, thing.__kwdefaults__
            return thing.__code__, defaults, cells, globals_named(thing), _members(thing)
        return name, getattr(thing, "__bases__", ()), _members(thing)

    def persistent_id(self, thing: Any) -> object:
        if isinstance(thing, str | PurePath):
            self.texts.add(str(thing))
        if isinstance(thing, type | FunctionType | ModuleType):
            return self._of_code(thing)
        if isinstance(thing, CodeType):
            return thing.co_code, thing.co_consts, thing.co_names, thing.co_varnames
        if isinstance(thing, property):
            return thing.fget, thing.fset
        if isinstance(thing, set | frozenset):
            return sorted(thing, key=repr)
        if isinstance(thing, cached_property):
            return (thing.func,)
        if callable(thing) or isinstance(thing, classmethod):
            with suppress(AttributeError):  # Static methods, caches and compiled functions.
                return (thing.__wrapped__,)
        if (torch := sys.modules.get("torch")) and isinstance(thing, torch.Tensor):
            return str(thing.dtype), thing.requires_grad, thing.detach().cpu().double().numpy()
        return None


def source_of(*things: object) -> Source:
    describer, digest = _Describer(), None
    with suppress(Exception):  # Whatever they hold may raise anything, and a cycle recurses.
        describer.dump(things)
        digest = describer.hash.hexdigest()[:32]
    files = map(os.path.abspath, filter(os.path.isfile, describer.texts))
    return Source(digest, frozenset(describer.packages), frozenset(files))


def versions_of(modules: Iterable[str]) -> dict[str, str]:
    """Of the installed packages to which these imported modules belong."""
    names = {name.partition(".")[0] for name in modules} - {*PACKAGES, *sys.stdlib_module_names}
    found = {name: getattr(sys.modules.get(name), "__version__", None) for name in sorted(names)}
    return {name: str(version) for name, version in found.items() if isinstance(version, str)}
