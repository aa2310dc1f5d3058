"""Runs trials over a stream: one pass for the learners, one for each graph, one for labels."""

from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from evaluators.driver.graph_pass import GraphPass
from evaluators.driver.kept import Checkpoints, KeptResults, TrialKeys
from evaluators.driver.label_pass import label_pass
from evaluators.driver.learner_pass import learner_pass
from evaluators.driver.ordered_stream import OrderedStream
from evaluators.driver.remote import learn_on
from evaluators.driver.resources import Resources
from evaluators.driver.storage import Storage
from evaluators.driver.trial import Predictions, Trial
from evaluators.driver.voting_rows import chooses
from evaluators.protocol import USUAL_SAMPLE
from stream import Store
from stream.neighbours import engines
from stream.neighbours.budget import Budget, thread_pool
from stream.neighbours.digests import Digests
from stream.neighbours.join import Join
from stream.neighbours.settings import Search
from stream.neighbours.shares import search_on
from stream.runtime.cluster import Cluster, connected
from stream.runtime.progress import log


class Passes(NamedTuple):
    predictions: dict[Trial, Predictions]
    searches: list[dict[str, Any]]  # For each join, what `summary.json` says of a search.


@dataclass(frozen=True)
class Driver:
    """What all of a run's passes share."""

    resources: Resources
    search: Search
    graph_k: int
    pool: Executor
    cluster: Cluster | None = None
    checkpoints: Checkpoints | None = None

    @cached_property
    def digests(self) -> Digests:
        """Of the stored features."""
        return Digests(self.resources.cache, self.pool)

    def digests_for(self, stream: OrderedStream) -> Digests:
        """Digests hold on to the rows that they have hashed, and an order's copy must not last."""
        return (
            self.digests if stream.order.rows is None else Digests(self.resources.cache, self.pool)
        )

    def _resolved(self, stream: OrderedStream) -> Search:
        rows = stream.rows
        return engines.resolved(self.search, len(stream.labels.learned), rows.test_rows, rows.dim)

    def join(self, stream: OrderedStream, storage: Storage, digests: Digests) -> Join:
        own, metric = self.resources, stream.protocol.metric
        lifetimes = storage.lifetimes(stream.released(storage), len(stream.labels.learned))
        # Only our own exact search knows lifetimes.
        search = self._resolved(stream) if lifetimes is None else Search()
        budget = Budget(self.pool, own.threads, own.memory, own.scratch)
        k = self.graph_k
        return Join(stream.rows, metric, k, search, own.cache, budget, digests, lifetimes)

    def graph_passes(
        self, stream: OrderedStream, trials: list[Trial], digests: Digests
    ) -> list[GraphPass]:
        """One for each kind of storage and search among the neighbour heads. None has been run.

        Under --sample, `auto` is exact for a head that needs the sampled rows alone, whatever is
        cached. A head that needs most rows is searched as in a whole run.
        """
        trials = [trial for trial in trials if trial.head.k]
        sampled = stream.protocol.sample and trials and self.search.mode == "auto"
        apart = bool(sampled) and self._resolved(stream).mode == "approx"
        groups: dict[tuple[Storage, bool], list[Trial]] = {}
        for trial in trials:
            groups.setdefault((trial.storage, apart and not chooses(trial)), []).append(trial)
        exactly = replace(self, search=replace(self.search, mode="exact"))
        return [
            GraphPass(stream, own, (exactly if exact else self).join(stream, storage, digests))
            for (storage, exact), own in groups.items()
        ]

    def _learn(
        self, stream: OrderedStream, trials: list[Trial], digests: Digests
    ) -> dict[Trial, Predictions]:
        """Each learner's predictions: from the cache, or from the workers, or made here."""
        keys = TrialKeys(stream, digests)
        kept = KeptResults(self.resources.cache, keys)
        done = {trial: found for trial in trials if (found := kept.load(trial, stream))}
        trials = [trial for trial in trials if trial not in done]
        if trials and self.cluster:
            for trial, predictions in learn_on(self.cluster, stream, trials, self.resources):
                kept.save(trial, predictions)
                done[trial] = predictions
            trials = [trial for trial in trials if trial not in done]
            for trial in trials:
                log.warning("'%s' cannot be sent to a worker, so it runs here.", trial.head.name)
        if trials:
            done |= learner_pass(stream, trials, self.resources.threads, keys, self.checkpoints)
            for trial in trials:
                kept.save(trial, done[trial])
        return done

    def _explain_search(self, stream: OrderedStream, graph_pass: GraphPass) -> None:
        join, search, learned = graph_pass.join, graph_pass.join.search, len(stream.labels.learned)
        if self.search.mode == "auto" and search.mode == "approx":
            log.info(
                "The stream is too long for a quick exact search, so --search auto takes approx, "
                "at a recall of %g.",
                search.recall,
            )
        if join.lifetimes or learned**2 // 2 * stream.rows.dim <= engines.AFFORDABLE:
            return
        lacking = [graphs for graphs in graph_pass.graphs if join.gaps(graphs)]
        if not stream.protocol.sample and not all(graphs.held_out for graphs in lacking):
            log.info(
                "This search will take a while. For a head such as knn, --sample %d estimates a_T "
                "from a search of those rows alone.",
                USUAL_SAMPLE,
            )
        if stream.protocol.sample and search.mode == "exact":
            if self.search.mode == "auto":
                log.info(
                    "The sampled rows' neighbours are exact. To take them from an approximate "
                    "graph that is cached, pass --search approx."
                )
            if any(graphs.held_out for graphs in lacking):
                log.warning(
                    "All %s test rows are searched too, which takes %.2g times as long as the "
                    "sample. If a_T is enough, pass --no-test.",
                    *(f"{stream.rows.test_rows:,}", 2 * stream.rows.test_rows / len(stream.places)),
                )

    def _vote(self, stream: OrderedStream, graph_pass: GraphPass, digests: Digests) -> Passes:
        """The rules' votes on one join's graphs, and then the hybrids that use them."""
        join, search, hybrids = graph_pass.join, graph_pass.join.search, graph_pass.hybrids
        self._explain_search(stream, graph_pass)
        if self.cluster and join.lifetimes is None and graph_pass.graphs:
            search_on(self.cluster, join, graph_pass.graphs, stream.address().rows)
        predictions, held, audit = graph_pass.run()
        if hybrids:
            keys, threads = TrialKeys(stream, digests), self.resources.threads
            predictions |= learner_pass(stream, hybrids, threads, keys, self.checkpoints, held)
        for trial, made in predictions.items():
            made.search_seconds = graph_pass.search_seconds(trial)
        facts = {
            "mode": search.mode,
            "recall": 1.0,
            "cached": not join.kernels,
            "seconds": join.seconds,
            "k": self.graph_k,
            "engine": search.engine,
            "kernel": "+".join(join.kernels) or None,
            "threads": self.resources.threads,
        }
        if search.mode == "approx":
            facts |= {"recall": audit and audit["recall"], "seed": search.seed, "audit": audit}
        if join.earlier.used:
            facts["earlier_graphs"] = sorted(join.earlier.used)
        return Passes(predictions, [facts])

    def run(self, stream: OrderedStream, trials: list[Trial]) -> Passes:
        digests, searches = self.digests_for(stream), []
        graph_passes = self.graph_passes(stream, trials, digests)
        for graph_pass in graph_passes:  # Any lack of disk or memory shows before the work.
            graph_pass.join.reserve(graph_pass.graphs + graph_pass.points)
        learners = [trial for trial in trials if trial.head.kind == "learner"]
        predictions = self._learn(stream, learners, digests)
        predictions |= {t: label_pass(stream, t) for t in trials if t.head.kind == "labels"}
        while graph_passes:  # Each is let go when it is done, with what its search holds.
            voted = self._vote(stream, graph_passes.pop(0), digests)
            predictions |= voted.predictions
            searches += voted.searches
        stream.check_unchanged()
        return Passes(predictions, searches)


