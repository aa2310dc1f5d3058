"""Streaming linear discriminant analysis, of Hayes and Kanan."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from evaluators.heads.interface import Codes, Grid, Table
from evaluators.heads.inverse import inverse_root
from evaluators.heads.prototypes import (
    AnyRows,
    ClassSums,
    Doubles,
    InBlocks,
    classes_in,
    part,
    times,
)
from evaluators.heads.screen import Screen, Weights
from stream import InputError

_MOST_INFLATION = 1e12  # Of a column's variance by the others. Beyond it, rounding decides scores.


def _inverse(covariance: Doubles) -> Doubles:
    with suppress(np.linalg.LinAlgError):
        root = inverse_root(covariance)
        inverse = root.T @ root
        if (np.diag(inverse) * np.diag(covariance) < _MOST_INFLATION).all():
            return inverse
    raise InputError(
        "The covariance is too near singular for float64: columns repeat one another, or a few "
        "rows are far larger than the rest. Raise the shrinkage, or pass --scale online."
    )


@dataclass
class Slda(InBlocks):
    """Class means under one shared, shrunken covariance.

    Means are always current. The covariance is inverted anew after every `refresh` learned rows,
    and counts as the identity until the first time. Test rows always get a fresh inverse.
    """

    shrinkage: float = 1e-4
    refresh: int = 1000

    def __post_init__(self) -> None:
        if not 0 < self.shrinkage <= 1:
            raise InputError(f"shrinkage must be above 0 and at most 1, not {self.shrinkage}.")
        self._sums, self._screen = ClassSums(), Screen()
        self._scatter = self._precision = np.zeros((0, 0))
        self._due = np.zeros((0, 0))  # The latest covariance, until a query needs its inverse.
        self._rows = 0
        self._unseen = 0  # Rows of the latest block that came after its last query.

    def grid(self, size: float) -> Grid:
        odds = times(size, 1e-4, 1e-6, 1e-5, 1e-3, 1e-2, 1e-1)  # Of the identity against the rest.
        return {"shrinkage": list(dict.fromkeys(times(1, *(own / (1 + own) for own in odds))))}

    @property
    def state_bytes(self) -> int:
        return self._sums.state_bytes + self._scatter.nbytes

    def _weights(self, means: Doubles) -> Weights:
        """x.P.mean - mean.P.mean / 2. While P is the identity, the distance ranks alike."""
        if not len(self._precision):
            return Weights(means)
        vectors = means @ self._precision
        return Weights(vectors, np.einsum("ij,ij->i", vectors, means) / -2)

    def _absorb(self, x: AnyRows, y: Codes, **versions: Any) -> None:
        """Update the means and the scatter, which is t times the covariance."""
        t, deviations = self._rows + np.arange(len(x)), np.empty(x.shape)
        deviations[:, 0] = np.sqrt(t / (t + 1))
        self._sums.add(x, y, deviations=deviations, **versions)
        if self._rows:
            self._scatter += deviations.T @ deviations
        else:
            self._scatter = deviations.T @ deviations
        self._rows += len(x)

    def settle(self) -> None:
        if self._rows % self.refresh:
            self._refresh()

    def _refresh(self) -> None:
        self._due = self._scatter * ((1 - self.shrinkage) / self._rows)
        self._due[np.diag_indices_from(self._due)] += self.shrinkage

    def _current(self) -> Screen:
        if len(self._due):
            self._precision, self._due = _inverse(self._due), np.zeros((0, 0))
            means = self._sums.means()
            self._screen.replace(self._weights(means), means)
        return self._screen

    def learn(self, x: AnyRows, y: Codes) -> None:
        self._unseen = 0
        before = max(0, len(x) - (self._rows + len(x)) % self.refresh)  # The last refresh.
        if before:
            self._absorb(x[:before], y[:before])
            self._refresh()
        if before < len(x):
            self._absorb(x[before:], y[before:])
        if not len(self._due):
            changed = classes_in(y)
            self._screen.keep(self._weights(self._sums.means(changed)), x, changed)

    def learn_between(
        self, x: AnyRows, y: Codes, queries: AnyRows, visible: Codes, scores: Table = None
    ) -> Codes:
        found, first = np.empty_like(visible), 0
        while first < len(x):
            last = min(len(x), first + self.refresh - self._rows % self.refresh)
            due = (self._rows + last - first) % self.refresh == 0
            now = slice(*np.searchsorted(visible, [first, last if due else last + 1]))
            rows, classes = x[first:last], y[first:last]
            if now.start == now.stop:
                self.learn(rows, classes)
            else:
                screen, means = self._current(), np.empty(rows.shape)
                self._absorb(rows, classes, versions=means)
                asked = queries[now], visible[now] - first, part(scores, now)
                found[now] = screen.advance(self._weights(means), rows, classes, *asked)
                if due:
                    self._refresh()
            first = last
        if len(late := queries[now.stop :]):  # These come just after a refresh.
            found[now.stop :] = self.predict(late)
            if scores is not None:
                scores[now.stop :] = self.scores(late)
        self._unseen = len(x) - int(visible[-1]) if len(visible) else 0
        return found

    def predict(self, x: AnyRows) -> Codes:
        return self._current().best(x)

    def scores(self, x: AnyRows) -> Doubles:
        return self._current().scores(x)

    def idle_options(self) -> dict[str, str]:
        """The options that have had no effect on the stream's predictions, each with the reason."""
        if self._rows - self._unseen >= self.refresh:
            return {}
        return {"shrinkage": f"the covariance is first inverted after {self.refresh:,} rows"}
