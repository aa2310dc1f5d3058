"""The whole job: settings checked, heads run, results gathered."""

import os
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evaluators.metrics import RetentionSpan, retention_curve, retention_spans
from evaluators.protocol import SEARCHES, Protocol, departures, resolve_protocol
from evaluators.results import Result, Run
from evaluators.run_folder import prepare_folder, save_run
from stream import InputError, Store, open_store
from stream.errors import one_of, whole_number
from stream.machine import usable_threads
from stream.neighbours.cache import GraphCache
from stream.progress import log
from stream.store.summary import is_synthetic

if TYPE_CHECKING:  # These import numba, which `--help` must not wait for.
    from evaluators.driver import Labels, Trial
    from evaluators.heads.specs import Head

Location = str | os.PathLike[str]
USUAL_GRAPH_K, MAX_K = 16, 4096


def _listed(given: object) -> list[Any]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _graph_width(needs: dict[str, int], graph_k: int | None) -> int:
    """`needs` gives each neighbour head's k."""
    spec, needed = max(needs.items(), key=lambda need: need[1], default=("", 1))
    width = max(USUAL_GRAPH_K, needed) if graph_k is None else whole_number("graph_k", graph_k, 1)
    if needed > width:
        raise InputError(f"'{spec}' needs {needed} neighbours, but --graph-k is {width}. Raise it.")
    if width > MAX_K:
        raise InputError(f"{width:,} neighbours pass the limit of {MAX_K:,}. Take a smaller k.")
    return width


def _graph_cache(store: Store, cache: bool | Location) -> GraphCache | None:
    if not isinstance(cache, bool):
        return GraphCache([Path(cache)])
    return GraphCache.of_store(store.path) if cache and store.path else None


def _head_departures(heads: "list[Head]", protocol: Protocol) -> list[str]:
    from evaluators.heads.specs import parse_head

    return [
        f"{head.name}'s {key} is {head.options[key]}, not {theirs}"
        for head in heads
        if protocol.name and head.name in ("acm", "blind")
        for key, theirs in parse_head(head.name, protocol.head_defaults).options.items()
        if head.options[key] != theirs
    ]


def _result(trial: "Trial", labels: "Labels", spans: list[RetentionSpan]) -> Result:
    accuracy, retention, curve = trial.accuracy, {}, None
    if trial.test is not None:
        hits = trial.test == labels.test
        retention = {span.key: int(hits[span.rows].sum()) / len(span.rows) for span in spans}
        h, correct = retention_curve(hits)
        curve = h, correct / h
    return Result(
        head=trial.head.spec,
        options=trial.head.options,
        delay=trial.delay,
        batch=trial.batch,
        a_T=accuracy.correct / accuracy.scored,
        correct=accuracy.correct,
        scored=accuracy.scored,
        IR=retention,
        seconds=trial.seconds,
        online=trial.online,
        test=trial.test,
        a_t=(accuracy.t, accuracy.curve),
        IR_h=curve,
    )


def replay(
    store: Store | Location,
    heads: Iterable[str] | str = ("acm", "blind"),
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
    search: str = "auto",
    graph_k: int | None = None,
    threads: int | None = None,
    cache: bool | Location = True,
    out: Location | None = None,
) -> Run:
    """Replay a stream and score each head at each delay. The options are `replay-stream`'s.

    `cache` is a folder, False for none, or True for the store's own (arrays have none).

    >>> from stream import from_arrays
    >>> rows = from_arrays([[1, 0], [0, 1], [2, 0], [0, 3]], ["a", "b", "a", "b"])
    >>> [result.a_T for result in replay(rows, ["knn:k=1", "blind"]).results]
    [0.5, 0.0]
    """
    from evaluators.driver import Labels, Trial, run_label_rule, run_neighbour_rules
    from evaluators.heads.interface import LabelRule, NeighbourRule
    from evaluators.heads.specs import parse_head
    from stream.inputs import Inputs
    from stream.neighbours.graph import joining

    if isinstance(store, str | os.PathLike):
        store = open_store(store)
    if not isinstance(store, Store):
        raise InputError(
            "replay takes a path or a store. For arrays, use stream.from_arrays(x, y)."
        )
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
    parsed = [parse_head(spec, rules.head_defaults) for spec in _listed(heads)]
    lags = [whole_number("delay", delay, 0) for delay in _listed(delays)]
    if not parsed or not lags:
        raise InputError("There is nothing to replay. Give at least one head and one delay.")
    spans = retention_spans(store, [str(h).strip() for h in _listed(ir)], rules.rows)
    needs = {head.spec: head.rule.k for head in parsed if isinstance(head.rule, NeighbourRule)}
    width = _graph_width(needs, graph_k)
    one_of("search", search, SEARCHES)
    threads = usable_threads() if threads is None else whole_number("threads", threads, 1)
    if out is not None:
        prepare_folder(Path(out))
    departed = departures(rules, store, lags) + _head_departures(parsed, rules)
    for departure in departed:
        log.warning("Departure from the %s protocol: %s.", rules.name, departure)

    labels = Labels.read(store, rules)
    trials = [Trial(head, delay, rules, labels) for head in parsed for delay in lags]
    for trial in trials:
        if isinstance(trial.head.rule, LabelRule):
            run_label_rule(trial, trial.head.rule, labels)
    searched: dict[str, Any] = {"mode": "exact", "recall": 1.0, "cached": False, "seconds": 0.0}
    if needs:
        inputs = Inputs(store, rules.warm_start, rules.restore_norms, rules.scale == "online")
        with joining(inputs, rules.metric, width, _graph_cache(store, cache), threads) as join:
            run_neighbour_rules(trials, join, labels, rules.batch)
        searched |= {"cached": not join.computed_blocks, "seconds": join.seconds}
        searched |= {"k": width, "kernel": join.kernel_name, "threads": threads}

    run = Run(
        results=[_result(trial, labels, spans) for trial in trials],
        classes=labels.classes,
        protocol=asdict(rules) | {"departures": departed},
        search=searched,
        data={
            "store": store.path and str(store.path),
            "synthetic": is_synthetic(store),
            "dim": store["train"].features.shape[1],
            "rows": {name: len(split) for name, split in store.splits.items()},
        },
        IR_spans={span.key: {"unit": span.unit, "test_rows": len(span.rows)} for span in spans},
    )
    if out is not None:
        save_run(run, Path(out))
    return run
