"""A block of the graph as rules see it: the neighbours' labels, and no row numbers."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluators.driver.labels import Labels
from evaluators.heads.interface import NONE, Neighbours
from stream.neighbours.cache import Block
from stream.rows import read_only
from stream.runtime.compiler import compiled

_ROWS_AT_ONCE = 2**16


@compiled
def _gathered(labels: NDArray[np.int32], rows: NDArray[np.int32]) -> NDArray[np.int32]:
    """The labels of `rows` (n, k), and NONE for row -1."""
    found = np.empty(rows.shape, np.int32)
    flat_rows, flat = rows.reshape(-1), found.reshape(-1)
    for i in range(len(flat)):
        row = np.uint32(flat_rows[i])
        flat[i] = labels[row] if row < len(labels) else NONE
    return found


@dataclass(frozen=True)
class Appearance:
    """Classes in order of first appearance, a numbering that later labels cannot change."""

    labels: Labels

    @cached_property
    def _firsts(self) -> NDArray[np.int64]:
        firsts = np.full(len(self.labels.classes), len(self.labels.learned))
        for start in range(0, len(self.labels.learned), _ROWS_AT_ONCE):
            part = self.labels.learned[start : start + _ROWS_AT_ONCE]
            np.minimum.at(firsts, part, np.arange(start, start + len(part)))
        return firsts

    @cached_property
    def classes(self) -> NDArray[np.int32]:
        return np.append(self._firsts.argsort(kind="stable"), NONE).astype(np.int32)

    @cached_property
    def codes(self) -> NDArray[np.int64]:
        return np.append(self.classes[:-1].argsort(), NONE)

    def met_by(self, horizons: NDArray[np.int64]) -> NDArray[np.int64]:
        """How many classes have appeared within each horizon of the stream."""
        return self._firsts[self.classes[:-1]].searchsorted(self.labels.warm_rows + horizons)


class Neighbourhood:
    """Some queries' neighbours, gathered once for all rules."""

    def __init__(
        self, block: Block, queries: NDArray[np.int64], test: bool, labels: Labels
    ) -> None:
        """queries: their rows in the split, ascending."""
        self.queries, self.test = queries, test
        self._rows = np.ascontiguousarray(block.rows)
        distances = np.ascontiguousarray(block.distances)
        self.neighbours = Neighbours(
            *map(read_only, (_gathered(labels.learned, self._rows), distances))
        )
        self._labels = labels
        self._frozen: list[tuple[bytes, np.dtype[Any]]] = []
        self._frozen_k = 0

    def __len__(self) -> int:
        return len(self._rows)

    def arguments(self, k: int, order: Appearance, cosine: bool) -> list[NDArray[Any]]:
        """Labels, similarities and ages (n, k), on immutable bytes that hold nothing else."""
        if k != self._frozen_k:
            labels, distances = self.neighbours.labels[:, :k], self.neighbours.distances[:, :k]
            rows = self._rows[:, :k]
            now = self._labels.warm_rows + self.queries[:, None]
            ages = np.where(
                rows < 0,
                NONE,
                (len(self._labels.learned) if self.test else now) - rows.astype(np.int64),
            )
            similarities = cosine - distances.astype(np.float64)
            self._frozen = [
                (a.tobytes(), a.dtype) for a in (order.codes.take(labels), similarities, ages)
            ]
            self._frozen_k = k
        return [np.frombuffer(*frozen).reshape(-1, k) for frozen in self._frozen]
