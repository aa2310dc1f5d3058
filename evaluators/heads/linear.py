"""A linear classifier that takes gradient steps, and its losses: what `sgd` and `er` share.

It works in float32 until it learns a row so long that a step would swamp the scores' last digits,
and from then on in float64. The kernels are for float32 alone.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluators.heads.interface import Codes, Rows
from evaluators.heads.row_steps import LEAST_EXPONENT, Descent, peak
from evaluators.heads.state import ArrayState, with_room
from stream import InputError
from stream.kernels.scalars import larger, smaller
from stream.runtime.compiler import compiled_loosely

Scores = NDArray[Any]  # Of the weights' type.
_LARGEST_STEP = 1e5  # In a score. float32 would be out by a hundredth.
_LEAST_RATE = 1e-10  # A lower one counts as this, so that no long row stays in float32.
_FEW_ROWS = 16
MANY_ROWS = 32  # From here on, a product's time follows its rows and not its weights.


@compiled_loosely
def _survey(x: Rows, y: Codes, limit: float) -> tuple[int, int]:
    """How many rows come before one whose squared length passes `limit`; and the greatest class."""
    short, last = len(x), 0
    for r in range(len(x)):
        row, squared = x[r], np.float32(0)
        for i in range(len(row)):
            squared += row[i] * row[i]
        short, last = smaller(short, r if squared > limit else len(x)), larger(last, y[r])
    return short, last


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
def _lower(scores: Scores) -> None:
    """Take each row's peak from it, so that the exponentials cannot overflow."""
    for r in range(len(scores)):
        row = scores[r]
        top = peak(row)
        for c in range(len(row)):
            row[c] = larger(row[c] - top, np.float32(LEAST_EXPONENT))


def softmax_gradient(scores: Scores, y: Codes) -> Scores:
    """The gradient of each row's cross-entropy by its scores (n, C), which it overwrites."""
    if scores.dtype == np.float64:
        np.exp(scores - scores.max(axis=1, keepdims=True), out=scores)
        scores /= scores.sum(axis=1, keepdims=True)
        scores[np.arange(len(y)), y] -= 1
        return scores
    _lower(scores)
    _normalise(np.exp(scores, out=scores), y)
    return scores


def cross_entropy(scores: Scores, y: Codes) -> Scores:
    lowered = scores - scores.max(axis=1, keepdims=True)
    return np.asarray(np.log(np.exp(lowered).sum(axis=1)) - lowered[np.arange(len(y)), y])


def hinge_gradient(scores: Scores, y: Codes) -> Scores:
    """The gradient of Crammer and Singer's max(0, 1 + the best other score - the true score)."""
    rows = np.arange(len(y))
    true, scores[rows, y] = scores[rows, y], -np.inf
    rivals = scores.argmax(axis=1)
    violated = scores[rows, rivals] + 1 > true
    scores[:] = 0
    scores[rows, rivals] = violated
    scores[rows, y] -= violated
    return scores


@compiled_loosely
def _descend(
    weights: Rows, biases: Rows, keep: np.float32, size: np.float32, gradient: Scores, x: Rows
) -> None:
    """weights = keep * weights - size * gradient' x in one pass, which for few rows beats BLAS."""
    whole, gradient = len(x) // 4 * 4, gradient * size
    for c in range(len(weights)):
        row, kept = weights[c], keep
        for r in range(len(x)):
            biases[c, 0] -= gradient[r, c]
        for r in range(0, whole, 4):
            g0, g1, g2, g3 = (
                gradient[r, c],
                gradient[r + 1, c],
                gradient[r + 2, c],
                gradient[r + 3, c],
            )
            for i in range(len(row)):
                step = g0 * x[r, i] + g1 * x[r + 1, i] + g2 * x[r + 2, i] + g3 * x[r + 3, i]
                row[i] = kept * row[i] - step
            kept = np.float32(1)
        for r in range(whole, len(x)):
            slope = gradient[r, c]
            for i in range(len(row)):
                row[i] = kept * row[i] - slope * x[r, i]
            kept = np.float32(1)


