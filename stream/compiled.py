"""How functions are compiled: on first call, without the GIL, and once per installation."""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])


@cache
def _sources_digest(folder: Path) -> str:
    sources = b"".join(path.read_bytes() for path in sorted(folder.glob("*.py")))
    return hashlib.sha256(sources).hexdigest()[:12]


def _compile(function: F, **options: Any) -> F:
    # numba's cache notices edits to the function's own file only. Its entries are filed under the
    # function's name, so a digest of the whole folder there covers the callees too.
    function.__qualname__ += "_" + _sources_digest(Path(function.__code__.co_filename).parent)
    options |= {"nogil": True, "error_model": "numpy"}
    try:
        return cast(F, numba.njit(function, cache=True, **options))
    except RuntimeError:  # No writable folder for the cache: compile in every process.
        return cast(F, numba.njit(function, **options))


def compiled(function: F) -> F:
    """Compile with strict floating point: the same bits on every CPU."""
    return _compile(function)


def compiled_loosely(function: F) -> F:
    """Compile with sums in any order, for values that only propose candidates."""
    return _compile(function, fastmath={"reassoc", "contract", "nsz"})
