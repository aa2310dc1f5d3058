"""A graph's neighbours as heads see them: with their labels, and without row numbers."""

from concurrent.futures import Executor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluators.core.queries import Piece
from evaluators.core.stream import Stream
from evaluators.heads.interface import NONE, Neighbours
from stream.neighbours.cache import Block
from stream.rows import read_only
from stream.runtime.compiler import compiled_in_place

_ROWS_PER_TASK = 16_384


@compiled_in_place
def _gather(labels: NDArray[Any], rows: NDArray[np.int32], out: NDArray[Any]) -> None:
    for i in range(len(rows)):
        row = np.uint32(rows[i])
        out[i] = labels[row] if row < len(labels) else NONE


def _labels_of(stream: Stream, rows: NDArray[np.int32]) -> NDArray[Any]:
    """Of `rows` (n, k), and NONE for row -1."""
    labels = short_labels(stream)
    found = np.empty(rows.shape, labels.dtype)
    _gather(labels, np.ascontiguousarray(rows).reshape(-1), found.reshape(-1))
    return found


def short_labels(stream: Stream) -> NDArray[Any]:
    """The learned rows' labels, in 16 bits if they fit, which are quicker to fetch and vote on."""

    def shortened() -> NDArray[Any]:
        if len(stream.labels.classes) > np.iinfo(np.int16).max:
            return stream.labels.learned
        short = stream.machine.scratch.empty((stream.total,), np.int16)
        short[:] = stream.labels.learned
        return short

    return stream.shared("short labels", shortened)


def rule_arguments(piece: Piece, span: slice, k: int) -> list[NDArray[Any]]:
    """For some of a piece's queries, the labels, similarities and ages (n, k) that a rule takes."""
    assert piece.block
    stream, rows = piece.schedule.stream, piece.block.rows[span, :k]
    now = piece.rows[span, None] if piece.queries.at is None else piece.queries.at
    return [
        piece.schedule.given.arrival.code_of.take(_labels_of(stream, rows)),
        (stream.options.metric == "cosine") - piece.block.distances[span, :k].astype(np.float64),
        np.where(rows < 0, NONE, stream.warm + now - rows.astype(np.int64)),
    ]


class Gatherer:
    """Fetches the labels of a block's k nearest once, for all the votes that follow each other."""

    def __init__(self, stream: Stream, k: int, pool: Executor) -> None:
        self._stream, self._k, self._pool = stream, k, pool
        self._block: Block | None = None
        self._parts: list[Neighbours] = []

    def __call__(self, piece: Piece) -> list[Neighbours]:
        block = piece.block
        assert block

        def part(first: int) -> Neighbours:
            rows, distances = block.at(slice(first, first + _ROWS_PER_TASK))
            rows, distances = rows[:, : self._k], distances[:, : self._k]
            labels = _labels_of(self._stream, rows)
            return Neighbours(read_only(labels), read_only(np.ascontiguousarray(distances)))

        if block is not self._block:
            self._parts = []  # So that the next take their memory.
            short_labels(self._stream)  # Before the threads need them.
            firsts = range(0, len(block.rows), _ROWS_PER_TASK)
            self._block, self._parts = block, list(self._pool.map(part, firsts))
        return self._parts
