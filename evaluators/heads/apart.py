"""Keeping a user's head apart from what else runs: the global generators, and copies of it.

A head's state may lie outside the object: in its class, in a global, in a closure, or in the global
generators. A copy that stands in for the head must leave all of that as it was.
"""

import copy
import pickle
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from stream.runtime.user_code import is_users

_DATA = (list, dict, set, deque, np.ndarray, np.random.Generator, int, float, type(None))
Place = tuple[Callable[[Any], None], Any]  # How a variable is set, and what it holds.


class CannotCopy(Exception):
    """`copy.deepcopy` has failed on a head."""


@contextmanager
def _generators_restored() -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            if torch.cuda.is_initialized():
                stack.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        yield


class _SeedsTorch:
    """Leads `sys.meta_path`, for a head that is the first to import torch."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "torch" or not (spec := PathFinder.find_spec(name, path)):
            return None
        loader: Any = spec.loader
        run = loader.exec_module
        loader.exec_module = lambda torch: (run(torch), torch.manual_seed(self._seed))
        return spec


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Within it, the global generators of Python, numpy and torch follow from the seed."""
    with _generators_restored():
        random.seed(seed)
        np.random.seed(seed % 2**32)  # noqa: NPY002
        if torch := sys.modules.get("torch"):
            torch.manual_seed(seed)
        sys.meta_path.insert(0, finder := _SeedsTorch(seed))
        try:
            yield
        finally:
            sys.meta_path.remove(finder)


def globals_named(function: FunctionType) -> dict[str, Any]:
    """The globals that a function, or one inside it, names."""
    names, codes = list[str](), [function.__code__]
    for code in codes:
        names += code.co_names
        codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
    return {name: function.__globals__[name] for name in names if name in function.__globals__}


def _variables(thing: Any) -> Iterator[Place]:
    """Those of a user's class or function that an object of it does not own."""
    for name, value in vars(thing).items():
        if not name.startswith("__") or isinstance(value, FunctionType):
            yield partial(setattr, thing, name), getattr(value, "__func__", value)
    if isinstance(thing, FunctionType):
        for name, value in globals_named(thing).items():
            yield partial(thing.__globals__.__setitem__, name), value
        for cell in thing.__closure__ or ():
            with suppress(ValueError):  # It is empty.
                yield partial(setattr, cell, "cell_contents"), cell.cell_contents


def _outside(head: object) -> list[Place]:
    """The data that the head's own code can reach outside the head."""
    places, seen = [], set()
    things = [head, *getattr(head, "__dict__", {}).values(), getattr(head, "func", None)]
    for thing in things:
        thing = thing if isinstance(thing, type | FunctionType) else type(thing)
        if thing not in seen and is_users(thing.__module__ or ""):
            seen.add(thing)
            variables = list(_variables(thing))
            places += [place for place in variables if isinstance(place[1], _DATA)]
            things += [*getattr(thing, "__bases__", ()), *(value for _, value in variables)]
    return places


class _Weigher(pickle.Pickler):
    """Counts the bytes of a pickle that is never kept, with no copy of its arrays."""

    def __init__(self) -> None:
        self.bytes, self._arrays = 0, dict[int, Any]()
        super().__init__(SimpleNamespace(write=self._write), 5)

    def _write(self, content: Any) -> None:
        self.bytes += memoryview(content).nbytes

    def persistent_id(self, thing: Any) -> object:
        tensor = getattr(sys.modules.get("torch"), "Tensor", np.ndarray)
        if isinstance(thing, np.ndarray | tensor) and thing.dtype != object:
            self.bytes += 0 if id(thing) in self._arrays else thing.nbytes
            self._arrays[id(thing)] = thing
            return 0
        return 0 if isinstance(thing, type | FunctionType | ModuleType) else None


def state_bytes(head: Any) -> int | None:
    """As the head states them, or else of all the data that it can reach. None if that fails."""
    with suppress(Exception):  # Whatever it holds may raise anything.
        if hasattr(head, "state_bytes"):
            return int(head.state_bytes)
        (weigher := _Weigher()).dump([head, *(value for _, value in _outside(head))])
        return weigher.bytes
    return None


@contextmanager
def copied(head: Any, *, needed: bool = True) -> Iterator[Any]:
    """A copy of the head. Whatever is done to it within the block is then as if never done.

    Unless a copy is `needed`, a head that allows none is given as it is.
    """
    memo: dict[int, Any] = {}
    with _generators_restored(), ExitStack() as stack:
        try:
            own = copy.deepcopy(head, memo)
        except Exception as error:
            if needed:
                raise CannotCopy(error) from None
            own, memo = head, {}
        for put, value in _outside(head):
            with suppress(Exception):  # What cannot be copied or set stays shared.
                put(copy.deepcopy(value, memo))
                stack.callback(put, value)
        yield own
