"""Fitting an epoch's lists, and choosing the least work that reaches the wanted recall.

A neighbour is missed if its list is not probed, if a screen stops it, or if its sketch ranks it
past the end of the shortlist. The allowed misses are shared among the three. Costs are fixed
figures and not timings, so the choice is the same on every machine.
"""

from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream.neighbours.approx.calibration import (
    WIDTHS,
    Truth,
    enough,
    estimates,
    sampled_truth,
    screens,
    sufficient,
)
from stream.neighbours.approx.centres import Centres, k_means, list_means, reaches
from stream.neighbours.approx.gap_tile import GapTile
from stream.neighbours.approx.partition import Estimator, Partition
from stream.neighbours.approx.shortlist import gaps_of, rows_of
from stream.neighbours.approx.sketch import Sketcher, principal_basis
from stream.neighbours.exact.frame import frame_around
from stream.neighbours.exact.operands import weights_of
from stream.neighbours.interface import Exact
from stream.rows import View, read_only, spread_rows, taken

_LEADING = 64  # Columns that place a row in a list.
_EVENINGS = (128, 3), (192, 2)  # More columns, and the square roots that even them out.
_WORTH_EVENING = 12  # Rows scanned for each list that there is.
_WIDEST_FOR_PCA = 8192
_PROBES_SHARE, _SCREEN_SHARE = 0.7, 0.15  # Of the misses. The shortlist has the rest.
# Costs, in columns of one pair: of a pair besides its columns, of one that passes a screen and of
# each of its fine columns, of a place on the shortlist, and of a product in making a sketch.
_PAIR_COST, _PASSING_COST, _FINE_COST, _CANDIDATE_COST, _SKETCH_COST = 16, 1500, 6, 45_000, 8
_SCAN_COST = 128  # Of a pair, until its columns have been chosen.
_GROWTH = 1.5  # Of the lists, by the middle of their epoch.
_MOST_SCANNED = 0.6  # Of all rows. Beyond it an exact search is as quick.
_MOST_LEVELS = 8
# A stream misses about four fifths of what its lists were tuned for. From `_HUGE` rows on, so many
# rows are checked that chance no longer raises the effort, and most of the rest can be spent too.
_HUGE, _SPARE_MISSES = 2**24, 0.2
_SAMPLED_VALUES = 2**27
_ROWS_PER_TASK = 2048


def widest_basis(dim: int) -> int:
    """The most principal components that a sketch or a screen keeps. With 0, rows stay whole."""
    return max((w for w in WIDTHS if w <= 0.75 * dim and dim <= _WIDEST_FOR_PCA), default=0)


class _Placing(NamedTuple):
    placer: Sketcher
    centres: Centres
    rows: NDArray[np.int64]  # Some distinct rows, ...
    lists: NDArray[np.int32]  # ... and the lists that they join.
    probes: int
    reach: float
    scanned: float  # Rows, by the mean query.
    found: NDArray[np.bool_]  # (n, k): whether each true neighbour is in a probed list.

    @property
    def cost(self) -> float:
        """In columns of one pair. A row meets the centres as a query, and in the next epoch."""
        return _GROWTH * _SCAN_COST * self.scanned + 2 * self.placer.width * len(self.centres)


