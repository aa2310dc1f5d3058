"""Runs a set of trials over one store: one pass for the learners, and one for each graph."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

from threadpoolctl import threadpool_limits

from evaluators.driver.labels import Labels
from evaluators.driver.learners import PREDICTED_AT_ONCE, Learning
from evaluators.driver.resources import Resources
from evaluators.driver.rules import run_label_rule, run_neighbour_rules
from evaluators.driver.saving import Checkpoints, Keys, Results
from evaluators.driver.trial import Trial
from evaluators.protocol import Protocol
from stream import Store
from stream.inputs import Inputs
from stream.neighbours.digests import Digests
from stream.neighbours.graph import BLOCK_ROWS, Join
from stream.neighbours.settings import Search
from stream.progress import log, progress
from stream.reader import Reader, seen_by_heads

STEP_ROWS = 2048


@dataclass(frozen=True)
class Job:
    store: Store
    protocol: Protocol
    labels: Labels
    graph_k: int
    resources: Resources
    search: Search = field(default_factory=Search)

    def _keys(self, inputs: Inputs, digests: Digests) -> Keys:
        def features() -> list[str]:
            segments = [
                *inputs.learned_segments,
                *[inputs.segment(n) for n in ("test",) if n in self.store],
            ]
            return [digests.chain(segment, len(segment), BLOCK_ROWS)[-1] for segment in segments]

        return Keys(self.protocol, self.labels, features)

    def _learn_stream(
        self, learnings: list[Learning], reader: Reader, checkpoints: Checkpoints | None
    ) -> None:
        total, saved = len(self.labels.learned), time.monotonic()
        done = min(learning.position for learning in learnings)
        with progress("Learners", total - done) as task:
            while active := [one for one in learnings if not one.trial.error]:
                stop = min(done + STEP_ROWS, total)
                for learning in active:
                    learning.advance(stop)
                reader.forget_before(min(learning.learned for learning in active))
                if checkpoints and time.monotonic() - saved >= self.resources.checkpoint_seconds:
                    checkpoints.save()
                    saved = time.monotonic()
                task.status = active[0].trial.status
                task.advance(stop - done)
                if (done := stop) == total:
                    break

    def _learn_test(self, learnings: list[Learning], inputs: Inputs) -> None:
        for learning in learnings:
            if not learning.trial.error:
                learning.learn_the_rest()
        view = inputs.test(self.protocol.rows)
        for start in range(0, len(view), PREDICTED_AT_ONCE):
            rows = view.read(start, min(start + PREDICTED_AT_ONCE, len(view)))
            x = seen_by_heads(rows, self.protocol.metric == "cosine")
            for learning in learnings:
                if not learning.trial.error:
                    learning.predict_test(start, x)

    def _run_learners(self, trials: list[Trial], inputs: Inputs, keys: Keys) -> Checkpoints | None:
        cache, folder = self.resources.cache, self.resources.checkpoint
        results = Results(cache, keys) if cache else None
        if not (trials := [trial for trial in trials if not (results and results.restore(trial))]):
            return None
        dim = self.store["train"].features.shape[1]
        checkpoints = Checkpoints(folder, keys, dim) if folder else None
        reader = Reader(inputs.learned, dim, self.protocol.metric == "cosine")
        with closing(reader), threadpool_limits(self.resources.threads):
            learnings = [Learning(trial, self.labels, reader) for trial in trials]
            for learning in learnings:
                if checkpoints and not learning.trial.error:
                    checkpoints.resume(learning)
            self._learn_stream(learnings, reader, checkpoints)
            if self.labels.test is not None:
                self._learn_test(learnings, inputs)
        if results:
            for trial in trials:
                results.keep(trial)
        return checkpoints

    def run(self, trials: list[Trial]) -> dict[str, Any]:
        """Fills in the trials, and returns what `summary.json` says of the search."""
        rules, resources = self.protocol, self.resources
        inputs = Inputs(self.store, rules.warm_start, rules.restore_norms, rules.scale == "online")
        search: dict[str, Any] = {"mode": "exact", "recall": 1.0, "cached": False, "seconds": 0.0}
        with _threads(resources.threads) as pool:
            digests = Digests(resources.cache, pool)
            learners = [trial for trial in trials if trial.plan.kind == "learner"]
            checkpoints = self._run_learners(learners, inputs, self._keys(inputs, digests))
            for trial in trials:
                if trial.plan.kind == "labels":
                    run_label_rule(trial, self.labels)
            if voters := [trial for trial in trials if trial.plan.k]:
                join = Join(
                    inputs,
                    rules.metric,
                    self.graph_k,
                    resources.cache,
                    resources.threads,
                    pool,
                    digests,
                )
                run_neighbour_rules(voters, join, self.labels, rules.metric == "cosine", pool)
                search |= {"cached": not join.computed_blocks, "seconds": join.seconds}
                search |= {
                    "k": self.graph_k,
                    "kernel": join.kernel_name,
                    "threads": resources.threads,
                }
        if checkpoints:
            checkpoints.remove()
        for trial in trials:
            if trial.unlearned:
                log.warning(
                    "'%s' predicted unlearned classes %d times. Those count as wrong.",
                    trial.plan.name,
                    trial.unlearned,
                )
        return search


@contextmanager
def _threads(count: int) -> Iterator[ThreadPoolExecutor]:
    pool = ThreadPoolExecutor(count)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
