"""An epoch's lists: their centres by k-means, which list a row joins, and which a query probes.

The centres are themselves kept in lists, so the same kernel finds a row's nearest.
"""

from concurrent.futures import Executor
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stream.neighbours.approx.gap_tile import GapTile
from stream.neighbours.approx.lists import Residuals, packed, records_of
from stream.neighbours.approx.scan import Probing, scan
from stream.neighbours.approx.shortlist import EMPTY, gaps_of, rows_of
from stream.neighbours.approx.sketch import Sketcher, Sketches
from stream.runtime.compiler import compiled

_PER_GROUP, _LEAST_GROUPS = 384, 24
_ROWS_PER_TASK = 2048
_ROUNDS = 6
_NEAREST = 8


@compiled
def list_means(
    values: NDArray[np.float32], lists: NDArray[np.int32], centres: NDArray[np.float32]
) -> NDArray[np.float32]:
    """The mean of each list's rows. A list with no rows keeps its centre."""
    sums, counts = np.zeros(centres.shape), np.zeros(len(centres))
    for r in range(len(values)):
        counts[lists[r]] += 1
        total, value = sums[lists[r]], values[r]
        for i in range(len(value)):
            total[i] += value[i]
    means = centres.copy()
    for which in range(len(means)):
        for i in range(means.shape[1] if counts[which] else 0):
            means[which, i] = sums[which, i] / counts[which]
    return means


def _grouped(
    values: NDArray[np.float32], count: int, tile: GapTile
) -> tuple[NDArray[np.int32], NDArray[np.float32], float]:
    """Each row's group, the groups' middles, and the mean squared distance from them."""
    if count < 2:
        groups = np.zeros(len(values), np.int32)
        middles = list_means(values, groups, values[:1])
    else:
        above = k_means(values, count, tile, rounds=3)
        groups, middles = above.assigned(values), above.values
    return groups, middles, float(np.square(values - middles[groups], dtype=np.float64).mean())


class Centres:
    """The lists' centres, coded so that the nearest to a row are found quickly."""

    def __init__(self, values: NDArray[np.float32], tile: GapTile) -> None:
        """values: (lists, width)."""
        self.values, self._tile = values, tile
        count = len(values)
        groups, middles, spread = _grouped(values, count // _PER_GROUP, tile)
        # Codes cannot tell centres apart that are far from their middle.
        if count > 2 * _LEAST_GROUPS:
            finer = _grouped(values, max(count // 64, _LEAST_GROUPS), tile)
            if finer[2] < spread / 8:
                groups, middles, _ = finer
        records = records_of(values, np.zeros(count, np.float32), middles, groups)
        self._lists = packed(Residuals(records, groups, np.arange(count, dtype=np.int32)), middles)

    def __len__(self) -> int:
        return len(self.values)

    def nearest(self, rows: NDArray[np.float32], count: int) -> NDArray[np.uint64]:
        """(n, width) -> (n, count) shortlist keys, nearest first."""
        kept, groups = np.full((len(rows), count), EMPTY), len(self._lists.sizes)
        step = max(48, min(_ROWS_PER_TASK, 2**16 // count))
        for first in range(0, len(rows), step):
            part = rows[first : first + step]
            queries = Probing(part, np.zeros(len(part), np.int64), np.full(len(part), len(self)))
            every = np.tile(np.arange(groups, dtype=np.int32), (len(part), 1))
            scan(self._tile, self._lists, queries, [every], kept[first : first + step])
        kept.sort(axis=1)
        return kept

    def assigned(
        self, rows: NDArray[np.float32], pool: Executor | None = None
    ) -> NDArray[np.int32]:
        parts = [rows[at : at + _ROWS_PER_TASK] for at in range(0, len(rows), _ROWS_PER_TASK)]
        keys = (pool.map if pool else map)(self.nearest, parts, [1] * len(parts))
        return rows_of(np.concatenate(list(keys))[:, 0])


def k_means(
    sample: NDArray[np.float32],
    count: int,
    tile: GapTile,
    pool: Executor | None = None,
    rounds: int = _ROUNDS,
) -> Centres:
    """At most `count` centres, starting from evenly spaced rows of the sample (n, width)."""
    centres = Centres(sample[:: -(-len(sample) // count)].copy(), tile)
    for _ in range(rounds):
        centres = Centres(list_means(sample, centres.assigned(sample, pool), centres.values), tile)
    return centres


def reaches(keys: NDArray[np.uint64]) -> NDArray[np.float32]:
    """How far beyond a query's nearest few centres each of its centres (n, m) lies.

    A boundary's distance from the query is the excess gap over the distance between centres, and
    that grows as the root of the nearest gaps. The nearest centre is always in reach.
    """
    gaps = gaps_of(keys).clip(1e-30)
    usual = gaps[:, :_NEAREST].cumsum(axis=1)[:, -1:] / np.float32(min(_NEAREST, gaps.shape[1]))
    beyond: NDArray[np.float32] = (gaps - usual) / np.sqrt(usual)
    beyond[:, 0] = -np.inf
    return beyond


@dataclass(frozen=True, eq=False)
class Partition:
    """All that the tuner chose for an epoch."""

    sketcher: Sketcher
    placer: Sketcher  # A few leading columns suffice to tell lists apart.
    centres: Centres  # In the placer's columns.
    means: NDArray[np.float32]  # The same in the sketcher's: (lists, width).
    probes: int  # The most lists that a query probes, ...
    reach: float  # ... if they are within this reach.
    length: int  # Of a shortlist.
    evened: bool  # Whether the placer's columns are rescaled.
    levels: int  # Of effort, that cost less than an exact search. Level 0 is as tuned.

    def probes_at(self, level: int) -> int:
        return min(self.probes << level, len(self.centres))

    def length_at(self, level: int) -> int:
        return self.length * (1 + level)

    @property
    def longest(self) -> int:
        """Of the shortlists at any level."""
        return self.length_at(self.levels - 1)

    def sketched(self, values: NDArray[np.float32]) -> tuple[Sketches, NDArray[np.float32]]:
        """Rows (n, d) -> their sketches, and the columns that place them."""
        sketches, width = self.sketcher(values), self.placer.width
        if self.sketcher.basis is None:
            whole = sketches.values
            narrow = self.placer.basis is not None
            return sketches, self.placer.projected(whole.copy())[0] if narrow else whole
        if self.evened or self.sketcher.width < width:
            return sketches, self.placer(values).values
        return sketches, np.ascontiguousarray(sketches.values[:, :width])

    def probed(self, places: NDArray[np.float32], level: int) -> NDArray[np.int32]:
        """The lists (n, probes) to probe, nearest first, then -1. A row joins its nearest.

        Each level of effort doubles a query's lists.
        """
        keys = self.centres.nearest(places, self.probes_at(level))
        counts = (reaches(keys[:, : self.probes]) <= self.reach).sum(axis=1, keepdims=True)
        return np.where(np.arange(keys.shape[1]) < counts << level, rows_of(keys), np.int32(-1))
