"""Checks on rows already passed, which raise the effort of the rows after them.

The tuner sees only the rows before an epoch, and knows no delay. So some of the epoch's own rows
are also searched exactly, each at its real horizon, and their misses are counted at each level of
effort. A level has a debt: its misses beyond those allowed, summed over the checked rows, and never
below zero (Page's CUSUM). A row takes the lowest level whose debt is small, and an exact search if
there is none.

Debts follow from the features of earlier rows alone, and not from what the join found for them. So
a part that starts in mid-stream comes to the same levels.
"""

from collections.abc import Callable
from functools import cached_property
from itertools import accumulate
from math import isqrt

import numpy as np
from numpy.typing import NDArray

from stream.neighbours.cache import Block
from stream.neighbours.exact.join import ExactJoin
from stream.neighbours.interface import Queries
from stream.neighbours.settings import Search
from stream.rows import spread_rows, taken

_MISSES_SEEN = 160  # Among the rows checked while the stream doubles, if the recall is as asked.
_FEWEST, _MOST = 256, 4096  # Such rows.
_CLOSEST = 16  # Checked rows are at least so far apart, on average.
_TOLERANCE = 0.1  # The debt that bars a level, as a share of the misses allowed to those rows.

# Queries (n, d), their horizons and a level -> where their recent rows begin (n,), and their
# neighbours among the rows before those.
SearchLists = Callable[
    [NDArray[np.float32], NDArray[np.int64], int], tuple[NDArray[np.int64], Block]
]


def checked_rows(seed: int, per_doubling: int, start: int, stop: int) -> NDArray[np.int64]:
    """Those from `start` to `stop` of an endless seeded series, which thins out as it goes."""
    first, found = _CLOSEST * per_doubling, []
    for doubling in range(1 + (max(stop - 1, 0) // first).bit_length()):
        low, high = (first << doubling - 1 if doubling else 0), first << doubling
        rows = spread_rows(np.random.default_rng([seed, doubling, 5]), low, high, per_doubling)
        found.append(rows[(start <= rows) & (rows < stop)])
    return np.concatenate(found)


def barred(misses: NDArray[np.float64], allowed: float, most: float) -> NDArray[np.bool_]:
    """Whether a level's debt is above `most`, before the first checked row and after each.

    The debt stops at twice that, so that effort falls again when the stream gets easier.
    """
    excess = (misses - allowed).tolist()
    debts = accumulate(excess, lambda debt, more: min(max(debt + more, 0), 2 * most), initial=0.0)
    return np.array(list(debts)) > most


class Checks:
    """The checks of one epoch's queries, from a little before it up to query `stop`."""

    def __init__(
        self,
        exact: ExactJoin,
        queries: Queries,
        stop: int,
        fitted: int,
        wanted: Search,
        search: SearchLists,
        levels: int,
    ) -> None:
        """The lists were fitted on `fitted` rows, and have so many `levels`."""
        self._exact, self._queries, self._search = exact, queries, search
        self._allowed, self._levels = 1 - wanted.recall, levels
        # A long epoch can afford more, and then a chance run of misses raises no effort. Test rows
        # cannot: they are few, and more checks would cost several times their own search.
        affordable = 0 if queries.held_out else isqrt(fitted) / 2
        enough = max(_MISSES_SEEN / (exact.k * self._allowed), affordable)
        per_doubling = int(np.clip(enough, _FEWEST, _MOST))
        self._most_debt = _TOLERANCE * per_doubling * self._allowed
        first = 0 if queries.held_out else max(0, fitted * 7 // 8 - queries.first)
        self._rows = checked_rows(wanted.seed, per_doubling, first, stop)
        self._misses = [[np.zeros(0) for _ in range(levels)] for _ in queries.horizons]

    def _values(self, rows: NDArray[np.int64]) -> NDArray[np.float32]:
        return taken(self._queries.view, self._queries.first + rows)

    def _horizons(self, graph: int, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        limits = self._queries.horizons[graph]
        return np.concatenate([limits(row, row + 1) for row in rows.tolist()])

    @cached_property
    def _true(self) -> list[Block]:
        """The checked rows' neighbours in each graph, in two passes over the learned rows."""
        rows, graphs = self._rows, range(len(self._misses))
        horizons = [self._horizons(graph, rows) for graph in graphs]
        return self._exact.scattered(self._values(rows), horizons)

    def _misses_at(self, graph: int, level: int, count: int) -> NDArray[np.float64]:
        """For the first `count` checked rows, the share of k neighbours that this level misses."""
        if len(rows := self._rows[len(self._misses[graph][level]) : count]):
            cuts, far = self._search(self._values(rows), self._horizons(graph, rows), level)
            self._count(graph, level, cuts, far)
        return self._misses[graph][level][:count]

    def _count(self, graph: int, level: int, cuts: NDArray[np.int64], far: Block) -> None:
        """Take in what this level found for the next checked rows."""
        known = self._misses[graph][level]
        true = self._true[graph].at(slice(len(known), len(known) + len(cuts)))
        # The recent rows are searched exactly, and a row as near as the k-th counts as found.
        wanted = ((true.rows >= 0) & (true.rows < cuts[:, None])).sum(axis=1)
        found = ((far.rows >= 0) & (far.distances <= true.distances[:, -1:])).sum(axis=1)
        self._misses[graph][level] = np.append(known, (wanted - found).clip(0) / self._exact.k)

    def searched(self, start: int, cuts: list[NDArray[np.int64]], far: list[Block]) -> None:
        """Check level 0 from a batch's own results, which spares the lists a second reading."""
        before, count = self._rows.searchsorted([start, start + len(cuts[0])]).tolist()
        if len(at := self._rows[before:count] - start):
            for graph, (own, block) in enumerate(zip(cuts, far, strict=True)):
                self._misses_at(graph, 0, before)
                self._count(graph, 0, own[at], block.at(at))

    def levels(self, start: int, stop: int) -> list[NDArray[np.int64]]:
        """For each graph, the level of each of these queries. The one past the lists' is exact."""
        passed = self._rows.searchsorted(np.arange(start, stop))
        count, found = int(passed[-1]), []
        for graph in range(len(self._misses)):
            levels = np.zeros(count + 1, np.int64)  # By how many checks have been passed.
            for level in range(self._levels):
                if not (levels[passed[0] :] == level).any():
                    break
                misses = self._misses_at(graph, level, count)
                levels += (levels == level) & barred(misses, self._allowed, self._most_debt)
            found.append(levels[passed])
        return found
