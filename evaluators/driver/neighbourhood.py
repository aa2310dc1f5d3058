"""A graph's neighbours as heads see them: with their labels, and without row numbers."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluators.driver.labels import Labels
from evaluators.driver.ordered_stream import OrderedStream
from evaluators.driver.trial import Trial
from evaluators.heads.interface import NONE, Neighbours
from stream.neighbours.cache import Block
from stream.rows import read_only
from stream.runtime.compiler import compiled_in_place
from stream.store.codes import ArrivalCodes

_PREPARED_AT_ONCE = 4096


@compiled_in_place
def _gather(labels: NDArray[Any], rows: NDArray[np.int32], out: NDArray[Any]) -> None:
    for i in range(len(rows)):
        row = np.uint32(rows[i])
        out[i] = labels[row] if row < len(labels) else NONE


def _gathered(labels: NDArray[Any], rows: NDArray[np.int32]) -> NDArray[Any]:
    """The labels of `rows` (n, k), and NONE for row -1."""
    found = np.empty(rows.shape, labels.dtype)
    _gather(labels, rows.reshape(-1), found.reshape(-1))
    return found


class Neighbourhood:
    """The neighbours of some queries. They are gathered once for all rules."""

    def __init__(
        self, block: Block, queries: NDArray[np.int64], tested_at: int | None, labels: Labels
    ) -> None:
        """`queries` are their rows in the split, ascending. Test rows have `tested_at`: how many
        rows of the stream are learned by then."""
        self.queries, self.tested_at, self._warm = queries, tested_at, labels.warm_rows
        self._rows = np.ascontiguousarray(block.rows)
        found, distances = _gathered(labels.learned, self._rows), block.distances
        self.neighbours = Neighbours(read_only(found), read_only(np.ascontiguousarray(distances)))
        self._frozen: list[tuple[bytes, np.dtype[Any]]] = []
        self._frozen_k = 0

    def __len__(self) -> int:
        return len(self._rows)

    def arguments(self, k: int, arrival: ArrivalCodes, *, cosine: bool) -> list[NDArray[Any]]:
        """A user's labels, similarities and ages (n, k), on immutable bytes that hold no more."""
        if k != self._frozen_k:
            labels, distances = self.neighbours.labels[:, :k], self.neighbours.distances[:, :k]
            rows = self._rows[:, :k].astype(np.int64)
            now = self.queries[:, None] if self.tested_at is None else self.tested_at
            ages = np.where(rows < 0, NONE, self._warm + now - rows)
            similarities = (1 if cosine else 0) - distances.astype(np.float64)
            arrays = arrival.code_of.take(labels), similarities, ages
            self._frozen, self._frozen_k = [(a.tobytes(), a.dtype) for a in arrays], k
        return [np.frombuffer(*frozen).reshape(-1, k) for frozen in self._frozen]


class HeldGraph:
    """What hybrids need of a join's graphs, from its pass until theirs. It may lie on disk."""

    def __init__(self, stream: OrderedStream, hybrids: list[Trial]) -> None:
        self._stream, self._k = stream, max((trial.head.k for trial in hybrids), default=0)
        timings = {trial.timing for trial in hybrids}
        self.online = {timing: self._room(len(stream.places)) for timing in timings}
        self.test: dict[int, Block] = {}  # By the rows of the stream that are learned.

    def _room(self, rows: int) -> Block:
        empty, shape = self._stream.scratch.empty, (rows, self._k)
        return Block(empty(shape, np.int32), empty(shape, np.float32))

    def _put(self, held: Block, span: slice, block: Block) -> None:
        held.rows[span] = block.rows[:, : self._k]
        held.distances[span] = block.distances[:, : self._k]

    def add_online(self, timing: tuple[int, int], rows: NDArray[np.int64], block: Block) -> None:
        if timing in self.online:
            which, span = self._stream.places.among(rows)
            self._put(self.online[timing], span, block.at(which))

    def add_test(self, learned: int, first: int, block: Block) -> None:
        if self._k:
            if not first:
                self.test[learned] = self._room(self._stream.rows.test_rows)
            self._put(self.test[learned], slice(first, first + len(block.rows)), block)


class HybridNeighbours:
    """One hybrid's `neighbours`: its own copies of (labels, similarities, ages)."""

    def __init__(self, graph: HeldGraph, trial: Trial, stream: OrderedStream) -> None:
        self._graph, self._stream, self._k = graph, stream, trial.head.k
        self.block = graph.online[trial.timing]
        self._arrival = stream.released(trial.storage).arrival
        self._ready: list[NDArray[Any]] = []
        self._first = self._last = 0  # The span of predictions that `_ready` is for.

    def _arguments(
        self, block: Block, rows: NDArray[np.int64], tested_at: int | None
    ) -> list[NDArray[Any]]:
        near = Neighbourhood(block, rows, tested_at, self._stream.short_labels)
        cosine = self._stream.protocol.metric == "cosine"
        return near.arguments(self._k, self._arrival, cosine=cosine)

    def online(self, span: slice) -> tuple[NDArray[Any], ...]:
        """For these online predictions, which come after those of the last call."""
        if span.stop > self._last:
            places, self._first = self._stream.places, span.start
            self._last = min(max(span.stop, span.start + _PREPARED_AT_ONCE), len(places))
            ahead = slice(self._first, self._last)
            self._ready = self._arguments(self.block.at(ahead), places.at(ahead), None)
        own = slice(span.start - self._first, span.stop - self._first)
        return tuple([array[own].copy() for array in self._ready])

    def test(self, learned: int, rows: NDArray[np.int64]) -> tuple[NDArray[Any], ...]:
        """For these test rows, once so many rows of the stream are learned."""
        found = self._arguments(self._graph.test[learned].at(rows), rows, learned)
        return tuple(array.copy() for array in found)
