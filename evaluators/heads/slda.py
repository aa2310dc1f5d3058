"""Streaming linear discriminant analysis, of Hayes and Kanan."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluators.heads.interface import Codes, Rows
from evaluators.heads.prototypes import InBlocks, Prototypes, last_of_each, offset_rows
from stream import InputError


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
        self._prototypes, self._rows = Prototypes(np.float32), 0
        empty: NDArray[Any] = np.zeros(0)
        self._origin = self._scatter = self._precision = empty

    def _weights(self, means: NDArray[np.float64]) -> Rows:
        """x.P.mean - mean.P.mean / 2, with both measured from the origin, which no rank notices."""
        means = means - self._origin
        weights = means @ self._precision
        biases = np.einsum("ij,ij->i", weights, means) / -2
        return np.concatenate([weights, biases[:, None]], axis=1, dtype=np.float32)

    def _absorb(self, x: Rows, y: Codes) -> NDArray[np.float64]:
        """Update the means and the scatter, t times the covariance. Returns the means' versions."""
        before = self._prototypes.means_before(y, x.shape[1])
        after = self._prototypes.add(x, y, average=True)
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
        self._precision = np.linalg.inv(shrunken)
        self._prototypes.set_weights(self._weights(self._prototypes.means()))

    def learn_between(self, x: Rows, y: Codes, queries: Rows, visible: Codes) -> Codes:
        if not self._rows:
            self._origin, self._precision = x[0].astype(np.float64), np.eye(x.shape[1])
            self._scatter = np.zeros_like(self._precision)
        moved, found, first = offset_rows(queries, self._origin), np.empty_like(visible), 0
        while first < len(x):
            last = min(len(x), first + self.refresh - self._rows % self.refresh)
            due = (self._rows + last - first) % self.refresh == 0
            now = slice(*np.searchsorted(visible, [first, last if due else last + 1]))
            means, classes = self._absorb(x[first:last], y[first:last]), y[first:last]
            if now.start == now.stop:
                needed = last_of_each(classes)
                means, classes = means[needed], classes[needed]
            versions, seen = self._weights(means), visible[now] - first
            found[now] = self._prototypes.advance(versions, classes, moved[now], seen)
            if due:
                self._invert()
            first = last
        if now.stop < len(queries):  # These come just after an inversion.
            found[now.stop :] = self._prototypes.best(moved[now.stop :])
        return found

    def predict(self, x: Rows) -> Codes:
        return self._prototypes.best(offset_rows(x, self._origin))
