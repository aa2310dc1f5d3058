"""The exact join with a memory that holds only some of the learned rows, each for its lifetime.

Queries are taken in runs. The rows that are held at some time during a run are gathered, in their
order, and searched as a short stream of their own, in which a query passes over the rows that have
left. A run ends when half as many rows have arrived as were held at its start. So a query scans
little more than it can see, and each row is encoded about three times.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from stream.errors import InputError
from stream.horizon import Lifetimes
from stream.kernels.canonical import inverse_lengths
from stream.neighbours.budget import Budget
from stream.neighbours.cache import Block
from stream.neighbours.exact.filters import choose_kernel
from stream.neighbours.exact.join import CpuExact, ExactJoin, Stretch, spans
from stream.neighbours.exact.search import ExactSearch, Fit
from stream.neighbours.interface import Advance, Queries
from stream.rows import View, read_only, taken
from stream.runtime.scratch import gigabytes

_LEAST_ARRIVALS = 4096  # A shorter run would not pay for its setting up.
_LEAST_TILE = 512


def _bytes_held(lifetimes: Lifetimes, dim: int) -> int:
    """The rows, and their copy while they move."""
    return 8 * lifetimes.most * dim


def check_room(lifetimes: Lifetimes, dim: int, budget: Budget) -> None:
    if _bytes_held(lifetimes, dim) > budget.index_bytes:
        raise InputError(
            f"A search among {lifetimes.most:,} held rows keeps them in memory, and "
            f"{gigabytes(budget.memory)} is too little. Raise --memory, or lower --capacity or "
            "--labelled."
        )


class _Held:
    """The rows in memory during a range of horizons, which only moves forward."""

    def __init__(self, view: View, ends: NDArray[np.int32], dim: int) -> None:
        self._view, self._ends = view, ends
        self.rows = np.zeros(0, np.int64)
        self.values = np.zeros((0, dim), np.float32)
        self.first = self._last = 0

    def move_to(self, first: int, last: int) -> None:
        staying = (self._ends[self.rows] > first) & (self.rows < last)
        arriving = self._last + np.flatnonzero(self._ends[self._last : last] > first)
        kept = int(staying.sum())
        values = np.empty((kept + len(arriving), self.values.shape[1]), np.float32)
        self.values.compress(staying, axis=0, out=values[:kept])
        if len(arriving):
            values[kept:] = taken(self._view, arriving)
        self.rows, self.values = np.append(self.rows[staying], arriving), read_only(values)
        self.first, self._last = first, last


class LifetimeJoin(ExactJoin):
    """Searches each set of horizons by itself, since a later horizon may lack an earlier's rows."""

    def __init__(self, cpu: CpuExact, k: int, lifetimes: Lifetimes) -> None:
        super().__init__(cpu, k)
        self._ends, self._arrivals = lifetimes.ends, np.flatnonzero(lifetimes.ends)
        self._held: dict[int, _Held] = {}  # For each set of horizons.
        self._bytes = _bytes_held(lifetimes, self.dim)

    def _run_length(self, horizons: NDArray[np.int64], held: int) -> int:
        """How many of these queries make the next run."""
        after = self._arrivals.searchsorted(horizons[0]) + max(held // 2, _LEAST_ARRIVALS)
        if after >= len(self._arrivals):
            return len(horizons)
        return int(horizons.searchsorted(self._arrivals[after], "right"))

    def _among(self, held: _Held, horizons: NDArray[np.int64]) -> ExactSearch:
        """A search of the held rows, numbered from 0, by queries with these horizons."""
        ends = self._ends[held.rows]
        own_ends = np.where(ends > horizons[-1], len(ends) + 1, held.rows.searchsorted(ends))
        tiling = self.cpu.tiling(len(horizons))
        tile = min(tiling.tile_rows, max(_LEAST_TILE, len(ends) // 3 // 64 * 64))
        tiling = replace(
            tiling, tile_rows=tile, tiles_at_once=tiling.tiles_at_once * tiling.tile_rows // tile
        )
        memory, kernel = Stretch(0, held.values), choose_kernel()[1]
        return ExactSearch(memory, self.k, self.cosine, kernel, tiling, self.place.pool, own_ends)

    def _block(self, which: int, values: NDArray[np.float32], horizons: NDArray[np.int64]) -> Block:
        held = self._held.get(which)
        if held is None or held.first > horizons[0]:
            held = _Held(self.memory, self._ends, self.dim)
        if self._bytes * (which + 1) <= self.place.index_bytes:
            self._held[which] = held
        shape = len(values), self.k
        found = Block(np.full(shape, -1, np.int32), np.full(shape, np.inf, np.float32))
        start, fit = 0, None
        while start < len(values):
            in_memory = np.count_nonzero(self._ends[held.rows] > horizons[start])
            run = slice(start, start + self._run_length(horizons[start:], int(in_memory)))
            held.move_to(int(horizons[run][0]), int(horizons[run][-1]))
            if len(held.rows):
                fit = self._search_run(held, values[run], horizons[run], fit, found.at(run))
            start = run.stop
        return found

    def _search_run(
        self,
        held: _Held,
        values: NDArray[np.float32],
        horizons: NDArray[np.int64],
        fit: Fit | None,
        out: Block,
    ) -> Fit:
        """Write the run's neighbours to `out`. Returns the frame, for the next runs to share."""
        search, limits = self._among(held, horizons), held.rows.searchsorted(horizons)
        if fit is None or fit[1] is None:  # Memory may have grown enough for narrowing to pay.
            fit = search.fit(values, limits, None)
        rows, out.distances[:] = search(values, limits, lambda _: None, None, fit)
        out.rows[:] = np.where(rows < 0, -1, held.rows[rows])
        if self.cosine:  # A zero row is equally near to all, so it gets the earliest that are held.
            for query in np.flatnonzero(inverse_lengths(values) == 0):
                horizon = horizons[query]
                seen = held.rows[(held.rows < horizon) & (self._ends[held.rows] > horizon)]
                count = min(len(seen), self.k)
                out.rows[query], out.distances[query] = -1, np.inf
                out.rows[query, :count], out.distances[query, :count] = seen[:count], 1
        return fit

    def pieces(
        self, queries: Queries, start: int, stop: int, advance: Advance
    ) -> Iterator[list[Block]]:
        step = self.batch_rows(stop, len(queries.horizons))
        for first, last in spans(start, stop, step):
            values = queries.view.read(queries.first + first, queries.first + last)
            each = [limits(first, last) for limits in queries.horizons]
            blocks = [self._block(which, values, horizons) for which, horizons in enumerate(each)]
            advance(float(each[-1].sum()))
            yield blocks
