"""How functions are compiled: on first call, without the GIL, and once per installation."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from threading import Lock
from time import perf_counter
from typing import Any, TypeVar, cast

import numba
from numba.core import entrypoints, event
from numba.extending import register_jitable

from stream.runtime.hashing import source_digest
from stream.runtime.progress import log

F = TypeVar("F", bound=Callable[..., Any])
_COMMON = {"error_model": "numpy", "no_cfunc_wrapper": True}  # Nothing calls ours from C.
_PLAIN = {"_nrt": False, "fastmath": False, "forceinline": False}


class _Announcer(event.Listener):  # type: ignore[misc]
    """Explains the wait, once, when one of our functions is not in numba's cache."""

    said = False
    kept = True

    def on_start(self, happening: Any) -> None:
        package = str(happening.data["dispatcher"].py_func.__module__).partition(".")[0]
        if not self.said and package in ("stream", "evaluators"):
            self.said = True
            if self.kept:
                log.info("Compiling for this CPU. Each part is compiled only once.")
            else:
                log.warning(
                    "Compiling for this CPU, as every run will, since neither the installation nor "
                    "the home folder can be written. Set NUMBA_CACHE_DIR to a folder that can."
                )

    def on_end(self, happening: Any) -> None:
        """numba requires it."""


class _Clock(event.Listener):  # type: ignore[misc]
    """A clock that stands still while any thread compiles a function or loads a cached one."""

    def __init__(self) -> None:
        self._lock, self._inside, self._stopped_at, self._lost = Lock(), 0, 0.0, 0.0

    def on_start(self, happening: Any) -> None:
        with self._lock:
            self._stopped_at = self._stopped_at if self._inside else perf_counter()
            self._inside += 1

    def on_end(self, happening: Any) -> None:
        with self._lock:
            if self._inside == 1:
                self._lost += perf_counter() - self._stopped_at
            self._inside = max(0, self._inside - 1)

    def __call__(self) -> float:
        with self._lock:
            return (self._stopped_at if self._inside else perf_counter()) - self._lost


# numba would do these two at the first call of any function, but outside its compiler's lock. They
# would then count as the work of whichever head came first.
import_module("numpy.ma")
entrypoints.init_all()

work_clock = _Clock()  # In seconds.
event.register("numba:compiler_lock", work_clock)
event.register("numba:compile", _Announcer())


def _compile(function: F, **options: Any) -> F:
    # numba's cache notices edits to the function's own file only. Its entries are filed under the
    # function's name, so a digest there of all that its file imports covers the callees too.
    function.__qualname__ += "_" + source_digest(Path(function.__code__.co_filename))[:12]
    options |= {"nogil": True, **_COMMON}
    try:
        return cast(F, numba.njit(function, cache=True, **options))
    except RuntimeError:  # No writable folder for the cache: compile in every process.
        _Announcer.kept = False
        return cast(F, numba.njit(function, **options))


def compiled(function: F) -> F:
    """Compile with strict floating point: the same bits on every CPU."""
    return _compile(function)


def compiled_bare(function: F) -> F:
    """As `compiled`, for inner loops that allocate nothing: inlined, and no reference counts."""
    return _compile(function, _nrt=False, forceinline=True)


def compiled_loosely(function: F) -> F:
    """Compile with sums in any order, which may differ between CPUs.

    Callers take it in whole. A call would reach one build of it in the process that compiles, and
    another in those that load the cache, and the two round differently.
    """
    return _compile(function, fastmath={"reassoc", "contract", "nsz"}, forceinline=True)


def compiled_in_place(function: F) -> F:
    """As `compiled`, for a function that only fills the arrays that it is given.

    With no allocation and no reference counts, it compiles in about half the time. A compiled
    caller takes in its source, and does not wait for it to be compiled by itself first.
    """
    return _compile(function, inline="always", **_PLAIN)


def inlined(function: F) -> F:
    """A step of compiled functions that allocates nothing. Python calls it uncompiled."""
    return cast(F, register_jitable(**_COMMON, **_PLAIN | {"forceinline": True})(function))
