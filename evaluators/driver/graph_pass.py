"""The pass of neighbour heads: each block of the graph is read once, and all heads vote on it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluators.driver.neighbourhood import HeldGraph, Neighbourhood
from evaluators.driver.ordered_stream import OrderedStream
from evaluators.driver.search_audit import AuditedPass, SearchAudit
from evaluators.driver.trial import Predictions, Trial, recent_accuracy
from evaluators.driver.voter import Voter
from evaluators.driver.voting_rows import chooses, deciding_rows
from stream.neighbours.cache import Block
from stream.neighbours.graph import Graphs
from stream.neighbours.join import Join
from stream.neighbours.sample import SomeQueries, audited_queries, exact_sample
from stream.runtime.progress import Task, log, progress

_ROWS_PER_TASK = 16_384
_ROWS_PER_CALL = 4096  # Of a user's rule, which may well build a (rows, classes) table.
_TEST = 0, 0  # Stands for the timing of the test split's graph, as no batch is 0.
Int64s = NDArray[np.int64]
Found = Iterator[tuple[Int64s, list[Block]]]  # Ascending queries, with a block for each graph.


class GraphPass:
    """The trials that share one join. Making it finds out which graphs they need."""

    def __init__(self, stream: OrderedStream, trials: list[Trial], join: Join) -> None:
        self._stream, self._trials, self.join = stream, trials, join
        self.hybrids = [trial for trial in trials if trial.head.kind == "hybrid"]
        rows, timings = stream.protocol.rows, [trial.timing for trial in trials]
        self._passes = join.passes(rows, timings)  # Of the stream, and last of the test split.
        self.points: list[Graphs] = []
        if stream.points is not None:
            counts = np.unique([stream.points.learned(batch) for batch, _ in timings])
            self.points = join.test_points(
                rows, counts[counts + stream.labels.warm_rows > 0].tolist()
            )
        users_rules = any(trial.head.kind == "rule" for trial in trials)
        self._step = _ROWS_PER_CALL if users_rules else _ROWS_PER_TASK
        self._seconds: dict[tuple[int, int], float | None] = {}  # Of each graph, by its timing.
        self._queries = {graphs.wanted: self._sampled_queries(graphs) for graphs in self._passes}
        self.graphs = list(filter(self._needs_whole, self._passes))  # Those taken in full.

    def _sampled_queries(self, graphs: Graphs) -> Int64s | None:
        """Under --sample, the rows of the stream that these graphs' heads vote on."""
        stream, wanted = self._stream, graphs.wanted
        if (rows := stream.places.sample) is None or graphs.held_out:
            return None
        if self.join.search.mode != "exact":
            rows = np.union1d(rows, audited_queries(self.join, graphs))
        needed = np.zeros(graphs.rows, np.bool_)
        needed[rows] = True
        for trial in self._trials:
            if trial.head.batch == wanted.batch and trial.delay in wanted.delays and chooses(trial):
                needed[deciding := deciding_rows(trial, stream, rows)] = True
                log.info(
                    "'%s' chooses by its votes on the rows before each sampled one, so it also "
                    "needs the neighbours of %s rows.",
                    *(trial.head.name, f"{len(deciding):,}"),
                )
        return np.flatnonzero(needed)

    def _needs_whole(self, graphs: Graphs) -> bool:
        """Or else only some rows are searched. Half of a graph is worth completing, for later."""
        if (queries := self._queries[graphs.wanted]) is None or self.join.search.mode != "exact":
            return True
        return 2 * len(queries) > graphs.rows or not self.join.gaps(graphs)

    def _neighbourhoods(
        self, graphs: Graphs, queries: Int64s, block: Block, voters: list[Voter]
    ) -> list[Neighbourhood]:
        """With only as many neighbours as these voters look at, as each label costs a fetch."""
        if not voters:
            return []
        tested_at = graphs.wanted.learned if graphs.held_out else None
        k, labels = max(voter.trial.head.k for voter in voters), self._stream.short_labels

        def part(start: int) -> Neighbourhood:
            own = slice(start, start + self._step)
            nearest = Block(block.rows[own, :k], block.distances[own, :k])
            return Neighbourhood(nearest, queries[own], tested_at, labels)

        return list(self.join.place.pool.map(part, range(0, len(queries), self._step)))

    def _of_whole(self, graphs: Graphs, task: Task, audited: AuditedPass | None) -> Found:
        """The whole graphs' blocks, cut down to the rows that are voted on."""
        needed = self._queries[graphs.wanted]
        for queries, found in _numbered(self.join.blocks(graphs, task)):
            if audited:
                audited.see(int(queries[0]), found)
            if needed is None:
                yield queries, found
            elif len(own := needed[slice(*needed.searchsorted([queries[0], queries[-1] + 1]))]):
                yield own, [block.at(own - queries[0]) for block in found]

    def _predict(
        self, graphs: Graphs, voters: list[Voter], held: HeldGraph, audit: SearchAudit
    ) -> None:
        """One pass over the stream at some delays, or over the test split."""
        join, wanted, stream = self.join, graphs.wanted, self._stream
        timings = [(wanted.batch, delay) for delay in wanted.delays]
        groups = [[v for v in voters if v.trial.timing == own] for own in timings] or [voters]
        if not self.hybrids and all(voter.out.error for group in groups for voter in group):
            return
        audited = some = None
        if join.search.mode != "exact":
            audited = AuditedPass(exact_sample(join, graphs), held_out=graphs.held_out)
        if not any(graphs is whole for whole in self.graphs):
            queries = self._queries[wanted]
            assert queries is not None
            some = SomeQueries(join, graphs, queries)
        what = "test" if graphs.held_out else f"delay {', '.join(map(str, wanted.delays[::-1]))}"
        with progress(f"Neighbours, {what}", some.work() if some else join.work(graphs)) as task:
            found = some.blocks(task) if some else self._of_whole(graphs, task, audited)
            for rows, blocks in found:
                if graphs.held_out:
                    held.add_test(wanted.learned, int(rows[0]), blocks[0])
                for timing, block in zip(timings, blocks, strict=False):
                    held.add_online(timing, rows, block)
                for block, group in zip(blocks, groups, strict=True):
                    parts = self._neighbourhoods(graphs, rows, block, group)
                    for voter in group:
                        if not voter.out.error:
                            voter.predict(parts, join.place.pool)
                if not graphs.held_out and groups[-1]:
                    shown, passed = groups[-1][0], int(rows[-1]) + 1
                    task.status = recent_accuracy(stream, shown.trial, shown.out, passed)
        seconds = [some.seconds if some else join.seconds_of(graph) for graph in graphs.each]
        self._seconds |= zip(timings or [_TEST], seconds, strict=True)
        if audited:
            audit.add(audited, groups, join.place.pool)

    def search_seconds(self, trial: Trial) -> float | None:
        """What the trial's graphs took when they were made, if that is known."""
        each = self._seconds.get(trial.timing, 0.0), self._seconds.get(_TEST, 0.0)
        return None if each[0] is None or each[1] is None else each[0] + each[1]

    def _test_at_points(self, voters: list[Voter], held: HeldGraph) -> None:
        points, join = self._stream.points, self.join
        if points is None or not self.points:
            return
        learned = [points.learned(voter.trial.head.batch) for voter in voters]
        with progress("Neighbours, test points", sum(map(join.work, self.points))) as task:
            for graphs in self.points:
                due = [np.flatnonzero(own == graphs.wanted.point).tolist() for own in learned]
                for rows, (block,) in _numbered(join.blocks(graphs, task)):
                    parts, first = self._neighbourhoods(graphs, rows, block, voters), int(rows[0])
                    held.add_test(graphs.wanted.learned, first, block)
                    for voter, own in zip(voters, due, strict=True):
                        guesses = voter.aside(parts, join.place.pool) if own else None
                        if guesses is not None and voter.out.tallies is not None:
                            voter.out.tallies[own] += [points.tally(p, first, guesses) for p in own]

    def run(self) -> tuple[dict[Trial, Predictions], HeldGraph, dict[str, Any] | None]:
        """The rules' predictions, the hybrids' neighbours, and an approximate search's audit."""
        rules = [trial for trial in self._trials if trial not in self.hybrids]
        rules.sort(key=lambda trial: trial.head.k)  # Those of equal k share their arguments.
        voters = [Voter(trial, self._stream) for trial in rules]
        held = HeldGraph(self._stream, self.hybrids)
        audit = SearchAudit(self.join.search.recall, self._stream)
        for graphs in self._passes:
            if graphs.held_out:
                self._test_at_points(voters, held)
            self._predict(graphs, voters, held, audit)
        for voter in voters:
            voter.out.idle_options = voter.idle_options()
        return {voter.trial: voter.out for voter in voters}, held, audit.summary(self._trials)


def _numbered(blocks: Iterator[tuple[int, list[Block]]]) -> Found:
    return ((np.arange(first, first + len(found[0].rows)), found) for first, found in blocks)
