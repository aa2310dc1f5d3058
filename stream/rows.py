"""Features as a search or a head sees them: float32, with norms restored and scaling on request.

Nothing here holds a store or a split, so nothing that is given these objects can reach a label.
"""

import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from stream.errors import InputError
from stream.kernels.scalars import bits_of, larger
from stream.runtime.compiler import compiled, compiled_in_place
from stream.runtime.limits import MAX_MAGNITUDE, MAX_ROWS
from stream.store.checks import checked_features, rows_of
from stream.store.features import Features, RandomAccess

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


@compiled_in_place
def _widen(halves: NDArray[np.uint16], out: NDArray[np.uint32]) -> None:
    """float16 bits (n,) -> float32 bits (n,). numba has no float16, and numpy's cast is slow."""
    for i in range(len(halves)):
        size, sign = np.uint32(halves[i] & 0x7FFF), np.uint32(halves[i] & 0x8000)
        bias = np.uint32(0x70000000 if size >= 0x7C00 else 0x38000000)
        subnormal = np.uint32(bits_of(np.float32(np.int32(size)) * np.float32(2.0**-24)))
        out[i] = (subnormal if size < 0x0400 else np.uint32((size << 13) + bias)) | (sign << 16)


def _widened(halves: NDArray[np.float16]) -> NDArray[np.float32]:
    out = np.empty(halves.shape, np.float32)
    _widen(read_only(halves.view(np.uint16).reshape(-1)), out.view(np.uint32).reshape(-1))
    return out


@compiled_in_place
def _largest_size(bits: NDArray[np.int32]) -> np.int32:
    """Of float32 values, as bits: NaN and infinity come above every number."""
    largest = np.int32(0)
    for i in range(len(bits)):
        largest = larger(largest, np.int32(bits[i] & 0x7FFFFFFF))
    return largest


@dataclass(frozen=True)
class Segment:
    """The rows of a split, each multiplied by its norm if `norms` is given."""

    features: Features
    norms: NDArray[np.float32] | None
    name: str  # As messages give it.

    def __len__(self) -> int:
        return len(self.features)

    def _restored(
        self, rows: NDArray[Any], which: slice | NDArray[np.int64]
    ) -> NDArray[np.float32]:
        if rows.dtype == np.float16:
            rows = _widened(rows)
        if self.norms is None:
            return rows
        with np.errstate(over="ignore", invalid="ignore"):
            return np.asarray(rows * self.norms[which, None])

    @cached_property
    def _by_number(self) -> RandomAccess:
        return RandomAccess(self.features)

    def take(self, rows: NDArray[np.int64]) -> NDArray[np.float32]:
        """Rows that `read` has already checked."""
        return self._restored(self._by_number[rows], rows)

    def read(self, start: int, stop: int) -> NDArray[np.float32]:
        rows = self._restored(self.features[start:stop], slice(start, stop))
        # Files opened in place have not been checked yet, and a shard may have been damaged since.
        rows = read_only(np.require(rows, requirements="A"))
        if _largest_size(rows.view(np.int32).reshape(-1)) > _LARGEST_BITS:
            checked_features(rows, rows_of(self.name, start))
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
        out = np.empty((len(rows), self.segments[0].features.shape[1]), np.float32)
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


CHECKPOINT_ROWS = 4096


@compiled
def _absorb(
    rows: NDArray[np.float32], seen: int, moments: NDArray[np.float64], out: NDArray[np.float32]
) -> None:
    """Welford's update of moments (2, d): mean, and summed squared deviations.

    The last len(out) rows are also standardised, into `out`.
    """
    mean, squares = moments[0], moments[1]
    for r in range(len(rows)):
        row, count = rows[r], seen + r + 1
        for j in range(len(row)):
            step = row[j] - mean[j]
            mean[j] += step / count
            squares[j] += step * (row[j] - mean[j])
        if r >= len(rows) - len(out):
            scaled = out[r - (len(rows) - len(out))]
            for j in range(len(row)):
                deviation = np.sqrt(squares[j] / count)
                scaled[j] = (row[j] - mean[j]) / (deviation if deviation > 0 else 1.0)


class OnlineScaled:
    """Any range reads the same, bit for bit, as in one pass: it resumes from a checkpoint."""

    def __init__(self, raw: View) -> None:
        self._raw = raw
        self._dim = raw.read(0, 1).shape[1]
        self._checkpoints = [np.zeros((2, self._dim))]
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._raw)

    def _resume(self, index: int, stop: int, out: NDArray[np.float32]) -> NDArray[np.float64]:
        """The moments of rows 0..stop, from checkpoint `index`."""
        moments, seen = self._checkpoints[index].copy(), index * CHECKPOINT_ROWS
        _absorb(self._raw.read(seen, stop), seen, moments, out)
        return moments

    def _scale(self, start: int, stop: int) -> tuple[NDArray[np.float32], NDArray[np.float64]]:
        out = np.empty((stop - start, self._dim), np.float32)
        with self._lock:
            while (known := len(self._checkpoints)) <= start // CHECKPOINT_ROWS:
                self._checkpoints.append(self._resume(known - 1, known * CHECKPOINT_ROWS, out[:0]))
        return out, self._resume(start // CHECKPOINT_ROWS, stop, out)

    def read(self, start: int, stop: int) -> NDArray[np.float32]:
        return read_only(self._scale(start, stop)[0])

    def statistics(self, rows: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Mean (d,) and deviation (d,) of the first `rows` rows; a deviation of 0 becomes 1."""
        mean, squares = self._scale(rows - 1, rows)[1]
        return mean, np.where(squares > 0, np.sqrt(squares / rows), 1.0)


@dataclass(frozen=True)
class FinallyScaled:
    """Held-out rows, by the statistics of the stream's first `learned` rows."""

    raw: View
    stream: OnlineScaled
    learned: int

    def __len__(self) -> int:
        return len(self.raw)

    def read(self, start: int, stop: int) -> NDArray[np.float32]:
        mean, deviation = self.stream.statistics(self.learned)
        scaled = (self.raw.read(start, stop) - mean) / deviation
        return read_only(scaled.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE).astype(np.float32))


@dataclass(frozen=True, kw_only=True)
class RowOptions:
    """The settings that change which rows a replay learns, or their values."""

    warm_start: bool = False
    restore_norms: bool = False
    scale: bool = False


@dataclass(frozen=True)
class StreamRows:
    """A replay's features. Learned rows are numbered through: any warm-start rows, then `train`."""

    segments: Mapping[str, Segment]  # By split: `train`, and `pretrain` and `test` if it uses them.
    options: RowOptions

    def __post_init__(self) -> None:
        if sum(map(len, self.learned_segments)) > MAX_ROWS:
            raise InputError(f"The stream passes the limit of {MAX_ROWS:,} rows. Cut it.")

    @property
    def learned_segments(self) -> list[Segment]:
        return [self.segments[name] for name in ("pretrain", "train") if name in self.segments]

    @property
    def dim(self) -> int:
        return self.segments["train"].features.shape[1]

    @property
    def warm_rows(self) -> int:
        return len(self.segments.get("pretrain", ()))

    @property
    def test_rows(self) -> int:
        return len(self.segments.get("test", ()))

    @cached_property
    def learned(self) -> View:
        raw = Concatenated(self.learned_segments)
        return OnlineScaled(raw) if self.options.scale else raw

    def test(self, rows: int) -> View:
        """The test split, as seen after `rows` rows of `train`."""
        raw = Concatenated([self.segments["test"]])
        if isinstance(self.learned, OnlineScaled):
            return FinallyScaled(raw, self.learned, self.warm_rows + rows)
        return raw
