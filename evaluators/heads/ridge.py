"""Ridge regression onto one-hot targets, by exact recursive least squares, in float64.

With P = (X'X + penalty I)^-1, a query q scores class c as (q P) . sum_c, the sum of the class's
rows. So only P needs the recursion. For a block X, with L L' = I + X P X' and K = L^-1 X P, the
first m rows turn P into P - K[:m]' K[:m].

That subtraction loses as many digits as the load has: the sum of P's diagonal, times that of its
inverse once the rows are added. Large or collinear columns raise it. Before it is too high, rows
are instead multiplied by a basis T in which P is the identity again, and a row that is too heavy
even then is learned by T itself. Ordinary features never need a basis.

When rows come many at a time, it is quicker to add X'X to P's inverse, and solve with that for each
query, or once for the classes if those are fewer. The same load bounds the digits that a solve
loses.
"""

from dataclasses import dataclass

import numpy as np

from evaluators.heads.interface import Codes, Grid, Table
from evaluators.heads.inverse import inverse_root
from evaluators.heads.prototypes import (
    AnyRows,
    ClassSums,
    Doubles,
    InBlocks,
    classes_with,
    in_steps,
    part,
    score_versions,
    times,
)
from stream import InputError
from stream.runtime.compiler import compiled_loosely

_MOST_LOAD, _MOST_TERM = 1e10, 1e14


@compiled_loosely
def _take_on_load(z: Doubles, squares: Doubles, diagonal: Doubles) -> int:
    """How many of the rows z (m, d) the load allows. Their squares are added to `squares` (d,)."""
    for j in range(len(z)):
        row, load = z[j], 0.0
        for i in range(len(row)):
            load += (squares[i] + row[i] * row[i]) * diagonal[i]
        if not load < _MOST_LOAD:
            return j
        for i in range(len(row)):
            squares[i] += row[i] * row[i]
    return len(z)


@compiled_loosely
def _inverse_factor(gram: Doubles) -> Doubles:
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
        scale = 1 / np.sqrt(pivot)
        for i in range(j):
            earlier, factor = inverse[i], solved[i] * scale
            for c in range(i + 1):
                row[c] -= factor * earlier[c]
        row[j] = scale
    return inverse


def _too_large() -> InputError:
    return InputError(
        "The features are too large beside the penalty for float64. "
        "Raise the penalty, or pass --scale online."
    )


