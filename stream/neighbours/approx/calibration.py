"""What the tuner measures on: earlier rows that stand in for the queries to come.

Their true neighbours show how wide sketches must be, how long shortlists, and how strict a screen,
to keep the recall.
"""

from concurrent.futures import Executor
from dataclasses import replace
from math import isqrt
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream.neighbours.approx.residuals import LANES
from stream.neighbours.approx.sketch import Sketcher
from stream.neighbours.exact.frame import Frame, unrounded_gaps
from stream.neighbours.interface import Exact
from stream.rows import View, read_only, spread_rows, taken
from stream.runtime.compiler import compiled

WIDTHS = (16, 32, 48, 64, 80, 96, 128, 160, 192, 256, 384, 512)
_FAINTEST = 1e-30
_CODE_NOISE = 0.005  # Of a gap from codes, relative to the query's gap from its centre.
_REST_WEIGHTS = 0.0, 0.2, 0.4  # Of a screen.
_SCREENED_QUERIES = 96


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


def enough(needs: NDArray[Any], misses: float) -> float:
    """What meets all but that share of `Truth`'s needs (n, k), and nearly so in either half."""
    groups = (needs, misses), (needs[::2], 1.3 * misses), (needs[1::2], 1.3 * misses)
    return max(float(np.quantile(own, 1 - share, method="higher")) for own, share in groups)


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


