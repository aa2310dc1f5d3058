"""Runs a set of trials over one store: one pass for the learners, and one for each graph."""

import time
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from threadpoolctl import threadpool_limits

from evaluators.driver.labels import Labels
from evaluators.driver.learners import PREDICTED_AT_ONCE, Learning
from evaluators.driver.remote import learn_on
from evaluators.driver.resources import Resources
from evaluators.driver.rules import run_label_rule, run_neighbour_rules
from evaluators.driver.saving import Checkpoints, Keys, Results
from evaluators.driver.trial import Trial
from evaluators.heads.plans import Plan
from evaluators.protocol import Protocol
from stream import Store
from stream.cluster import Cluster, connected, unit_threads
from stream.inputs import Inputs, StoredInputs
from stream.neighbours import engines
from stream.neighbours.digests import Digests
from stream.neighbours.graph import BLOCK_ROWS, Graphs
from stream.neighbours.join import Join
from stream.neighbours.settings import Search
from stream.neighbours.sharing import search_on
from stream.neighbours.workplace import Workplace
from stream.progress import log, progress
from stream.reader import Reader, seen_by_heads
from stream.scratch import Scratch

STEP_ROWS = 2048


@dataclass(frozen=True)
class Job:
    store: Store
    protocol: Protocol
    labels: Labels
    graph_k: int
    resources: Resources
    search: Search = field(default_factory=Search)

    @cached_property
    def inputs(self) -> Inputs:
        rules = self.protocol
        options = rules.warm_start, rules.restore_norms, rules.scale == "online"
        return Inputs(self.store, *options, self.resources.scratch)

    def join(self, pool: Executor, digests: Digests | None = None) -> Join:
        inputs, resources = self.inputs, self.resources
        learned, dim = len(self.labels.learned), self.store["train"].features.shape[1]
        held_out = 0 if self.labels.test is None else len(self.labels.test)
        search = engines.resolved(self.search, learned, held_out, dim)
        place = Workplace(pool, resources.threads, resources.memory, resources.scratch)
        metric = self.protocol.metric
        return Join(inputs, metric, self.graph_k, search, resources.cache, place, digests)

    def _keys(self, digests: Digests) -> Keys:
        inputs = self.inputs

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

    def _learn_test(self, learnings: list[Learning]) -> None:
        for learning in learnings:
            if not learning.trial.error:
                learning.learn_the_rest()
        view = self.inputs.test(self.protocol.rows)
        for start in range(0, len(view), PREDICTED_AT_ONCE):
            rows = view.read(start, min(start + PREDICTED_AT_ONCE, len(view)))
            x = seen_by_heads(rows, self.protocol.metric == "cosine")
            for learning in learnings:
                if not learning.trial.error:
                    learning.predict_test(start, x)

    def _learn_here(self, trials: list[Trial], keys: Keys) -> Checkpoints | None:
        dim, folder = self.store["train"].features.shape[1], self.resources.checkpoint
        checkpoints = Checkpoints(folder, keys, dim) if folder else None
        reader = Reader(self.inputs.learned, dim, self.protocol.metric == "cosine")
        with closing(reader), threadpool_limits(self.resources.threads):
            learnings = [Learning(trial, self.labels, reader) for trial in trials]
            for learning in learnings:
                if checkpoints and not learning.trial.error:
                    checkpoints.resume(learning)
            self._learn_stream(learnings, reader, checkpoints)
            if self.labels.test is not None:
                self._learn_test(learnings)
        return checkpoints

    def _run_learners(
        self, trials: list[Trial], keys: Keys, cluster: Cluster | None
    ) -> Checkpoints | None:
        resources, cache = self.resources, self.resources.cache
        results = Results(cache, keys) if cache else None
        trials = [trial for trial in trials if not (results and results.restore(trial))]
        if trials and cluster and cache and results:
            there = replace(resources, cache=None, scheduler=None).absolute()
            run = partial(_learn_alone, self.inputs.stored(), self.protocol, there)
            trials = learn_on(cluster, trials, cache.reserve(0), run, results.keep)
        if not trials:
            return None
        checkpoints = self._learn_here(trials, keys)
        if results:
            for trial in trials:
                results.keep(trial)
        return checkpoints

    def _run_voters(
        self, voters: list[Trial], join: Join, passes: list[Graphs], cluster: Cluster | None
    ) -> dict[str, Any]:
        search = join.search
        if self.search.mode == "auto" and search.mode == "approx":
            log.info(
                "The stream is too long for a quick exact search, so --search auto takes approx, "
                "at a recall of %g.",
                search.recall,
            )
        if cluster:
            search_on(cluster, join, passes)
        audit = run_neighbour_rules(voters, join, passes, self.labels)
        found = {
            "mode": search.mode,
            "recall": audit["recall"] if audit else 1.0 if search.mode == "exact" else None,
            "cached": not join.kernels,
            "seconds": join.seconds,
            "k": self.graph_k,
            "engine": search.engine,
            "kernel": "+".join(join.kernels) or None,
            "threads": self.resources.threads,
        }
        return found | ({"seed": search.seed, "audit": audit} if search.mode == "approx" else {})

    @contextmanager
    def _cluster(self) -> Iterator[Cluster | None]:
        address, cache = self.resources.scheduler, self.resources.cache
        if address is None or cache is None:
            yield None
            return
        with connected(address, [self.inputs.stored().path, cache.reserve(0)]) as cluster:
            yield cluster

    def run(self, trials: list[Trial]) -> dict[str, Any]:
        """Fills in the trials, and returns what `summary.json` says of the search."""
        search: dict[str, Any] = {"mode": "exact", "recall": 1.0, "cached": False, "seconds": 0.0}
        voters = [trial for trial in trials if trial.plan.k]
        with threads(self.resources.threads) as pool, self._cluster() as cluster:
            digests = Digests(self.resources.cache, pool)
            if join := self.join(pool, digests) if voters else None:
                timings = [(trial.plan.batch, trial.delay) for trial in voters]
                join.reserve(passes := join.passes(self.protocol.rows, timings))
            learners = [trial for trial in trials if trial.plan.kind == "learner"]
            checkpoints = self._run_learners(learners, self._keys(digests), cluster)
            for trial in trials:
                if trial.plan.kind == "labels":
                    run_label_rule(trial, self.labels)
            if join:
                search = self._run_voters(voters, join, passes, cluster)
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


def _learn_alone(
    stored: StoredInputs, rules: Protocol, resources: Resources, plan: Plan, delay: int, seed: int
) -> Trial:
    """On a worker."""
    resources.scratch.folder.mkdir(parents=True, exist_ok=True)
    scratch = Scratch(resources.scratch.folder, resources.memory // 8)
    store = stored.opened(scratch).store
    own = replace(resources, threads=unit_threads(), scratch=scratch)
    job = Job(store, rules, Labels.read(store, rules, scratch), 0, own)
    trial = Trial(plan, delay, seed, rules, job.labels)
    with threads(own.threads) as pool:
        if checkpoints := job._learn_here([trial], job._keys(Digests(None, pool))):
            checkpoints.remove()
    return trial


@contextmanager
def threads(count: int) -> Iterator[ThreadPoolExecutor]:
    pool = ThreadPoolExecutor(count)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
