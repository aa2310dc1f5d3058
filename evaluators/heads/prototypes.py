"""What `ncm`, `slda` and `ridge` share: one weight vector a class, which only its own rows change.

That makes them exact at batch 1, a block at a time. Row j of a block gives its class a new version
of its weights. A query is scored against the block's opening weights and against all versions, and
for each class it takes the last version that it may see.
"""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluators.heads.interface import Codes, Rows
from evaluators.heads.state import ArrayState, with_room
from stream.runtime.compiler import compiled

_SCORES_AT_ONCE = 2**22


@compiled
def _add_rows(sums: NDArray[np.float64], x: Rows, y: Codes, average: bool) -> NDArray[np.float64]:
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


class Prototypes(ArrayState):
    """Class sums in float64, and the weights that a head makes of them."""

    def __init__(self, dtype: type) -> None:
        self._classes = 0
        self._sums = np.zeros((0, 0))
        self._weights: NDArray[Any] = np.zeros((0, 0), dtype)

    def add(self, x: Rows, y: Codes, *, average: bool) -> NDArray[np.float64]:
        """(m, d): each row's class sum or mean, that row included."""
        self._sums = with_room(self._sums, int(y.max()) + 1, x.shape[1] + 1)
        return _add_rows(self._sums, x, y, average)

    def means(self) -> NDArray[np.float64]:
        sums = self._sums[: self._classes]
        return np.asarray(sums[:, :-1] / sums[:, -1:])

    def means_before(self, y: Codes, dim: int) -> NDArray[np.float64]:
        """(m, d): the means of the classes y as they are now; zero for a class with no rows."""
        self._sums = with_room(self._sums, int(y.max()) + 1, dim + 1)
        sums = self._sums[y]
        return np.asarray(sums[:, :-1] / np.maximum(sums[:, -1:], 1))

    def set_weights(self, weights: NDArray[Any]) -> None:
        self._weights[: self._classes] = weights

    def best(self, queries: NDArray[Any]) -> Codes:
        weights, step = self._weights[: self._classes], _SCORES_AT_ONCE // self._classes + 1
        parts = (queries[first : first + step] for first in range(0, len(queries), step))
        return np.concatenate([(part @ weights.T).argmax(axis=1) for part in parts])

    def advance(
        self, versions: NDArray[Any], y: Codes, queries: NDArray[Any], visible: Codes
    ) -> Codes:
        """The best class for each query, which sees `visible` versions; then keep the last ones."""
        opening, self._classes = self._classes, max(self._classes, int(y.max()) + 1)
        self._weights = with_room(self._weights, self._classes, versions.shape[1])
        if not len(queries):
            _keep_versions(self._weights, versions, y)
            return visible
        scores = queries @ self._weights[: self._classes].T
        scores[:, opening:] = -np.inf
        _take_versions(scores, queries @ versions.T, y, visible)
        _keep_versions(self._weights, versions, y)
        return np.asarray(scores.argmax(axis=1))


@compiled
def _keep_versions(weights: NDArray[Any], versions: NDArray[Any], y: Codes) -> None:
    for j in range(len(y)):
        kept, version = weights[y[j]], versions[j]
        for i in range(len(version)):
            kept[i] = version[i]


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


@compiled
def offset_rows(x: Rows, origin: NDArray[np.float64]) -> Rows:
    """(n, d) -> (n, d + 1): x - origin, then a 1 for the bias.

    With the origin inside the data, float32 products of a narrow cone of rows stay accurate.
    """
    out = np.empty((len(x), len(origin) + 1), np.float32)
    for r in range(len(x)):
        row, moved = x[r], out[r]
        for i in range(len(origin)):
            moved[i] = row[i] - origin[i]
        moved[len(origin)] = 1
    return out
