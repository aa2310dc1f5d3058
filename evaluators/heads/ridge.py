"""Ridge regression onto one-hot targets, by exact recursive least squares, in float64.

With P = (X'X + penalty I)^-1, a query q scores class c as (q P) . sum_c, the sum of the class's
rows. So only P needs the recursion. For a block X, with L L' = I + X P X' and K = L^-1 X P, the
first m rows turn P into P - K[:m]' K[:m].
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from evaluators.heads.interface import Codes, Rows
from evaluators.heads.prototypes import InBlocks, Prototypes
from stream import InputError
from stream.runtime.compiler import compiled_loosely


@compiled_loosely
def _inverse_factor(gram: NDArray[np.float64]) -> NDArray[np.float64]:
    """L^-1 for L L' = I + gram. Row j depends on the first j + 1 rows and columns alone."""
    m = len(gram)
    inverse, solved = np.zeros((m, m)), np.empty(m)
    for j in range(m):
        column, row, pivot = gram[j], inverse[j], 1 + gram[j, j]
        for i in range(j):  # Row j of L is L^-1 times column j.
            earlier, total = inverse[i], 0.0
            for c in range(i + 1):
                total += earlier[c] * column[c]
            solved[i] = total
            pivot -= total * total
        scale = 1 / np.sqrt(pivot) if pivot > 0.5 else np.nan  # At least 1, but for rounding.
        for i in range(j):
            earlier, factor = inverse[i], solved[i] * scale
            for c in range(i + 1):
                row[c] -= factor * earlier[c]
        row[j] = scale
    return inverse


@compiled_loosely
def _hide_later(weights: NDArray[np.float64], visible: Codes) -> None:
    for r in range(len(weights)):
        weights[r, visible[r] :] = 0


@dataclass
class Ridge(InBlocks):
    """Least squares onto one-hot targets, with an L2 `penalty` and no intercept."""

    penalty: float = 1.0

    block_rows = 128

    def __post_init__(self) -> None:
        if self.penalty <= 0:
            raise InputError(f"penalty must be above 0, not {self.penalty}.")
        self._prototypes, self._inverse = Prototypes(np.float64), np.zeros(0)

    def learn_between(self, x: Rows, y: Codes, queries: Rows, visible: Codes) -> Codes:
        if not len(self._inverse):
            self._inverse = np.eye(x.shape[1]) / self.penalty
        both = np.concatenate([x, queries], dtype=np.float64)
        xp, qp = np.split(both @ self._inverse, [len(x)])
        factor = _inverse_factor(xp @ both[: len(x)].T)
        if np.isnan(factor[-1, -1]):
            raise InputError(
                "The features are too large beside the penalty for float64. "
                "Raise the penalty, or pass --scale online."
            )
        gains = factor @ xp
        weights = both[len(x) :] @ gains.T
        _hide_later(weights, visible)
        qp -= weights @ gains
        self._inverse -= gains.T @ gains
        return self._prototypes.advance(self._prototypes.add(x, y, average=False), y, qp, visible)

    def predict(self, x: Rows) -> Codes:
        return self._prototypes.best(x @ self._inverse)
