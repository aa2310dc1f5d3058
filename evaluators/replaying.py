"""The whole job: settings checked, heads run, results gathered."""

import math
import os
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evaluators.driver.resources import Location, checked_resources
from evaluators.metrics import RetentionSpan, retention_curve, retention_spans
from evaluators.protocol import Protocol, departures, resolve_protocol
from evaluators.results import Result, Run, over_seeds
from evaluators.run_folder import prepare_folder, save_run
from stream import InputError, Store, open_store
from stream.errors import whole_number
from stream.neighbours.settings import USUAL_RECALL, Search
from stream.progress import log
from stream.store.summary import is_synthetic

if TYPE_CHECKING:  # These import numba, which `--help` must not wait for.
    from evaluators.driver.labels import Labels
    from evaluators.driver.running import Job
    from evaluators.driver.trial import Trial
    from evaluators.heads.plans import Plan

MAX_K = 4096


def _listed(given: object) -> list[Any]:
    several = isinstance(given, Iterable) and not isinstance(given, str) and not callable(given)
    return list(given) if several else [given]  # type: ignore[call-overload]


def _graph_width(plans: "list[Plan]", usual: int, fixed: bool) -> int:
    widest = max(plans, key=lambda plan: plan.k)
    if fixed and widest.k > usual:
        raise InputError(
            f"'{widest.name}' needs {widest.k} neighbours, but --graph-k is {usual}. Raise it."
        )
    if (width := max(usual, widest.k)) > MAX_K:
        raise InputError(f"{width:,} neighbours pass the limit of {MAX_K:,}. Take a smaller k.")
    return width


def _head_departures(plans: "list[Plan]", protocol: Protocol) -> list[str]:
    from evaluators.heads.catalogue import BUILT_IN

    found = []
    for plan in plans if protocol.name else ():
        usual = {"batch": protocol.gradient_batch if plan.gradient else protocol.batch}
        if plan.built_in in ("acm", "blind"):
            usual |= asdict(
                BUILT_IN[plan.built_in](**protocol.head_defaults.get(plan.built_in, {}))
            )
        ours, name = plan.options | {"batch": plan.batch}, plan.built_in or plan.name
        found += [f"{name}'s {k} is {ours[k]}, not {v}" for k, v in usual.items() if ours[k] != v]
    return list(dict.fromkeys(found))


def _result(
    trial: "Trial", tuned: dict[str, Any] | None, labels: "Labels", spans: list[RetentionSpan]
) -> Result:
    accuracy, retention, curve = trial.accuracy, {}, None
    if trial.test is not None and not trial.error:
        hits = trial.test == labels.test
        retention = {span.key: int(hits[span.rows].sum()) / len(span.rows) for span in spans}
        h, correct = retention_curve(hits)
        curve = h, correct / h
    return Result(
        head=trial.plan.name,
        options=trial.plan.options,
        delay=trial.delay,
        batch=trial.plan.batch,
        cost=trial.plan.cost,
        seed=trial.seed,
        a_T=math.nan if trial.error else accuracy.correct / accuracy.scored,
        correct=accuracy.correct,
        scored=accuracy.scored,
        IR=retention,
        updates=trial.updates,
        seconds=trial.seconds,
        reused=trial.reused,
        tuned=tuned,
        error=trial.error,
        online=trial.online,
        test=trial.test,
        a_t=None if trial.error else (accuracy.t, accuracy.curve),
        IR_h=curve,
    )


