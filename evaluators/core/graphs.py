"""The neighbours of trials' queries. The join is given the same rows, horizons and lifetimes."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evaluators.core.queries import Piece, Queries
from evaluators.core.trial import Trial
from evaluators.options import AUTO, USUAL_SAMPLE
from stream.neighbours import engines
from stream.neighbours.budget import Budget
from stream.neighbours.cache import Block, GraphCache
from stream.neighbours.graph import Graphs
from stream.neighbours.interface import joined_blocks, recalls
from stream.neighbours.join import Join
from stream.neighbours.passes import at_test_points, passes
from stream.neighbours.sample import SomeQueries, exact_sample
from stream.neighbours.settings import Search
from stream.runtime.progress import Task, log

Int64s = NDArray[np.int64]
Found = Iterator[tuple[Int64s, list[Block]]]  # Ascending queries, with a block for each graph.
Watch = Callable[[str, float], AbstractContextManager[Task]]  # As `progress` is.
Asked = list[tuple[Trial, Queries]]


class Searching(NamedTuple):
    """How neighbours are found, and where they are kept."""

    search: Search
    k: int
    cache: GraphCache | None

    @property
    def graph(self) -> str:
        """What tells its graphs from others of the same rows."""
        return repr((self.search, self.k))


class Audited(NamedTuple):
    """Some rows of one approximate graph, with the share of true neighbours that each has."""

    split: str
    rows: Int64s
    recalls: NDArray[np.float64]


class Searched(NamedTuple):
    """What is left of a plan once it has run."""

    facts: dict[str, Any]
    audited: list[Audited]
    trials: list[Trial]


def audit_name(split: str, which: str) -> str:
    """Of the answers for the audited rows, from the neighbours "found" or from the "exact" ones."""
    return f"{which} {split}"


@dataclass(eq=False)
class _Pass:
    """Graphs that one search serves, with the queries that each of them answers."""

    graphs: Graphs
    asked: list[Asked]
    some: SomeQueries | None = None  # Where only some rows are searched.

    @property
    def label(self) -> str:
        if delays := self.graphs.wanted.delays:
            return f"Neighbours, delay {', '.join(map(str, delays[::-1]))}"
        return "Neighbours, test" + ("" if self.graphs.wanted.point is None else " points")


def _pieces(asked: Asked, rows: Int64s, block: Block) -> Iterator[tuple[Trial, Piece]]:
    """Of each trial's queries, those among these rows."""
    for trial, queries in asked:
        span = slice(*queries.before(rows[[0, -1]] + [0, 1]).tolist())
        if count := span.stop - span.start:
            own = block if count == len(rows) else block.at(rows.searchsorted(queries.rows[span]))
            yield trial, Piece(queries, span, trial.schedule, own)


