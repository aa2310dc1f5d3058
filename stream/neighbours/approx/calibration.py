"""What the tuner measures on: earlier rows that stand in for the queries to come.

Their true neighbours show how wide sketches must be, and how long shortlists, to keep the recall.
"""

from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import replace
from math import isqrt
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream.neighbours.approx.residuals import LANES
from stream.neighbours.approx.sketch import Sketcher
from stream.neighbours.exact.frame import unrounded_gaps
from stream.neighbours.interface import Exact
from stream.rows import View, read_only, spread_rows, taken
from stream.runtime.compiler import compiled

WIDTHS = (16, 32, 48, 64, 80, 96, 128, 160, 192, 256, 384, 512)
_FAINTEST = 1e-30
_CODE_NOISE = 0.008  # Of a gap from codes, relative to the query's gap from its centre.


class Truth(NamedTuple):
    """Sampled queries with their true neighbours. Even ones are from all the past, and odd ones
    from its last sixteenth."""

    queries: NDArray[np.float32]  # (n, d)
    rows: NDArray[np.int32]  # (n, pool): several times k, nearest first
    distances: NDArray[np.float32]  # (n, pool)

    def some(self, count: int) -> "Truth":
        step = len(self.queries) // count | 1
        return Truth(*(read_only(column[::step].copy()) for column in self))


def sampled_truth(
    memory: View,
    exact: Exact,
    rng: np.random.Generator,
    rows: int,
    k: int,
    misses: float,
    burst: int,
) -> Truth:
    """Enough queries to see a few hundred misses, where that share of neighbours may be missed.

    Rows within `burst` of a query are left out: they are easy to find, and a delay hides them.
    """
    half = int(np.clip(128 / (k * misses), 48, min(2048, rows // 16)))
    spans = [spread_rows(rng, start, rows, half) for start in (0, rows - rows // 16)]
    chosen = np.stack(spans, axis=1).reshape(-1)
    queries, size = taken(memory, chosen), min(4 * k + isqrt(rows) // 4, rows // 2)
    spare = max(size // 8, 1)
    found, apart = exact(queries, np.full(len(chosen), rows), size + spare)
    own = found == chosen[:, None]
    near = (abs(found - chosen[:, None]) < burst) & ~own
    order = (own | near & (near.cumsum(axis=1) < spare)).argsort(axis=1, kind="stable")
    return Truth._make(
        [queries, *(np.take_along_axis(a, order[:, :size], 1) for a in (found, apart))]
    )


@compiled
def _half_squares(
    rows: NDArray[np.float32], queries: NDArray[np.float32], owners: NDArray[np.int64]
) -> NDArray[np.float32]:
    """(n, width) -> (n, width / 16): halved squares of row less query, summed up to each width."""
    sums, lanes = np.empty((len(rows), rows.shape[1] // LANES), np.float32), np.empty(LANES, "f")
    for r in range(len(rows)):
        row, query, total = rows[r], queries[owners[r]], np.float32(0)
        for part in range(sums.shape[1]):
            for i in range(LANES):
                lanes[i] = (row[part * LANES + i] - query[part * LANES + i]) ** 2
            for i in range(4):
                total += (lanes[i] + lanes[i + 4]) + (lanes[i + 8] + lanes[i + 12])
            sums[r, part] = total / 2
    return sums


def _estimates(
    memory: View, truth: Truth, widest: Sketcher, pool: Executor
) -> Iterator[tuple[Sketcher, NDArray[Any]]]:
    """Each sketcher worth trying, with the gaps (n, pool) that it estimates. The last is whole."""
    frame, (count, size) = widest.frame, truth.rows.shape
    whole = np.minimum(unrounded_gaps(truth.distances, frame), 1e30).astype(np.float32)

    def shortened(values: NDArray[np.float32]) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """The widest sketches, and what the rows lose at each width."""
        short, rests = replace(widest, rest_weight=1)(values)
        kept = _half_squares(short, 0 * short[:1], np.zeros(len(short), np.int64))
        return short, rests[:, None] + kept[:, -1:] - kept

    if widest.basis is not None:
        queries, owns = shortened(truth.queries)
        terms = np.empty((2, count * size, widest.width // LANES), np.float32)
        # In the order of the rows, since a scaled stream can only be read in runs.
        order, step = truth.rows.argsort(axis=None), max(1, 2**19 // len(frame.centre))

        def measure(pairs: NDArray[np.int64]) -> None:
            short, terms[1, pairs] = shortened(taken(memory, truth.rows.take(pairs)))
            terms[0, pairs] = _half_squares(short, queries, pairs // size)

        list(pool.map(measure, np.split(order, range(step, len(order), step))))
        for width in (width for width in WIDTHS if width <= widest.width):
            gaps, lost = terms[..., width // LANES - 1].reshape(2, count, size).copy()
            own = owns[:, [width // LANES - 1]]
            with np.errstate(over="ignore"):
                shares = ((whole - gaps) / (lost + own).clip(1e-30)).clip(0, 1)
            weight = round(float(np.median(shares)), 1)
            yield (
                replace(widest.narrowed(width), rest_weight=weight),
                np.float32(weight) * lost + gaps,
            )
    yield Sketcher(frame), whole


def _length(
    gaps: NDArray[np.float32], true: NDArray[np.bool_], k: int, misses: float
) -> int | None:
    """The shortlist's length that keeps misses to that share, or None if the pool is too small.

    Any k of the pool's `true` rows will do.
    """
    needed = np.sort(np.where(true, gaps, np.inf), axis=1)[:, :k]
    ranks = list(map(np.searchsorted, np.sort(gaps, axis=1), needed))
    length = max(k, 1 + int(np.quantile(ranks, 1 - misses, method="higher")))
    if length > 0.6 * gaps.shape[1]:
        return None
    return length + (length - k) // 4 + 2  # Rows from beyond the pool compete too.


def sufficient(
    memory: View,
    truth: Truth,
    widest: Sketcher,
    residuals: NDArray[np.float32],
    k: int,
    misses: float,
    pool: Executor,
) -> list[tuple[Sketcher, int]]:
    """The sketchers that can keep misses to that share, each with its shortlists' length.

    residuals (n, 1): the queries' gaps from their centres, which set the error of their codes.
    """
    noise = np.random.default_rng(0).standard_normal(truth.rows.shape, np.float32)
    # Rows that differ by less than float32 can tell in the frame have the same sketch.
    lengths = np.linalg.norm(Sketcher(widest.frame)(truth.queries).values, axis=1, keepdims=True)
    noise *= np.float32(_CODE_NOISE) * residuals + (lengths * np.float32(2**-22)) ** 2 + _FAINTEST
    tied = truth.distances <= truth.distances[:, [k - 1]]
    # Ties can fill the pool, and then hide the rows that a narrow sketch would mistake for them.
    first = (np.arange(tied.shape[1]) < k) | (truth.distances == 0)
    return [
        (sketcher, length)
        for sketcher, gaps in _estimates(memory, truth, widest, pool)
        if (length := _length(gaps + noise, tied if sketcher.basis is None else first, k, misses))
    ]
