"""How far an approximate graph is from the exact one on sampled rows, in recall and accuracy."""

from concurrent.futures import Executor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluators.driver.neighbourhood import Neighbourhood
from evaluators.driver.ordered_stream import OrderedStream
from evaluators.driver.trial import Trial
from evaluators.driver.voter import Voter
from stream.neighbours.cache import Block
from stream.neighbours.sample import Sample, recalls
from stream.runtime.progress import log

_Z = 1.96
_STRETCHES = 10


def _recall(shares: NDArray[np.float64]) -> dict[str, Any]:
    """Rows are far apart, and count as independent. With no miss seen, the rule of three."""
    if not len(shares := shares[~np.isnan(shares)]):
        return {"rows": 0, "recall": 1.0, "interval": [1.0, 1.0]}
    mean, count = float(shares.mean()), len(shares)
    half = _Z * float(shares.std()) / count**0.5 if mean < 1 else 3 / count
    return {"rows": count, "recall": mean, "interval": [max(mean - half, 0), min(mean + half, 1)]}


def paired_change(ours: NDArray[np.bool_], exact: NDArray[np.bool_]) -> dict[str, Any]:
    """Of accuracy, with the interval of Agresti and Min, which adds half a row to each outcome."""
    gained, lost, count = int((ours & ~exact).sum()), int((exact & ~ours).sum()), len(ours) + 2
    middle = (gained - lost) / count
    half = _Z * (((gained + lost + 1) / count - middle**2) / count) ** 0.5
    return {
        "change": (gained - lost) / max(len(ours), 1),
        "interval": [max(middle - half, -1), min(middle + half, 1)],
    }


class AuditedPass:
    """Picks the audit's rows out of a pass's blocks."""

    def __init__(self, sample: Sample, *, held_out: bool) -> None:
        self.sample, self.held_out = sample, held_out
        self.found = [exact.copy() for exact in sample.exact]  # `see` overwrites every row.

    def see(self, first: int, blocks: list[Block]) -> None:
        queries = self.sample.queries
        own = slice(*queries.searchsorted([first, first + len(blocks[0].rows)]))
        for found, block in zip(self.found, blocks, strict=True):
            found.rows[own], found.distances[own] = block.at(queries[own] - first)

    @property
    def recalls(self) -> list[NDArray[np.float64]]:
        return list(map(recalls, self.found, self.sample.exact))


class SearchAudit:
    """Gathers a join's sampled passes, and what exact search would have changed for each head."""

    def __init__(self, wanted: float, stream: OrderedStream) -> None:
        self._wanted, self._stream = wanted, stream
        self._passes: list[AuditedPass] = []
        self._heads: dict[Trial, dict[str, Any]] = {}

    def add(self, done: AuditedPass, groups: list[list[Voter]], pool: Executor) -> None:
        """A finished pass, with the voters of each of its graphs."""
        self._passes.append(done)
        rows, labels = done.sample.queries, self._stream.short_labels
        tested_at, truth = None, labels.stream
        if done.held_out and labels.test is not None:
            tested_at, truth = len(labels.stream), labels.test
        for *blocks, voters in zip(done.found, done.sample.exact, groups, strict=True):
            both = [Neighbourhood(block, rows, tested_at, labels) for block in blocks]
            for voter in voters:
                if (predictions := voter.aside(both, pool)) is None:
                    continue
                trial, hits = voter.trial, predictions.reshape(2, -1) == truth[rows]
                if done.held_out:
                    self._heads[trial]["test"] = paired_change(*hits)
                    continue
                self._heads[trial] = {
                    "head": trial.head.name,
                    "delay": trial.delay,
                    "batch": trial.head.batch,
                    "seed": trial.seed,
                    **paired_change(*hits[:, self._stream.scored.of_rows(rows, *trial.timing)]),
                    "test": None,
                }

    def summary(self, order: list[Trial]) -> dict[str, Any] | None:
        """For `summary.json`, with heads in the order of these trials. Of several delays' recalls
        it gives the lowest."""
        if not (passes := [done for done in self._passes if not done.held_out]):
            return None
        rows = passes[0].sample.queries
        shares = min((s for p in passes for s in p.recalls), key=lambda s: _recall(s)["recall"])
        stretches = [s for s in np.array_split(np.arange(len(rows)), _STRETCHES) if len(s)]
        audit = {"wanted": self._wanted, **_recall(shares)}
        audit["over_time"] = [
            {
                "first": int(rows[s[0]]),
                "last": int(rows[s[-1]]),
                "recall": _recall(shares[s])["recall"],
            }
            for s in stretches
        ]
        audit["test"] = next((_recall(p.recalls[0]) for p in self._passes if p.held_out), None)
        audit["heads"] = [self._heads[trial] for trial in order if trial in self._heads]
        for name, found in (("stream", audit), ("test split", audit["test"])):
            if found and found["recall"] < self._wanted:
                log.warning(
                    "The search missed its recall of %g on the %s: it found %.4f (%.4f to %.4f) "
                    "of the true neighbours. Raise --recall, or pass --search exact.",
                    *(self._wanted, name, found["recall"], *found["interval"]),
                )
        return audit