@dataclass(frozen=True)
class Tuner:
    """Fits each epoch's `Partition` to the rows before it."""

    memory: View
    exact: Exact
    k: int
    cosine: bool
    misses: float  # 1 - recall.
    seed: int
    burst: int
    tile: GapTile
    pool: Executor
    own_lists: bool  # Only ours can have a screen, or rescale the columns that place a row.

    def _sketched(self, sketcher: Sketcher, rows: NDArray[np.int64]) -> NDArray[np.float32]:
        out = np.empty((len(rows), sketcher.width), np.float32)

        def fill(first: int) -> None:
            part = slice(first, first + _ROWS_PER_TASK)
            out[part] = sketcher(taken(self.memory, rows[part])).values

        list(self.pool.map(fill, range(0, len(rows), _ROWS_PER_TASK)))
        return out

    def _widest(self, rng: np.random.Generator, rows: int) -> Sketcher:
        sample = taken(self.memory, spread_rows(rng, 0, rows, 4096))
        few, dim = read_only(sample[::4].copy()), sample.shape[1]
        frame = frame_around(few, weights_of(few, self.cosine), self.cosine)
        width = widest_basis(dim)
        return Sketcher(frame, principal_basis(sample, frame, width) if width else None)

    def _probing(
        self, sketcher: Sketcher, centres: Centres, truth: Truth
    ) -> tuple[int, float, NDArray[np.int32], NDArray[np.bool_]]:
        """The most probes, the reach, the lists (n, probes) in it, and the neighbours in them."""
        keys = centres.nearest(sketcher(truth.queries).values, len(centres))
        order, ranks = rows_of(keys), np.empty(keys.shape, np.int32)
        np.put_along_axis(ranks, order, np.arange(len(centres), dtype=np.int32), 1)
        wanted, places = np.unique(truth.rows[:, : self.k], return_inverse=True)
        lists = centres.assigned(self._sketched(sketcher, wanted.astype(np.int64)), self.pool)
        ranks = np.take_along_axis(ranks, lists[places].reshape(-1, self.k), 1)
        misses = _PROBES_SHARE * self.misses
        probes = min(len(centres), max(8, 1 + int(enough(ranks, misses / 3))))
        beyond = reaches(keys[:, :probes])
        needed = np.take_along_axis(beyond, ranks.clip(max=probes - 1), 1)
        reach = enough(np.where(ranks < probes, needed, np.inf), misses)
        found = (ranks < probes) & (needed <= reach)
        return probes, reach, np.where(beyond <= reach, order[:, :probes], -1), found

    def _placing(self, placer: Sketcher, rows: int, truth: Truth, fewer: int = 1) -> _Placing:
        """With `fewer` times fewer lists than usual, and as many times fewer rows to fit them."""
        rng, count = np.random.default_rng([self.seed, rows, 4]), max(2, int(rows**0.625 / 2.5))
        size = min(max(24 * count, rows // 16), 128 * count, _SAMPLED_VALUES // placer.width)
        count, chosen = count // fewer, spread_rows(rng, 0, rows, size // fewer)
        sample = self._sketched(placer, chosen)
        hashes = sample.view(np.uint64) @ rng.integers(2**63, size=placer.width // 2, dtype="u8")
        distinct = np.sort(np.unique(hashes, return_index=True)[1])
        sample = sample[distinct]
        centres = k_means(sample, count, self.tile, self.pool)
        lists = centres.assigned(sample, self.pool)
        del sample
        probes, reach, probed, found = self._probing(placer, centres, truth)
        sizes = np.append(np.bincount(lists, minlength=len(centres)) * rows / len(chosen), 0)
        scanned = float(sizes[probed].sum(axis=1).mean())
        return _Placing(placer, centres, chosen[distinct], lists, probes, reach, scanned, found)

    def _estimator(
        self, rows: int, truth: Truth, widest: Sketcher, plain: _Placing, best: _Placing
    ) -> Estimator | None:
        """The cheapest that keeps to its share of the misses, with a screen or without."""
        few, dim = truth.some(256), truth.queries.shape[1]
        estimated, misses = estimates(self.memory, few, widest, self.pool), self.misses
        residuals = gaps_of(plain.centres.nearest(plain.placer(few.queries).values, 1))
        left = (1 - _PROBES_SHARE) * misses
        alone = sufficient(few, estimated, residuals, self.k, left, self.pool)
        options = [(Estimator(*option), 0.0) for option in alone]

        def cost(estimator: Estimator, passing: float) -> float:
            scanning = best.scanned * (estimator.scanned.width + _PAIR_COST)
            refining = passing * (_PASSING_COST + _FINE_COST * estimator.final.width)
            sketchers = estimator.scanned, estimator.final, best.placer
            products = dim * max(0 if own.basis is None else own.width for own in sketchers)
            rest = _CANDIDATE_COST * estimator.length + _SKETCH_COST * products
            return float(_GROWTH * (scanning + refining) + rest)

        if self.own_lists and widest.basis is not None:
            left -= _SCREEN_SHARE * misses
            fine = sufficient(few, estimated, None, self.k, left, self.pool)
            if fine:
                final, length = min(fine, key=lambda o: cost(Estimator(best.placer, o[1], o[0]), 0))
                rng = np.random.default_rng([self.seed, rows, 6])
                others = taken(self.memory, spread_rows(rng, 0, rows, min(rows // 8, 8192)))
                how = widest, length, _SCREEN_SHARE * misses, self.pool
                for screen in screens(self.memory, truth, best.found, others, *how):
                    estimator = Estimator(screen.sketcher, length, final, screen.stretch)
                    options.append((estimator, min(screen.passing * rows, best.scanned)))
        return min(options, key=lambda option: cost(*option))[0] if options else None

    def _placings(self, rows: int, truth: Truth, widest: Sketcher) -> tuple[_Placing, _Placing]:
        """That by the leading columns, and the best. Huge fits are compared at half their size."""
        fewer = 2 if rows >= _HUGE else 1
        best = plain = self._placing(widest.narrowed(_LEADING), rows, truth, fewer)
        # k-means follows the strongest directions, and may miss clusters that lie in the rest.
        for width, roots in _EVENINGS if self.own_lists and widest.basis is not None else ():
            if best.scanned <= _WORTH_EVENING * len(best.centres):
                break
            placer = widest.narrowed(width).evened(truth.queries, roots)
            if (even := self._placing(placer, rows, truth, fewer)).cost >= best.cost:
                break
            best = even
        return plain, self._placing(best.placer, rows, truth) if fewer > 1 else best

    def fit(self, rows: int) -> Partition | None:
        """Lists fitted on the first `rows` rows, or None if only an exact search will do."""
        rng = np.random.default_rng([self.seed, rows, 2])
        truth = sampled_truth(self.memory, self.exact, rng, rows, self.k, self.misses, self.burst)
        spare = _SPARE_MISSES * self.misses * (1 - self.misses) if rows >= _HUGE else 0
        return replace(self, misses=self.misses + spare)._partition(
            rows, truth, self._widest(rng, rows)
        )

    def _partition(self, rows: int, truth: Truth, widest: Sketcher) -> Partition | None:
        plain, best = self._placings(rows, truth, widest)
        placer, centres, chosen, lists, probes, reach, scanned, _ = best
        if scanned > _MOST_SCANNED * rows:
            return None
        if (estimator := self._estimator(rows, truth, widest, plain, best)) is None:
            return None
        step = -(-len(chosen) // (16 * len(centres)))
        wide = self._sketched(estimator.scanned, chosen[::step])
        # A list that the sample missed takes any row's place: that costs only precision.
        means = list_means(
            wide, lists[::step].copy(), np.resize(wide, (len(centres), wide.shape[1]))
        )
        levels = int(np.clip(1 + np.log2(_MOST_SCANNED * rows / max(scanned, 1)), 1, _MOST_LEVELS))
        return Partition(estimator, placer, centres, means, probes, reach, levels)
