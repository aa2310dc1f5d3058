"""From a checked study to its run: tune, and then answer and score the trials of each order."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from evaluators.audit.recall import of_all, search_summary
from evaluators.audit.run_audit import RunAudit, duplicate_warnings
from evaluators.core import kept, spread
from evaluators.core.queries import sample_of
from evaluators.core.stream import Stream
from evaluators.core.trial import Answers, Trial
from evaluators.protocol import saved_rules
from evaluators.provenance import Fingerprints, data_summary, versions
from evaluators.results import Result
from evaluators.retention import RetentionSpan
from evaluators.run import Run
from evaluators.scoreboard import differences, head_warnings, seed_warnings, spreads
from evaluators.scores import result_of
from evaluators.study import Study
from evaluators.tuning import tuned, tuning_warnings
from stream.runtime.cluster import Cluster, connected
from stream.runtime.progress import log


def _run(study: Study, cluster: Cluster | None, finished: list[str]) -> Run:
    """The keys of the trials whose checkpoints have served are added to `finished`."""
    first, options = study.first, study.first.options
    searches: list[dict[str, Any]] = []

    def answer(trials: list[Trial], *, noted: bool = False) -> dict[Trial, Answers]:
        made, searched = spread.answer(trials, study.searching, cluster) if trials else ({}, [])
        searches.extend(search_summary(searched, made) if noted else ())
        for trial in trials if options.checkpoint else ():
            if trial.head.form == "learner" and not made[trial].error and trial.key:
                finished.append(trial.key)
        return made

    entrants = tuned(study, answer)
    fingerprints = Fingerprints(first, study.stored)
    rules, data = saved_rules(options, first.store), data_summary(first)
    delays = [entrant.delay for entrant in entrants] + [t.schedule.delay for t in study.imported]
    audit = None
    if options.audit:
        audit = RunAudit(fingerprints, study.smallest_batch, delays, study.bursts)

    lines: list[list[Result]] = [[] for _ in (*entrants, *study.imported)]
    tunings = [entrant.tuning for entrant in entrants] + [None] * len(study.imported)
    baselines: list[Result] = []
    said = [*tuning_warnings(entrants, first.store)]

    def add(stream: Stream, spans: list[RetentionSpan]) -> None:
        """One order's results. Its copy of the rows goes with its trials, when this returns."""
        trials = [entrant.trials(stream, options.seeds) for entrant in entrants]
        every = [trial for own in trials for trial in own]
        made = answer(every, noted=True) | study.imported
        trials += [[trial] for trial in study.imported]
        for line, own, tuning in zip(lines, trials, tunings, strict=True):
            for trial in own:
                result = replace(result_of(trial, made[trial], spans, rules, data), tuned=tuning)
                line.append(result)
                said.extend(head_warnings(trial, made[trial]))
                if result.error and not made[trial].error:
                    log.error("%s", result.error)
                if audit:
                    audit.leave_out_duplicates(trial, made[trial], result)
        for trial, answers in answer(audit.baselines(stream, every) if audit else []).items():
            baselines.append(result_of(trial, answers, spans, rules, data))

    for order, spans in zip(study.orders, study.spans, strict=True):
        add(study.stream(order), spans)
    results = [result for line in lines for result in line]
    said += [text for line in lines for text in seed_warnings(line)]
    own = sum(len(line) for e, line in zip(entrants, lines, strict=False) if e.head.own)
    if options.debug and own > 1:
        said.append(
            "Under --debug your heads share a process, and so any state outside the object."
        )
    findings = audit.summary(results) if audit else None
    repeated = duplicate_warnings(findings, results) if findings else []
    warnings = list(dict.fromkeys([*study.left_out, *repeated, *said]))
    for text in warnings:
        log.warning("%s", text)
    mixed = len({result.batch for result in results}) > 1
    return Run(
        results=results,
        over_seeds=spreads(lines),
        differences=differences(results, rules, data),
        audit=findings,
        baselines=[result for result in baselines if not result.error],
        warnings=warnings,
        classes=study.stored.classes,
        sample=sample_of(first),
        protocol=rules | {"mixed_batches": mixed, "departures": study.departures},
        search=of_all(searches),
        # Fingerprints may take a pass over the features, so they are for runs that are saved.
        data=data | {"fingerprints": None if options.out is None else fingerprints.all()},
        IR_spans={s.key: {"unit": s.unit, "test_rows": len(s.rows)} for s in study.spans[0]},
        command=study.command,
        versions=versions(),
    )


@contextmanager
def running(study: Study) -> Iterator[Run]:
    """The study's run. Its checkpoints go once the block, which saves it, has ended well."""
    store, machine, finished = study.first.store, study.first.machine, list[str]()
    with ExitStack() as stack:
        cluster = None
        if (address := study.first.options.scheduler) is not None:
            assert store.path
            assert machine.cache
            cluster = stack.enter_context(
                connected(address, [store.path, machine.cache.reserve(0)])
            )
        run = _run(study, cluster, finished)
    yield run
    if machine.checkpoints:
        kept.remove_checkpoints(machine.checkpoints, finished)
