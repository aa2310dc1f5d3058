"""Runs a set-up replay, and gathers its trials into results."""

import math
from dataclasses import asdict
from typing import Any

import numpy as np

from evaluators.audit import auditing
from evaluators.audit.verdict import Audit, rival_delays
from evaluators.counts import Counts, balanced, by_class
from evaluators.driver.trial import Trial
from evaluators.driver.tuning import tuned
from evaluators.intervals import in_blocks, interval
from evaluators.metrics import retention_curve
from evaluators.protocol import departures
from evaluators.provenance import Fingerprints, versions
from evaluators.results import Result, Run, differences, over_seeds
from evaluators.setting_up import Setup, audited_batch, head_departures
from stream.runtime.progress import log
from stream.store.summary import is_synthetic

_Line = tuple[list[Trial], dict[str, Any] | None]  # A trial for each seed, and how it was tuned.


def _counts(trial: Trial, setup: Setup) -> Counts:
    labels, accuracy = setup.job.labels, trial.accuracy
    online = np.stack([accuracy.correct_at, accuracy.scored_at])
    classes = by_class(trial.outcomes(), len(labels.classes))
    if trial.test is None or labels.test is None:
        return Counts(accuracy.t, online, classes, None, None, {})
    hits = trial.test == labels.test
    spans = {
        span.key: in_blocks(np.cumsum([hits[span.rows], np.full(len(span.rows), True)], axis=1))
        for span in setup.spans
    }
    test_classes = by_class([(labels.test, hits)], len(labels.classes))
    test = np.stack(retention_curve(hits)[::-1])
    return Counts(accuracy.t, online, classes, test, test_classes, spans)


def _scores(counts: Counts | None) -> dict[str, Any]:
    if counts is None:
        nothing = dict.fromkeys(("intervals", "balanced", "a_t", "IR_h"))
        return nothing | {"a_T": math.nan, "IR": {}}
    (correct, scored), test, test_classes = counts.online, counts.test, counts.test_classes
    some = scored > 0
    return {
        "a_T": int(correct[-1]) / int(scored[-1]),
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


def _result(trial: Trial, how: dict[str, Any] | None, setup: Setup) -> Result:
    if not trial.error and not trial.accuracy.scored:
        trial.error = (
            f"'{trial.plan.name}' (delay {trial.delay}) has no scored row: each is of a group in "
            "the batch before it. Take a smaller batch, or --score all."
        )
        log.error("%s", trial.error)
    counts = None if trial.error else _counts(trial, setup)
    return Result(
        head=trial.plan.name,
        options=trial.plan.options,
        delay=trial.delay,
        batch=trial.plan.batch,
        cost=trial.plan.cost,
        seed=trial.seed,
        correct=trial.accuracy.correct,
        scored=trial.accuracy.scored,
        updates=trial.updates,
        seconds=trial.seconds,
        reused=trial.reused,
        tuned=how,
        error=trial.error,
        kind=trial.kind,
        online=trial.online,
        test=trial.test,
        _counts=counts,
        **_scores(counts),
    )


def _lines(setup: Setup) -> list[_Line]:
    job, lines = setup.job, []
    for by_delay in tuned(job, setup.heads, setup.delays):
        for (plan, how), delay in zip(by_delay, setup.delays, strict=True):
            seeds = [0] if plan.seed is None else range(plan.seed, plan.seed + setup.seeds)
            trials = [Trial(plan, delay, s, job.protocol, job.labels, setup.scoring) for s in seeds]
            lines.append((trials, how))
    return lines


def _audit(
    setup: Setup, trials: list[Trial], results: list[Result], fingerprints: Fingerprints
) -> tuple[Audit, list[Result]]:
    job, scoring = setup.job, setup.scoring
    batch = audited_batch(setup.heads, job.protocol)
    found = setup.bursts or auditing.bursts(job, scoring, batch, setup.delays)
    seeing = [(r.delay, r.a_T) for r in results if r.kind != "blind" and not r.error]
    found = found | {"rivals_at": rival_delays(found, seeing)}
    found["duplicates"] = auditing.duplicates(job, fingerprints)
    blind = auditing.baselines(job, scoring, found, trials)
    return found, [_result(trial, None, setup) for trial in blind if trial.accuracy.scored]


def run_replay(setup: Setup, *, fingerprinted: bool) -> Run:
    """Fingerprints may take a pass over the features, so they are for runs that are saved."""
    job, store, rules = setup.job, setup.job.store, setup.job.protocol
    departed = departures(rules, store, setup.delays) + head_departures(setup.plans, rules)
    for departure in departed:
        log.warning("Departure from the %s protocol: %s.", rules.name, departure)
    lines = _lines(setup)
    trials = [trial for own, _ in lines for trial in own]
    search = job.run(trials)
    results: list[Result] = []
    spreads = []
    for own, how in [*lines, *(([trial], None) for trial in setup.imported)]:
        line = [_result(trial, how, setup) for trial in own]
        if len(line) > 1 and not any(result.error for result in line):
            spreads.append(over_seeds(line, len(results)))
        results += line
    fingerprints = Fingerprints(job, setup.scoring)
    audit, baselines = None, list[Result]()
    if setup.audit:
        audit, baselines = _audit(setup, trials + setup.imported, results, fingerprints)
    mixed = len({result.batch for result in results}) > 1
    return Run(
        results=results,
        over_seeds=spreads,
        differences=differences(results),
        audit=audit,
        baselines=baselines,
        classes=job.labels.classes,
        protocol=asdict(rules) | {"mixed_batches": mixed, "departures": departed},
        search=search,
        data={
            "store": store.path and str(store.path),
            "synthetic": is_synthetic(store),
            "dim": store["train"].features.shape[1],
            "rows": {name: len(split) for name, split in store.splits.items()},
            "fingerprints": fingerprints.all() if fingerprinted else None,
        },
        IR_spans={s.key: {"unit": s.unit, "test_rows": len(s.rows)} for s in setup.spans},
        command=setup.command,
        versions=versions(),
    )
