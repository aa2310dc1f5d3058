"""What `ncm`, `slda` and `ridge` share: one weight vector a class, which only its own rows change.

That makes them exact at batch 1, a block at a time. Row j of a block gives its class a new version
of its weights. A query is scored against the block's opening weights and against all versions, and
for each class it takes the last version that it may see.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluators.heads.interface import Codes, Rows
from evaluators.heads.state import ArrayState, with_room
from stream.runtime.compiler import compiled

AnyRows = NDArray[Any]  # float32, or float64 from a lift.
_SCORES_AT_ONCE = 2**22
_STRIPE = 64


@compiled
def _add_rows(
    sums: NDArray[np.float64], x: AnyRows, y: Codes, average: bool
) -> NDArray[np.float64]:
    """Add x (m, d) to the classes' sums (C, d + 1), whose last column counts rows.

    Returns (m, d): the sum or mean of row j's class just after row j.
    """
    versions, dim = np.empty(x.shape), x.shape[1]
    for j in range(len(x)):
        total, row, version = sums[y[j]], x[j], versions[j]
        total[dim] += 1
        factor = 1 / total[dim] if average else 1.0
        for i in range(dim):
            total[i] += row[i]
            version[i] = total[i] * factor
    return versions


@compiled
def _take_versions(scores: NDArray[Any], later: NDArray[Any], y: Codes, visible: Codes) -> None:
    for r in range(len(scores)):
        for j in range(visible[r]):
            scores[r, np.uint64(y[j])] = later[r, j]


def score_versions(
    scores: NDArray[Any], queries: AnyRows, versions: AnyRows, y: Codes, visible: Codes
) -> None:
    """Put into scores (n, C) each query's products with the versions (m, d) that it may see."""
    for first in range(0, len(queries), _STRIPE):  # Early queries need only early versions.
        stripe = slice(first, first + _STRIPE)
        seen = visible[stripe]
        _take_versions(scores[stripe], queries[stripe] @ versions[: seen[-1]].T, y, seen)


@compiled
def keep_versions(weights: NDArray[Any], versions: NDArray[Any], y: Codes) -> None:
    """Put into weights (C, d) each class's last version."""
    kept = np.zeros(len(weights), np.bool_)
    for j in range(len(y) - 1, -1, -1):
        if not kept[y[j]]:
            kept[y[j]], own, version = True, weights[y[j]], versions[j]
            for i in range(len(version)):
                own[i] = version[i]


@compiled
def classes_with(classes: int, y: Codes) -> int:
    """How many classes there are once y is met. For a few rows numpy's max is far slower."""
    for label in y:
        classes = max(classes, label + 1)
    return classes


class ClassSums(ArrayState):
    """The sum of each class's rows in float64, and their number."""

    def __init__(self) -> None:
        self._classes = 0
        self._sums = np.zeros((0, 0))

    def _meet(self, y: Codes, dim: int) -> None:
        self._classes = classes_with(self._classes, y)
        self._sums = with_room(self._sums, self._classes, dim + 1)

    def add(self, x: AnyRows, y: Codes, *, average: bool) -> NDArray[np.float64]:
        """(m, d): each row's class sum or mean, that row included."""
        self._meet(y, x.shape[1])
        return _add_rows(self._sums, x, y, average)

    def means(self) -> NDArray[np.float64]:
        sums = self._sums[: self._classes]
        return np.asarray(sums[:, :-1] / sums[:, -1:])

    def means_before(self, y: Codes, dim: int) -> NDArray[np.float64]:
        """(m, d): the means of the classes y as they are now; zero for a class with no rows."""
        self._meet(y, dim)
        sums = self._sums[y]
        return np.asarray(sums[:, :-1] / np.maximum(sums[:, -1:], 1))


def in_steps(queries: AnyRows, classes: int) -> Iterator[AnyRows]:
    """The queries, few enough at a time that their scores take little memory."""
    step = _SCORES_AT_ONCE // classes + 1
    return (queries[first : first + step] for first in range(0, len(queries), step))


def last_of_each(y: Codes) -> Codes:
    """The position of each class's last row. With no query between them, only those matter."""
    return len(y) - 1 - np.unique(y[::-1], return_index=True)[1]


class InBlocks(ArrayState, ABC):
    """`learn`, for a head that has `learn_between`."""

    block_rows = 256

    @abstractmethod
    def learn_between(self, x: Rows, y: Codes, queries: Rows, visible: Codes) -> Codes: ...

    def learn(self, x: Rows, y: Codes) -> None:
        for first in range(0, len(x), self.block_rows):
            block = slice(first, first + self.block_rows)
            self.learn_between(x[block], y[block], x[:0], y[:0])