@contextmanager
def driving(store: Store, resources: Resources, search: Search, graph_k: int) -> Iterator[Driver]:
    """A driver with its threads and workers. Its checkpoints go if the block ends well."""
    with ExitStack() as stack:
        driver = Driver(
            resources, search, graph_k, stack.enter_context(thread_pool(resources.threads))
        )
        if resources.scheduler is not None:
            assert store.path
            assert resources.cache
            shared = [store.path, resources.cache.reserve(0)]
            driver = replace(
                driver, cluster=stack.enter_context(connected(resources.scheduler, shared))
            )
        checkpoints = Checkpoints.of(resources)
        yield replace(driver, checkpoints=checkpoints)
    if checkpoints:
        checkpoints.remove()


def search_summary(searches: list[dict[str, Any]]) -> dict[str, Any]:
    """What `summary.json` says of a run's joins together. The least recall stands for all."""
    if not searches:
        return {"mode": "exact", "recall": 1.0, "cached": False, "seconds": 0.0}
    worst = min(searches, key=lambda search: (search["mode"] == "exact", search["recall"] or 0))
    kernels = (name for search in searches for name in (search["kernel"] or "").split("+") if name)
    return worst | {
        "cached": all(search["cached"] for search in searches),
        "seconds": sum(search["seconds"] for search in searches),
        "kernel": "+".join(dict.fromkeys(kernels)) or None,
    }
