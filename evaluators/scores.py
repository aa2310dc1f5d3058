"""From predictions to results: each trial's scores, their spread, and what a reader must know."""

import math
from collections.abc import Iterator
from statistics import fmean, stdev
from typing import Any

import numpy as np

from evaluators.counts import Counts, balanced
from evaluators.driver.ordered_stream import OrderedStream
from evaluators.driver.trial import Predictions, Trial
from evaluators.intervals import Blocks, difference, interval
from evaluators.metrics import RetentionSpan, online_counts, top_scores, with_test_counts
from evaluators.results import MEASURES, Result
from stream import Store
from stream.importers.identities import store_training
from stream.runtime.progress import log
from stream.store.model import stored_rows

_KINDS = {"vote": "neighbours", "rule": "neighbours", "labels": "blind"}  # As summaries have them.


def _accuracies(counts: Counts | None) -> dict[str, Any]:
    """The fields of a result that follow from its counts. A head that failed has none."""
    if counts is None:
        nothing = dict.fromkeys(("intervals", "balanced", "a_t", "IR_h"))
        return nothing | {"a_T": math.nan, "IR": {}, "correct": 0, "scored": 0}
    (correct, scored), test, test_classes = counts.online, counts.test, counts.test_classes
    some = scored > 0
    return {
        "a_T": int(correct[-1]) / int(scored[-1]),
        "correct": int(correct[-1]),
        "scored": int(scored[-1]),
        "IR": {key: int(b[0].sum()) / int(b[1].sum()) for key, b in counts.spans.items()},
        "intervals": {
            "a_T": interval(counts.scores["a_T"]),
            "IR": {key: interval(blocks) for key, blocks in counts.spans.items()},
        },
        "balanced": {
            "online": balanced(counts.classes),
            "test": None if test_classes is None else balanced(test_classes),
        },
        "a_t": (counts.t[some], correct[some] / scored[some]),
        "IR_h": None if test is None else (test[1], test[0] / test[1]),
    }


def result_of(
    stream: OrderedStream, trial: Trial, made: Predictions, spans: list[RetentionSpan]
) -> Result:
    head, storage, error = trial.head, trial.storage, made.error
    counts = None if error else online_counts(stream, trial, made)
    if counts and not counts.online[1, -1]:
        counts = None
        error = f"'{head.name}' (delay {trial.delay}) has no scored row: " + (
            "none of the sampled rows counts. Take a larger --sample."
            if stream.protocol.sample
            else "each is of a group in the batch before it. Take a smaller batch, or --score all."
        )
    retention = None
    if counts and made.test is not None:
        counts = with_test_counts(counts, stream.labels, made.test, spans)
        if stream.points and made.tallies is not None:
            retention = stream.points.scores(made.tallies, made.test)
    order = stream.order.rows
    if (kept := stored_rows(stream.store["train"])) is not None:
        order = stream.order.arranged(kept, stream.protocol.rows)
    return Result(
        head=head.name,
        kind=_KINDS.get(head.kind, head.kind),
        named=head.named,
        options=head.options,
        delay=trial.delay,
        batch=head.batch,
        cost=head.cost,
        seed=trial.seed,
        order=None if order is None else order[: stream.protocol.rows],
        order_seed=stream.order.seed,
        capacity=storage.capacity,
        keep=storage.keep if storage.capacity else None,
        retention=retention,
        top=top_scores(stream, trial, made) if counts else None,
        updates=made.updates,
        seconds=made.seconds,
        search_seconds=made.search_seconds,
        reused=made.reused,
        tuned=trial.tuning,
        error=error,
        online=made.online,
        test=made.test,
        _counts=counts,
        **_accuracies(counts),
    )


def _spread(values: list[float | None]) -> dict[str, float] | None:
    known = [value for value in values if value is not None]
    return {"mean": fmean(known), "deviation": stdev(known)} if len(known) > 1 else None


def _paired(ours: Blocks, theirs: Blocks) -> dict[str, Any]:
    change, bounds = difference(ours, theirs)
    return {"change": change, "interval": bounds}


def _same_predictions(a: Result, b: Result) -> bool:
    tests_agree = a.test is None or b.test is None or np.array_equal(a.test, b.test)
    return tests_agree and np.array_equal(a.online, b.online)


def _tuning_warnings(trial: Trial) -> Iterator[str]:
    if tuning := trial.tuning:
        for option, why in tuning["idle"].items():
            yield f"On pretrain, the {option} of '{trial.head.name}' never took effect: {why}."
        if tuning["tied"] > 1:
            yield (
                f"{tuning['tied']} of the {len(tuning['tried'])} tries of '{trial.head.name}' tie "
                "for the best a_T on pretrain, so the first of them was taken and is not tuned. "
                "Tune on more rows, or run each value as its own head."
            )


