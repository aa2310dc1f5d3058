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

import os, time
E = lambda n, v: type(v)(os.environ.get(n, v))
DEBUG = E("DEBUG", 0)
def lap(name, last=[0.0, 0.0], *more):
    now = time.perf_counter(), time.process_time()
    SPENT[name] = SPENT.get(name, 0) + np.array([now[0] - last[0], now[1] - last[1]]); last[:] = now
SPENT = {}


@dataclass(frozen=True)
class Lengths:
    """What suits long streams. Tests shrink them."""

    exact: int = 32_768  # Rows in the first epoch.
    lists: float = 1  # Times the usual length.
    thrifty: bool = True  # Whether to search exactly where lists would cost as much.


LENGTHS = Lengths()
_ROWS_FOR_CODER = 4096
_LEAST_BATCH, _QUERIES_PER_TASK = 2**20, E("TASK", 16384)
_WORTH = E("WORTH", 0.6)  # An exact search of a row, against screening it in a list.
_PASSING = 25  # A row that passes the screen, against one that does not.
Int64s = NDArray[np.int64]


def working_bytes(rows: int, dim: int, budget: Budget) -> int:
    """At most what the lists of so many rows write to the scratch folder."""
    lists = rows * bytes_per_row(dim, TERMS + min(WIDEST_LEAD, dim + 16) // 4) * 9 // 8
    return lists if lists > budget.index_bytes else 0


def _paired_gaps(left: Records, right: Records) -> NDArray[np.float64]:
    a, b = (side[..., TERMS:].view(np.int8).astype(np.int32) for side in (left, right))
    x, y = (side[..., :TERMS].view(np.float32).astype(np.float64) for side in (left, right))
    return np.asarray(x[..., HALF] + y[..., HALF] - x[..., SCALE] * y[..., SCALE] * (a * b).sum(-1))


@dataclass(frozen=True)
class _Asked:
    """Ascending queries."""

    values: NDArray[np.float32]
    leads: Records
    places: Places
    horizons: list[Int64s]


class ApproxJoin:
    """A `Searcher` that keeps the earlier rows in lists, on the CPU."""

    def __init__(self, exact: ExactJoin, wanted: Search) -> None:
        self._exact, self._wanted = exact, wanted
        self._memory, self._k, self._place = exact.memory, exact.k, exact.place
        self._length = self._k + max(E("SPARE", 4), self._k // 4)
        self.kernel_name, kernel = choose_kernel()
        self._tile: GapTile = kernel.tile if isinstance(kernel, Int8Filter) else Portable()
        self._indexes: dict[int, Index] = {}  # The last epoch's, by its start.

    def _index(self, epoch: int) -> Index:
        if epoch not in self._indexes:
            self._indexes.clear()
            fitted, seed = epoch - epoch // 16, self._wanted.seed
            rows = spread_rows(np.random.default_rng([seed, epoch]), 0, fitted, _ROWS_FOR_CODER)
            coder = Coder.fitted(taken(self._memory, rows), self._exact.cosine, epoch)
            stop = min(2 * epoch, len(self._memory))
            lap("coder")
            self._indexes[epoch] = Index(
                self._tile, self._memory, coder, fitted, stop, seed, self._place, 2 * LENGTHS.lists
            )
            lap("index")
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
        lists = learned * bytes_per_row(self._exact.dim, TERMS + WIDEST_LEAD // 4)
        queries = min(learned // 2, self.batch_rows(learned, graphs)) * self._bytes_per_query(graphs)
        held = self._exact.bytes_held(learned, graphs)
        return held + min(self._place.index_bytes, lists) + queries

    def _asked(
        self, index: Index, queries: Queries, which: Int64s, values: NDArray[np.float32]
    ) -> _Asked:
        horizons = [horizons_at(limits, which) for limits in queries.horizons]
        if not queries.held_out:
            rows = queries.first + which
            rows = slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] < len(rows) else rows
            places = Places._make(own[rows] for own in index.places)
            return _Asked(values, index.leads[rows], places, horizons)

        def placed(span: tuple[int, int]) -> tuple[NDArray[np.int32], ...]:
            leads = index.coder(values[slice(*span)])[0]
            return leads, *index.centres.places(leads)

        parts = self._place.pool.map(placed, spans(0, len(values), 4096))
        leads, *rest = map(np.concatenate, zip(*parts, strict=True))
        return _Asked(values, leads, Places(*rest), horizons)

    def _in_lists(
        self, index: Index, asked: _Asked, efforts: list[Efforts], advance: Advance | None = None
    ) -> tuple[list[Block], NDArray[np.void]]:
        """Each graph's neighbours where its margin is finite, and the searches (n, graphs)."""
        pool, graphs, cells = self._place.pool, len(efforts), asked.places.cells
        wanted = np.flatnonzero(np.any([own.margins < np.inf for own in efforts], axis=0))
        wanted = wanted[cells[wanted].astype(np.uint8).argsort(kind="stable")]
        proposals = np.full((len(cells), graphs, self._length), -1, np.int32)
        done = np.zeros((len(cells) if advance is None else 0, graphs), SEARCH)
        size = max(16, min(_QUERIES_PER_TASK, len(wanted) // (4 * self._place.threads)))
        edges = np.flatnonzero(np.diff(cells[wanted], prepend=-1)) if size > 1024 else [0]
        parts = [
            part
            for own in np.split(wanted, edges[1:])
            for part in np.array_split(own, -(-len(own) // size) or 1)
            if len(part)
        ]
        parts.sort(key=len, reverse=True)

        def prepared(part: Int64s) -> Task:
            fine = index.coder.fine(read_only(asked.values.take(part, axis=0)))
            leads = asked.leads.take(part, axis=0)
            screens = index.coder.screens(leads)
            searches = np.zeros((len(part), graphs), SEARCH)
            for own, (margins, shares), limits in zip(searches.T, efforts, asked.horizons, strict=True):
                own["own"], own["horizon"] = asked.places.gaps[part], limits[part]
                own["margin"], own["share"] = margins[part], shares[part]
                own["limit"] = np.where(own["margin"] < np.inf, NO_LIMIT, 0)
            keys, homes = np.full((searches.size, self._length), NO_NEIGHBOUR), asked.places.lists
            return Task(cells[part], homes[part], leads, screens, fine, searches, keys, not advance)

        def searched(stage: int, at: int) -> int:
            task = waiting.pop(at) if stage else prepared(parts[at])
            scan(self._tile, index.lists, task, index.stages[stage], near=not stage)
            if stage + 1 < len(index.stages):
                waiting[at] = task
            else:
                shape = len(task.cells), graphs, self._length
                proposals[parts[at]] = task.shortlists.astype(np.int32).reshape(shape)
                if task.counting:
                    done[parts[at]] = task.searches
            return len(task.cells)

        waiting: dict[int, Task] = {}
        for stage in range(len(index.stages)):
            for count in pool.map(partial(searched, stage), range(len(parts))):
                if advance:
                    advance(count / len(cells) / len(index.stages))
        lap("scan" if advance else "check scan")
        how = self._k, self._exact.cosine, pool
        out = rescored(self._memory, asked.values, proposals, *how), done
        lap("rank" if advance else "check rank")
        return out

    def _efforts(
        self, index: Index, queries: Queries, epoch: int, stop: int
    ) -> tuple[Int64s, list[Efforts]]:
        """The checked queries before `stop`, and each graph's efforts before each and after all."""
        count, first = checks_wanted(self._k, self._wanted.recall), queries.first
        unseen = epoch // 16  # By the fit.
        begin = 0 if queries.held_out else max(0, epoch - unseen - first)
        end = max(0 if queries.held_out else epoch - first, begin + min(unseen, count // 2))
        which = checked_queries([self._wanted.seed, epoch, 1], count, range(begin, end), first, stop)
        if stop <= end:
            return which[:0], [Efforts(np.full(1, np.inf), np.zeros(1)) for _ in queries.horizons]
        lead = int(which.searchsorted(end))
        asked = self._asked(index, queries, which, taken(queries.view, first + which))
        truths = ExactJoin(self._exact.cpu, self._length).scattered(asked.values, asked.horizons)
        lap("truth")
        own = _paired_gaps(asked.leads, index.lists.centres[asked.places.lists])[:, None]
        screens = index.coder.screens(asked.leads)

        def steering(true: Block) -> Steering:
            limits = unrounded_gaps(true.distances[:, -1:], index.coder.frame).clip(max=NO_LIMIT)
            rows, leads = true.rows[:, : self._k], asked.leads[:, None]
            homes = index.places.lists[rows]
            margins = _paired_gaps(leads, index.lists.centres[homes])
            margins -= own / 2 + np.maximum(own, limits) / 3
            margins[homes == asked.places.lists[:, None]] = -np.inf
            theirs = index.coder.screens(index.leads[rows.ravel()]).reshape(*rows.shape, -1)
            shares = _paired_gaps(screens[:, None], theirs) / limits.clip(1e-30)
            # Copies of a query fill its shortlist at once.
            unneeded = (rows < 0) | (limits <= index.coder.frame.grain)
            margins[unneeded] = shares[unneeded] = -np.inf
            scales = own + np.where(limits < NO_LIMIT, limits, 0)
            return Steering(Efforts(margins, shares), scales[:, 0], lead, self._wanted.recall)

        steerings = list(self._place.pool.map(steering, truths))
        lap("needs")
        found, searches = self._in_lists(index, asked, [s.reckoned.at(slice(-1)) for s in steerings])
        efforts = []
        for one, block, true, search in zip(steerings, found, truths, searches.T, strict=True):
            true = Block(true.rows[:, : self._k], true.distances[:, : self._k])
            misses = np.nan_to_num(1 - recalls(block, true))
            costs = search["pairs"] + _PASSING * search["passed"].astype(np.float64)
            losses = (costs - _WORTH * search["horizon"]) * LENGTHS.thrifty
            efforts.append(one.corrected(misses, losses))
            if DEBUG:
                e = efforts[-1].at(slice(lead, None))
                print(f"epoch {epoch} W {index.coder.directions.shape[1]} H {index.coder.screen_words*4-12} lists {len(index.lists.centres)} pairs {search['pairs'][lead:].mean():.0f} passed {search['passed'][lead:].mean():.0f} miss {misses[lead:].mean():.4f} reckoned {one.reckoned.margins.mean():.3f} margin {np.median(e.margins):.3f} sd {one.reckoned.margins.std():.3f} share {e.shares.mean():.3f} exact {(e.margins == np.inf).mean():.2f}", flush=True)
        return which, efforts

    def _batch(
        self, index: Index, asked: _Asked, efforts: list[Efforts], advance: Advance
    ) -> list[Block]:
        cost = self._wanted.cost(asked.horizons[-1])
        lap("read")
        blocks, _ = self._in_lists(index, asked, efforts, lambda share: advance(share * cost))
        exactly = np.array([own.margins == np.inf for own in efforts])
        every = np.flatnonzero(exactly.any(axis=0))
        for span in spans(0, len(every), self._exact.batch_rows(0, len(blocks))):
            some = every[slice(*span)]
            graphs = np.flatnonzero(exactly[:, some].any(axis=1))
            values, horizons = read_only(asked.values[some]), [asked.horizons[g][some] for g in graphs]
            for graph, true in zip(graphs, self._exact.scattered(values, horizons), strict=True):
                at = np.flatnonzero(exactly[graph, some])
                blocks[graph].rows[some[at]], blocks[graph].distances[some[at]] = true.at(at)
        advance(cost * float(exactly.all(axis=0).mean()))
        lap("exactly")
        return blocks

    def _epochs(self, queries: Queries, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Each epoch's first row, or 0 for the exact one, and the range of its queries."""
        while start < stop:
            row = int(queries.horizons[0](0, 1)[0]) - 1 if queries.held_out else queries.first + start
            epoch = LENGTHS.exact << (max(row, 0) // LENGTHS.exact).bit_length()
            end = stop if queries.held_out else min(stop, epoch - queries.first)
            yield epoch // 2 if epoch > max(LENGTHS.exact, 32 * self._k) else 0, start, end
            start = end

    def pieces(
        self, queries: Queries, start: int, stop: int, advance: Advance
    ) -> Iterator[list[Block]]:
        lap("outside")
        for epoch, begin, end in self._epochs(queries, start, stop):
            if not epoch:
                for blocks in self._exact.pieces(queries, begin, end, lambda _: None):
                    begin += (rows := len(blocks[0].rows))
                    advance(self._wanted.cost(queries.horizons[-1](begin - rows, begin)))
                    lap("first")
                    yield blocks
                continue
            index = self._index(epoch)
            checked, efforts = self._efforts(index, queries, epoch, end)
            batches = -(-(end - begin) // self.batch_rows(epoch, len(efforts)))
            for low, high in pairwise(begin + (end - begin) * i // batches for i in range(batches + 1)):
                which, at = np.arange(low, high), queries.first
                values = read_whole(queries.view, at + low, at + high, self._place.pool)
                passed = checked.searchsorted(which)
                asked = self._asked(index, queries, which, values)
                yield self._batch(index, asked, [own.at(passed) for own in efforts], advance)
                lap("outside")
                del asked, values
            del index
