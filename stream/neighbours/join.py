"""Neighbour graphs a block at a time: from the cache, or searched for and then cached.

Nothing here or below it can reach a label.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from threadpoolctl import ThreadpoolController

from stream.errors import InputError
from stream.neighbours import graph as sizes
from stream.neighbours.budget import Budget
from stream.neighbours.cache import Block, GraphCache
from stream.neighbours.digests import Digests
from stream.neighbours.engines import exact_join, searcher
from stream.neighbours.graph import Graph, Graphs, Naming, Wanted
from stream.neighbours.searching import ExactJoin, Searcher, joined_blocks
from stream.neighbours.settings import Search
from stream.rows import StreamRows
from stream.runtime.compiler import work_clock
from stream.runtime.progress import Task
from stream.runtime.scratch import gigabytes, require_disk

_BLOCKS_HELD = 4  # One being read, one in use, and their copies.


class Gap(NamedTuple):
    """A block's queries, and which of the graphs lack it."""

    number: int
    start: int
    stop: int
    lacking: tuple[int, ...]


def runs(gaps: Iterable[Gap]) -> Iterator[list[Gap]]:
    """Consecutive blocks that the same graphs lack."""
    for _, run in groupby(enumerate(gaps), lambda g: (g[1].number - g[0], g[1].lacking)):
        yield [gap for _, gap in run]


