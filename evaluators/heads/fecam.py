"""FeCAM, of Goswami et al.: the nearest class mean, by each class's own Mahalanobis distance."""

from contextlib import suppress
from dataclasses import dataclass
from math import ceil

import numpy as np

from evaluators.heads.interface import Codes, Grid, Rows, Table
from evaluators.heads.inverse import inverse_root
from evaluators.heads.prototypes import AnyRows, ClassSums, Doubles, InBlocks, classes_in, in_steps
from evaluators.heads.state import with_room
from stream import InputError

_SINGULAR = 1e-10  # Of the largest eigenvalue.
_STRIPE = 128  # Rows of a triangle that are multiplied at once, without the zeros beside them.


@dataclass
class Fecam(InBlocks):
    """The nearest class mean, under each class's own shrunken correlations.

    Means are always current. A class's correlations are renewed whenever its rows have grown by
    the share `growth`, and count as the identity until its second row.
    """

    diagonal: float = 1.0
    off_diagonal: float = 1.0
    power: float = 1.0
    growth: float = 0.1

    def __post_init__(self) -> None:
        if not 0 < self.power <= 1:
            raise InputError(f"power must be above 0 and at most 1, not {self.power}.")
        if self.off_diagonal > self.diagonal:
            raise InputError(
                f"off_diagonal must be at most diagonal, which is {self.diagonal}. Otherwise a "
                "distance could be negative."
            )
        self._sums, self._powered_sums = ClassSums(), ClassSums()
        self._scatters = np.zeros((0, 0))  # (C, d * d), of the powered rows.
        self._renewed = np.zeros((0, 0))  # Each as last renewed, or its whitener once needed.
        self._marks = np.zeros((0, 2), np.int64)  # Its rows then, and whether it is the whitener.

    def grid(self, size: float) -> Grid:
        return {"diagonal": [1.0, 3.0, 10.0], "off_diagonal": [1.0, 0.0], "power": [1.0, 0.5]}

    @property
    def state_bytes(self) -> int:
        return self._sums.state_bytes + self._scatters[: len(self._sums.totals())].nbytes

    def _powered(self, x: AnyRows) -> Doubles:
        """Tukey's transformation, which keeps the sign."""
        x = x.astype(np.float64)
        return x if self.power == 1 else np.asarray(np.copysign(np.abs(x) ** self.power, x))

    def _directions(self, x: AnyRows) -> Doubles:
        powered = self._powered(x)
        return np.asarray(powered / np.linalg.norm(powered, axis=1, keepdims=True).clip(1e-300))

    def _whitener(self, scatter: Doubles) -> Doubles:
        """A lower triangle W, for which W'W is the inverse of the correlations."""
        dim, variances = len(scatter), np.diag(scatter)
        if not variances.any():
            return np.eye(dim)
        covariance = (scatter.sum() - variances.sum()) / max(1, dim * (dim - 1))
        shrunken = scatter + self.off_diagonal * covariance
        np.fill_diagonal(shrunken, variances + self.diagonal * variances.mean())
        deviations = np.sqrt(np.diag(shrunken)).clip(1e-150)
        correlations = shrunken / deviations / deviations[:, None]
        with suppress(np.linalg.LinAlgError):
            root = inverse_root(correlations)
            if np.einsum("ij,ij", root, root) * dim < 1 / _SINGULAR:
                return root
        values, vectors = np.linalg.eigh(correlations)
        root = (vectors * np.where(values > _SINGULAR * values[-1], values, np.inf) ** -0.5).T
        return np.flip(np.linalg.qr(root[:, ::-1]).R)

    def _closeness(self, code: int, differences: Doubles) -> Doubles:
        """(n, d) -> (n,): minus the squared distances, as the class now measures them."""
        matrix = self._renewed[code].reshape(-1, differences.shape[1])
        if not self._marks[code, 1]:
            matrix[:], self._marks[code, 1] = self._whitener(matrix), True
        closeness = np.zeros(len(differences))
        for stop in range(_STRIPE, len(matrix) + _STRIPE, _STRIPE):
            whitened = differences[:, :stop] @ matrix[stop - _STRIPE : stop, :stop].T
            closeness -= np.einsum("ij,ij->i", whitened, whitened)
        return closeness

    def _learn_class(
        self, code: int, deviations: Doubles, differences: Doubles, seen: Codes
    ) -> Doubles:
        """Add a class's last rows to its scatter. Query r is measured after seen[r] of them."""
        before = int(self._sums.counts()[code]) - len(deviations)
        earlier = before + np.arange(len(deviations))
        deviations = deviations * np.sqrt(earlier / (earlier + 1))[:, None]  # Welford's weights.
        closeness, first, answered = np.empty(len(seen)), 0, 0
        while True:
            then = int(self._marks[code, 0])
            due = then + max(1, ceil(then * self.growth)) - before
            if (stop := int(seen.searchsorted(due))) > answered:
                closeness[answered:stop] = self._closeness(code, differences[answered:stop])
            if len(rows := deviations[first:due]):
                self._scatters[code] += (rows.T @ rows).ravel()
            if due > len(deviations):
                return closeness
            self._renewed[code], self._marks[code] = self._scatters[code], (before + due, False)
            first, answered = due, stop

    def learn_between(
        self, x: Rows, y: Codes, queries: Rows, visible: Codes, scores: Table = None
    ) -> Codes:
        opening = len(self._sums.totals())
        means = self._sums.means() if opening and len(queries) else np.zeros((0, x.shape[1]))
        versions, deviations = np.empty(x.shape), np.ones(x.shape)
        self._sums.add(x, y, versions=versions)
        self._powered_sums.add(self._powered(x), y, deviations=deviations)
        classes = len(self._sums.totals())
        self._scatters = with_room(self._scatters, classes, x.shape[1] ** 2)
        self._renewed = with_room(self._renewed, classes, x.shape[1] ** 2)
        self._marks = with_room(self._marks, classes, 2)
        centres, asked = self._directions(np.vstack([versions, means])), self._directions(queries)
        scores = np.full((len(queries), classes), -np.inf) if scores is None else scores
        for code in range(classes) if len(queries) else classes_in(y).tolist():
            own = np.flatnonzero(y == code)
            seen = own.searchsorted(visible)
            met = slice(0 if code < opening else int(seen.searchsorted(1)), None)
            differences = asked[met] - centres[np.append(len(x) + code, own)[seen[met]]]
            scores[met, code] = self._learn_class(code, deviations[own], differences, seen[met])
        return np.asarray(scores.argmax(axis=1))

    def learn(self, x: Rows, y: Codes) -> None:
        self.learn_between(x, y, x[:0], y[:0])

    def scores(self, x: Rows) -> Doubles:
        asked, centres = self._directions(x), self._directions(self._sums.means())
        return np.array([self._closeness(c, asked - mean) for c, mean in enumerate(centres)]).T

    def predict(self, x: Rows) -> Codes:
        steps = in_steps(x, len(self._sums.totals()))
        return np.concatenate([self.scores(rows).argmax(axis=1) for rows in steps])
