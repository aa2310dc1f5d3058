"""The best class by float64 scores, at the speed of float32 ones: for `ncm` and `slda`.

A class scores a row x as u.x + bias, or with no bias as -|x - u|^2 / 2. The float32 product only
rules classes out. Its error is at most (d + 8) 2^-23 (|q| |w| + |b|), for the row q, weights w and
bias b as they stand in a frame: moved and scaled in a way that changes no rank. Where that leaves
several classes, they are scored in float64, with no frame. So the frame decides the speed and never
the answer, and may be fitted to rows that a query must not see.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from evaluators.heads.interface import Codes, Rows, Table
from evaluators.heads.prototypes import (
    AnyRows,
    Doubles,
    classes_with,
    in_steps,
    score_versions,
)
from evaluators.heads.state import ArrayState, with_room
from stream.runtime.compiler import compiled_in_place, compiled_loosely

_LARGEST = 1e18  # In the frame. A product of two such lengths stays within float32.
_UNDERFLOW = 1e-18  # Added to each length, this covers whatever underflows.
_FITTED_ROWS = 63
_ROW_SCALE, _WEIGHT_SCALE, _SHIFT = range(3)


class Weights(NamedTuple):
    """Of classes, or of their versions. With no biases, a class scores by distance."""

    vectors: Doubles  # (m, d)
    biases: Doubles | None = None  # (m,)


class _Framed(NamedTuple):
    """Weights in float64, and in the frame."""

    vectors: Doubles  # (m, d)
    biases: Doubles  # (m, 1)
    singles: Rows  # (m, d + 1)
    slack: Rows  # (m, 2)


@compiled_loosely
def _framed_rows(x: AnyRows, centres: Doubles, numbers: Doubles) -> tuple[Rows, Rows]:
    """(n, d) -> (n, d + 1), ending in a 1 for the bias; and their lengths (n,)."""
    origin, scale, dim = centres[0], numbers[_ROW_SCALE], centres.shape[1]
    out, lengths = np.empty((len(x), dim + 1), np.float32), np.empty(len(x), np.float32)
    for r in range(len(x)):
        row, framed, squared = x[r], out[r], 0.0
        for i in range(dim):
            value = (row[i] - origin[i]) * scale
            framed[i] = value
            squared += value * value
        framed[dim], lengths[r] = 1, np.sqrt(squared) + _UNDERFLOW
        if not squared < _LARGEST**2:
            framed[:], lengths[r] = 0, np.inf
    return out, lengths


@compiled_loosely
def _length(vector: Doubles) -> float:
    squared = 0.0
    for i in range(len(vector)):
        squared += vector[i] * vector[i]
    return float(np.sqrt(squared))


@compiled_loosely
def _framed_weights(
    vectors: Doubles, biases: Doubles, centres: Doubles, numbers: Doubles, by_distance: bool
) -> tuple[Rows, Rows]:
    """(m, d) -> (m, d + 1), ending in the bias; and their slack (m, 2).

    The score of a row q is out by at most slack[0] |q| + slack[1], float64's own error included.
    """
    origin, centre, dim = centres[0], centres[1], centres.shape[1]
    out = np.empty((len(vectors), dim + 1), np.float32)
    slack = np.empty((len(vectors), 2), np.float32)
    single, double = (dim + 8) * 2.0**-23, (dim + 8) * 2.0**-51
    scale, row_scale = numbers[_WEIGHT_SCALE], numbers[_ROW_SCALE]
    origin_length, centre_length = _length(origin) * row_scale, _length(centre) * scale
    for j in range(len(vectors)):
        vector, framed, squared, along = vectors[j], out[j], 0.0, 0.0
        for i in range(dim):
            value = (vector[i] - centre[i]) * scale
            framed[i] = value
            squared += value * value
            along += value * origin[i]
        length, bias, unframed, unframed_bias = np.sqrt(squared), -squared / 2, 0.0, 0.0
        if not by_distance:
            bias = (along + (biases[j, 0] - numbers[_SHIFT]) * scale) * row_scale
            unframed = length + centre_length
            unframed_bias = (abs(biases[j, 0]) + abs(numbers[_SHIFT])) * scale * row_scale
        framed[dim] = bias
        slack[j, 0] = single * length + double * unframed + _UNDERFLOW
        slack[j, 1] = single * abs(bias) + double * (unframed * origin_length + unframed_bias)
        if not (length < _LARGEST and abs(bias) < _LARGEST**2):
            framed[:], slack[j] = 0, np.inf
            framed[dim] = -(_LARGEST**2)
    return out, slack


def _widened(slack: Rows, versions: _Framed, y: Codes) -> Rows:
    """(C, 2) -> (2, C): each class's slack, made to cover its versions too."""
    wide = slack.T.copy()
    for term, own in zip(wide, versions.slack[: len(y)].T, strict=True):
        np.maximum.at(term, y, own)
    return wide


