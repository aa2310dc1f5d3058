"""A split's features: one matrix, read by ranges of rows from memory maps or arrays."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from stream.runtime.machine import allow_open_files


@dataclass(frozen=True)
class MappedArray:
    """An array in a file. Mapped anew for each read, so that a store holds no file open."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    order: Literal["C", "F"] = "C"

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        mapped = np.memmap(self.path, self.dtype, "r", self.offset, self.shape, self.order)
        return np.asarray(mapped)[rows]


Part = MappedArray | NDArray[Any]


def stored_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """float16 stays; every other number becomes float32."""
    return np.dtype(np.float16 if dtype.kind == "f" and dtype.itemsize == 2 else np.float32)


class Features:
    """Rows of float16 or float32. `features[a:b]` reads those rows and no others."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts = parts
        self._starts = [0, *accumulate(part.shape[0] for part in parts)]
        self.shape: tuple[int, int] = self._starts[-1], parts[0].shape[1]
        self.dtype: np.dtype[Any] = np.result_type(*{stored_type(part.dtype) for part in parts})

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        if not isinstance(rows, slice) or rows.step not in (None, 1):
            raise TypeError("Features are read by ranges of rows, as in features[10:20].")
        pieces = [part[local] for part, local in pieces_of(self, *rows.indices(len(self))[:2])]
        with np.errstate(over="ignore"):  # An overflow is an infinity, which the checks name.
            if len(pieces) == 1:
                return np.ascontiguousarray(pieces[0], self.dtype)
            joined = np.concatenate([np.empty((0, self.shape[1]), self.dtype), *pieces])
            return np.ascontiguousarray(joined, self.dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self[:], dtype, copy=copy)


class RandomAccess:
    """Rows by number. Unlike `Features` it keeps the files that it has touched mapped."""

    def __init__(self, features: Features) -> None:
        self._features = features
        self._whole = cache(lambda index: features._parts[index][:])
        allow_open_files(len(features._parts))

    def __getitem__(self, rows: NDArray[np.int64]) -> NDArray[Any]:
        features, starts = self._features, self._features._starts
        if len(features._parts) == 1:
            return np.asarray(self._whole(0)[rows], features.dtype)
        out = np.empty((len(rows), features.shape[1]), features.dtype)
        parts = np.searchsorted(starts, rows, side="right") - 1
        for index in set(parts.tolist()):
            inside = parts == index
            out[inside] = self._whole(index)[rows[inside] - starts[index]]
        return out


def pieces_of(features: Features, start: int, stop: int) -> Iterator[tuple[Part, slice]]:
    """The parts that hold rows start..stop, each with its own range of them."""
    starts = features._starts
    index = bisect_right(starts, start) - 1
    while start < stop:
        end = min(stop, starts[index + 1])
        yield features._parts[index], slice(start - starts[index], end - starts[index])
        start, index = end, index + 1
