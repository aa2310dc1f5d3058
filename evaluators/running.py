"""From a checked replay to its run: tune, and then answer and score the trials of each order."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import groupby, zip_longest
from typing import Any

import numpy as np

from evaluators import estimates
from evaluators.audit.recall import of_all, search_summary
from evaluators.audit.run_audit import RunAudit, duplicate_warnings
from evaluators.checked import Checked
from evaluators.core import kept, spread
from evaluators.core.graphs import Searching
from evaluators.core.queries import sample_of
from evaluators.core.stream import Stream
from evaluators.core.trial import SCORES, Answers, Entrant, Trial, stand_ins
from evaluators.estimates import Facts, doubt, rows_minus
from evaluators.protocol import saved_rules
from evaluators.provenance import Fingerprints, data_summary, versions
from evaluators.results import MEASURES, Local, Result
from evaluators.retention import RetentionSpan
from evaluators.run import Run
from evaluators.scores import result_of
from evaluators.trained import Trained
from evaluators.tuning import tuned, tuning_warnings
from stream.runtime.cluster import Cluster, connected
from stream.runtime.progress import log

Line = list[Result]  # One head at one delay and capacity, by order and then by seed.


def _spreads(lines: list[Line]) -> list[dict[str, Any]]:
    """`over_seeds`: the mean and sample deviation of each line that has several results."""

    def over(field: str, line: Line, keys: Any) -> dict[str, Any]:
        each = [getattr(result, field) for result in line]
        return {
            key: estimates.spread([own[key] for own in each if own[key] is not None])
            for key in keys
        }

    found, stop = [], 0
    for line in lines:
        start, stop, one = stop, stop + len(line), line[0]
        if len(line) == 1 or any(result.error for result in line):
            continue
        found.append(
            own := {"head": one.head, "delay": one.delay, "results": [*range(start, stop)]}
        )
        own |= {
            "a_T": estimates.spread([r.a_T for r in line if r.scored]),
            "IR": over("IR", line, one.IR),
        }
        if one.capacity:
            own["capacity"] = one.capacity
        if one.retention:
            own["retention"] = over("retention", line, MEASURES)
        if all(result.top for result in line):
            own["top"] = over("top", line, [key for key in one.top or () if key != "k"])
    return found


def _differences(results: list[Result], rules: Facts, data: Facts) -> list[dict[str, Any]]:
    """Each result minus the best by a_T at its delay and order, with paired intervals."""
    blocks = {at: result._counts.scores for at, result in enumerate(results) if result._counts}
    worst_first = sorted(
        (at for at in blocks if results[at].scored), key=lambda at: (results[at].a_T, -at)
    )
    best = {(results[at].delay, results[at].order_seed): at for at in worst_first}

    def minus(ours: int, theirs: int, score: str) -> dict[str, Any] | None:
        if score not in blocks[ours]:
            return None
        doubted = any(doubt(results[at], score, rules, data) for at in (ours, theirs))
        found = rows_minus(blocks[ours][score], blocks[theirs][score], doubted)
        return {"change": found.value, "interval": found.interval}

    found = []
    for at in blocks:
        if (leader := best.get((results[at].delay, results[at].order_seed), at)) != at:
            shared = [key for key in results[at].IR if key in results[leader].IR]
            spans = {key: minus(at, leader, f"IR_{key}") for key in shared}
            found.append(
                {"result": at, "minus": leader, "a_T": minus(at, leader, "a_T"), "IR": spans}
            )
    return found


def _head_warnings(trial: Trial, answers: Answers) -> Iterator[str]:
    head, top = trial.head, trial.stream.options.top
    if top and answers.unranked and not answers.error:
        yield f"'{head.name}' gives no scores, so it has no top-{top} and keeps its top-1."
    if trial.stream.options.test_scores and not (SCORES in answers.arrays or answers.error):
        yield f"'{head.name}' gives no scores, so it has no calibration error."
    if answers.unlearned:
        times = f"{answers.unlearned:,} times"
        yield f"'{head.name}' predicted unlearned classes {times}. Those count as wrong."
    for option, why in answers.idle_options.items():
        if option in head.given:
            yield f"The {option} of '{head.name}' never took effect on a_t: {why}."


def _seed_warnings(line: Line) -> Iterator[str]:
    for _, group in groupby(line, lambda result: result.order_seed):
        first, *others = group
        if others and all(
            not other.error
            and np.array_equal(other.online, first.online)
            and np.array_equal(other.test, first.test)  # type: ignore[arg-type]
            for other in others
        ):
            yield (
                f"All {len(others) + 1} seeds of '{first.head}' gave identical predictions, so "
                "their spread says nothing. Check that its random numbers come from its `seed`."
            )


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
        made = answer(list(dict.fromkeys(answering := stand_ins(every))), noted=True)
        made = dict(zip(every, map(made.__getitem__, answering), strict=True)) | checked.imported
        trials += [[trial] * (stream is first) for trial in checked.imported]
        for line, own, entrant in zip_longest(lines, trials, entrants):
            for step, trial in enumerate(own):
                result = result_of(trial, made[trial], spans, rules, data)
                if entrant:
                    train = partial(_trained, checked.anew(stream.order), entrant, step, searching)
                    result = replace(result, tuned=entrant.tuning, _train=Local(train))
                line.append(result)
                said.extend(_head_warnings(trial, made[trial]))
                if result.error and not made[trial].error:
                    log.error("%s", result.error)
                if audit:
                    audit.leave_out_duplicates(trial, made[trial], result)
        for trial, answers in answer(audit.baselines(stream, every) if audit else []).items():
            baselines.append(result_of(trial, answers, spans, rules, data))

    for order, spans in zip(checked.orders, checked.spans, strict=True):
        add(checked.stream(order), spans)
    results = [result for line in lines for result in line]
    said += [text for line in lines for text in _seed_warnings(line)]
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
        over_seeds=_spreads(lines),
        differences=_differences(results, rules, data),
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
