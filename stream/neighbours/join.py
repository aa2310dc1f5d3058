"""Neighbour graphs a block at a time: from the cache, or searched for and then cached.

The join is given `StreamRows`, which hold features only, so it cannot reach a label.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from threadpoolctl import ThreadpoolController

from stream.errors import InputError
from stream.horizon import Lifetimes
from stream.neighbours import engines
from stream.neighbours.approx.search import working_bytes
from stream.neighbours.budget import Budget
from stream.neighbours.cache import Block, GraphCache
from stream.neighbours.digests import Digests
from stream.neighbours.exact.join import ExactJoin, GrowingJoin
from stream.neighbours.exact.lifetimes import LifetimeJoin, check_room
from stream.neighbours.graph import Graph, GraphKeys, Graphs
from stream.neighbours.interface import Searcher, joined_blocks
from stream.neighbours.settings import Search
from stream.neighbours.spot_check import WrongNeighbours
from stream.rows import StreamRows
from stream.runtime.compiler import work_clock
from stream.runtime.progress import Task
from stream.runtime.scratch import require_disk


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


def _cut(pieces: list[list[Block]], gaps: list[Gap]) -> tuple[list[list[Block]], list[list[Block]]]:
    """Cut pieces that start at the first gap into each gap's blocks, and one piece of the rest."""
    found, first = [joined_blocks(own) for own in zip(*pieces, strict=True)], gaps[0].start
    spans = [slice(gap.start - first, gap.stop - first) for gap in gaps]
    rest = [block.at(slice(spans[-1].stop, None)).copy() for block in found]
    return [[block.at(span) for block in found] for span in spans], [rest]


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
        lifetimes: Lifetimes | None = None,
    ) -> None:
        """`search` comes from `engines.resolved`. Without a `cache`, every block is searched.

        With `lifetimes`, a query sees only the rows then held, and `search` is the usual exact one.
        """
        self.inputs, self.metric, self.k, self.search = inputs, metric, k, search
        self.cache, self.place, self.lifetimes = cache, place, lifetimes
        if cache is None:
            digests = None
        elif digests is None:
            digests = Digests(cache, place.threads)
        self.keys = GraphKeys(inputs, metric, k, search, digests, lifetimes)
        self.tested_until = 0  # The horizon after the last test point, if there are any.
        self.kernels: dict[str, None] = {}  # The names of those that have searched, in order.
        self.seconds = 0.0  # What this run has spent here.
        self._spent: defaultdict[Graph, dict[int, float]] = defaultdict(dict)  # By block number.

    @cached_property
    def exact(self) -> ExactJoin:
        memory, cosine = self.inputs.learned, self.metric == "cosine"
        return engines.exact_join(self.search, memory, self.k, self.place, cosine=cosine)

    @cached_property
    def searcher(self) -> Searcher:
        if self.lifetimes:
            return LifetimeJoin(self.exact.cpu, self.k, self.lifetimes)
        return engines.searcher(self.search, self.exact)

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
        """Times a search, and keeps BLAS to one thread, as each of ours makes its own calls."""
        with self.timed(), self._libraries.limit(limits=1, user_api="blas"):
            try:
                yield
            except WrongNeighbours:  # The same card found the blocks that passed their checks.
                if self.cache:
                    self.cache.withdraw()
                raise

    @cached_property
    def _point_searcher(self) -> Searcher:
        """Scaling changes the queries from point to point, and a device is quicker afresh."""
        on_cpu = self.searcher is self.exact and self.exact.engine is self.exact.cpu
        if on_cpu and not self.inputs.options.scale:
            return GrowingJoin(self.exact.cpu, self.k, self.tested_until)
        return self.searcher

    def _holds(self, graph: Graph, number: int) -> bool:
        cache = self.cache
        return bool(cache and any(cache.holds(key, self.k) for key in graph.keys[number]))

    def gaps(self, graphs: Graphs) -> list[Gap]:
        """The blocks that the cache lacks for at least one of the graphs."""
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
        if not gaps or self.search.mode == "exact":
            return blocks, 0
        return blocks, working_bytes(len(self.inputs.learned), self.inputs.dim, self.place)

    def reserve(self, passes: list[Graphs]) -> None:
        """Check, before any work, that what will be held or written has somewhere to go."""
        if self.lifetimes:
            check_room(self.lifetimes, self.inputs.dim, self.place)
        (blocks, working), scratch = self.disk(passes), self.place.scratch.folder
        if working:
            require_disk(scratch, working, "Working files", "pass --scratch DIR")
        if self.cache and blocks:
            folder = self.cache.reserve(blocks)
            what, size = "The graph", blocks
            if working and folder.stat().st_dev == scratch.stat().st_dev:
                what, size = "The graph and its working files", blocks + working
            require_disk(folder, size, what, "pass --cache DIR or --no-cache")

    def seconds_of(self, graph: Graph) -> float | None:
        """What searching the blocks taken so far took, in whichever run, if that is known."""
        each = self._spent[graph].values()
        return sum(each) if all(each) else None

    def searched(self, graphs: Graphs, run: list[Gap], task: Task) -> Iterator[list[Block]]:
        """The lacking blocks of a run, which are cached as soon as they are whole."""
        if any(graphs.each[index].earlier for index in run[0].lacking):
            raise InputError(
                "A graph that an earlier version cached lost a block during the run. "
                "Run the command again, to search for all of it anew."
            )
        with self.timed():
            at_points = graphs.held_out and self.tested_until
            searcher = self._point_searcher if at_points else self.searcher
            self.kernels[searcher.kernel_name] = None
            queries = graphs.queries(run[0].lacking)
        pieces = searcher.pieces(
            queries, run[0].start, run[-1].stop, lambda cost: task.advance(0, cost)
        )
        waiting = list(run)
        held: list[list[Block]] = []  # The pieces from the first waiting block's start on.
        seconds = 0.0  # What they took.
        while waiting:
            with self.searching():
                started = work_clock()
                held.append(next(pieces))
                seconds += work_clock() - started
                end = waiting[0].start + sum(len(piece[0].rows) for piece in held)
                count = bisect_right(waiting, end, key=lambda gap: gap.stop)
                if not count:
                    continue
                pace = seconds / (end - waiting[0].start)
                whole, waiting = waiting[:count], waiting[count:]
                seconds = pace * (end - whole[-1].stop)
                done, held = _cut(held, whole)
                for index, gap in enumerate(whole):
                    self._save(graphs, gap, done[index], pace)
            while done:  # Copies, so that the piece is freed before the next is searched.
                yield [block.copy() for block in done.pop(0)]

    def _save(self, graphs: Graphs, gap: Gap, blocks: list[Block], pace: float) -> None:
        """`pace` is the seconds that a query took, for all the graphs searched together."""
        for index, block in zip(gap.lacking, blocks, strict=True):
            graph = graphs.each[index]
            self._spent[graph][gap.number] = pace * len(block.rows)
            if self.cache:
                self.cache.save(graph.name, graph.keys[gap.number][0], block, pace)

    def cached(self, graph: Graph, number: int, rows: int) -> Block | None:
        """One of a graph's blocks, or None if it is lacking or damaged."""
        assert self.cache
        for key in graph.keys[number]:
            if block := self.cache.load(key, rows, self.k):
                self._spent[graph][number] = self.cache.paces[key] * rows
                return block
        return None

    def _load(self, graphs: Graphs, gap: Gap) -> list[Block | None]:
        return [
            None if index in gap.lacking else self.cached(graph, gap.number, gap.stop - gap.start)
            for index, graph in enumerate(graphs.each)
        ]

    def blocks(self, graphs: Graphs, task: Task) -> Iterator[tuple[int, list[Block]]]:
        """Each graph's blocks in order, with their first query. The next are read meanwhile."""
        order = [Gap(number, *span, ()) for number, span in enumerate(graphs.spans())]
        searches: dict[Gap, Iterator[list[Block]]] = {}
        for run in runs(gaps := self.gaps(graphs)):
            order[run[0].number : run[-1].number + 1] = run
            searches |= dict.fromkeys(run, self.searched(graphs, run, task))
        loading = self.place.pool.submit(self._load, graphs, order[0])
        for gap in order:
            with self.timed():
                blocks = dict(enumerate(loading.result()))
            if gap.number + 1 < len(order):
                loading = self.place.pool.submit(self._load, graphs, order[gap.number + 1])
            if gap.number and [gap] == gaps[:1]:
                task.resume()
            if gap.lacking:
                blocks |= zip(gap.lacking, next(searches.pop(gap)), strict=True)
            if damaged := tuple(index for index, block in blocks.items() if block is None):
                again = self.searched(graphs, [gap._replace(lacking=damaged)], task)
                blocks |= zip(damaged, next(again), strict=True)
            yield gap.start, [block for block in blocks.values() if block]
            task.advance(gap.stop - gap.start)
