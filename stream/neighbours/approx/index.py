"""The learned rows' sketches in lists, and the shortlists that a batch of queries finds in them.

Where the lists are on disk, a batch's tasks go through them together, so that a sweep reads them
once. How the work is divided changes no result.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from stream.neighbours.approx.centres import PHASES
from stream.neighbours.approx.gap_tile import QUERY_OFFSET, GapTile
from stream.neighbours.approx.growing import GrowingLists, bytes_per_row
from stream.neighbours.approx.lists import Coded, Codes, fine_codes, residual_codes
from stream.neighbours.approx.partition import Partition
from stream.neighbours.approx.scan import Probing, scan
from stream.neighbours.approx.shortlist import EMPTY, rows_of
from stream.neighbours.approx.sketch import Sketches
from stream.neighbours.budget import Budget
from stream.neighbours.exact.codes import aligned_zeros
from stream.rows import CHECKPOINT_ROWS, View

_ROWS_PER_TASK = 2048
_FEWEST_QUERIES, _MOST_QUERIES = 8192, 32_768  # Of a task, ...
_SHARING = 512  # ... so that up to this many share the reading of each list.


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


def _joined(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    shape = sum(map(len, arrays)), *arrays[0].shape[1:]
    return np.concatenate(arrays, out=aligned_zeros(shape, arrays[0].dtype))


def _in_turns(tasks: list[Iterator[float]], at_once: int, pool: Executor) -> Iterator[float]:
    """What the tasks yield, when each takes one step and then goes to the back of the queue."""
    for first in range(0, len(tasks), at_once):
        queue = deque((task, pool.submit(next, task, None)) for task in tasks[first:][:at_once])
        while queue:
            task, step = queue.popleft()
            if (share := step.result()) is not None:
                queue.append((task, pool.submit(next, task, None)))
                yield share


class ListIndex:
    nested = True

    def __init__(self, memory: View, partition: Partition, tile: GapTile, place: Budget) -> None:
        self._memory, self._partition, self._tile, self._place = memory, partition, tile, place
        self._lists = GrowingLists(partition, len(memory), place)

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
        """A second time, which costs less than the memory to keep a batch's sketches."""
        parts = np.split(queries, range(_ROWS_PER_TASK, len(queries), _ROWS_PER_TASK))
        each = map(self._partition.estimator.sketched, parts)
        pieces = [(*scanned, *fine_codes(fine, QUERY_OFFSET)) for scanned, fine, _ in each]
        values, extras, words, terms = map(_joined, zip(*pieces, strict=True))
        return Sketches(values, extras), Codes(words, terms)

    def _read_up_to(self, rows: int) -> None:
        while (start := self._lists.rows) < rows:
            stop = min(rows, start + 8 * self._place.threads * CHECKPOINT_ROWS)
            after = start - start % CHECKPOINT_ROWS + CHECKPOINT_ROWS
            edges = [start, *range(after, stop, CHECKPOINT_ROWS), stop]
            self._lists.add(list(self._place.pool.map(self._read, edges, edges[1:])))

    def _chunks(self, queries: int, probes: int, length: int) -> list[slice]:
        """Large enough for several queries to share a list, and few enough to fit in memory."""
        partition, threads = self._partition, self._place.threads
        each = 16 * length + 8 * probes + 6 * bytes_per_row(partition.estimator)
        lists = len(partition.centres)
        size = min(_SHARING * lists // probes, _MOST_QUERIES)
        size = min(max(size, _FEWEST_QUERIES, 4 * lists), self._place.task_bytes // each)
        size = -(-queries // (threads * -(-queries // (threads * size))))
        return [slice(first, first + size) for first in range(0, queries, size)]

    def _done(
        self, tasks: list[Iterator[float]], visits: NDArray[np.int64], length: int
    ) -> Iterator[float]:
        """Lists on disk leave their memory to the tasks, so that many can be under way at once."""
        place, estimator = self._place, self._partition.estimator
        if not self._lists.on_disk:
            return place.pool.map(sum, tasks)
        each = 12 * length + 3 * estimator.scanned.width + bytes_per_row(estimator)
        held = len(visits) * each + 4 * int(visits.sum())
        at_once = max(place.threads, len(tasks) * place.index_bytes // held)
        return _in_turns(tasks, at_once, place.pool)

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
        joining = first == self._lists.rows
        probes = np.empty((count, partition.probes_at(level)), partition.probe_type)
        visits = np.empty(count, np.int64)
        kept = np.empty((count, partition.length_at(level)), np.uint64)
        found = [np.empty(kept.shape, np.int32) for _ in cuts]

        def prepare(start: int) -> list[Coded]:
            part = slice(start, start + _ROWS_PER_TASK)
            scanned, fine, (places,) = partition.estimator.sketched(queries[part], partition.placer)
            probed = partition.probed(places.values, level)
            probes[part], visits[part], kept[part] = probed, (probed >= 0).sum(axis=1), EMPTY
            if first is None or not joining:
                return []
            return [self._coded(first + start, scanned, fine, probed[:, 0].copy())]

        def search(part: slice) -> Iterator[float]:
            """Yields how many pairs of query and row each step settles."""
            asking = *self._asking(queries[part]), partition.stretch_at(level)
            # The nearest lists go first, so that few rows of the others survive. That costs a sweep
            # for each phase, and pays only while the shortlists are new.
            phases: Sequence[int] = PHASES
            begins = np.zeros(len(kept[part]), np.int64)
            for limits, rows in zip(cuts, found, strict=True):
                probing = Probing(*asking, begins, ends := limits[part])
                if pairs := int((ends - begins).sum()):
                    steps = scan(self._tile, lists, probing, probes[part], kept[part], phases, runs)
                    yield from (share * pairs for share in steps)
                    phases = ()
                rows[part], begins = rows_of(kept[part]), ends

        for own in pool.map(prepare, range(0, count, _ROWS_PER_TASK)):
            self._lists.add(own)
        self._read_up_to(int(cuts[-1][-1]))
        lists, runs, total = self._lists.whole(), self._lists.runs(), max(1, int(cuts[-1].sum()))
        tasks = list(map(search, self._chunks(count, probes.shape[1], kept.shape[1])))
        for pairs in self._done(tasks, visits, kept.shape[1]):
            advance(pairs / total)
        return found
