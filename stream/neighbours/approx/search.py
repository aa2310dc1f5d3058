"""The approximate join of a run of queries, epoch by epoch.

The first epoch is searched exactly. Each later one doubles the stream, and has lists that were
fitted on rows before it. A query's neighbours are the nearest on its shortlist, by the canonical
routine. They depend only on the query and on rows before it, so batches, threads, memory and other
delays change nothing.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from stream.kernels.canonical import NO_NEIGHBOUR
from stream.neighbours.approx.codes import WIDEST_LEAD, Coder, fine_words
from stream.neighbours.approx.lists import Index, Places, bytes_per_row
from stream.neighbours.approx.scan import NO_LIMIT, SEARCH, Task, scan
from stream.neighbours.approx.steering import Efforts, Steering, checked_queries, checks_wanted
from stream.neighbours.approx.tile import HALF, SCALE, TERMS, GapTile, Portable, Records
from stream.neighbours.budget import Budget
from stream.neighbours.cache import Block
from stream.neighbours.exact.filters import choose_kernel
from stream.neighbours.exact.frame import unrounded_gaps
from stream.neighbours.exact.int8_filter import Int8Filter
from stream.neighbours.exact.join import ExactJoin, spans
from stream.neighbours.exact.rerank import rescored
from stream.neighbours.interface import Advance, Queries, horizons_at, recalls
from stream.neighbours.settings import Search
from stream.rows import read_only, read_whole, spread_rows, taken


@dataclass(frozen=True)
class Lengths:
    """What suits long streams. Tests shrink them."""

    exact: int = 32_768  # Rows in the first epoch.
    lists: float = 0.6  # How many there are, over the rows to the power of 2 / 3.
    thrifty: bool = True  # Whether to search exactly where lists would cost as much.


LENGTHS = Lengths()
_UNSEEN = 16  # The last of so many parts of the rows before an epoch is checked, and not fitted on.
_ROWS_FOR_CODER = 4096
_LEAST_BATCH, _QUERIES_PER_TASK = 2**20, 16_384
# Costs, in rows screened: of a row that passes the screen, and of one in an exact search.
_PASSING_COST, _EXACT_COST = 25, 0.6
Int64s = NDArray[np.int64]


def working_bytes(rows: int, dim: int, budget: Budget) -> int:
    """At most what the lists of so many rows write to the scratch folder."""
    lists = rows * bytes_per_row(dim)
    return lists if lists > budget.index_bytes else 0


@dataclass(frozen=True)
class _Asked:
    """Ascending queries."""

    values: NDArray[np.float32]
    places: Places
    horizons: list[Int64s]


def _paired_gaps(left: Records, right: Records) -> NDArray[np.float64]:
    """Records (n, 1 or k, words) -> (n, k)."""
    a, b = (side[..., TERMS:].view(np.int8) for side in (left, right))
    x, y = (side[..., :TERMS].view(np.float32).astype(np.float64) for side in (left, right))
    products = np.einsum("...i,...i", a, b, dtype=np.int32)
    return np.asarray(x[..., HALF] + y[..., HALF] - x[..., SCALE] * y[..., SCALE] * products)


def _needs(index: Index, asked: _Asked, k: int, true: Block) -> tuple[Efforts, NDArray[np.float64]]:
    """The least efforts at which `scan` finds each true neighbour, and each query's scale of gaps.

    `true` is as long as a shortlist.
    """
    coder, centres, rows = index.coder, index.lists.centres, true.rows[:, :k]
    limits = unrounded_gaps(true.distances[:, -1:], coder.frame).clip(max=NO_LIMIT)
    own, own_lists = asked.places.gaps[:, None].astype(float), asked.places.lists[:, None]
    lists = index.places.lists[rows]
    distinct, places = np.unique(rows.ravel().clip(0).astype(np.int64), return_inverse=True)
    parts = np.split(distinct, range(2048, len(distinct), 2048))
    theirs = index.pool.map(lambda part: coder.listed(taken(index.memory, part))[0], parts)
    leads, screens = (codes[:, None] for codes in coder(asked.values)[:2])
    margins = _paired_gaps(leads, centres[lists]) - (2 * own + np.maximum(own, limits)) / 3
    screened = _paired_gaps(screens, np.concatenate(list(theirs))[places.reshape(rows.shape)])
    shares = screened / limits.clip(1e-30)
    unneeded = (rows < 0) | (limits <= coder.frame.grain)  # Copies fill a shortlist at once.
    margins[unneeded | (lists == own_lists)] = shares[unneeded] = -np.inf
    return Efforts(margins, shares), (own + np.where(limits < NO_LIMIT, limits, 0))[:, 0]


def _task(index: Index, asked: _Asked, efforts: list[Efforts], length: int, part: Int64s) -> Task:
    searches = np.zeros((len(part), len(efforts)), SEARCH)
    for own, (margins, shares), horizons in zip(searches.T, efforts, asked.horizons, strict=True):
        own["own"], own["horizon"] = asked.places.gaps[part], horizons[part]
        own["margin"], own["share"] = margins[part], shares[part]
        own["limit"] = np.where(own["margin"] < np.inf, NO_LIMIT, 0)
    codes = index.coder(read_only(asked.values.take(part, axis=0)))
    shortlists = np.full((searches.size, length), NO_NEIGHBOUR)
    return Task(asked.places.cells[part], asked.places.lists[part], *codes, searches, shortlists)


def _parts(cells: NDArray[np.int32], wanted: Int64s, threads: int) -> list[Int64s]:
    """Each task's queries, the largest task first. Those of one cell share the most lists."""
    wanted = wanted[cells[wanted].astype(np.uint8).argsort(kind="stable")]
    size = max(16, min(_QUERIES_PER_TASK, len(wanted) // (3 * threads)))
    edges = np.flatnonzero(np.diff(cells[wanted]) * (size > 256)) + 1  # Few queries mix cells.
    whole = [own for own in np.split(wanted, edges) if len(own)]
    parts = [part for own in whole for part in np.array_split(own, -(-len(own) // size))]
    return sorted(parts, key=len, reverse=True)


class ApproxJoin:
    """A `Searcher` that keeps the earlier rows in lists, on the CPU."""

    def __init__(self, exact: ExactJoin, wanted: Search) -> None:
        self._exact, self._wanted = exact, wanted
        self._memory, self._k, self._place = exact.memory, exact.k, exact.place
        self._length = self._k + max(4, self._k // 4)  # Of a shortlist.
        self.kernel_name, kernel = choose_kernel()
        self._tile: GapTile = kernel.tile if isinstance(kernel, Int8Filter) else Portable()
        self._indexes: dict[int, Index] = {}  # The last epoch's, by its start.

    def _index(self, epoch: int) -> Index:
        if epoch not in self._indexes:
            self._indexes.clear()
            memory, fitted, seed = self._memory, epoch - epoch // _UNSEEN, self._wanted.seed
            rows = spread_rows(np.random.default_rng([seed, epoch]), 0, fitted, _ROWS_FOR_CODER)
            coder = Coder.fitted(taken(memory, rows), self._exact.cosine, epoch)
            stop, count = min(2 * epoch, len(memory)), int(LENGTHS.lists * fitted ** (2 / 3))
            index = Index(self._tile, memory, coder, fitted, stop, seed, self._place, count)
            self._indexes[epoch] = index
        return self._indexes[epoch]

    def _bytes_per_query(self, graphs: int) -> int:
        dim = self._exact.dim
        return 4 * (dim + fine_words(dim)) + 2 * WIDEST_LEAD + graphs * (80 + 32 * self._length)

    def batch_rows(self, learned: int, graphs: int) -> int:
        """Each batch reads all learned rows once, so it should not be a small share of them."""
        if learned < LENGTHS.exact:
            return self._exact.batch_rows(learned, graphs)
        room = self._place.batch_bytes // self._bytes_per_query(graphs)
        return max(1, min(room, 2**31 // (graphs * self._length), max(_LEAST_BATCH, learned // 4)))

    def bytes_held(self, learned: int, graphs: int) -> int:
        lists = min(self._place.index_bytes, learned * bytes_per_row(self._exact.dim))
        queries = min(learned // 2, self.batch_rows(learned, graphs))
        held = self._exact.bytes_held(learned, graphs)
        return held + lists + queries * self._bytes_per_query(graphs)

    def _asked(
        self, index: Index, queries: Queries, which: Int64s, values: NDArray[np.float32]
    ) -> _Asked:
        horizons = [horizons_at(limits, which) for limits in queries.horizons]
        if not queries.held_out:
            rows = queries.first + which
            some = slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] < len(rows) else rows
            places = Places._make(own[some] for own in index.places)
            return _Asked(values, places, horizons)

        def placed(span: tuple[int, int]) -> Places:
            return index.centres.places(index.coder.leads(values[slice(*span)]))

        parts = self._place.pool.map(placed, spans(0, len(values), 4096))
        return _Asked(values, Places._make(map(np.concatenate, zip(*parts, strict=True))), horizons)

    def _in_lists(
        self, index: Index, asked: _Asked, efforts: list[Efforts], advance: Advance | None = None
    ) -> tuple[list[Block], NDArray[np.void]]:
        """Each graph's neighbours where its margin is finite. Checks, which have no `advance`, also
        get their searches (n, graphs), with the work counted."""
        pool, count, graphs = self._place.pool, len(asked.values), len(efforts)
        listed = np.any([own.margins < np.inf for own in efforts], axis=0)
        parts = _parts(asked.places.cells, np.flatnonzero(listed), self._place.threads)
        proposals = np.empty((count, graphs, self._length), np.int32)
        proposals[~listed] = -1
        done, waiting = np.zeros((0 if advance else count, graphs), SEARCH), dict[int, Task]()

        def searched(stage: int, at: int) -> int:
            part = parts[at]
            task = waiting.pop(at) if stage else _task(index, asked, efforts, self._length, part)
            task = task._replace(counting=not advance)
            scan(self._tile, index.lists, task, index.stages[stage], near=not stage)
            if stage + 1 < len(index.stages):
                waiting[at] = task
            else:
                proposals[part] = task.shortlists.astype(np.int32).reshape(len(part), graphs, -1)
                if task.counting:
                    done[part] = task.searches
            return len(part)

        for stage in range(len(index.stages)):
            for size in pool.map(partial(searched, stage), range(len(parts))):
                if advance:
                    advance(size / count / len(index.stages))
        how = self._k, self._exact.cosine, pool
        return rescored(self._memory, asked.values, proposals, *how), done

    def _efforts(
        self, index: Index, queries: Queries, epoch: int, stop: int
    ) -> tuple[Int64s, list[Efforts]]:
        """The checked queries before `stop`, and each graph's efforts before each and after all."""
        k, recall, first = self._k, self._wanted.recall, queries.first
        count, unseen = checks_wanted(k, recall), epoch // _UNSEEN
        start = 0 if queries.held_out else epoch - first
        lead = range(begin := max(0, start - unseen), max(start, begin + min(unseen, count // 2)))
        if stop <= lead.stop:
            return np.arange(0), [Efforts(np.full(1, np.inf), np.zeros(1))] * len(queries.horizons)
        which = checked_queries([self._wanted.seed, epoch, 1], count, lead, first, stop)
        asked = self._asked(index, queries, which, taken(queries.view, first + which))
        truths = ExactJoin(self._exact.cpu, self._length).scattered(asked.values, asked.horizons)
        needs = (_needs(index, asked, k, true) for true in truths)
        steerings = [Steering(*own, int(which.searchsorted(lead.stop)), recall) for own in needs]
        found, done = self._in_lists(index, asked, [s.reckoned.at(slice(-1)) for s in steerings])
        efforts = []
        for steering, block, true, searches in zip(steerings, found, truths, done.T, strict=True):
            misses = 1 - recalls(block, Block(true.rows[:, :k], true.distances[:, :k]))
            costs = searches["pairs"] + _PASSING_COST * searches["passed"].astype(np.float64)
            losses = (costs - _EXACT_COST * searches["horizon"]) * LENGTHS.thrifty
            efforts.append(steering.corrected(np.nan_to_num(misses), losses))
        return which, efforts

    def _batch(
        self, index: Index, asked: _Asked, efforts: list[Efforts], advance: Advance
    ) -> list[Block]:
        cost = self._wanted.cost(asked.horizons[-1])
        blocks, _ = self._in_lists(index, asked, efforts, lambda share: advance(share * cost))
        exactly = np.array([own.margins == np.inf for own in efforts])
        every = np.flatnonzero(exactly.any(axis=0))
        for span in spans(0, len(every), self._exact.batch_rows(0, len(blocks))):
            some = every[slice(*span)]
            graphs = np.flatnonzero(exactly[:, some].any(axis=1))
            values, ends = read_only(asked.values[some]), [asked.horizons[g][some] for g in graphs]
            for graph, true in zip(graphs, self._exact.scattered(values, ends), strict=True):
                at = np.flatnonzero(exactly[graph, some])
                blocks[graph].rows[some[at]], blocks[graph].distances[some[at]] = true.at(at)
            advance(cost * float(exactly[:, some].all(axis=0).sum()) / len(asked.values))
        return blocks

    def _epochs(self, queries: Queries, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Each epoch's first row, or 0 for the exact one, and the range of its queries."""
        while start < stop:
            held_out = queries.held_out
            row = max(
                int(queries.horizons[0](0, 1)[0]) - 1 if held_out else queries.first + start, 0
            )
            after = LENGTHS.exact << (row // LENGTHS.exact).bit_length()
            end = stop if held_out else min(stop, after - queries.first)
            yield after // 2 if after > max(LENGTHS.exact, 32 * self._k) else 0, start, end
            start = end

    def _listed(
        self, queries: Queries, epoch: int, start: int, stop: int, advance: Advance
    ) -> Iterator[list[Block]]:
        index, first = self._index(epoch), queries.first
        checked, efforts = self._efforts(index, queries, epoch, stop)
        batches = -(-(stop - start) // self.batch_rows(epoch, len(efforts)))
        for low, high in pairwise(np.linspace(start, stop, batches + 1).astype(int).tolist()):
            values = read_whole(queries.view, first + low, first + high, self._place.pool)
            asked = self._asked(index, queries, np.arange(low, high), values)
            served = np.diff((checked + 1).clip(low, high), prepend=low, append=high)
            each = [Efforts(*(own.repeat(served) for own in one)) for one in efforts]
            yield self._batch(index, asked, each, advance)
            del asked, values

    def pieces(
        self, queries: Queries, start: int, stop: int, advance: Advance
    ) -> Iterator[list[Block]]:
        for epoch, begin, end in self._epochs(queries, start, stop):
            if epoch:
                yield from self._listed(queries, epoch, begin, end, advance)
                continue
            for blocks in self._exact.pieces(queries, begin, end, lambda _: None):
                begin += (rows := len(blocks[0].rows))
                advance(self._wanted.cost(queries.horizons[-1](begin - rows, begin)))
                yield blocks
