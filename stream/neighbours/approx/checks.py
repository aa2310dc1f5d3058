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
from itertools import accumulate, count

import numpy as np
from numpy.typing import NDArray

from stream.neighbours.cache import Block
from stream.neighbours.exact.join import ExactJoin
from stream.neighbours.exact.search import Known
from stream.neighbours.interface import Queries, joined_blocks
from stream.rows import read_only, spread_rows, taken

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
    for doubling in count():
        low, high = (first << doubling - 1 if doubling else 0), first << doubling
        rows = spread_rows(np.random.default_rng([seed, doubling, 5]), low, high, per_doubling)
        found.append(rows[(start <= rows) & (rows < stop)])
        if high >= stop:
            break
    return np.concatenate(found)


def barred(misses: NDArray[np.float64], allowed: float, most: float) -> NDArray[np.bool_]:
    """Whether a level's debt is above `most`, before the first checked row and after each.

    The debt stops at twice that, so that effort falls again when the stream gets easier.
    """
    excess = (misses - allowed).tolist()
    debts = accumulate(excess, lambda debt, more: min(max(debt + more, 0), 2 * most), initial=0.0)
    return np.array(list(debts)) > most


class Checks:
    """The checks of one epoch's queries. They begin at query `first`, a little before it."""

    def __init__(
        self,
        exact: ExactJoin,
        queries: Queries,
        first: int,
        allowed: float,
        seed: int,
        search: SearchLists,
        levels: int,
    ) -> None:
        """`allowed` is the share of neighbours that may be missed, and `levels` the lists'."""
        self._exact, self._queries, self._search = exact, queries, search
        self._allowed, self._seed, self._levels = allowed, seed, levels
        self._per_doubling = int(np.clip(_MISSES_SEEN / (exact.k * allowed), _FEWEST, _MOST))
        self._most_debt = _TOLERANCE * self._per_doubling * allowed
        self._checked_to, self._rows = first, np.zeros(0, np.int64)
        nothing = Block(np.zeros((0, exact.k), np.int32), np.zeros((0, exact.k), np.float32))
        self._true = [nothing for _ in queries.horizons]
        self._misses = [[np.zeros(0) for _ in range(levels)] for _ in queries.horizons]

    def _values(self, rows: NDArray[np.int64]) -> NDArray[np.float32]:
        return taken(self._queries.view, self._queries.first + rows)

    def _horizons(self, graph: int, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        limits = self._queries.horizons[graph]
        return np.concatenate([limits(row, row + 1) for row in rows.tolist()])

    def _check_up_to(self, stop: int) -> None:
        """Find the true neighbours of further rows, in two passes however many the graphs."""
        rows = checked_rows(self._seed, self._per_doubling, self._checked_to, stop)
        self._checked_to = stop
        if not len(rows):
            return
        values, exact = self._values(rows), self._exact
        least, *others = (self._horizons(graph, rows) for graph in range(len(self._true)))
        found = [exact.engine(values, least, exact.k)]
        if others:
            again = np.arange(len(rows)).repeat(len(others))
            known = Known(least[again], found[0].at(again))
            rest = exact.completed(read_only(values[again]), np.stack(others, 1).ravel(), known)
            found += [rest.at(slice(at, None, len(others))) for at in range(len(others))]
        self._rows = np.append(self._rows, rows)
        self._true = [joined_blocks(pair) for pair in zip(self._true, found, strict=True)]

    def _misses_at(self, graph: int, level: int) -> NDArray[np.float64]:
        """For each checked row, the share of its k neighbours that this level misses."""
        known = self._misses[graph][level]
        if len(rows := self._rows[len(known) :]):
            true = self._true[graph].at(slice(len(known), None))
            cuts, far = self._search(self._values(rows), self._horizons(graph, rows), level)
            # The recent rows are searched exactly, and a row as near as the k-th counts as found.
            wanted = ((true.rows >= 0) & (true.rows < cuts[:, None])).sum(axis=1)
            found = ((far.rows >= 0) & (far.distances <= true.distances[:, -1:])).sum(axis=1)
            self._misses[graph][level] = np.append(known, (wanted - found).clip(0) / self._exact.k)
        return self._misses[graph][level]

    def levels(self, start: int, stop: int) -> list[NDArray[np.int64]]:
        """For each graph, the level of each of these queries. The one past the lists' is exact."""
        self._check_up_to(stop)
        passed = self._rows.searchsorted(np.arange(start, stop))
        found = []
        for graph in range(len(self._true)):
            levels = np.zeros(len(self._rows) + 1, np.int64)  # By how many checks have been passed.
            for level in range(self._levels):
                if not (levels[passed[0] :] == level).any():
                    break
                misses = self._misses_at(graph, level)
                levels += (levels == level) & barred(misses, self._allowed, self._most_debt)
            found.append(levels[passed])
        return found