@compiled_loosely
def _lead(row: AnyRows, vector: Doubles, rival: Doubles, by_distance: bool) -> float:
    """How far one class's score is above another's, but for their biases."""
    total, half = 0.0, 0.5 if by_distance else 0.0
    for i in range(len(row)):
        total += (vector[i] - rival[i]) * (row[i] - half * (vector[i] + rival[i]))
    return total


@compiled_loosely
def _settle(
    best: Codes,
    scores: Rows,
    lengths: Rows,
    queries: AnyRows,
    classes: _Framed,
    opening: int,
    versions: _Framed,
    y: Codes,
    visible: Codes,
    by_distance: bool,
    slack: Rows,
    latest: Codes,
) -> None:
    """Correct `best` (n,), the highest float32 scores, wherever another class is within reach.

    The first `opening` classes have weights already. The others exist once a version is visible.
    `latest` (C,) comes full of -1, and follows each class's last visible version.
    """
    slopes, offsets, seen = slack[0], slack[1], 0
    for r in range(len(scores)):
        row, length = scores[r], lengths[r]
        floor = row[best[r]] - (length * slopes[best[r]] + offsets[best[r]])
        ruled_out = np.int32(0)
        for c in range(len(row)):
            ruled_out = np.int32(ruled_out + (row[c] + length * slopes[c] + offsets[c] < floor))
        if ruled_out == len(row) - 1:
            continue
        while seen < visible[r]:
            latest[y[seen]] = seen
            seen += 1
        best[r], leader, leaders_bias = -1, classes.vectors[0], 0.0
        for c in range(len(row)):
            own, at = (versions, latest[c]) if latest[c] >= 0 else (classes, c)
            unmet = latest[c] < 0 and c >= opening
            if unmet or row[c] + length * slopes[c] + offsets[c] < floor:
                continue
            vector, bias = own.vectors[at], own.biases[at, 0]
            if best[r] < 0 or _lead(queries[r], vector, leader, by_distance) > leaders_bias - bias:
                best[r], leader, leaders_bias = c, vector, bias


@compiled_in_place
def _keep_versions(
    weights: NDArray[np.uint32], versions: NDArray[np.uint32], y: Codes, kept: NDArray[np.bool_]
) -> None:
    for j in range(len(y) - 1, -1, -1):
        code = y[j]
        if not kept[code]:
            kept[code] = True
            for i in range(versions.shape[1]):
                weights[code, i] = versions[j, i]


def _keep(classes: _Framed, versions: _Framed, y: Codes) -> None:
    """Give each class its last version. As bits, so that one compiled loop serves every type."""
    tables: Iterable[tuple[AnyRows, AnyRows]] = zip(classes, versions, strict=True)
    for table, own in tables:
        _keep_versions(
            table.view(np.uint32), own.view(np.uint32), y, np.zeros(len(table), np.bool_)
        )


