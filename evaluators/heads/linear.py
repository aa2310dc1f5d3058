"""A linear classifier that takes gradient steps, and its losses: what `sgd` and `er` share."""

import numpy as np
from numpy.typing import NDArray

from evaluators.heads.interface import Codes, Rows
from evaluators.heads.state import ArrayState, with_room
from stream import InputError
from stream.compiled import compiled_loosely

Scores = NDArray[np.float32]
_LEAST_EXPONENT = -60.0  # Any lower gives subnormal numbers, which CPUs multiply slowly.
_FEW_ROWS = 2


@compiled_loosely
def _normalise(exponentials: Scores, y: Codes) -> None:
    for r in range(len(y)):
        row, total = exponentials[r], np.float32(0)
        for c in range(len(row)):
            total += row[c]
        inverse = np.float32(1) / total
        for c in range(len(row)):
            row[c] *= inverse
        row[y[r]] -= 1


@compiled_loosely
def _lower(scores: Scores, peaks: Scores) -> None:
    for r in range(len(scores)):
        row, peak = scores[r], peaks[r]
        for c in range(len(row)):
            row[c] = max(row[c] - peak, np.float32(_LEAST_EXPONENT))


def softmax_gradient(scores: Scores, y: Codes) -> Scores:
    """Of each row's cross-entropy, with respect to its scores (n, C), which it overwrites."""
    _lower(scores, scores.max(axis=1))
    _normalise(np.exp(scores, out=scores), y)
    return scores


def cross_entropy(scores: Scores, y: Codes) -> Scores:
    lowered = scores - scores.max(axis=1, keepdims=True)
    return np.asarray(np.log(np.exp(lowered).sum(axis=1)) - lowered[np.arange(len(y)), y])


def hinge_gradient(scores: Scores, y: Codes) -> Scores:
    """Of Crammer and Singer's max(0, 1 + the best other score - the true score)."""
    rows = np.arange(len(y))
    true, scores[rows, y] = scores[rows, y], -np.inf
    rivals = scores.argmax(axis=1)
    violated = scores[rows, rivals] + 1 > true
    scores[:] = 0
    scores[rows, rivals] = violated
    scores[rows, y] -= violated
    return scores


@compiled_loosely
def _descend(weights: Rows, keep: np.float32, gradient: Scores, x: Rows) -> None:
    """weights = keep * weights - gradient' x, in one pass: for a row or two this beats BLAS."""
    for c in range(len(weights)):
        row = weights[c]
        for r in range(len(x)):
            kept, slope, source = keep if r == 0 else np.float32(1), gradient[r, c], x[r]
            for i in range(len(row)):
                row[i] = kept * row[i] - slope * source[i]


class Linear(ArrayState):
    """Scores x W' + b, over the classes met so far. A new class starts at zero."""

    def __init__(self, rate: float, decay: float) -> None:
        if rate <= 0 or rate * decay >= 1:
            raise InputError("lr must be above 0, and lr times weight_decay below 1.")
        self._rate, self._keep = rate, 1 - rate * decay
        self._classes = 0
        self._weights, self._biases = np.zeros((0, 0), np.float32), np.zeros((0, 1), np.float32)

    def meet(self, x: Rows, y: Codes) -> None:
        self._classes = max(self._classes, int(y.max()) + 1)
        self._weights = with_room(self._weights, self._classes, x.shape[1])
        self._biases = with_room(self._biases, self._classes, 1)

    def scores(self, x: Rows) -> Scores:
        with np.errstate(over="ignore", invalid="ignore"):  # `best` says so.
            scores = x @ self._weights[: self._classes].T
        scores += self._biases[: self._classes, 0]
        return scores

    def best(self, x: Rows) -> Codes:
        scores = self.scores(x)
        best = scores.argmax(axis=1)
        if not np.isfinite(scores[0, best[0]]):
            raise InputError("The weights have overflowed. Lower lr, or pass --scale online.")
        return np.asarray(best)

    def step(self, x: Rows, gradient: Scores) -> None:
        """One step on the mean of the rows' losses. Biases do not decay."""
        weights, size = self._weights[: self._classes], np.float32(self._rate / len(x))
        self._biases[: self._classes, 0] -= size * gradient.sum(axis=0)
        if len(x) <= _FEW_ROWS:
            _descend(weights, np.float32(self._keep), gradient, size * x)
            return
        if self._keep < 1:
            weights *= self._keep
        weights -= gradient.T @ (size * x)

    def scores_after(self, probes: Rows, scores: Scores, x: Rows, gradient: Scores) -> Scores:
        """What the `scores` of `probes` would become after a step, without taking it."""
        biases = self._biases[: self._classes, 0]
        change = (probes @ x.T + 1) * np.float32(self._rate / len(x)) @ gradient
        return np.asarray((scores - biases) * self._keep + biases - change)
