"""The pass of neighbour heads: each block of the graph is read once, and all heads vote on it."""

from typing import Any

import numpy as np

from evaluators.driver.ordered_stream import OrderedStream
from evaluators.driver.search_audit import SampledPass, SearchAudit
from evaluators.driver.trial import Predictions, Trial, recent_accuracy
from evaluators.driver.voter import Neighbourhood, Voter
from stream.neighbours.cache import Block
from stream.neighbours.graph import Graphs
from stream.neighbours.join import Join
from stream.neighbours.sample import exact_sample
from stream.runtime.progress import progress

_ROWS_PER_TASK = 16_384
_ROWS_PER_CALL = 4096  # Of a user's rule, which may well build a (rows, classes) table.


class GraphPass:
    """The trials that share one join. Making it finds out which graphs they need."""

    def __init__(self, stream: OrderedStream, trials: list[Trial], join: Join) -> None:
        self._stream, self._trials, self.join = stream, trials, join
        rows, timings = stream.protocol.rows, [(trial.head.batch, trial.delay) for trial in trials]
        self.graphs = join.passes(rows, timings)  # Of the stream, and last of the test split.
        self.points: list[Graphs] = []
        if stream.points is not None:
            counts = np.unique([stream.points.learned(batch) for batch, _ in timings])
            self.points = join.test_points(
                rows, counts[counts + stream.labels.warm_rows > 0].tolist()
            )
        built_in = all(trial.head.built_in for trial in trials)
        self._step = _ROWS_PER_TASK if built_in else _ROWS_PER_CALL

    def _neighbourhoods(self, graphs: Graphs, first: int, block: Block) -> list[Neighbourhood]:
        tested_at = graphs.wanted.learned if graphs.held_out else None

        def part(start: int) -> Neighbourhood:
            own = block.at(slice(start, start + self._step))
            queries = np.arange(first + start, first + start + len(own.rows))
            return Neighbourhood(own, queries, tested_at, self._stream.labels)

        return list(self.join.place.pool.map(part, range(0, len(block.rows), self._step)))

    def _predict(self, graphs: Graphs, voters: list[Voter], audit: SearchAudit) -> None:
        """One pass over the stream at some delays, or over the test split."""
        join, wanted, groups = self.join, graphs.wanted, [voters]
        if not graphs.held_out:
            batched = [voter for voter in voters if voter.trial.head.batch == wanted.batch]
            groups = [[v for v in batched if v.trial.delay == delay] for delay in wanted.delays]
        if all(voter.out.error for group in groups for voter in group):
            return
        sampled = None
        if join.search.mode != "exact":
            sampled = SampledPass(exact_sample(join, graphs), held_out=graphs.held_out)
        what = "test" if graphs.held_out else f"delay {', '.join(map(str, wanted.delays[::-1]))}"
        with progress(f"Neighbours, {what}", join.work(graphs)) as task:
            for first, blocks in join.blocks(graphs, task):
                if sampled:
                    sampled.see(first, blocks)
                for block, group in zip(blocks, groups, strict=True):
                    parts = self._neighbourhoods(graphs, first, block)
                    for voter in group:
                        if not voter.out.error:
                            voter.predict(parts, join.place.pool)
                if not graphs.held_out:
                    shown, rows = groups[-1][0], slice(first, first + len(blocks[0].rows))
                    truth = self._stream.labels.stream[rows]
                    task.status = recent_accuracy(shown.trial, shown.out.online[rows], truth)
        for graph, group in zip(graphs.each, groups, strict=True):
            self._charge(group, join.seconds_of(graph))
        if sampled:
            audit.add(sampled, groups, join.place.pool)

    @staticmethod
    def _charge(voters: list[Voter], seconds: float | None) -> None:
        for out in (voter.out for voter in voters):
            known = seconds is not None and out.search_seconds is not None
            out.search_seconds = (out.search_seconds or 0) + (seconds or 0) if known else None

    def _test_at_points(self, voters: list[Voter]) -> None:
        points, join = self._stream.points, self.join
        if points is None or not self.points:
            return
        learned = [points.learned(voter.trial.head.batch) for voter in voters]
        with progress("Neighbours, test points", sum(map(join.work, self.points))) as task:
            for graphs in self.points:
                due = [np.flatnonzero(own == graphs.wanted.point).tolist() for own in learned]
                for first, (block,) in join.blocks(graphs, task):
                    parts = self._neighbourhoods(graphs, first, block)
                    for voter, own in zip(voters, due, strict=True):
                        guesses = voter.aside(parts, join.place.pool) if own else None
                        if guesses is not None and voter.out.tallies is not None:
                            voter.out.tallies[own] += [points.tally(p, first, guesses) for p in own]

    def run(self) -> tuple[dict[Trial, Predictions], dict[str, Any] | None]:
        """The predictions, and the audit of an approximate search."""
        by_k = sorted(
            self._trials, key=lambda trial: trial.head.k
        )  # Equal k share their arguments.
        voters = [Voter(trial, self._stream) for trial in by_k]
        for voter in voters:
            voter.out.search_seconds = 0.0
        audit = SearchAudit(self.join.search.recall, self._stream)
        for graphs in self.graphs:
            if graphs.held_out:
                self._test_at_points(voters)
            self._predict(graphs, voters, audit)
        for voter in voters:
            voter.out.idle_options = voter.idle_options()
        return {voter.trial: voter.out for voter in voters}, audit.summary(self._trials)
