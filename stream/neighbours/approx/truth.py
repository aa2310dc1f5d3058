"""Earlier rows that stand in for the queries to come, with their true neighbours."""

from math import isqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream.neighbours.exact import Exact
from stream.rows import View, read_only, spread_rows, taken


class Truth(NamedTuple):
    """Even queries are from all the past, and odd ones from its last sixteenth."""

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
