"""Files of named arrays, whatever their format, read a chunk of rows at a time."""

import math
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream.errors import InputError, suggest
from stream.importers.interface import (
    CHUNK_VALUES,
    NO_HINTS,
    Hints,
    InputArray,
    column_source,
    spelled,
    usual_name,
)
from stream.store.checks import check_feature_shape, checked_features, column_rows, rows_of
from stream.store.columns import Place

MAX_EXPANSION, ALWAYS_UNPACKED = 200, 2**30  # Times its file's size; and bytes.
# zipfile unpacks the other methods with no bound on memory.
ZIP_METHODS = zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED
_SHORT_NAMES = {"features": ("x", "X"), "labels": ("y", "Y")}
Chunks = Iterator[NDArray[Any]]


@dataclass(frozen=True)
class Array:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunks: Callable[[], Chunks]


def chunk_rows(shape: tuple[int, ...]) -> int:
    return max(1, CHUNK_VALUES // max(1, math.prod(shape[1:])))


def sliced(array: Any) -> Chunks:
    step = chunk_rows(array.shape)
    return (array[first : first + step] for first in range(0, array.shape[0], step))


def held(array: Any) -> Array:
    """An array that is in memory, or mapped."""
    return Array(array.shape, array.dtype, partial(sliced, array))


def _as_matrix(shape: tuple[int, ...]) -> tuple[int, ...]:
    """(n, d) for a pooled map such as (n, d, 1, 1) or (n, 1, d). Other shapes stay."""
    if len(shape) > 2 and sum(size != 1 for size in shape[1:]) == 1:
        return shape[0], math.prod(shape[1:])
    return shape


def _is_wide(shape: tuple[int, ...]) -> bool:
    return len(shape) > 1 and min(_as_matrix(shape)) > 1


def _label(path: Path, name: str) -> str:
    return f"{path}:{name}" if name else str(path)


def most_unpacked(path: Path) -> int:
    return max(ALWAYS_UNPACKED, MAX_EXPANSION * path.stat().st_size)


def check_expansion(path: Path, name: str, unpacked: int, remedy: str = "save it as .npy") -> None:
    if unpacked > most_unpacked(path):
        raise InputError(
            f"{_label(path, name)} would unpack to {unpacked:,} bytes, and the limit is "
            f"{MAX_EXPANSION} times the size of its file. If it is not damaged, {remedy}."
        )


@contextmanager
def reading(path: Path, remedy: str = "Copy or save it again.") -> Iterator[None]:
    """Turns whatever a library raises over `path` into one message."""
    try:
        yield
    except (InputError, MemoryError, PermissionError):
        raise
    except Exception as error:  # The libraries raise many kinds for a damaged file.
        raise InputError(f"{path} cannot be read ({error}). {remedy}") from None


def zip_entries(path: Path) -> list[zipfile.ZipInfo]:
    with reading(path), zipfile.ZipFile(path) as archive:
        return archive.infolist()


@dataclass(frozen=True)
class ArrayFile:
    """An `InputFile` whose parts are arrays."""

    path: Path
    _arrays: dict[str, Callable[[], Array]]  # Opened on demand: an unused one may be anything.
    hints: Hints = NO_HINTS
    index: str | None = None

    @property
    def names(self) -> list[str]:
        return [name for name in self._arrays if name]

    def array(self, name: str) -> Array:
        return self._arrays[name]()

    def usual(self, role: str) -> str | None:
        """The array whose name says that it has that role."""
        short = (name for name in _SHORT_NAMES.get(role, ()) if name in self._arrays)
        return usual_name(role, self._arrays) or next(short, None)

    def _only_fitting(self, role: str) -> str:
        shapes = {key: opened().shape for key, opened in self._arrays.items()}
        fitting = [key for key, shape in shapes.items() if _is_wide(shape) == (role == "features")]
        if len(shapes) != 1 and len(fitting) != 1:
            raise InputError(
                f"Which array of {self.path} holds the {role}? "
                f"Write --{role} {self.path}:NAME. It has: {', '.join(shapes) or 'none'}."
            )
        return (fitting or list(shapes))[0]

    def choose(self, role: str, name: str | None) -> str:
        """The array's name as the file spells it."""
        if name is None:
            return self.usual(role) or self._only_fitting(role)
        name = name if name in self._arrays else name.lstrip("/")
        if (own := spelled(name, self._arrays)) is None:
            choices = suggest(name, self.names) if self.names else "It holds one unnamed array."
            raise InputError(f"{self.path} has no array '{name}'. {choices}")
        return own

    def features(self, name: str | None) -> InputArray:
        name = self.choose("features", name)
        label, array = _label(self.path, name), self.array(name)
        shape = _as_matrix(array.shape)
        check_feature_shape(label, shape, array.dtype)

        def chunks() -> Chunks:
            first = 0
            for chunk in array.chunks():
                yield checked_features(chunk.reshape(-1, shape[1]), rows_of(label, first))
                first += len(chunk)

        return InputArray(label, shape, chunks)

    def column(self, role: str, name: str | None) -> InputArray:
        name = self.choose(role, name)
        label, array = _label(self.path, name), self.array(name)

        def raw() -> Iterator[tuple[NDArray[Any], Place]]:
            first = 0
            for chunk in array.chunks() if rows else ():
                yield chunk.reshape(-1), rows_of(label, first)
                first += chunk.size

        rows = column_rows(label, role, array.shape)
        return column_source(label, rows, role, raw, name, self.hints)