def _head_warnings(trial: Trial, made: Predictions, top: int | None) -> Iterator[str]:
    head = trial.head
    if top and made.top_online is None and not made.error:
        yield f"'{head.name}' gives no scores, so it has no top-{top} and keeps its top-1."
    if made.unlearned:
        times = f"{made.unlearned:,} times"
        yield f"'{head.name}' predicted unlearned classes {times}. Those count as wrong."
    for option, why in made.idle_options.items():
        if option in head.given:
            yield f"The {option} of '{head.name}' never took effect on a_t: {why}."


class Scoreboard:
    """Gathers a run's results. A line is one head at one delay and capacity, over its seeds."""

    def __init__(self, lines: list[list[Trial]]) -> None:
        self._lines = lines
        self._results: list[list[Result]] = [[] for _ in lines]  # By order, and then by seed.
        self._warnings = [text for line in lines for text in _tuning_warnings(line[0])]
        self.trials = [trial for line in lines for trial in line]

    def add(
        self, stream: OrderedStream, made: dict[Trial, Predictions], spans: list[RetentionSpan]
    ) -> dict[Trial, Result]:
        """Score every trial in one order."""
        scored: dict[Trial, Result] = {}
        for line, results in zip(self._lines, self._results, strict=True):
            own = [result_of(stream, trial, made[trial], spans) for trial in line]
            results += own
            for trial, result in zip(line, own, strict=True):
                scored[trial] = result
                self._warnings += _head_warnings(trial, made[trial], stream.protocol.top)
                if result.error and not made[trial].error:
                    log.error("%s", result.error)
            if len(own) > 1 and all(not r.error and _same_predictions(r, own[0]) for r in own):
                self._warnings.append(
                    f"All {len(own)} seeds of '{own[0].head}' gave identical predictions, so their "
                    "spread says nothing. Check that its random numbers come from its `seed`."
                )
        return scored

    def results(self) -> list[Result]:
        return [result for line in self._results for result in line]

    def spreads(self) -> list[dict[str, Any]]:
        """The mean and sample deviation of each line that has several orders or seeds."""
        spreads, stop = [], 0
        for line in self._results:
            start, stop, one = stop, stop + len(line), line[0]
            if len(line) == 1 or any(result.error for result in line):
                continue
            spread = {
                "head": one.head,
                "delay": one.delay,
                "results": list(range(start, stop)),
                "a_T": _spread([result.a_T for result in line]),
                "IR": {key: _spread([result.IR[key] for result in line]) for key in one.IR},
            }
            if one.capacity:
                spread["capacity"] = one.capacity
            if every := [result.retention for result in line if result.retention]:
                spread["retention"] = {m: _spread([own[m] for own in every]) for m in MEASURES}
            if tops := [result.top for result in line if result.top]:
                measures = [key for key in tops[0] if key != "k"]
                spread["top"] = {m: _spread([own[m] for own in tops]) for m in measures}
            spreads.append(spread)
        return spreads

    def differences(self) -> list[dict[str, Any]]:
        """Each result minus the best by a_T at its delay and order, with paired intervals."""
        results = self.results()
        counts = {at: result._counts for at, result in enumerate(results) if result._counts}
        worst_first = sorted(counts, key=lambda at: (results[at].a_T, -at))
        best = {(results[at].delay, results[at].order_seed): at for at in worst_first}
        found = []
        for at, ours in counts.items():
            if (leader := best[results[at].delay, results[at].order_seed]) != at:
                theirs = counts[leader]
                shared = [key for key in ours.spans if key in theirs.spans]
                spans = {key: _paired(ours.spans[key], theirs.spans[key]) for key in shared}
                a_T = _paired(ours.scores["a_T"], theirs.scores["a_T"])
                found.append({"result": at, "minus": leader, "a_T": a_T, "IR": spans})
        return found

    def warnings(self, store: Store, of_data: list[str]) -> list[str]:
        """Each once. They are logged, and saved for the report."""
        texts = list(dict.fromkeys(of_data + self._warnings))
        tuning = any(trial.tuning for trial in self.trials)
        if tuning and store.path and "pretrain" in store_training(store.path).fitted:
            texts.append(
                "Tuning used the pretrain rows that the projector was fitted on. They are easier "
                "than the stream's, so the values chosen may not suit it."
            )
        for text in texts:
            log.warning("%s", text)
        return texts
