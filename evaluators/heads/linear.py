"""A linear classifier that takes gradient steps, and its losses: what `sgd` and `er` share.

It works in float32 until it learns a row so long that a step would swamp the scores' last digits,
and from then on in float64. The kernels are for float32 alone.
"""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from evaluators.heads.interface import Codes, Grid, Rows, Table
from evaluators.heads.moments import admit, admit_each, centre
from evaluators.heads.prototypes import Doubles
from evaluators.heads.row_steps import LEAST_EXPONENT, Descent, peak, step_through
from evaluators.heads.state import ArrayState, with_room
from stream import InputError
from stream.kernels.scalars import larger, smaller
from stream.runtime.compiler import compiled_loosely

Scores = NDArray[Any]  # Of the weights' type.
Rate = float | Literal["auto"]
_LARGEST_STEP = 1e5  # In a score. float32 would be out by a hundredth.
_LEAST_RATE = 1e-10  # A lower one counts as this, so that no long row stays in float32.
_FEW_ROWS, _FASTEST_PACE = 16, 1e3  # In float32, under lr=auto.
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
    """weights = keep * weights - size * gradient' x in one pass, which for few rows beats BLAS.

    `biases` has no rows where the model has none.
    """
    whole, gradient = len(x) // 4 * 4, gradient * size
    for c in range(len(weights)):
        row, kept = weights[c], keep
        for r in range(len(x) if len(biases) else 0):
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


def paces(rate: Rate, values: list[float]) -> Grid:
    """A rate that the user gave is not tuned."""
    return {"pace": values} if rate == "auto" else {}


class Linear(ArrayState):
    """Scores x W' + b, over the classes met so far. A new class starts at zero.

    Methods take rows as `meet` or `seen` gave them, which here is as they come.
    """

    biased = True

    def __init__(self, rate: float, decay: float) -> None:
        self._rate, self._decay, self._damping = rate, decay, 1.0
        self._timing(1)
        self._classes, self._precise = 0, False
        self._limit = _LARGEST_STEP / max(self._rate, _LEAST_RATE) - 1  # On a squared length.
        self.predicted: tuple[Rows, Scores] | None = None
        self._weights: NDArray[Any] = np.zeros((0, 0), np.float32)
        self._biases: NDArray[Any] = np.zeros((0, 1), np.float32)

    @property
    def state_bytes(self) -> int:
        return self._weights[: self._classes].nbytes + self._biases[: self._classes].nbytes

    def _rate_on(self, rows: int) -> float:
        return self._rate

    def _timing(self, rows: int) -> tuple[float, float]:
        """The rate of a step on so many rows, and the share of the weights that it keeps."""
        rate = self._rate_on(rows)
        if rate <= 0 or rate * self._decay >= 1:
            raise InputError(
                f"The rate must be above 0, and times weight_decay below 1. It is {rate:g}. "
                "Change lr, pace or weight_decay."
            )
        return rate, 1 - rate * self._decay

    def _make_room(self, x: Rows, y: Codes) -> None:
        short, last = _survey(x, y, self._limit)
        if short < len(x) and not self._precise:
            self._weights, self._biases = self._weights.astype(float), self._biases.astype(float)
            self._precise, self.predicted = True, None
        if last >= self._classes:
            self._classes = last + 1
            self._weights = with_room(self._weights, self._classes, x.shape[1])
            self._biases = with_room(self._biases, self._classes, 1)

    def meet(self, x: Rows, y: Codes) -> Rows:
        """Make ready for a step on these incoming rows, and return them as they are seen."""
        self._make_room(x, y)
        return x

    def seen(self, x: Rows) -> Rows:
        return x

    def _meet_each(self, x: Rows, queries: Rows, visible: Codes) -> tuple[Rows, Rows, Doubles]:
        """The rows and the queries as each is seen in its turn, and each row's damping."""
        return x, queries, np.ones(len(x))

    def rows_in_float32(self, x: Rows, y: Codes) -> int:
        """How many of these rows it would learn before it turned to float64."""
        return 0 if self._precise else _survey(x, y, self._limit)[0]

    def step_on_each(
        self, x: Rows, y: Codes, queries: Rows, visible: Codes, scores: Table, *, hinge: bool
    ) -> Codes:
        """As `learn_between`, on rows as they come, which must keep it in float32."""
        opening, self.predicted = self._classes, None
        self._make_room(x, y)
        (rate, keep), (x, queries, dampings) = self._timing(1), self._meet_each(x, queries, visible)
        weights, biases = self._weights[: self._classes], self._biases.reshape(-1)[: self._classes]
        rates = (rate * dampings).astype(np.float32)
        model = Descent(weights, biases, self.biased, opening, rates, keep, hinge)
        return step_through(model, x, y, queries, visible, scores)

    def scores(self, x: Rows) -> Scores:
        if len(x) <= _FEW_ROWS // 4 and not self._precise:
            return _few_scores(x, self._weights[: self._classes], self._biases)
        with np.errstate(over="ignore", invalid="ignore"):
            scores: Scores = x @ self._weights[: self._classes].T
        if self.biased:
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
        rate, kept = self._timing(rows := sum(len(x) for x, _ in parts))
        self.predicted, keep, size = None, number(kept), number(rate * self._damping / rows)
        biases = self._biases[: self._classes if self.biased else 0]
        for x, gradient in parts:
            if len(x) <= _FEW_ROWS and not self._precise:
                _descend(weights, biases, keep, size, gradient, x)
            else:
                if len(biases):
                    biases[:, 0] -= np.full(len(x), size) @ gradient
                if keep < 1:
                    weights *= keep
                weights -= gradient.T @ (size * x)
            keep = number(1)

    def scores_after(self, probes: Rows, scores: Scores, x: Rows, gradient: Scores) -> Scores:
        """What the `scores` of `probes` would become after a step, without taking it."""
        biases, (rate, keep) = self._biases[: self._classes, 0], self._timing(len(x))
        products = probes @ x.T.astype(scores.dtype) + self.biased
        change = products * (rate * self._damping / len(x)) @ gradient
        return np.asarray((scores - biases) * keep + biases - change)


