"""Streaming linear discriminant analysis, of Hayes and Kanan."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from evaluators.heads.interface import Codes
from evaluators.heads.prototypes import AnyRows, ClassSums, InBlocks, last_of_each
from evaluators.heads.screen import Screen, Weights
from stream import InputError

_MOST_INFLATION = 1e12  # Of a column's variance by the others. Beyond it, rounding decides scores.


def _inverse(covariance: NDArray[np.float64]) -> NDArray[np.float64]:
    """Through the correlations, so that columns may be of any sizes. It overwrites its argument."""
    scales = np.diag(covariance) ** -0.5
    covariance *= scales
    covariance *= scales[:, None]
    with suppress(np.linalg.LinAlgError):
        inverse = np.asarray(np.linalg.inv(covariance), np.float64)
        if ((np.diag(inverse) > 0.5) & (np.diag(inverse) < _MOST_INFLATION)).all():
            inverse *= scales
            inverse *= scales[:, None]
            return inverse
    raise InputError(
        "The covariance is too near singular for float64: columns repeat one another, or a few "
        "rows are far larger than the rest. Raise the shrinkage, or pass --scale online."
    )


@dataclass
class Slda(InBlocks):
    """Class means under one shared, shrunken covariance.

    Means are always current. The covariance is inverted anew after every `refresh` learned rows,
    and counts as the identity until the first time.
    """

    shrinkage: float = 1e-4
    refresh: int = 1000

    def __post_init__(self) -> None:
        if not 0 < self.shrinkage <= 1:
            raise InputError(f"shrinkage must be above 0 and at most 1, not {self.shrinkage}.")
        self._sums, self._screen = ClassSums(), Screen()
        self._scatter = self._precision = np.zeros((0, 0))
        self._rows = 0
        self._unseen = 0  # Rows of the latest block that came after its last query.

    def _weights(self, means: NDArray[np.float64]) -> Weights:
        """x.P.mean - mean.P.mean / 2. While P is the identity, the distance ranks alike."""
        if not len(self._precision):
            return Weights(means)
        vectors = means @ self._precision
        return Weights(vectors, np.einsum("ij,ij->i", vectors, means) / -2)

    def _absorb(self, x: AnyRows, y: Codes) -> NDArray[np.float64]:
        """Update the means and the scatter, t times the covariance. Returns the means' versions."""
        before = self._sums.means_before(y, x.shape[1])
        after = self._sums.add(x, y, average=True)
        order = np.argsort(y, kind="stable")
        repeats = y[order[1:]] == y[order[:-1]]
        before[order[1:][repeats]] = after[order[:-1][repeats]]
        t = self._rows + np.arange(len(x))
        deltas = (x - before) * np.sqrt(t / (t + 1))[:, None]
        self._scatter += deltas.T @ deltas
        self._rows += len(x)
        return after

    def _invert(self) -> None:
        shrunken = self._scatter * ((1 - self.shrinkage) / self._rows)
        shrunken[np.diag_indices_from(shrunken)] += self.shrinkage
        self._precision, means = _inverse(shrunken), self._sums.means()
        self._screen.replace(self._weights(means), means)

    def learn_between(self, x: AnyRows, y: Codes, queries: AnyRows, visible: Codes) -> Codes:
        if not self._rows:
            self._scatter = np.zeros((x.shape[1], x.shape[1]))
        self._unseen = len(x) - int(visible[-1]) if len(visible) else 0
        found, first = np.empty_like(visible), 0
        while first < len(x):
            last = min(len(x), first + self.refresh - self._rows % self.refresh)
            due = (self._rows + last - first) % self.refresh == 0
            now = slice(*np.searchsorted(visible, [first, last if due else last + 1]))
            rows, classes = x[first:last], y[first:last]
            means = self._absorb(rows, classes)
            if now.start == now.stop:
                needed = last_of_each(classes)
                means, classes = means[needed], classes[needed]
            versions, seen = self._weights(means), visible[now] - first
            found[now] = self._screen.advance(versions, rows, classes, queries[now], seen)
            if due:
                self._invert()
            first = last
        if now.stop < len(queries):  # These come just after an inversion.
            found[now.stop :] = self._screen.best(queries[now.stop :])
        return found

    def predict(self, x: AnyRows) -> Codes:
        return self._screen.best(x)

    def idle_options(self) -> dict[str, str]:
        """The options that have had no effect on the stream's predictions, each with the reason."""
        if self._rows - self._unseen >= self.refresh:
            return {}
        return {"shrinkage": f"the covariance is first inverted after {self.refresh:,} rows"}
