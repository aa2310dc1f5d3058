"""Rows as heads see them, before the metric: float32, with norms restored on request."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from stream.compiled import compiled
from stream.limits import MAX_MAGNITUDE
from stream.store.checks import checked_features, rows_of
from stream.store.features import RandomAccess
from stream.store.model import Split, where

_LARGEST_BITS = np.float32(MAX_MAGNITUDE).view(np.int32)
_RUN = 4096


class View(Protocol):
    def __len__(self) -> int: ...

    def read(self, start: int, stop: int) -> NDArray[np.float32]:
        """(stop - start, d), read-only and finite. Threads may call it at once."""


def read_only(rows: NDArray[Any]) -> NDArray[Any]:
    """Also spares numba a second compilation, since it tells the two kinds of array apart."""
    rows = rows.view()
    rows.flags.writeable = False
    return rows


@compiled
def _widened(halves: NDArray[np.uint16]) -> NDArray[np.float32]:
    """float16 bits (n,) -> float32 (n,). numba has no float16, and numpy's cast is slow."""
    out = np.empty(len(halves), np.uint32)
    for i in range(len(halves)):
        size, sign = np.uint32(halves[i] & 0x7FFF), np.uint32(halves[i] & 0x8000)
        bias = np.uint32(0x70000000 if size >= 0x7C00 else 0x38000000)
        subnormal = np.float32(np.float32(np.int32(size)) * np.float32(2.0**-24)).view(np.uint32)
        out[i] = (subnormal if size < 0x0400 else np.uint32((size << 13) + bias)) | (sign << 16)
    return out.view(np.float32)


@compiled
def _largest_size(bits: NDArray[np.int32]) -> int:
    """Of float32 values, as bits: NaN and infinity come above every number."""
    largest = np.int32(0)
    for i in range(len(bits)):
        largest = max(largest, np.int32(bits[i] & 0x7FFFFFFF))
    return int(largest)


@dataclass(frozen=True)
class Segment:
    """The rows of a split, each multiplied by its norm if `norms` is given."""

    split: Split
    norms: NDArray[np.float32] | None

    def __len__(self) -> int:
        return len(self.split)

    def _restored(
        self, rows: NDArray[Any], which: slice | NDArray[np.int64]
    ) -> NDArray[np.float32]:
        if rows.dtype == np.float16:
            rows = _widened(read_only(rows.view(np.uint16).reshape(-1))).reshape(rows.shape)
        if self.norms is None:
            return rows
        with np.errstate(over="ignore", invalid="ignore"):
            return np.asarray(rows * self.norms[which, None])

    @cached_property
    def _by_number(self) -> RandomAccess:
        return RandomAccess(self.split.features)

    def take(self, rows: NDArray[np.int64]) -> NDArray[np.float32]:
        """Rows that `read` has already checked."""
        return self._restored(self._by_number[rows], rows)

    def read(self, start: int, stop: int) -> NDArray[np.float32]:
        rows = self._restored(self.split.features[start:stop], slice(start, stop))
        # Files opened in place have not been checked yet, and a shard may have been damaged since.
        rows = read_only(np.require(rows, requirements="A"))
        if _largest_size(rows.view(np.int32).reshape(-1)) > _LARGEST_BITS:
            checked_features(rows, rows_of(where(self.split), start))
        return rows


@dataclass(frozen=True)
class Concatenated:
    segments: Sequence[Segment]

    def __len__(self) -> int:
        return sum(map(len, self.segments))

    def _pieces(self, start: int, stop: int) -> Iterator[NDArray[np.float32]]:
        for segment in self.segments:
            if max(start, 0) < min(stop, len(segment)):
                yield segment.read(max(start, 0), min(stop, len(segment)))
            start, stop = start - len(segment), stop - len(segment)

    def read(self, start: int, stop: int) -> NDArray[np.float32]:
        pieces = list(self._pieces(start, stop))
        return read_only(pieces[0] if len(pieces) == 1 else np.concatenate(pieces))

    def take(self, rows: NDArray[np.int64]) -> NDArray[np.float32]:
        if len(self.segments) == 1:
            return read_only(self.segments[0].take(rows))
        out = np.empty((len(rows), self.segments[0].split.features.shape[1]), np.float32)
        for segment in self.segments:
            inside = (rows >= 0) & (rows < len(segment))
            out[inside] = segment.take(rows[inside])
            rows = rows - len(segment)
        return read_only(out)


def spread_rows(rng: np.random.Generator, start: int, stop: int, count: int) -> NDArray[np.int64]:
    """One random row from each of `count` equal stretches, or all rows if they are fewer."""
    count = min(count, stop - start)
    edges = start + np.arange(count + 1) * (stop - start) // count
    return rng.integers(edges[:-1], edges[1:])


def taken(view: View, rows: NDArray[Any]) -> NDArray[np.float32]:
    """Rows by number. A view that can only be read in order is read around each."""
    if isinstance(view, Concatenated):
        values = view.take(rows)
        if _largest_size(values.view(np.int32).reshape(-1)) <= _LARGEST_BITS:
            return values
    order = rows.argsort()
    runs = np.split(rows[order], np.flatnonzero(np.diff(rows[order] // _RUN)) + 1)
    values = np.concatenate([view.read(int(r[0]), int(r[-1]) + 1)[r - r[0]] for r in runs])
    return read_only(values[order.argsort()])


def read_whole(view: View, start: int, stop: int, pool: Executor) -> NDArray[np.float32]:
    """As `view.read`, for many rows: by several threads, and with no second copy."""
    out = np.empty((stop - start, view.read(0, 1).shape[1]), np.float32)
    edges = [start, *range(start - start % _RUN + _RUN, stop, _RUN), stop]

    def read(first: int, last: int) -> None:
        out[first - start : last - start] = view.read(first, last)

    list(pool.map(read, edges, edges[1:]))
    return read_only(out)