class Plan:
    """The graphs of trials that share a stream and a storage. Making it searches nothing."""

    def __init__(
        self, trials: list[Trial], searching: Searching, pool: Executor, threads: int
    ) -> None:
        self.trials, self.searching, self._audited = trials, searching, list[Audited]()
        stream, (search, k, cache) = trials[0].stream, searching
        budget = Budget(pool, threads, stream.machine.memory, stream.machine.scratch)
        held = stream.digests, trials[0].schedule.lifetimes()
        self.join = Join(stream.features, stream.options.metric, k, search, cache, budget, *held)
        asked: dict[object, Asked] = {}  # By a batch and a delay, or by a point.
        for trial in trials:
            for queries in trial.queries:
                timing = trial.schedule.batch, trial.schedule.delay
                key = timing if queries.at is None else queries.at
                asked.setdefault(key, []).append((trial, queries))
        every = passes(self.join, stream.rows, [key for key in asked if isinstance(key, tuple)])
        if points := sorted(key for key in asked if isinstance(key, int) and key < stream.rows):
            every[-1:-1] = at_test_points(self.join, stream.rows, points)
        self._passes = []
        for graphs in every:
            wanted = graphs.wanted
            keys: list[object] = [(wanted.batch, delay) for delay in wanted.delays]
            self._passes.append(
                self._pass(graphs, [asked[key] for key in keys or [wanted.learned]])
            )

    def _pass(self, graphs: Graphs, asked: list[Asked]) -> _Pass:
        """An exact search may leave rows out. Half of a graph is worth completing, for later."""
        each = [queries.rows for own in asked for _, queries in own]
        if self.join.search.mode != "exact" or 2 * max(map(len, each)) > graphs.rows:
            return _Pass(graphs, asked)
        rows = np.unique(np.concatenate(each))
        whole = 2 * len(rows) > graphs.rows or not self.join.gaps(graphs)
        return _Pass(graphs, asked, None if whole else SomeQueries(self.join, graphs, rows))

    @property
    def whole(self) -> list[Graphs]:
        """The graphs that are taken in full, with those of the test points."""
        return [one.graphs for one in self._passes if not one.some]

    @property
    def shareable(self) -> list[Graphs]:
        """Those of them that other machines can search."""
        return [graphs for graphs in self.whole if graphs.wanted.point is None]

    def _found(self, one: _Pass, task: Task) -> Found:
        if one.some:
            return one.some.blocks(task)
        blocks = self.join.blocks(one.graphs, task)
        return ((np.arange(first, first + len(own[0].rows)), own) for first, own in blocks)

    def _of_pass(self, one: _Pass, task: Task) -> Iterator[tuple[Trial, Piece]]:
        """An approximate graph's audited rows are asked about twice more, once it has passed."""
        audits = self.join.search.mode != "exact" and one.graphs.wanted.point is None
        sample = exact_sample(self.join, one.graphs) if audits else None
        found = [exact.copy() for exact in sample.exact] if sample else []
        for rows, blocks in self._found(one, task):
            if sample:
                span = slice(*sample.queries.searchsorted([rows[0], rows[-1] + 1]))
                for own, block in zip(found, blocks, strict=True):
                    own.rows[span], own.distances[span] = block.at(sample.queries[span] - rows[0])
            for asked, block in zip(one.asked, blocks, strict=True):
                yield from _pieces(asked, rows, block)
        for asked, ours, exact in (
            zip(one.asked, found, sample.exact, strict=True) if sample else ()
        ):
            assert sample
            like = asked[0][1]
            self._audited.append(Audited(like.split, sample.queries, recalls(ours, exact)))
            for which, block in ("found", ours), ("exact", exact):
                queries = Queries(audit_name(like.split, which), sample.queries, like.at)
                yield from _pieces([(t, queries) for t, _ in asked], sample.queries, block)

    def pieces(
        self, listening: Callable[[Trial], bool], watch: Watch
    ) -> Iterator[tuple[Trial, Piece, Task]]:
        """Search all that is lacking, and give the trials that listen their queries as it goes.

        Each block is read once for all of them. The stream comes first, and then the test rows.
        """
        for label in dict.fromkeys(one.label for one in self._passes):
            own = [
                one for one in self._passes if one.label == label and self._matters(one, listening)
            ]
            if not own:
                continue
            work = sum(one.some.work() if one.some else self.join.work(one.graphs) for one in own)
            with watch(label, work) as task:
                for one in own:
                    asked = self._of_pass(one, task)
                    yield from ((trial, piece, task) for trial, piece in asked if listening(trial))

    def _matters(self, one: _Pass, listening: Callable[[Trial], bool]) -> bool:
        heard = any(listening(trial) for asked in one.asked for trial, _ in asked)
        return heard or self.join.search.mode != "exact" or bool(self.join.gaps(one.graphs))

    def attached(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        """The pieces of the plan's one trial, however they take turns, with their neighbours."""
        pass_of = {queries: one for one in self._passes for _, queries in one.asked[0]}
        reading: dict[Queries, tuple[Found, Int64s, Block]] = {}
        for piece in pieces:
            if piece.queries not in reading:
                found = self._found(pass_of[piece.queries], Task(1, lambda *_: None))
                rows, (block,) = next(found)
                reading[piece.queries] = found, rows, block
            found, rows, block = reading.pop(piece.queries)
            while rows[-1] < piece.rows[-1]:
                left, (more, (further,)) = (
                    slice(rows.searchsorted(piece.rows[0]), None),
                    next(found),
                )
                rows, block = np.append(rows[left], more), joined_blocks([block.at(left), further])
            if piece.span.stop < len(piece.queries):
                reading[piece.queries] = found, rows, block
            yield replace(piece, block=block.at(rows.searchsorted(piece.rows)))

    def search_seconds(self, trial: Trial) -> float | None:
        """What the trial's graphs took when they were made, if that is known. Points are apart."""
        each = [
            one.some.seconds if one.some else self.join.seconds_of(graph)
            for one in self._passes
            for graph, asked in zip(one.graphs.each, one.asked, strict=True)
            if any(own is trial and queries.main for own, queries in asked)
        ]
        return None if None in each else sum(filter(None, each))

    def searched(self) -> Searched:
        join, search = self.join, self.join.search
        facts = {
            "mode": search.mode,
            "recall": search.recall if search.mode == "approx" else 1.0,
            "cached": not join.kernels,
            "seconds": join.seconds,
            "k": join.k,
            "engine": search.engine,
            "kernel": "+".join(join.kernels) or None,
            "threads": join.place.threads,
        }
        if search.mode == "approx":
            facts["seed"] = search.seed
        if earlier := {g.name for one in self._passes for g in one.graphs.each if g.earlier}:
            facts["earlier_graphs"] = sorted(earlier)
        return Searched(facts, self._audited, self.trials)

    def explain(self, asked: Search) -> None:
        """Say what was chosen for the user, and how a long search could be shorter."""
        stream, search = self.trials[0].stream, self.join.search
        for trial in self.trials if stream.options.sample else ():
            if trial.head.choice:
                log.info(
                    "'%s' chooses by its votes on the rows before each sampled one, so it needs "
                    "the neighbours of %s rows.",
                    *(trial.head.name, f"{len(trial.queries[0]):,}"),
                )
        if asked.mode == AUTO and search.mode == "approx":
            log.info(
                "The stream is too long for a quick exact search, so --search auto takes approx, "
                "at a recall of %g.",
                search.recall,
            )
        if self.join.lifetimes or stream.total**2 // 2 * stream.features.dim <= engines.AFFORDABLE:
            return
        lacking = {graphs.held_out for graphs in self.shareable if self.join.gaps(graphs)}
        if not stream.options.sample and False in lacking:
            log.info(
                "This search will take a while. For a head such as knn, --sample %d estimates a_T "
                "from a search of those rows alone.",
                USUAL_SAMPLE,
            )
        if stream.options.sample and search.mode == "exact":
            if asked.mode == AUTO:
                log.info(
                    "The sampled rows' neighbours are exact. To take them from an approximate "
                    "graph that is cached, pass --search approx."
                )
            if True in lacking:
                tested = stream.features.test_rows
                log.warning(
                    "All %s test rows are searched too, which takes %.2g times as long as the "
                    "sample. If a_T is enough, pass --no-test.",
                    *(f"{tested:,}", 2 * tested / min(stream.options.sample, stream.rows)),
                )


def plans(trials: list[Trial], searching: Searching, pool: Executor) -> list[Plan]:
    """One for each storage among the trials that need neighbours.

    Under --sample, heads that need the sampled rows alone are apart, and come last. For those
    `auto` is exact, whatever is cached. The others are searched as in a whole run.
    """
    groups: dict[tuple[bool, object], list[Trial]] = {}
    for trial in filter(lambda trial: trial.head.k, trials):
        few = bool(trial.stream.options.sample) and not trial.head.choice
        few &= searching.search.mode != "approx"
        groups.setdefault((few, trial.schedule.storage), []).append(trial)
    found = []
    for (few, _), own in sorted(groups.items(), key=lambda group: group[0][0]):
        stream, search = own[0].stream, searching.search
        if few:
            search = replace(search, mode="exact")
        if own[0].schedule.forgets:  # Only our own exact search knows lifetimes.
            search = Search()
        else:
            rows = stream.features
            search = engines.resolved(search, stream.total, rows.test_rows, rows.dim)
        found.append(Plan(own, searching._replace(search=search), pool, stream.machine.threads))
    return found
