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
    usual_name,
)
from stream.store.checks import check_feature_shape, checked_features, column_rows, rows_of
from stream.store.columns import Place

MAX_EXPANSION, ALWAYS_UNPACKED = 200, 2**30  # Times its file's size; and bytes.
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
    """From an array in memory, or one that is mapped."""
    return Array(array.shape, array.dtype, partial(sliced, array))


def _label(path: Path, name: str) -> str:
    return f"{path}:{name}" if name else str(path)


def check_expansion(path: Path, name: str, unpacked: int, remedy: str = "save it as .npy") -> None:
    if unpacked > max(ALWAYS_UNPACKED, MAX_EXPANSION * path.stat().st_size):
        raise InputError(
            f"{_label(path, name)} would unpack to {unpacked:,} bytes, and the limit is "
            f"{MAX_EXPANSION} times the size of its file. If it is not damaged, {remedy}."
        )


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError, PermissionError):
        raise
    except Exception as error:  # The libraries raise many kinds for a damaged file.
        raise InputError(f"{path} cannot be read ({error}). Copy or save it again.") from None


def zip_entries(path: Path) -> list[zipfile.ZipInfo]:
    with reading(path), zipfile.ZipFile(path) as archive:
        return archive.infolist()


@dataclass(frozen=True)
class ArrayFile:
    path: Path
    _arrays: dict[str, Callable[[], Array]]  # Opened on demand: an unused one may be anything.
    hints: Hints = NO_HINTS
    index: str | None = None

    @property
    def names(self) -> list[str]:
        return [name for name in self._arrays if name]

    def array(self, name: str) -> Array:
        return self._arrays[name]()

    def choose(self, role: str, name: str | None) -> str:
        if name is None:
            short = {"features": ("x", "X"), "labels": ("y", "Y")}.get(role, ())
            name = usual_name(role, self._arrays) or next(
                (n for n in short if n in self._arrays), None
            )
        if name is None:
            arrays = {key: opened() for key, opened in self._arrays.items()}
            wide = {key for key, a in arrays.items() if len(a.shape) > 1 and min(a.shape) > 1}
            fitting = [key for key in arrays if (key in wide) == (role == "features")]
            if len(arrays) != 1 and len(fitting) != 1:
                raise InputError(
                    f"Which array of {self.path} holds the {role}? "
                    f"Write --{role} {self.path}:NAME. It has: {', '.join(arrays) or 'none'}."
                )
            name = (fitting or list(arrays))[0]
        name = name if name in self._arrays else name.lstrip("/")
        spellings = {own.lower(): own for own in self._arrays}
        if name not in self._arrays and name.lower() not in spellings:
            choices = suggest(name, self.names) if self.names else "It holds one unnamed array."
            raise InputError(f"{self.path} has no array '{name}'. {choices}")
        return name if name in self._arrays else spellings[name.lower()]

    def features(self, name: str | None) -> InputArray:
        name = self.choose("features", name)
        label, array = _label(self.path, name), self.array(name)
        check_feature_shape(label, array.shape, array.dtype)

        def chunks() -> Chunks:
            first = 0
            for chunk in array.chunks():
                yield checked_features(chunk, rows_of(label, first))
                first += len(chunk)

        return InputArray(label, array.shape, chunks)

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