@compiled_loosely
def _few_scores(x: Rows, weights: Rows, biases: Rows) -> Scores:
    """The scores of a few rows, on one core, where the last step left the weights in the cache."""
    scores = np.empty((len(x), len(weights)), np.float32)
    for c in range(len(weights)):
        for r in range(len(x)):
            total = np.float32(0)
            for i in range(x.shape[1]):
                total += weights[c, i] * x[r, i]
            scores[r, c] = total + biases[c, 0]
    return scores


class Linear(ArrayState):
    """Scores x W' + b, over the classes met so far. A new class starts at zero."""

    def __init__(self, rate: float, decay: float) -> None:
        if rate <= 0 or rate * decay >= 1:
            raise InputError("lr must be above 0, and lr times weight_decay below 1.")
        self._rate, self._keep = rate, 1 - rate * decay
        self._classes, self._precise = 0, False
        self._limit = _LARGEST_STEP / max(rate, _LEAST_RATE) - 1  # On a squared length in float32.
        self.predicted: tuple[Rows, Scores] | None = None
        self._weights: NDArray[Any] = np.zeros((0, 0), np.float32)
        self._biases: NDArray[Any] = np.zeros((0, 1), np.float32)

    def meet(self, x: Rows, y: Codes) -> None:
        """Make ready to learn these rows."""
        short, last = _survey(x, y, self._limit)
        if short < len(x) and not self._precise:
            self._weights, self._biases = self._weights.astype(float), self._biases.astype(float)
            self._precise, self.predicted = True, None
        if last >= self._classes:
            self._classes = last + 1
            self._weights = with_room(self._weights, self._classes, x.shape[1])
            self._biases = with_room(self._biases, self._classes, 1)

    def rows_in_float32(self, x: Rows, y: Codes) -> int:
        """How many of these rows it would learn before it turned to float64."""
        return 0 if self._precise else _survey(x, y, self._limit)[0]

    def descent(self, x: Rows, y: Codes, *, hinge: bool) -> Descent:
        """The model, made ready for a step on each of these rows, which keep it in float32."""
        opening, self.predicted = self._classes, None
        self.meet(x, y)
        weights, biases = self._weights[: self._classes], self._biases.reshape(-1)[: self._classes]
        return Descent(weights, biases, opening, self._rate, self._keep, hinge)

    def scores(self, x: Rows) -> Scores:
        if len(x) <= _FEW_ROWS // 4 and not self._precise:
            return _few_scores(x, self._weights[: self._classes], self._biases)
        with np.errstate(over="ignore", invalid="ignore"):
            scores: Scores = x @ self._weights[: self._classes].T
        scores += self._biases[: self._classes, 0]
        if self._precise and not np.isfinite(scores).all():
            raise InputError("The weights have overflowed. Lower lr, or pass --scale online.")
        return scores

    def incoming_scores(self, x: Rows) -> Scores:
        """The same bits as `scores`, and free if these rows were just predicted."""
        last, self.predicted = self.predicted, None
        if last and last[1].shape[1] == self._classes and np.array_equal(last[0], x):
            return last[1]
        return self.scores(x)

    def best(self, x: Rows) -> Codes:
        scores = self.scores(x)
        self.predicted = x, scores
        return np.asarray(scores.argmax(axis=1))

    def step(self, *parts: tuple[Rows, Scores]) -> None:
        """One step on the mean loss of all rows, given their gradients. Biases do not decay."""
        weights, number = self._weights[: self._classes], self._weights.dtype.type
        self.predicted, keep = None, number(self._keep)
        size = number(self._rate / sum(len(x) for x, _ in parts))
        for x, gradient in parts:
            if len(x) <= _FEW_ROWS and not self._precise:
                _descend(weights, self._biases, keep, size, gradient, x)
            else:
                self._biases[: self._classes, 0] -= np.full(len(x), size) @ gradient
                if keep < 1:
                    weights *= keep
                weights -= gradient.T @ (size * x)
            keep = number(1)

    def scores_after(self, probes: Rows, scores: Scores, x: Rows, gradient: Scores) -> Scores:
        """What the `scores` of `probes` would become after a step, without taking it."""
        biases = self._biases[: self._classes, 0]
        change = (probes @ x.T.astype(scores.dtype) + 1) * (self._rate / len(x)) @ gradient
        return np.asarray((scores - biases) * self._keep + biases - change)