@dataclass
class Ridge(InBlocks):
    """Least squares onto one-hot targets, with an L2 `penalty` and no intercept."""

    penalty: float = 1.0

    block_rows = 128

    def __post_init__(self) -> None:
        if self.penalty <= 0:
            raise InputError(f"penalty must be above 0, not {self.penalty}.")
        self._sums = ClassSums()
        self._basis = np.zeros((0, 0))  # T. It is empty while it is the identity.
        self._inverse = np.zeros((0, 0))  # P, in that basis.
        self._gram = np.zeros((0, 0))  # P's inverse. While it has rows, P is older and larger.
        self._squares = np.zeros(0)  # The diagonal of P's inverse.
        self._whitened = False  # Whether P is the identity.
        self.solved: Doubles | None = None  # The classes' weights (C, d), until it learns again.

    def grid(self, size: float) -> Grid:
        return {"penalty": times(size, 1, 1e-3, 0.01, 0.1, 10, 100, 1000)}

    @property
    def state_bytes(self) -> int:
        return self._sums.state_bytes + self._inverse.nbytes

    def _in_basis(self, x: AnyRows) -> Doubles:
        return x @ self._basis if len(self._basis) else x.astype(np.float64)

    def _out_of_basis(self, z: Doubles) -> Doubles:
        return z @ self._basis.T if len(self._basis) else z

    def _begin(self, dim: int) -> None:
        self.solved = None
        if not len(self._inverse):
            self._inverse = np.diag(np.full(dim, 1 / self.penalty))
            self._squares = np.full(dim, float(self.penalty))

    def _whiten(self) -> None:
        if len(self._gram):
            root, self._gram = inverse_root(self._gram).T, np.zeros((0, 0))
        else:
            root = np.asarray(np.linalg.cholesky(self._inverse), np.float64)
        self._basis = self._basis @ root if len(self._basis) else root
        self._inverse, self._squares = np.eye(len(self._basis)), np.ones(len(self._basis))
        self._whitened = True

    def _learn_in_basis(self, x: AnyRows, z: Doubles) -> None:
        """Potter's square-root update of T by one row, which is x (d,), and z (d,) in the basis."""
        squared = np.einsum("i,i", z, z)
        if not squared < _MOST_LOAD**2:
            raise _too_large()
        self._basis -= np.outer(self._basis @ z, z * ((1 - (1 + squared) ** -0.5) / squared))
        # A score is a sum of terms this much larger than itself.
        if (np.square(x, dtype=np.float64) * np.square(self._basis).sum(axis=1)).max() > _MOST_TERM:
            raise _too_large()

    def _learn_in_inverse(self, z: Doubles, queries: AnyRows, visible: Codes) -> Doubles:
        """Returns q P for each query q, with P as it was after that query's visible rows."""
        both = np.concatenate([z, self._in_basis(queries) if len(self._basis) else queries])
        zp, qp = np.split(both @ self._inverse, [len(z)])
        gains = _inverse_factor(zp @ z.T) @ zp
        weights = both[len(z) :] @ gains.T
        weights[np.arange(len(z)) >= visible[:, None]] = 0
        qp -= weights @ gains
        self._inverse -= gains.T @ gains
        self._whitened = False
        return self._out_of_basis(qp)

    def _learn_in_gram(self, x: AnyRows) -> bool:
        """Whether the load allowed it."""
        z = self._in_basis(x)
        gram = z.T @ z
        squares = self._squares + np.diag(gram)
        if not squares @ np.diag(self._inverse) < _MOST_LOAD:
            return False
        if len(self._gram):
            gram += self._gram
        elif self._whitened or not len(self._sums.totals()):
            gram[np.diag_indices_from(gram)] = squares
        else:
            root = inverse_root(self._inverse)
            gram += root.T @ root
        self._gram, self._squares, self._whitened = gram, squares, False
        return True

    def _times_inverse(self, queries: AnyRows) -> Doubles:
        z = self._in_basis(queries)
        zp = np.linalg.solve(self._gram.T, z.T).T if len(self._gram) else z @ self._inverse
        return self._out_of_basis(np.asarray(zp, np.float64))

    def _advance(self, x: AnyRows, y: Codes, qp: Doubles, visible: Codes, table: Table) -> Codes:
        sums, versions = self._sums.totals(), np.empty(x.shape)
        scores = np.empty((len(qp), classes_with(len(sums), y))) if table is None else table
        scores[:, len(sums) :] = -np.inf
        if len(sums):
            np.matmul(qp, sums.T, out=scores[:, : len(sums)])
        self._sums.add(x, y, versions=versions, average=False)
        score_versions(scores, qp, versions, y, visible)
        return np.asarray(scores.argmax(axis=1))

    def learn(self, x: AnyRows, y: Codes) -> None:
        self._begin(x.shape[1])
        if (len(self._gram) or 2 * len(x) >= x.shape[1]) and self._learn_in_gram(x):
            self._sums.add(x, y)
            return
        for first in range(0, len(x), self.block_rows):
            block = slice(first, first + self.block_rows)
            self.learn_between(x[block], y[block], x[:0], y[:0])

    def learn_between(
        self, x: AnyRows, y: Codes, queries: AnyRows, visible: Codes, scores: Table = None
    ) -> Codes:
        self._begin(x.shape[1])
        if len(self._gram):
            self._whiten()
        found, first, answered = np.empty_like(visible), 0, 0
        while first < len(x):
            z = self._in_basis(x[first:])
            count = _take_on_load(z, self._squares, self._inverse.diagonal().copy())
            if not count and not self._whitened:
                self._whiten()
                continue
            last = first + max(count, 1)
            now = slice(answered, int(visible.searchsorted(last, "right")))
            seen = visible[now] - first
            if count:
                qp = self._learn_in_inverse(z[:count], queries[now], seen)
            else:
                self._learn_in_basis(x[first], z[0])
                qp = self._times_inverse(queries[now])
            found[now] = self._advance(x[first:last], y[first:last], qp, seen, part(scores, now))
            first, answered = last, now.stop
        return found

    def _operands(self, x: AnyRows) -> tuple[AnyRows, Doubles]:
        """(n, d) and (C, d), whose product is the scores. P goes with whichever has fewer rows."""
        sums = self._sums.totals()
        if len(x) <= len(sums) or len(self._basis):
            return self._times_inverse(x), sums
        if self.solved is None:
            self.solved = self._times_inverse(sums)
        return x, self.solved

    def predict(self, x: AnyRows) -> Codes:
        rows, weights = self._operands(x)
        steps = in_steps(rows, len(weights))
        return np.concatenate([(own @ weights.T).argmax(axis=1) for own in steps])

    def scores(self, x: AnyRows) -> Doubles:
        rows, weights = self._operands(x)
        return np.asarray(rows @ weights.T)
