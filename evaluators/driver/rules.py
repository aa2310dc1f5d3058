"""Heads that need no features: rules over the neighbour graph, and rules over labels alone."""

from typing import Any

import numpy as np

from evaluators.driver.labels import Labels
from evaluators.driver.neighbourhood import Appearance, Neighbourhood
from evaluators.driver.search_audit import SampledPass, SearchAudit
from evaluators.driver.trial import Trial
from evaluators.driver.voter import Voter
from evaluators.heads.interface import NONE
from stream.neighbours.cache import Block
from stream.neighbours.graph import Graphs
from stream.neighbours.join import Join
from stream.neighbours.sample import exact_sample
from stream.runtime.progress import progress

LABELS_AT_ONCE = 2**18
_ROWS_PER_TASK = 16_384
_ROWS_PER_CALL = 4096  # Of a user's rule, which may well build a (rows, classes) table.


def run_label_rule(trial: Trial, labels: Labels) -> None:
    with trial.running():
        rule = trial.build()

        def after(first: int, last: int) -> tuple[int, Any]:
            """Predictions once `first`..`last` rows are learned, and the count that begins them."""
            base = max(0, first - rule.window)
            return base, rule.after_each(labels.learned[base:last]) if last else np.array([NONE])

        step = max(LABELS_AT_ONCE, rule.window)
        for start in range(0, len(trial.online), step):
            learned = labels.warm_rows + trial.horizons(start, step)
            base, predictions = after(int(learned[0]), int(learned[-1]))
            trial.online[start : start + len(learned)] = predictions[learned - base]
            trial.score(start + len(learned))
        if trial.test is not None:
            trial.test[:] = after(len(labels.learned), len(labels.learned))[1][-1]


def _pass(
    join: Join,
    graphs: Graphs,
    groups: list[list[Voter]],
    labels: Labels,
    sampled: SampledPass | None,
) -> None:
    """`groups` has the voters of each graph."""
    pool, voters = join.place.pool, [voter for group in groups for voter in group]
    step = _ROWS_PER_TASK if all(voter.trial.plan.built_in for voter in voters) else _ROWS_PER_CALL

    def gathered(first: int, block: Block) -> list[Neighbourhood]:
        def part(start: int) -> Neighbourhood:
            own = block.at(slice(start, start + step))
            queries = np.arange(first + start, first + start + len(own.rows))
            return Neighbourhood(own, queries, graphs.held_out, labels)

        return list(pool.map(part, range(0, len(block.rows), step)))

    delays = ", ".join(map(str, graphs.wanted.delays[::-1]))
    with progress(
        f"Neighbours, {f'delay {delays}' if delays else 'test'}", join.work(graphs)
    ) as task:
        for first, blocks in join.blocks(graphs, task):
            if sampled:
                sampled.see(first, blocks)
            for block, group in zip(blocks, groups, strict=True):
                parts = gathered(first, block)
                for voter in group:
                    voter.vote(parts, pool)
            task.status = "" if graphs.held_out else groups[-1][0].trial.status


def run_neighbour_rules(
    trials: list[Trial], join: Join, passes: list[Graphs], labels: Labels
) -> dict[str, Any] | None:
    """One pass over each graph serves all its heads. Returns an approximate search's audit."""
    order, audit = Appearance(labels), SearchAudit(join.search.recall, labels)
    by_k = sorted(trials, key=lambda trial: trial.plan.k)
    voters = [Voter(trial, order, join.metric == "cosine") for trial in by_k]
    for graphs in passes:
        groups = [
            [
                v
                for v in voters
                if (v.trial.plan.batch, v.trial.delay) == (graphs.wanted.batch, delay)
            ]
            for delay in graphs.wanted.delays
        ] or [voters]
        active = [voter for group in groups for voter in group if not voter.trial.error]
        if active and join.search.mode == "exact":
            _pass(join, graphs, groups, labels, None)
        elif active:
            sampled = SampledPass(exact_sample(join, graphs), graphs.held_out)
            for voter in active:
                voter.watch(sampled.sample.queries)
            _pass(join, graphs, groups, labels, sampled)
            audit.add(sampled, groups)
    return audit.summary(list(trials))