def _centre_and_scale(rows: AnyRows) -> tuple[Doubles, float]:
    """By medians, which outliers do not move."""
    sample = rows[:: len(rows) // _FITTED_ROWS + 1].astype(np.float64)
    centre = np.sort(sample, axis=0)[len(sample) // 2]
    spread = np.sort(np.abs(sample - centre).max(axis=1))[len(sample) // 2]
    return centre, 1 / max(float(spread or np.abs(centre).max() or 1), 1e-100)


class Screen(ArrayState):
    """Each class's weights, and the frame, which is fitted again each time the rows double."""

    def __init__(self) -> None:
        self._classes = self._rows = self._rows_at_fit = 0
        self._by_distance = True
        self._vectors, self._biases = np.zeros((0, 0)), np.zeros((0, 1))
        self._singles, self._slack = np.zeros((0, 0), np.float32), np.zeros((0, 2), np.float32)
        self._centres = np.zeros((2, 0))  # Of rows, and of weights.
        self._numbers = np.array([1.0, 1.0, 0.0])  # The frame's two scales, and its shift.

    def _first(self, count: int) -> _Framed:
        return _Framed(
            self._vectors[:count], self._biases[:count], self._singles[:count], self._slack[:count]
        )

    def _make_room(self, classes: int, dim: int) -> None:
        if classes > len(self._vectors):
            self._vectors = with_room(self._vectors, classes, dim)
            self._biases = with_room(self._biases, classes, 1)
            self._singles = with_room(self._singles, classes, dim + 1)
            self._slack = with_room(self._slack, classes, 2)

    def _framed(self, vectors: Doubles, biases: Doubles) -> _Framed:
        frame = self._centres, self._numbers, self._by_distance
        return _Framed(vectors, biases, *_framed_weights(vectors, biases, *frame))

    def _fit(self, x: AnyRows, vectors: Doubles, biases: Doubles) -> None:
        """Fit the frame to these rows and weights, and put the classes' weights in it."""
        centre, scale = _centre_and_scale(vectors)
        origin, row_scale = (centre, scale) if self._by_distance else _centre_and_scale(x)
        shift = np.sort((vectors - centre) @ origin + biases[:, 0])[len(biases) // 2]
        self._centres = np.array([origin, centre])
        self._numbers = np.array([row_scale, scale, shift])
        kept = self._first(self._classes)
        _, _, kept.singles[:], kept.slack[:] = self._framed(kept.vectors, kept.biases)
        self._rows_at_fit = self._rows

    def replace(self, weights: Weights, means: Doubles) -> None:
        """Give every class new weights, with a bias. `means` (C, d) are typical rows."""
        self._classes = len(means)
        self._make_room(*means.shape)
        kept, self._by_distance = self._first(self._classes), False
        kept.vectors[:], kept.biases[:, 0] = weights
        self._fit(means, kept.vectors[:_FITTED_ROWS], kept.biases[:_FITTED_ROWS])

    def _best(
        self, queries: AnyRows, classes: _Framed, versions: _Framed, y: Codes, visible: Codes
    ) -> Codes:
        rows, lengths = _framed_rows(queries, self._centres, self._numbers)
        scores = rows @ classes.singles.T
        if len(y):
            scores[:, self._classes :] = -np.inf
            score_versions(scores, rows, versions.singles, y, visible)
        best: Codes = scores.argmax(axis=1)
        block = versions, y, visible, self._by_distance
        room = _widened(classes.slack, versions, y), np.full(len(classes.slack), -1)
        _settle(best, scores, lengths, queries, classes, self._classes, *block, *room)
        return best

    def best(self, queries: AnyRows) -> Codes:
        classes, found = self._first(self._classes), []
        for rows in in_steps(queries, self._classes):
            visible = np.zeros(len(rows), np.int64)  # No version is visible, so any will do.
            found.append(self._best(rows, classes, classes, visible[:0], visible))
        return np.concatenate(found)

    def _score_operands(self, queries: AnyRows, weights: _Framed) -> tuple[Doubles, Doubles]:
        """(n, d + 1) and (m, d + 1). Their product is the scores, but for a term in each row."""
        origin = self._centres[0] if self._by_distance else np.zeros(queries.shape[1])
        vectors, biases = weights.vectors - origin, weights.biases
        if self._by_distance:
            biases = np.einsum("ij,ij->i", vectors, vectors)[:, None] / -2
        rows = np.hstack([queries - origin, np.ones((len(queries), 1))])
        return rows, np.hstack([vectors, biases])

    def scores(self, queries: AnyRows) -> Doubles:
        rows, weights = self._score_operands(queries, self._first(self._classes))
        return rows @ weights.T

    def keep(self, weights: Weights, x: AnyRows, y: Codes) -> None:
        """Give the classes y new weights, which were learned from the rows x."""
        self.advance(weights, x, y, x[:0], y[:0], None)

    def advance(
        self, weights: Weights, x: AnyRows, y: Codes, queries: AnyRows, visible: Codes, table: Table
    ) -> Codes:
        """The best class for each query, which sees `visible` versions; then keep the last ones.

        `weights` are the versions, y their classes, and x the rows that they were learned from.
        """
        vectors, classes = weights.vectors, classes_with(self._classes, y)
        biases = np.zeros((len(y), 1)) if weights.biases is None else weights.biases.reshape(-1, 1)
        self._by_distance = weights.biases is None
        self._make_room(classes, x.shape[1])
        self._rows += len(x)
        if self._rows >= 2 * self._rows_at_fit:
            kept = self._first(min(self._classes, _FITTED_ROWS))
            self._fit(x, np.vstack([kept.vectors, vectors]), np.vstack([kept.biases, biases]))
        every, versions = self._first(classes), self._framed(vectors, biases)
        best = self._best(queries, every, versions, y, visible) if len(queries) else visible
        if table is not None:
            table[:, : self._classes] = self.scores(queries)
            score_versions(table, *self._score_operands(queries, versions), y, visible)
        _keep(every, versions, y)
        self._classes = classes
        return best
