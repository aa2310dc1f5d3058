"""The lists' centres: k-means, and each row's nearest. The centres are themselves kept in lists."""

from concurrent.futures import Executor

import numpy as np
from numpy.typing import NDArray

from stream.neighbours.approx.gap_tile import GapTile
from stream.neighbours.approx.lists import Coded, packed, records_of
from stream.neighbours.approx.scan import Probing, scan
from stream.neighbours.approx.shortlist import EMPTY, rows_of
from stream.runtime.compiler import compiled

_PER_GROUP, _LEAST_GROUPS = 384, 24
_ROWS_PER_TASK = 2048
_ROUNDS = 6


@compiled
def list_means(
    values: NDArray[np.float32], lists: NDArray[np.int32], centres: NDArray[np.float32]
) -> NDArray[np.float32]:
    """A list with no rows keeps its centre."""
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
    def __init__(self, values: NDArray[np.float32], tile: GapTile) -> None:
        """values: (lists, width)."""
        self.values, self._tile = values, tile
        count = len(values)
        groups, middles, spread = _grouped(values, count // _PER_GROUP, tile)
        if (
            count > 2 * _LEAST_GROUPS
        ):  # Codes cannot tell centres apart that are far from their middle.
            finer = _grouped(values, max(count // 64, _LEAST_GROUPS), tile)
            groups, middles, _ = finer if finer[2] < spread / 8 else (groups, middles, spread)
        records = records_of(values, np.zeros(count, np.float32), middles, groups)
        self._lists = packed(Coded(records, groups, np.arange(count, dtype=np.int32)), middles)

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
