"""Runs a set of trials over one store: one pass for the learners, and one for each graph."""

from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from evaluators.driver.labels import Labels
from evaluators.driver.learner_pass import LearnerPass
from evaluators.driver.remote import learn_on
from evaluators.driver.resources import Resources
from evaluators.driver.rules import run_label_rule, run_neighbour_rules
from evaluators.driver.saving import Checkpoints, Results
from evaluators.driver.trial import Trial
from evaluators.protocol import Protocol
from stream import Store
from stream.neighbours import engines
from stream.neighbours.budget import Budget, thread_pool
from stream.neighbours.digests import Digests
from stream.neighbours.graph import Graphs
from stream.neighbours.join import Join
from stream.neighbours.settings import Search
from stream.neighbours.shares import search_on
from stream.rows import RowOptions, StreamRows
from stream.runtime.cluster import Cluster, connected
from stream.runtime.progress import log
from stream.store.views import StoreAddress, stream_rows


@dataclass(frozen=True)
class Job:
    store: Store
    protocol: Protocol
    labels: Labels
    graph_k: int
    resources: Resources
    search: Search = field(default_factory=Search)

    @cached_property
    def inputs(self) -> StreamRows:
        rules = self.protocol
        options = RowOptions(
            warm_start=rules.warm_start,
            restore_norms=rules.restore_norms,
            scale=rules.scale == "online",
        )
        return stream_rows(self.store, options, self.resources.scratch)

    def join(self, pool: Executor, digests: Digests | None = None) -> Join:
        inputs, resources = self.inputs, self.resources
        learned, dim = len(self.labels.learned), self.store["train"].features.shape[1]
        held_out = 0 if self.labels.test is None else len(self.labels.test)
        search = engines.resolved(self.search, learned, held_out, dim)
        place = Budget(pool, resources.threads, resources.memory, resources.scratch)
        metric = self.protocol.metric
        return Join(inputs, metric, self.graph_k, search, resources.cache, place, digests)

    def _run_learners(
        self, trials: list[Trial], digests: Digests, cluster: Cluster | None
    ) -> Checkpoints | None:
        learners = LearnerPass(self.inputs, self.protocol, self.labels, self.resources)
        keys, cache = learners.keys(digests), self.resources.cache
        results = Results(cache, keys) if cache else None
        trials = [trial for trial in trials if not (results and results.restore(trial))]
        if trials and cluster and cache and results:
            trials = learn_on(
                cluster,
                StoreAddress.of(self.store),
                learners,
                trials,
                cache.reserve(0),
                results.keep,
            )
        if not trials:
            return None
        checkpoints = learners.run(trials, keys)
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
            search_on(
                cluster,
                join,
                passes,
                partial(StoreAddress.of(self.store).rows, self.inputs.options),
            )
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
        with connected(address, [StoreAddress.of(self.store).path, cache.reserve(0)]) as cluster:
            yield cluster

    def run(self, trials: list[Trial]) -> dict[str, Any]:
        """Fills in the trials, and returns what `summary.json` says of the search."""
        search: dict[str, Any] = {"mode": "exact", "recall": 1.0, "cached": False, "seconds": 0.0}
        voters = [trial for trial in trials if trial.plan.k]
        with thread_pool(self.resources.threads) as pool, self._cluster() as cluster:
            digests = Digests(self.resources.cache, pool)
            if join := self.join(pool, digests) if voters else None:
                timings = [(trial.plan.batch, trial.delay) for trial in voters]
                join.reserve(passes := join.passes(self.protocol.rows, timings))
            learners = [trial for trial in trials if trial.plan.kind == "learner"]
            checkpoints = self._run_learners(learners, digests, cluster)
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