class _Centred(Linear):
    """Under lr=auto. x is a row as `moments` shows it, and n rows step at the rate 2 n^0.75."""

    biased = False

    def __init__(self, pace: float, decay: float) -> None:
        super().__init__(2.0 * pace, decay)
        self._limit = np.inf if pace < _FASTEST_PACE else -1.0
        self._moments, self._after = np.zeros(0), np.zeros(0)

    @property
    def state_bytes(self) -> int:
        return self._weights[: self._classes].nbytes + self._moments.nbytes

    def _rate_on(self, rows: int) -> float:
        return float(self._rate * rows**0.75)

    def _make_room(self, x: Rows, y: Codes) -> None:
        if not self._classes:
            self._moments, self._after = np.zeros(x.shape[1] + 2), np.zeros(x.shape[1] + 2)
        super()._make_room(x, y)

    def meet(self, x: Rows, y: Codes) -> Rows:
        self._make_room(x, y)
        self._damping = admit(x, self._moments, self._after, seen := np.empty_like(x))
        return seen

    def seen(self, x: Rows) -> Rows:
        centre(x, self._moments, seen := np.empty_like(x))
        return seen

    def _meet_each(self, x: Rows, queries: Rows, visible: Codes) -> tuple[Rows, Rows, Doubles]:
        return admit_each(x, queries, visible, self._moments)

    def step(self, *parts: tuple[Rows, Scores]) -> None:
        super().step(*parts)
        self._moments, self._after = self._after, self._moments


def linear_model(rate: Rate, pace: float, decay: float) -> Linear:
    """`pace` multiplies either kind of rate."""
    return _Centred(pace, decay) if rate == "auto" else Linear(pace * rate, decay)