def _shortened(
    widest: Sketcher, values: NDArray[np.float32]
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """The widest sketches (n, width), and what the rows lose at each width (n, width / 16)."""
    short, rests = replace(widest, rest_weight=1)(values)
    kept = _half_squares(short, 0 * short[:1], np.zeros(len(short), np.int64))
    return short, rests[:, None] + kept[:, -1:] - kept


class _Pairs(NamedTuple):
    """Queries and their true neighbours, at each width."""

    gaps: NDArray[np.float32]  # (n, m, width / 16): of the sketches
    lost: NDArray[np.float32]  # The same shape: by the neighbour
    own: NDArray[np.float32]  # (n, 1, width / 16): lost by the query

    def at(self, width: int) -> "_Pairs":
        return _Pairs._make(terms[..., width // LANES - 1].copy() for terms in self)


def _pairs(
    memory: View,
    queries: NDArray[np.float32],
    rows: NDArray[np.int32],
    widest: Sketcher,
    pool: Executor,
) -> _Pairs:
    (count, size), (short, own) = rows.shape, _shortened(widest, queries)
    terms = np.empty((2, count * size, widest.width // LANES), np.float32)
    # In the order of the rows, since a scaled stream can only be read in runs.
    order, step = rows.argsort(axis=None), max(1, 2**18 // queries.shape[1])

    def measure(pairs: NDArray[np.int64]) -> None:
        others, terms[1, pairs] = _shortened(widest, taken(memory, rows.take(pairs)))
        terms[0, pairs] = _half_squares(others, short, pairs // size)

    list(pool.map(measure, np.split(order, range(step, len(order), step))))
    gaps, lost = terms.reshape(2, count, size, -1)
    return _Pairs(gaps, lost, own[:, None])


def _true_gaps(truth: Truth, frame: Frame) -> NDArray[np.float32]:
    return np.minimum(unrounded_gaps(truth.distances, frame), 1e30).astype(np.float32)


def estimates(
    memory: View, truth: Truth, widest: Sketcher, pool: Executor
) -> list[tuple[Sketcher, NDArray[Any]]]:
    """Each sketcher worth trying, with the gaps (n, pool) that it estimates. The last is whole."""
    whole = _true_gaps(truth, widest.frame)
    if widest.basis is None:
        return [(widest, whole)]
    pairs = _pairs(memory, truth.queries, truth.rows, widest, pool)

    def estimate(width: int) -> tuple[Sketcher, NDArray[Any]]:
        gaps, lost, own = pairs.at(width)
        with np.errstate(over="ignore"):
            shares = ((whole - gaps) / (lost + own).clip(1e-30)).clip(0, 1)
        weight = round(float(np.median(shares)), 1)
        return replace(widest.narrowed(width), rest_weight=weight), np.float32(weight) * lost + gaps

    widths = [width for width in WIDTHS if width <= widest.width]
    return [*pool.map(estimate, widths), (Sketcher(widest.frame), whole)]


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
    truth: Truth,
    estimated: list[tuple[Sketcher, NDArray[Any]]],
    residuals: NDArray[np.float32] | None,
    k: int,
    misses: float,
    pool: Executor,
) -> list[tuple[Sketcher, int]]:
    """The sketchers that can keep misses to that share, each with its shortlists' length.

    residuals (n, 1): the queries' gaps from their centres, which set the error of their codes.
    Fine codes have none, since they are of the rows themselves.
    """
    whole = estimated[-1][0]
    lengths = np.linalg.norm(whole(truth.queries).values, axis=1, keepdims=True)
    residuals = lengths**2 / 2 if residuals is None else residuals
    noise = np.random.default_rng(0).standard_normal(truth.rows.shape, np.float32)
    # Rows that differ by less than float32 can tell in the frame have the same sketch.
    noise *= np.float32(_CODE_NOISE) * residuals + (lengths * np.float32(2**-22)) ** 2 + _FAINTEST
    tied = truth.distances <= truth.distances[:, [k - 1]]
    # Ties can fill the pool, and then hide the rows that a narrow sketch would mistake for them.
    first = (np.arange(tied.shape[1]) < k) | (truth.distances == 0)

    def option(sketcher: Sketcher, gaps: NDArray[Any]) -> tuple[Sketcher, int | None]:
        return sketcher, _length(gaps + noise, tied if sketcher is whole else first, k, misses)

    options = pool.map(option, *zip(*estimated, strict=True))
    return [(sketcher, length) for sketcher, length in options if length]


class Screen(NamedTuple):
    sketcher: Sketcher
    stretch: float
    passing: float  # The share of all rows that it lets through to the fine codes.


def screens(
    memory: View,
    truth: Truth,
    probed: NDArray[np.bool_],
    others: NDArray[np.float32],
    widest: Sketcher,
    length: int,
    misses: float,
    pool: Executor,
) -> list[Screen]:
    """The best screen of each width that loses only that share of the neighbours.

    A neighbour is lost if its stretched gap is past the end of the shortlist. Only those count
    that are in `probed` (n, k) lists. `others` (m, d) are random rows.
    """
    pairs = _pairs(memory, truth.queries, truth.rows[:, : probed.shape[1]], widest, pool)
    limits = _true_gaps(truth, widest.frame)[:, :length][:, -1:]
    some = slice(None, None, len(limits) // _SCREENED_QUERIES | 1)
    (queries, own), (rows, lost) = (_shortened(widest, x) for x in (truth.queries[some], others))

    def best(width: int) -> Screen:
        near, at, q, m = pairs.at(width), width // LANES - 1, queries[:, :width], rows[:, :width]
        gaps = np.square(m).sum(axis=1) / 2 - q @ m.T
        halves, options = np.square(q).sum(axis=1, keepdims=True) / 2, []
        for weight in _REST_WEIGHTS:
            shares = (near.gaps + weight * (near.lost + near.own)) / limits.clip(_FAINTEST)
            most = max(enough(np.where(probed, shares, 0), misses), 0.1)
            bounds = most * limits[some] - halves - weight * own[:, [at]]
            passing = np.count_nonzero(gaps + weight * lost[:, at] <= bounds) / gaps.size
            sketcher = replace(widest.narrowed(width), rest_weight=weight)
            options.append(Screen(sketcher, 1 / most, passing if most < 10 else 1))
        return min(options, key=lambda screen: screen.passing)

    def quietly(width: int) -> Screen:
        with np.errstate(over="ignore", invalid="ignore"):
            return best(width)

    return list(pool.map(quietly, [width for width in WIDTHS if width <= widest.width]))
