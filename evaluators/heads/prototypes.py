"""What `ncm`, `slda` and `ridge` share: one weight vector a class, which only its own rows change.

That makes them exact at batch 1, a block at a time. Row j of a block gives its class a new version
of its weights. A query is scored against the block's opening weights and against all versions, and
for each class it takes the last version that it may see. Rows with no query among them are only
added up, which makes these heads mergeable.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluators.heads.interface import Codes, Table
from evaluators.heads.state import ArrayState, with_room
from stream.kernels.scalars import larger
from stream.runtime.compiler import compiled_in_place

AnyRows = NDArray[Any]  # float32, or float64 from a lift.
Doubles = NDArray[np.float64]
_NOTHING = np.zeros((0, 0))
_SCORES_AT_ONCE = 2**22
_STRIPE = 64


@compiled_in_place
def _add_rows(
    sums: Doubles, x: AnyRows, y: Codes, average: bool, versions: Doubles, deviations: Doubles
) -> None:
    """Add x (m, d) to the classes' sums (C, d + 1), whose last column counts rows.

    `versions` gets the sum or mean of row j's class just after row j. `deviations` gets the row
    less that mean just before, times the factor in its own first column. Either may have no rows.
    """
    dim = x.shape[1]
    for j in range(len(x)):
        total, row = sums[y[j]], x[j]
        if len(deviations):
            deviation, factor, share = deviations[j], deviations[j, 0], 1 / larger(total[dim], 1.0)
            for i in range(dim):
                deviation[i] = (row[i] - total[i] * share) * factor
        total[dim] += 1
        for i in range(dim):
            total[i] += row[i]
        if len(versions):
            version, share = versions[j], 1 / total[dim] if average else 1.0
            for i in range(dim):
                version[i] = total[i] * share


@compiled_in_place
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


@compiled_in_place
def classes_with(classes: int, y: Codes) -> int:
    """How many classes there are once y is met. For a few rows numpy's max is far slower."""
    for label in y:
        classes = larger(classes, label + 1)
    return classes


class ClassSums(ArrayState):
    """The sum of each class's rows in float64, and their number."""

    def __init__(self) -> None:
        self._classes = 0
        self._sums = np.zeros((0, 0))

    def add(
        self,
        x: AnyRows,
        y: Codes,
        *,
        versions: Doubles = _NOTHING,
        average: bool = True,
        deviations: Doubles = _NOTHING,
    ) -> None:
        """Add rows (m, d), and fill in those of `_add_rows`' two tables (m, d) that are given."""
        self._classes = classes_with(self._classes, y)
        self._sums = with_room(self._sums, self._classes, x.shape[1] + 1)
        _add_rows(self._sums, x, y, average, versions, deviations)

    @property
    def state_bytes(self) -> int:
        return self._sums[: self._classes].nbytes

    def totals(self) -> Doubles:
        """(C, d), as a view."""
        return self._sums[: self._classes, :-1]

    def counts(self) -> Doubles:
        return self._sums[: self._classes, -1]

    def means(self, classes: Codes | slice = slice(None)) -> Doubles:
        """The same bits as the classes' last versions."""
        sums = self._sums[: self._classes][classes]
        return np.asarray(sums[:, :-1] * (1 / sums[:, -1:]))


def in_steps(queries: AnyRows, classes: int) -> Iterator[AnyRows]:
    """The queries, few enough at a time that their scores take little memory."""
    step = _SCORES_AT_ONCE // classes + 1
    return (queries[first : first + step] for first in range(0, len(queries), step))


def part(scores: Table, queries: slice) -> Table:
    return None if scores is None else scores[queries]


def times(size: float, *values: float) -> list[float]:
    """A grid's values for unit rows, moved to rows of another size, in few digits."""
    return [float(f"{size * value:.3g}") for value in values]


def classes_in(y: Codes) -> Codes:
    return np.flatnonzero(np.bincount(y))


class InBlocks(ArrayState):
    """A `BlockLearner` whose `learn` takes any number of rows at once."""

    block_rows = 256
    mergeable = True
