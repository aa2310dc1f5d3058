"""The approximate join of a run of queries, epoch by epoch.

A query's neighbours are the nearest, by the canonical routine, of two sets of rows: all rows from
its cut to its horizon, and its shortlist among the rows before the cut. Both depend only on the
query and on rows before it, so batches, threads, memory and other delays change nothing.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from stream.neighbours.approx.checks import Checks
from stream.neighbours.approx.epochs import Epoch, EpochSchedule, Lengths
from stream.neighbours.approx.gap_tile import GapTile, Portable
from stream.neighbours.approx.growing import bytes_at_widths, bytes_per_row
from stream.neighbours.approx.index import Index, ListIndex
from stream.neighbours.approx.partition import Partition
from stream.neighbours.approx.tuner import Tuner, widest_basis
from stream.neighbours.budget import Budget
from stream.neighbours.cache import Block
from stream.neighbours.exact.filters import choose_kernel
from stream.neighbours.exact.int8_filter import Int8Filter
from stream.neighbours.exact.join import ExactJoin
from stream.neighbours.exact.rerank import rescored
from stream.neighbours.exact.search import Known
from stream.neighbours.interface import Advance, Queries, Searcher
from stream.neighbours.settings import Search
from stream.rows import View, read_only, read_whole
from stream.runtime.progress import log

LENGTHS = Lengths()
_LEAST_BATCH = 2**19
# Times the allowed misses. Lists are tuned at their sparsest, and the recent rows miss nothing.
_MARGIN = 1.0
MakeIndex = Callable[[View, Partition, GapTile, Budget], Index]


@dataclass(frozen=True)
class _Fitted:
    rows: int
    partition: Partition
    index: Index


def _cuts(epoch: Epoch, horizons: NDArray[np.int64]) -> NDArray[np.int64]:
    """Where the lists end for queries with these horizons, and their recent rows begin."""
    cuts = np.minimum(horizons - LENGTHS.recent, epoch.trusted) // LENGTHS.step * LENGTHS.step
    return np.where(cuts < LENGTHS.exact // 2, 0, cuts)


class ApproxJoin:
    """A `Searcher` that keeps the earlier rows in the lists of `make_index`."""

    def __init__(
        self,
        exact: ExactJoin,
        wanted: Search,
        make_index: MakeIndex,
        kernel_name: str,
        *,
        own_lists: bool,
    ) -> None:
        """`own_lists`: whether the index is ours, which gives the tuner more to choose from."""
        self._exact, self._make_index, self._wanted = exact, make_index, wanted
        self._memory, self._k, self._place = exact.memory, exact.k, exact.place
        self.kernel_name, kernel = kernel_name, choose_kernel()[1]
        self._tile: GapTile = kernel.tile if isinstance(kernel, Int8Filter) else Portable()
        self._schedule = EpochSchedule(self._memory, exact.cosine, wanted.seed, LENGTHS, self._tile)
        self._tuner = Tuner(
            self._memory,
            exact.engine,
            self._k,
            exact.cosine,
            _MARGIN * (1 - wanted.recall),
            wanted.seed,
            LENGTHS.recent,
            self._tile,
            self._place.pool,
            own_lists=own_lists,
        )
        self._fitted: _Fitted | None = None
        self._unfit, self._at_level_0 = {0}, True

    def _fit(self, rows: int) -> _Fitted | None:
        if rows in self._unfit or rows < 16 * self._k:
            return None
        if self._fitted is None or self._fitted.rows != rows:
            self._fitted = None  # Frees the old index first.
            if (partition := self._tuner.fit(rows)) is None:
                log.info(
                    "From row %s lists cannot reach the recall: searching exactly.", f"{rows:,}"
                )
                self._unfit.add(rows)
                return None
            index = self._make_index(self._memory, partition, self._tile, self._place)
            self._fitted = _Fitted(rows, partition, index)
        return self._fitted

    def _bytes_per_query(self, partition: Partition, graphs: int, level: int = 0) -> int:
        length = partition.length_at(level)
        proposing = partition.probe_type.itemsize * partition.probes_at(level) + 8 * length
        ranking = 12 * length + graphs * (4 * length + 24 * self._k)
        return 4 * self._exact.dim + 64 + graphs * (4 * length + 24) + max(proposing, ranking)

    def _room(self, partition: Partition, graphs: int, level: int = 0) -> int:
        """The most queries that may be searched together."""
        room = self._place.batch_bytes // self._bytes_per_query(partition, graphs, level)
        return max(1, min(room, 2**31 // partition.length_at(level)))

    def batch_rows(self, learned: int, graphs: int) -> int:
        """Each batch reads all learned rows once, so it should not be a small share of them."""
        if self._fitted is None:
            return self._exact.batch_rows(learned, graphs)
        return min(self._room(self._fitted.partition, graphs), max(_LEAST_BATCH, learned // 8))

    def bytes_held(self, learned: int, graphs: int) -> int:
        held = self._exact.bytes_held(learned, graphs)
        if self._fitted is None:
            return held
        partition, rows = (
            self._fitted.partition,
            min(learned // 2, self.batch_rows(learned, graphs)),
        )
        lists = min(self._place.index_bytes, 2 * learned * bytes_per_row(partition.estimator))
        return held + lists + rows * self._bytes_per_query(partition, graphs)

    def _far(
        self,
        index: Index,
        values: NDArray[np.float32],
        cuts: list[NDArray[np.int64]],
        level: int,
        first: int | None = None,
        advance: Advance = lambda _: None,
    ) -> list[Block]:
        """For each set of cuts, the neighbours that the lists give among the rows before them."""
        proposals = index.proposals(values, first, cuts, level, advance)
        sets = range(len(cuts))
        groups = [slice(None)] if index.nested else [slice(at, at + 1) for at in sets]
        how = self._k, self._exact.cosine, self._place.pool
        return [
            block
            for group in groups
            for block in rescored(self._memory, values, proposals[group], cuts[group], *how)
        ]

    def _checks(self, fitted: _Fitted, epoch: Epoch, queries: Queries, stop: int) -> Checks:
        def search(
            values: NDArray[np.float32], horizons: NDArray[np.int64], level: int
        ) -> tuple[NDArray[np.int64], Block]:
            cuts = _cuts(epoch, horizons)
            return cuts, self._far(fitted.index, values, [cuts], level)[0]

        levels = fitted.partition.levels
        return Checks(self._exact, queries, stop, fitted.rows, self._wanted, search, levels)

    def _search_at(
        self,
        level: int,
        fitted: _Fitted,
        values: NDArray[np.float32],
        cuts: list[NDArray[np.int64]],
        wanted: NDArray[np.bool_],
        far: list[Block],
    ) -> None:
        """Put in `far` the neighbours at this level, of the queries `wanted` (graphs, n)."""
        graphs, chosen = np.flatnonzero(wanted.any(axis=1)), np.flatnonzero(wanted.any(axis=0))
        exactly, count = level == fitted.partition.levels, len(graphs)
        size = (
            self._exact.batch_rows(0, count)
            if exactly
            else self._room(fitted.partition, count, level)
        )
        for own in np.array_split(chosen, -(-len(chosen) // max(1, size // 4))):
            some, ends = read_only(values[own]), [cuts[graph][own] for graph in graphs]
            if exactly:
                found = [self._exact.engine(some, limits, self._k) for limits in ends]
            else:
                found = self._far(fitted.index, some, ends, level)
            for graph, block in zip(graphs, found, strict=True):
                at = np.flatnonzero(wanted[graph, own])
                far[graph].rows[own[at]], far[graph].distances[own[at]] = block.at(at)

    def _batch(
        self,
        fitted: _Fitted,
        epoch: Epoch,
        checks: Checks,
        queries: Queries,
        span: tuple[int, int],
        advance: Advance,
    ) -> list[Block]:
        start, stop = (queries.first + edge for edge in span)
        values = read_whole(queries.view, start, stop, self._place.pool)
        horizons = [limits(*span) for limits in queries.horizons]
        cuts = [_cuts(epoch, limits) for limits in horizons]
        cost, first = self._wanted.cost(horizons[-1]), None if queries.held_out else start
        # Level 0 is nearly always enough. Its search also puts the batch in the lists, where the
        # checks will need it, so it goes first unless the last batch ended above it.
        if hopeful := self._at_level_0:
            far = self._far(fitted.index, values, cuts, 0, first, lambda part: advance(part * cost))
            checks.searched(span[0], cuts, far)
        else:
            shape = len(values), self._k
            far = [Block(np.empty(shape, np.int32), np.empty(shape, np.float32)) for _ in cuts]
        levels = np.array(checks.levels(*span))
        self._at_level_0 = not levels[:, -1].all()
        if queries.held_out:  # Nothing comes before the first test rows to be checked.
            levels[:, : max(0, LENGTHS.recent - start)] = fitted.partition.levels
        for level in np.unique(levels).tolist():
            if level or not hopeful:
                self._search_at(level, fitted, values, cuts, levels == level, far)
        advance(0 if hopeful else cost)
        return [
            self._exact.completed(values, limits, Known(cut, block), LENGTHS.step)
            for limits, cut, block in zip(horizons, cuts, far, strict=True)
        ]

    def pieces(
        self, queries: Queries, start: int, stop: int, advance: Advance
    ) -> Iterator[list[Block]]:
        if queries.held_out:
            learned = int(queries.horizons[0](0, 1)[0])
            spans = [(start, stop, self._schedule.epochs(learned, learned + 1)[0])]
        else:
            first = queries.first
            epochs = self._schedule.epochs(first + start, first + stop)
            spans = [(epoch.start - first, epoch.stop - first, epoch) for epoch in epochs]
        for begin, end, epoch in spans:
            if (fitted := self._fit(epoch.fitted)) is None:
                done = begin
                for blocks in self._exact.pieces(queries, begin, end, lambda _: None):
                    rows = len(blocks[0].rows)
                    advance(self._wanted.cost(queries.horizons[-1](done, done + rows)))
                    done += rows
                    yield blocks
                continue
            batches = -(-(end - begin) // self.batch_rows(fitted.rows, len(queries.horizons)))
            edges = [begin + (end - begin) * i // batches for i in range(batches + 1)]
            checks = self._checks(fitted, epoch, queries, end)
            for span in pairwise(edges):
                yield self._batch(fitted, epoch, checks, queries, span, advance)
            del fitted, checks


class OwnLists:
    """The approximate half of an `Engine` that uses our own lists, which are on the CPU."""

    approx_suffix = ""

    def approximate(self, exact: ExactJoin, search: Search) -> Searcher:
        return ApproxJoin(exact, search, ListIndex, choose_kernel()[0], own_lists=True)

    def working_bytes(self, rows: int, dim: int, budget: Budget) -> int:
        """Lists go to disk when they outgrow half of the index's memory."""
        lists = rows * bytes_at_widths(widest_basis(dim), dim) * 5 // 4
        return lists if 2 * lists > budget.index_bytes else 0
