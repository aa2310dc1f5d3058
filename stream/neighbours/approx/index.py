"""The learned rows' sketches in lists, as volumes that each cover a stretch of time.

Only the last volume grows. The others go to scratch files, and a search reads them one after
another. Where the volumes end changes no result.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from stream.neighbours.approx.centres import PHASES
from stream.neighbours.approx.gap_tile import FINE_STEP, QUERY_OFFSET, GapTile
from stream.neighbours.approx.lists import (
    TERMS,
    Coded,
    Codes,
    Lists,
    fine_codes,
    packed,
    residual_codes,
)
from stream.neighbours.approx.partition import Estimator, Partition
from stream.neighbours.approx.scan import Probing, scan
from stream.neighbours.approx.shortlist import EMPTY, rows_of
from stream.neighbours.approx.sketch import Sketches
from stream.neighbours.budget import Budget
from stream.neighbours.exact.codes import aligned_zeros, round_up
from stream.rows import CHECKPOINT_ROWS, View
from stream.runtime.scratch import Scratch

_ROWS_PER_TASK = 2048
_FEWEST_QUERIES, _MOST_QUERIES = 8192, 32_768  # Of a task, ...
_SHARING = 512  # ... so that up to this many share the reading of each list.
_OVERSIZED = 8  # Times the mean list.

_Volume = tuple[int, int, Lists]  # With the rows at which it starts and stops.


class Index(Protocol):
    nested: bool  # Whether a shortlist's rows before an earlier cut are on that cut's shortlist.

    def proposals(
        self,
        queries: NDArray[np.float32],
        first: int | None,
        cuts: list[NDArray[np.int64]],
        level: int,
        advance: Callable[[float], None],
    ) -> list[NDArray[np.int32]]:
        """For each set of cuts (n,), the shortlists (n, length) among the rows before them.

        Cuts never decrease, along a set or from one to the next. -1 fills a list that is short.
        `first` is the first query's number, if they are consecutive learned rows. `level` is that
        of the effort. `advance` is told of each further share of the work.
        """


def _without_copies(parts: list[Coded], lists: int, keep: int) -> list[Coded]:
    """Rows with equal codes tie, so only the `keep` earliest can ever reach a shortlist."""
    homes = np.concatenate([part.lists for part in parts])
    oversized = np.bincount(homes) > max(keep, _OVERSIZED * len(homes) // lists)
    if not oversized.any():
        return parts
    suspects = (part.at(oversized[part.lists]) for part in parts)
    records = np.concatenate([own.records() for own in suspects if len(own.rows)])
    records = records.view(f"V{records.strides[0]}")[:, 0]
    order, wanted = records.argsort(kind="stable"), np.ones(len(homes), bool)
    members = np.flatnonzero(oversized[homes])
    wanted[members[order[keep:]]] = records[order[keep:]] != records[order[:-keep]]
    shares = np.split(wanted, np.cumsum([len(part.rows) for part in parts[:-1]], dtype=int))
    return [part if own.all() else part.at(own) for part, own in zip(parts, shares, strict=True)]


def _on_disk(lists: Lists, scratch: Scratch) -> Lists:
    moved = {name: scratch.copy(getattr(lists, name)) for name in ("panels", "terms", "rows")}
    fine = Codes._make(map(scratch.copy, lists.fine)) if len(lists.fine.words) else lists.fine
    return lists._replace(fine=fine, **moved)


def _joined(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    shape = sum(map(len, arrays)), *arrays[0].shape[1:]
    return np.concatenate(arrays, out=aligned_zeros(shape, arrays[0].dtype))


def bytes_at_widths(scanned: int, fine: int) -> int:
    """Of a row in the lists. `fine` is 0 where there is no screen."""
    return scanned + 4 * TERMS + 8 + (round_up(fine, FINE_STEP) + 4 * TERMS if fine else 0)


def bytes_per_row(estimator: Estimator) -> int:
    return bytes_at_widths(estimator.scanned.width, estimator.fine.width if estimator.fine else 0)


class ListIndex:
    nested = True

    def __init__(self, memory: View, partition: Partition, tile: GapTile, place: Budget) -> None:
        self._memory, self._partition, self._tile, self._place = memory, partition, tile, place
        # The open volume is held twice: in time order, and in lists.
        room = place.index_bytes // (2 * bytes_per_row(partition.estimator))
        self._volume_rows = max(1, room)
        self._closed: list[_Volume] = []
        self._open: list[Coded] = []
        self._last: Lists | None = None  # The open volume, if it is packed.
        self._first = self._rows = 0

    def _coded(
        self, start: int, scanned: Sketches, fine: Sketches | None, lists: NDArray[np.int32]
    ) -> Coded:
        residuals = residual_codes(scanned, self._partition.means, lists)
        rows = np.arange(start, start + len(lists), dtype=np.int32)
        return Coded(residuals, fine_codes(fine), lists, rows)

    def _read(self, start: int, stop: int) -> Coded:
        partition, values = self._partition, self._memory.read(start, stop)
        scanned, fine, (places,) = partition.estimator.sketched(values, partition.placer)
        return self._coded(start, scanned, fine, partition.centres.assigned(places.values))

    def _asking(self, queries: NDArray[np.float32]) -> tuple[Sketches, Codes]:
        """Again for each volume, which costs less than the memory to keep a batch's sketches."""
        parts = np.split(queries, range(_ROWS_PER_TASK, len(queries), _ROWS_PER_TASK))
        each = map(self._partition.estimator.sketched, parts)
        pieces = [(*scanned, *fine_codes(fine, QUERY_OFFSET)) for scanned, fine, _ in each]
        values, extras, words, terms = map(_joined, zip(*pieces, strict=True))
        return Sketches(values, extras), Codes(words, terms)

    def _add(self, parts: list[Coded]) -> None:
        """Rows that follow the last ones. The open volume is packed when a search needs it."""
        for part in parts:
            self._open.append(part)
            self._last = None
            self._rows += len(part.rows)
            if self._rows - self._first >= self._volume_rows:
                self._closed.append((self._first, self._rows, self._packed(self._place.scratch)))
                self._first, self._open = self._rows, []

    def _read_up_to(self, rows: int) -> None:
        while self._rows < rows:
            stop = min(rows, self._rows + 8 * self._place.threads * CHECKPOINT_ROWS)
            after = self._rows - self._rows % CHECKPOINT_ROWS + CHECKPOINT_ROWS
            edges = [self._rows, *range(after, stop, CHECKPOINT_ROWS), stop]
            self._add(list(self._place.pool.map(self._read, edges, edges[1:])))

    def _packed(self, scratch: Scratch | None = None) -> Lists:
        partition = self._partition
        self._open = _without_copies(self._open, len(partition.centres), partition.longest)
        lists = packed(self._open, partition.means, self._place.pool)
        return _on_disk(lists, scratch) if scratch else lists

    def _volumes(self) -> list[_Volume]:
        if not self._open:
            return self._closed
        self._last = self._last or self._packed()
        return [*self._closed, (self._first, self._rows, self._last)]

    def _chunks(self, queries: int, probes: int, length: int) -> list[slice]:
        """Large enough for several queries to share a list, and few enough to fit in memory."""
        partition, threads = self._partition, self._place.threads
        each = 16 * length + 8 * probes + 6 * bytes_per_row(partition.estimator)
        lists = len(partition.centres)
        size = min(_SHARING * lists // probes, _MOST_QUERIES)
        size = min(max(size, _FEWEST_QUERIES, 4 * lists), self._place.task_bytes // each)
        size = -(-queries // (threads * -(-queries // (threads * size))))
        return [slice(first, first + size) for first in range(0, queries, size)]

    def proposals(
        self,
        queries: NDArray[np.float32],
        first: int | None,
        cuts: list[NDArray[np.int64]],
        level: int,
        advance: Callable[[float], None],
    ) -> list[NDArray[np.int32]]:
        partition, pool, count = self._partition, self._place.pool, len(queries)
        self._read_up_to(int(cuts[-1][-1]) if first is None else first)
        joining = first == self._rows
        probes = np.empty((count, partition.probes_at(level)), np.int32)
        kept = np.empty((count, partition.length_at(level)), np.uint64)
        found = [np.empty(kept.shape, np.int32) for _ in cuts]

        def prepare(start: int) -> list[Coded]:
            part = slice(start, start + _ROWS_PER_TASK)
            scanned, fine, (places,) = partition.estimator.sketched(queries[part], partition.placer)
            probes[part], kept[part] = partition.probed(places.values, level), EMPTY
            for rows in found:
                rows[part] = -1
            if first is None or not joining:
                return []
            return [self._coded(first + start, scanned, fine, probes[part, 0].copy())]

        def search(volume: _Volume, part: slice) -> float:
            """Returns how many pairs of query and row this settles."""
            start, stop, lists = volume
            seen = cuts[-1][part].clip(start, stop) - start
            if not seen.any():
                return 0
            asking = *self._asking(queries[part]), partition.stretch_at(level)
            # The nearest lists go first, so that few rows of the others survive. That costs a sweep
            # through the volume for each phase, and pays only while the shortlists are new.
            edges = [] if start else [edge for edge in PHASES if edge < probes.shape[1]]
            begins = np.zeros(len(seen), np.int64)
            for limits, rows in zip(cuts, found, strict=True):
                ends = limits[part]
                if (ends.clip(start, stop) > begins.clip(start, stop)).any():
                    phases, edges = np.split(probes[part], edges, axis=1), []
                    scan(self._tile, lists, Probing(*asking, begins, ends), phases, kept[part])
                # Where a cut is before this volume, the shortlist has already moved on.
                rows[part][ends > start] = rows_of(kept[part][ends > start])
                begins = ends
            return float(seen.sum())

        for own in pool.map(prepare, range(0, count, _ROWS_PER_TASK)):
            self._add(own)
        self._read_up_to(int(cuts[-1][-1]))
        chunks = self._chunks(count, probes.shape[1], kept.shape[1])
        for volume in self._volumes():
            for pairs in pool.map(partial(search, volume), chunks):
                advance(pairs / max(1, int(cuts[-1].sum())))
        return found