def _run(
    job: "Job", heads: "list[list[Plan]]", delays: list[int], seeds: int, spans: list[RetentionSpan]
) -> Run:
    from evaluators.driver.trial import Trial
    from evaluators.driver.tuning import tuned

    store, rules, labels = job.store, job.protocol, job.labels
    plans = [plan for head in heads for plan in head]
    departed = departures(rules, store, delays) + _head_departures(plans, rules)
    for departure in departed:
        log.warning("Departure from the %s protocol: %s.", rules.name, departure)
    lines = []
    for by_delay in tuned(job, heads, delays):
        for (plan, how), delay in zip(by_delay, delays, strict=True):
            own_seeds = [0] if plan.seed is None else range(plan.seed, plan.seed + seeds)
            lines.append(([Trial(plan, delay, seed, rules, labels) for seed in own_seeds], how))
    search = job.run([trial for trials, _ in lines for trial in trials])
    results: list[Result] = []
    spreads = []
    for trials, how in lines:
        line = [_result(trial, how, labels, spans) for trial in trials]
        if len(line) > 1 and not any(result.error for result in line):
            spreads.append(over_seeds(line, len(results)))
        results += line
    mixed = len({plan.batch for plan in plans}) > 1
    return Run(
        results=results,
        over_seeds=spreads,
        classes=labels.classes,
        protocol=asdict(rules) | {"mixed_batches": mixed, "departures": departed},
        search=search,
        data={
            "store": store.path and str(store.path),
            "synthetic": is_synthetic(store),
            "dim": store["train"].features.shape[1],
            "rows": {name: len(split) for name, split in store.splits.items()},
        },
        IR_spans={span.key: {"unit": span.unit, "test_rows": len(span.rows)} for span in spans},
    )


def replay(
    store: Store | Location,
    heads: object = ("acm", "blind"),
    *,
    delays: Iterable[int] | int = 0,
    batch: int = 1,
    ir: Iterable[int | str] | int | str = (),
    metric: str = "cosine",
    protocol: str | None = None,
    scale: str | None = None,
    restore_norms: bool | None = None,
    unscored: int | None = None,
    warm_start: bool = False,
    rows: int | None = None,
    seeds: int = 1,
    search: str = "auto",
    recall: float = USUAL_RECALL,
    search_seed: int = 0,
    engine: str = "auto",
    graph_k: int | None = None,
    threads: int | None = None,
    memory: int | str | None = None,
    scratch: Location | None = None,
    scheduler: str | None = None,
    cache: bool | Location = True,
    checkpoint: Location | None = None,
    checkpoint_every: float = 300,
    out: Location | None = None,
) -> Run:
    """Replay a stream and score each head at each delay. The options are `replay-stream`'s.

    `heads` is one head or a list: specs, learners, neighbour rules, or `Head`s. `cache` is a
    folder, False for none, or True for the store's own (arrays have none).

    >>> from stream import from_arrays
    >>> rows = from_arrays([[1, 0], [0, 1], [2, 0], [0, 3]], ["a", "b", "a", "b"])
    >>> [result.a_T for result in replay(rows, ["knn:k=1", "blind"]).results]
    [0.5, 0.0]
    """
    from evaluators.driver.labels import Labels
    from evaluators.driver.running import Job
    from evaluators.heads.loading import HeadFiles
    from evaluators.heads.plans import USUAL_K, plans_for

    if isinstance(store, str | os.PathLike):
        store = open_store(store)
    if not isinstance(store, Store):
        raise InputError("replay takes a path or a store. For arrays, use from_arrays(x, y).")
    rules = resolve_protocol(
        store,
        protocol,
        metric=metric,
        scale=scale,
        restore_norms=restore_norms,
        warm_start=warm_start,
        unscored=unscored,
        batch=batch,
        rows=rows,
    )
    usual_k, files = (
        whole_number("graph_k", USUAL_K if graph_k is None else graph_k, 1),
        HeadFiles(),
    )
    planned = [plans_for(head, rules, usual_k, files) for head in _listed(heads)]
    lags = [whole_number("delay", delay, 0) for delay in _listed(delays)]
    if not planned or not lags:
        raise InputError("There is nothing to replay. Give at least one head and one delay.")
    width = _graph_width(
        [plan for plans in planned for plan in plans], usual_k, graph_k is not None
    )
    spans = retention_spans(store, [str(h).strip() for h in _listed(ir)], rules.rows)
    wanted = Search.checked(search, recall, search_seed, engine)
    resources = checked_resources(
        store,
        threads=threads,
        memory=memory,
        cache=cache,
        scratch=scratch,
        scheduler=scheduler,
        checkpoint=checkpoint,
        checkpoint_every=checkpoint_every,
    )
    if out is not None:
        prepare_folder(Path(out))
    job = Job(store, rules, Labels.read(store, rules, resources.scratch), width, resources, wanted)
    run = _run(job, planned, lags, whole_number("seeds", seeds, 1), spans)
    if out is not None:
        save_run(run, Path(out))
    return run