class Join:
    """The k nearest learned rows of each query. Rows are numbered as in `StreamRows`."""

    def __init__(
        self,
        inputs: StreamRows,
        metric: str,
        k: int,
        search: Search,
        cache: GraphCache | None,
        place: Budget,
        digests: Digests | None = None,
    ) -> None:
        """`search` has no "auto" left."""
        self.inputs, self.metric, self.k, self.search = inputs, metric, k, search
        self.cache, self.place = cache, place
        digests = (digests or Digests(cache, place.pool)) if cache else None
        self._naming = Naming(inputs, metric, k, search, digests)
        self.kernels: dict[str, None] = {}  # Those that have searched.
        self.seconds = 0.0

    @cached_property
    def exact(self) -> ExactJoin:
        cosine = self.metric == "cosine"
        return exact_join(self.search.engine, self.inputs.learned, self.k, cosine, self.place)

    @cached_property
    def searcher(self) -> Searcher:
        return searcher(self.search, self.exact)

    @cached_property
    def _libraries(self) -> ThreadpoolController:
        return ThreadpoolController()

    @contextmanager
    def timed(self) -> Iterator[None]:
        started = work_clock()
        yield
        self.seconds += work_clock() - started

    @contextmanager
    def searching(self) -> Iterator[None]:
        """Each of our threads makes its own BLAS calls."""
        with self.timed(), self._libraries.limit(limits=1, user_api="blas"):
            yield

    def graphs(self, wanted: Wanted) -> Graphs:
        with self.timed():
            return self._naming.graphs(wanted)

    def passes(self, rows: int, timings: Iterable[tuple[int, int]]) -> list[Graphs]:
        """For these (batch, delay) and the test split. Delays share a pass while memory allows."""
        block = 8 * self.k * min(sizes.BLOCK_ROWS, rows)
        if not (together := self.place.block_bytes // (_BLOCKS_HELD * block)):
            raise InputError(
                f"{gigabytes(self.place.memory)} of memory is too little for {self.k:,} neighbours "
                "a row. Raise --memory, or take a smaller k."
            )
        wanted = []
        for batch, group in groupby(sorted(set(timings), reverse=True), lambda pair: pair[0]):
            delays = tuple(delay for _, delay in group)
            firsts = range(0, len(delays), together)
            wanted += [Wanted(rows, batch, delays[at : at + together]) for at in firsts]
        return [self.graphs(w) for w in wanted + [Wanted(rows)] * (self.inputs.test_rows > 0)]

    def _holds(self, graph: Graph, number: int) -> bool:
        cache = self.cache
        return bool(cache and any(cache.holds(key, self.k) for key in graph.keys[number]))

    def gaps(self, graphs: Graphs) -> list[Gap]:
        """The blocks that are not all cached."""
        gaps = []
        for number, span in enumerate(graphs.spans()):
            held = [self._holds(graph, number) for graph in graphs.each]
            gaps.append(Gap(number, *span, tuple(i for i in range(len(held)) if not held[i])))
        return [gap for gap in gaps if gap.lacking]

    def cost(self, graphs: Graphs, gap: Gap) -> float:
        return self.search.cost(graphs.each[gap.lacking[-1]].horizons(gap.start, gap.stop))

    def work(self, graphs: Graphs) -> float:
        """What `blocks` will report in all: one for each row, and the cost of each search."""
        return graphs.rows + sum(self.cost(graphs, gap) for gap in self.gaps(graphs))

    def disk(self, passes: list[Graphs]) -> tuple[int, int]:
        """The bytes of new blocks, and at most those of working files."""
        gaps = [gap for graphs in passes for gap in self.gaps(graphs)]
        blocks = 8 * self.k * sum((gap.stop - gap.start) * len(gap.lacking) for gap in gaps)
        if not gaps or self.search.mode == "exact" or self.search.engine == "faiss":
            return blocks, 0
        dim = self.inputs.dim
        lists = (self.inputs.warm_rows + passes[0].wanted.rows) * (dim + 36) * 5 // 4
        return blocks, lists if 2 * lists > self.place.index_bytes else 0

    def reserve(self, passes: list[Graphs]) -> None:
        """Check, before any work, that what will be written has somewhere to go."""
        (blocks, working), scratch = self.disk(passes), self.place.scratch.folder
        if working:
            require_disk(scratch, working, "Working files", "pass --scratch DIR")
        if self.cache and blocks:
            folder = self.cache.reserve(blocks)
            shared = folder.stat().st_dev == scratch.stat().st_dev
            what = "The graph and its working files" if shared and working else "The graph"
            require_disk(folder, blocks + shared * working, what, "pass --cache DIR or --no-cache")

    def searched(self, graphs: Graphs, run: list[Gap], task: Task) -> Iterator[list[Block]]:
        """The lacking blocks of a run, which are cached as soon as they are whole."""
        with self.timed():
            self.kernels[self.searcher.kernel_name] = None
            queries = graphs.queries(run[0].lacking)
        pieces = self.searcher.pieces(
            queries, run[0].start, run[-1].stop, lambda cost: task.advance(0, cost)
        )
        left, held = list(run), list[list[Block]]()
        while left:
            with self.searching():
                held.append(next(pieces))
                end = left[0].start + sum(len(piece[0].rows) for piece in held)
                if not (whole := left[: bisect_right(left, end, key=lambda gap: gap.stop)]):
                    continue
                found, first = (
                    [joined_blocks(own) for own in zip(*held, strict=True)],
                    left[0].start,
                )
                done = [
                    [b.at(slice(g.start - first, g.stop - first)) for b in found] for g in whole
                ]
                rest = [block.at(slice(whole[-1].stop - first, None)) for block in found]
                left, held = left[len(whole) :], [[block.copy() for block in rest]]
                for gap, blocks in zip(whole, done, strict=True):
                    self._save(graphs, gap, blocks)
                del found, rest, blocks
            while done:  # Copies, so that the piece is freed before the next is searched.
                yield [block.copy() for block in done.pop(0)]

    def _save(self, graphs: Graphs, gap: Gap, blocks: list[Block]) -> None:
        for index, block in zip(gap.lacking, blocks, strict=True):
            if self.cache:
                graph = graphs.each[index]
                self.cache.save(graph.name, graph.keys[gap.number][0], block)

    def _load(self, graphs: Graphs, gap: Gap) -> list[Block | None]:
        def load(graph: Graph) -> Block | None:
            if not (cache := self.cache):
                return None
            loads = (
                cache.load(key, gap.stop - gap.start, self.k) for key in graph.keys[gap.number]
            )
            return next(filter(None, loads), None)

        return [None if i in gap.lacking else load(graph) for i, graph in enumerate(graphs.each)]

    def blocks(self, graphs: Graphs, task: Task) -> Iterator[tuple[int, list[Block]]]:
        """Each graph's blocks in order, with their first query. The next are read meanwhile."""
        order = [Gap(number, *span, ()) for number, span in enumerate(graphs.spans())]
        searches: dict[Gap, Iterator[list[Block]]] = {}
        for run in runs(self.gaps(graphs)):
            order[run[0].number : run[-1].number + 1] = run
            searches |= dict.fromkeys(run, self.searched(graphs, run, task))
        loading = self.place.pool.submit(self._load, graphs, order[0])
        for gap in order:
            with self.timed():
                blocks = dict(enumerate(loading.result()))
            if gap.number + 1 < len(order):
                loading = self.place.pool.submit(self._load, graphs, order[gap.number + 1])
            if gap.lacking:
                blocks |= zip(gap.lacking, next(searches.pop(gap)), strict=True)
            if damaged := tuple(index for index, block in blocks.items() if block is None):
                again = self.searched(graphs, [gap._replace(lacking=damaged)], task)
                blocks |= zip(damaged, next(again), strict=True)
            yield gap.start, [block for block in blocks.values() if block]
            task.advance(gap.stop - gap.start)
