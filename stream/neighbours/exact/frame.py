"""The coordinates in which filters compare rows: centred, rescaled and perhaps narrowed.

Filters bound a pair's gap, |q - m|^2 / 2 = half_q + half_m - q.m, where half = |x|^2 / 2. It serves
both metrics, since the gap of unit rows is 1 - similarity. (A zero row comes out nearer than it is,
which only lets it through.)

Narrowing keeps a row's leading principal components and, as one more column, the length of the
rest. By Cauchy-Schwarz the product of narrowed rows is at least q.m, so it filters safely.

Nothing here can change a result: every frame is valid, and a poor one only leaves more survivors.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream.kernels.scalars import larger, plus_product
from stream.runtime.compiler import compiled_in_place, inlined

SHORTEST, _LONGEST = 1e-15, 1e15  # Beyond these lengths, squares leave float32's range.
_WIDTHS = (16, 24, 32, 48, 64, 96, 128, 192, 256)


class Frame(NamedTuple):
    """Filters see (row * weight - centre) * zoom, the weight being 1 / length under cosine."""

    centre: NDArray[np.float64]
    zoom: float
    slack: float  # Relative allowance for all float32 rounding in a filter.
    grain: float  # The gap below which the canonical routine's own rounding decides.
    cosine: bool


def frame_around(values: NDArray[np.float32], weights: NDArray[np.float64], cosine: bool) -> Frame:
    """A frame in which typical rows of the sample `values` (n, d) have mean 0 and length 1."""
    sample = values * weights[:, None]
    spread = np.square(sample - sample.mean(axis=0)).sum(axis=1)
    usual = sample[spread <= np.quantile(spread, 0.95)]
    centre = usual.mean(axis=0)
    length = np.sqrt(np.square(usual - centre).sum(axis=1).mean())
    zoom = float(1 / length) if length > 0 else 1.0
    slack = (values.shape[1] + 64) * 2.0**-22
    grain = 1e-12 if cosine else 1e-88 / slack
    return Frame(centre, zoom, slack, grain * zoom**2 + SHORTEST**2, cosine)


def unrounded_gaps(distances: NDArray[np.float32], frame: Frame) -> NDArray[np.float64]:
    with np.errstate(over="ignore"):
        zoomed = distances.astype(np.float64) * frame.zoom
        return zoomed * frame.zoom if frame.cosine else zoomed**2 / 2


def gaps_at(distances: NDArray[np.float32], frame: Frame) -> NDArray[np.float64]:
    """At least the gap of any two rows that the canonical routine puts this far apart."""
    with np.errstate(over="ignore"):
        return unrounded_gaps(distances, frame) * (1 + frame.slack) + frame.grain


@compiled_in_place
def _place(
    values: NDArray[np.float32],
    weights: NDArray[np.float64],
    frame: Frame,
    rows: NDArray[np.float32],
    halves: NDArray[np.float32],
) -> None:
    centre, zoom = frame.centre, frame.zoom
    for r in range(len(values)):
        weight, squared = weights[r], np.float32(0)
        for i in range(len(centre)):
            rows[r, i] = x = np.float32((values[r, i] * weight - centre[i]) * zoom)
            squared = plus_product(squared, x, x)
        halves[r] = squared / 2
        if not squared < _LONGEST * _LONGEST:
            halves[r] = -np.inf
            for i in range(len(centre)):
                rows[r, i] = 0


def placed(
    values: NDArray[np.float32], weights: NDArray[np.float64], frame: Frame
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """(n, d) -> the rows in the frame (n, d), and their halves (n,).

    A row too long for float32 becomes zero with a half of -inf, and so passes every filter.
    """
    rows, halves = np.empty(values.shape, np.float32), np.empty(len(values), np.float32)
    _place(values, weights, frame, rows, halves)
    return rows, halves


@inlined
def _squared_length(rows: NDArray[np.float32], r: int) -> np.float32:
    total = np.float32(0)
    for i in range(rows.shape[1]):
        total = plus_product(total, rows[r, i], rows[r, i])
    return total


@compiled_in_place
def _set_rest(rows: NDArray[np.float32], narrow: NDArray[np.float32], slack: float) -> None:
    # A longer rest raises every product, here by more than the projection's rounding can lower it.
    allowance = 1 + 2 * math.sqrt(narrow.shape[1]) * slack
    for r in range(len(rows)):
        rest = _squared_length(rows, r) * allowance - _squared_length(narrow, r)
        narrow[r, -1] = math.sqrt(larger(rest, 0) + SHORTEST**2)


def narrowed(
    rows: NDArray[np.float32], basis: NDArray[np.float32] | None, frame: Frame
) -> NDArray[np.float32]:
    """(n, d) -> (n, width). basis: (d, width), orthonormal but for a last column of zeros."""
    if basis is None:
        return rows
    narrow = rows @ basis
    _set_rest(rows, narrow, frame.slack)
    return narrow


def _principal_directions(rows: NDArray[np.float32]) -> NDArray[np.float32]:
    """(n, d) -> (d, at most 256), the leading ones first."""
    rows = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1)  # Tames outliers.
    dim = rows.shape[1]
    span = np.eye(dim)
    if dim > 2 * _WIDTHS[-1]:  # A full decomposition is cubic: find the leading subspace first.
        guess = np.random.default_rng(0).standard_normal((dim, _WIDTHS[-1]), np.float32)
        span = np.linalg.qr((rows.T @ (rows @ guess)).astype(np.float64)).Q
        rows = rows @ span.astype(np.float32)
    directions = np.linalg.eigh((rows.T @ rows).astype(np.float64)).eigenvectors
    return np.asarray(span @ directions[:, ::-1][:, : _WIDTHS[-1]], np.float32)


def cheapest_basis(
    queries: NDArray[np.float32],
    memory: NDArray[np.float32],
    share: float,
    limits: NDArray[np.float64],
    survivor_cost: float,
) -> NDArray[np.float32] | None:
    """The narrowing that makes a search cheapest, or None for the full width.

    Judged on placed samples of `queries` (n, d) and `memory` (m, d), where a query's neighbours
    are its nearest `share` of memory, with gaps up to its limit (n,). A survivor costs as much as
    `survivor_cost` columns.
    """
    dim = queries.shape[1]
    directions = _principal_directions(np.concatenate([queries[1::2], memory[1::2]]))
    step = 2 * max(1, len(queries) // 128)
    queries, limits, memory = queries[::step], limits[::step], memory[::2]
    query_lengths, row_lengths = (np.square(x).sum(axis=1) for x in (queries, memory))
    scores = queries @ memory.T - row_lengths / 2
    # Never the very nearest, which may be the query itself.
    rank = min(max(2, round(share * len(memory))), len(memory))
    floors = np.partition(scores, -rank, axis=1)[:, [-rank]]
    floors = np.maximum(floors, (query_lengths / 2 - limits)[:, None])
    neighbours = (scores >= floors).mean()
    q, m = queries @ directions, memory @ directions

    def cost(width: int) -> float:
        rests = [
            np.sqrt(np.maximum(lengths - np.square(x[:, : width - 1]).sum(axis=1), 0))
            for x, lengths in ((q, query_lengths), (m, row_lengths))
        ]
        upper = q[:, : width - 1] @ m[:, : width - 1].T + np.outer(*rests) - row_lengths / 2
        return width + survivor_cost * float((upper >= floors).mean() - neighbours)

    costs = {width: cost(width) for width in _WIDTHS if width < dim}
    width = min(costs, key=costs.__getitem__, default=dim)
    if costs.get(width, dim) > 0.8 * dim:
        return None
    basis = directions[:, :width].copy()
    basis[:, -1] = 0
    return basis
