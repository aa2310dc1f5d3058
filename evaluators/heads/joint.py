"""The yardstick of a table: a linear probe that is fitted offline, on all rows at once."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from evaluators.heads.interface import Codes, Grid, Past, Rows
from evaluators.heads.linear import Scores, cross_entropy, softmax_gradient
from evaluators.heads.moments import admit, centre
from evaluators.heads.prototypes import Doubles, classes_with
from evaluators.heads.state import ArrayState
from stream import InputError

_ROWS_AT_ONCE, _VALUES_KEPT = 2048, 2**28
_MOST_STEPS, _HISTORY, _HALVINGS = 1000, 10, 12
_TOLERANCE = 1e-5  # Of the mean loss, for what a further step would gain.


def _dot(ours: Doubles, theirs: Doubles) -> float:
    """Not by BLAS, whose sum depends on its threads. That also rules out scipy's L-BFGS."""
    return float(np.einsum("ij,ij", ours, theirs))


def _minimised(
    objective: Callable[[Doubles], tuple[float, Doubles]], at: Doubles, inverse: Doubles
) -> Doubles:
    """By L-BFGS from `at` (C, d). `inverse` (d, d) is a guess at each row's inverse curvature."""
    (loss, gradient), scale = objective(at), 1.0
    pairs: list[
        tuple[Doubles, Doubles, float]
    ] = []  # A move, the gradient's change, their product.
    for _ in range(_MOST_STEPS):
        move, shares = -gradient, []
        for moved, change, product in reversed(pairs):
            shares.append(_dot(moved, move) / product)
            move -= shares[-1] * change
        move = scale * move @ inverse
        for moved, change, product in pairs:
            move += (shares.pop() - _dot(change, move) / product) * moved
        if -_dot(move, gradient) < _TOLERANCE:
            break
        for _ in range(_HALVINGS):
            lower, slope = objective(at + move)
            if lower <= loss + 1e-4 * _dot(move, gradient):
                break
            move /= 2
        else:  # Rounding now hides any gain.
            break
        if (product := _dot(move, change := slope - gradient)) > 0:
            pairs = [*pairs[1 - _HISTORY :], (move, change, product)]
            scale = product / _dot(change @ inverse, change)
        at, loss, gradient = at + move, lower, slope
    return at


@dataclass
class Joint(ArrayState):
    """Logistic regression, fitted offline on all of `train`, and scored on `test` alone.

    It minimises the summed cross-entropy plus `penalty` |W|^2 / 2. Rows are centred, divided by
    their root-mean-square distance from the mean, and given a last column of ones.
    """

    penalty: float = 0.1

    offline = mergeable = True

    def __post_init__(self) -> None:
        if self.penalty <= 0:
            raise InputError(f"penalty must be above 0, not {self.penalty}.")
        self._classes, self._moments = 0, np.zeros(0)
        self._weights = np.zeros((0, 0), np.float32)

    def grid(self, size: float) -> Grid:
        return {"penalty": [0.1, 0.003, 0.01, 0.03, 0.3, 1.0, 3.0]}

    def use_past(self, past: Past, capacity: int | None) -> None:
        self._past = past

    @property
    def state_bytes(self) -> int:
        return self._weights.nbytes + self._moments.nbytes

    def learn(self, x: Rows, y: Codes) -> None:
        before = self._moments if len(self._moments) else np.zeros(x.shape[1] + 2)
        self._classes, self._moments = classes_with(self._classes, y), before.copy()
        admit(x, before, self._moments, np.empty_like(x))

    def _seen(self, x: Rows) -> Rows:
        centre(x, self._moments, seen := np.empty_like(x))
        return np.hstack([seen, np.ones((len(x), 1), np.float32)])

    def settle(self) -> None:
        """Rows that do not fit in a gigabyte are read again for each step."""
        rows, width = int(self._moments[-2]), len(self._moments) - 1
        firsts = range(0, rows, _ROWS_AT_ONCE)

        @lru_cache(len(firsts) if rows * width <= _VALUES_KEPT else 0)
        def part(first: int) -> tuple[Rows, Codes]:
            x, y = self._past(np.arange(first, min(first + _ROWS_AT_ONCE, rows)))
            return self._seen(x), y

        def objective(weights: Doubles) -> tuple[float, Doubles]:
            loss, gradient = self.penalty * _dot(weights, weights) / 2, self.penalty * weights
            singles = weights.astype(np.float32)
            for x, y in map(part, firsts):
                scores = x @ singles.T
                loss += cross_entropy(scores, y).sum(dtype=np.float64)
                gradient += softmax_gradient(scores, y).T @ x
            return loss / rows, gradient / rows

        curvature = self.penalty * np.eye(width)
        for x, _ in map(part, firsts):  # As if the classes shared an error rate of a fifth.
            curvature += (doubles := x.astype(np.float64)).T @ doubles * (0.2 / self._classes)
        inverse = np.linalg.inv(curvature / rows).astype(np.float32).astype(np.float64)
        start = np.zeros((self._classes, width))
        self._weights = _minimised(objective, start, inverse).astype(np.float32)

    def scores(self, x: Rows) -> Scores:
        return self._seen(x) @ self._weights.T

    def predict(self, x: Rows) -> Codes:
        return np.asarray(self.scores(x).argmax(axis=1))
