"""From a checked replay to its run: tune, and then answer and score the trials of each order."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any

from evaluators.audit.recall import of_all, search_summary
from evaluators.audit.run_audit import RunAudit, duplicate_warnings
from evaluators.checked import Checked
from evaluators.core import kept, spread
from evaluators.core.graphs import Searching
from evaluators.core.queries import sample_of
from evaluators.core.stream import Stream
from evaluators.core.trial import Answers, Entrant, Trial
from evaluators.protocol import saved_rules
from evaluators.provenance import Fingerprints, data_summary, versions
from evaluators.results import Local, Result
from evaluators.retention import RetentionSpan
from evaluators.run import Run
from evaluators.scoreboard import differences, head_warnings, seed_warnings, spreads
from evaluators.scores import result_of
from evaluators.trained import Trained
from evaluators.tuning import tuned, tuning_warnings
from stream.runtime.cluster import Cluster, connected
from stream.runtime.progress import log


def _trained(anew: Callable[[], Stream], one: Entrant, step: int, searching: Searching) -> Trained:
    return Trained(one.trials(anew(), step + 1)[step], searching)


def _run(checked: Checked, cluster: Cluster | None, finished: list[str]) -> Run:
    """The keys of the trials whose checkpoints have served are added to `finished`."""
    first, options, searching = checked.first, checked.first.options, checked.searching
    searches: list[dict[str, Any]] = []

    def answer(trials: list[Trial], *, noted: bool = False) -> dict[Trial, Answers]:
        if not trials:
            return {}
        made, searched = spread.answer(trials, searching, cluster, explained=noted)
        searches.extend(search_summary(searched, made) if noted else ())
        for trial in trials if options.checkpoint else ():
            if trial.head.form == "learner" and not made[trial].error and trial.key:
                finished.append(trial.key)
        return made

    at_once = sys.maxsize if cluster else first.machine.threads
    entrants = tuned(checked.tries, checked.grounds, answer, at_once)
    fingerprints = Fingerprints(first, checked.stored)
    rules, data = saved_rules(options, first.store), data_summary(first)
    delays = [entrant.delay for entrant in entrants] + [t.schedule.delay for t in checked.imported]
    audit = None
    if options.audit:
        audit = RunAudit(fingerprints, checked.smallest_batch, delays, checked.bursts)

    lines: list[list[Result]] = [[] for _ in (*entrants, *checked.imported)]
    baselines: list[Result] = []
    said = [*tuning_warnings(entrants, first.store)]

    def add(stream: Stream, spans: list[RetentionSpan]) -> None:
        """One order's results. Its copy of the rows goes with its trials, when this returns."""
        trials = [entrant.trials(stream, options.seeds) for entrant in entrants]
        every = [trial for own in trials for trial in own]
        made = answer(every, noted=True) | checked.imported
        trials += [[trial] * (stream is first) for trial in checked.imported]
        for line, own, entrant in zip_longest(lines, trials, entrants):
            for step, trial in enumerate(own):
                result = result_of(trial, made[trial], spans, rules, data)
                if entrant:
                    train = partial(_trained, checked.anew(stream.order), entrant, step, searching)
                    result = replace(result, tuned=entrant.tuning, _train=Local(train))
                line.append(result)
                said.extend(head_warnings(trial, made[trial]))
                if result.error and not made[trial].error:
                    log.error("%s", result.error)
                if audit:
                    audit.leave_out_duplicates(trial, made[trial], result)
        for trial, answers in answer(audit.baselines(stream, every) if audit else []).items():
            baselines.append(result_of(trial, answers, spans, rules, data))

    for order, spans in zip(checked.orders, checked.spans, strict=True):
        add(checked.stream(order), spans)
    results = [result for line in lines for result in line]
    said += [text for line in lines for text in seed_warnings(line)]
    own = sum(len(line) for e, line in zip(entrants, lines, strict=False) if e.head.own)
    if options.debug and own > 1:
        said.append(
            "Under --debug your heads share a process, and so any state outside the object."
        )
    findings = audit.summary(results) if audit else None
    repeated = duplicate_warnings(findings, results) if findings else []
    warnings = list(dict.fromkeys([*checked.left_out, *repeated, *said]))
    for text in warnings:
        log.warning("%s", text)
    mixed = len({result.batch for result in results if result.kind != "offline"}) > 1
    return Run(
        results=results,
        over_seeds=spreads(lines),
        differences=differences(results, rules, data),
        audit=findings,
        baselines=[result for result in baselines if not result.error],
        warnings=warnings,
        classes=checked.stored.classes,
        sample=sample_of(first),
        protocol=rules | {"mixed_batches": mixed, "departures": checked.departures},
        search=of_all(searches),
        # Fingerprints may take a pass over the features, so they are for runs that are saved.
        data=data | {"fingerprints": None if options.out is None else fingerprints.all()},
        _store=Local(first.store),
        IR_spans={s.key: {"unit": s.unit, "test_rows": len(s.rows)} for s in checked.spans[0]},
        command=checked.command,
        versions=versions(),
    )


@contextmanager
def running(checked: Checked) -> Iterator[Run]:
    """The replay's run. Its checkpoints go once the block, which saves it, has ended well."""
    store, machine, finished = checked.first.store, checked.first.machine, list[str]()
    with ExitStack() as stack:
        cluster = None
        if (address := checked.first.options.scheduler) is not None:
            assert store.path
            assert machine.cache
            others = [own.store.path for own in checked.grounds.values() if own.store.path]
            shared = [*dict.fromkeys([store.path, *others]), machine.cache.reserve(0)]
            cluster = stack.enter_context(connected(address, shared))
        run = _run(checked, cluster, finished)
    yield run
    if machine.checkpoints:
        kept.remove_checkpoints(machine.checkpoints, finished)
