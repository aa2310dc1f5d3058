"""A replay that is ready to run: all of its input is checked, and no head has run."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from evaluators.audit.auditing import bursts, near_future_delay
from evaluators.audit.verdict import Audit
from evaluators.driver.labels import Labels
from evaluators.driver.resources import checked_resources
from evaluators.driver.running import Job
from evaluators.driver.trial import Trial
from evaluators.heads.catalogue import BUILT_IN
from evaluators.heads.loading import HeadFiles
from evaluators.heads.plans import USUAL_K, Plan, plans_for
from evaluators.imported import imported_trial
from evaluators.metrics import RetentionSpan, retention_spans
from evaluators.protocol import Protocol, resolve_protocol
from evaluators.run_folder import prepare_folder
from evaluators.scoring import Scoring
from stream import Store, open_store
from stream.errors import InputError, whole_number
from stream.neighbours import engines
from stream.neighbours.settings import Search
from stream.runtime.limits import MAX_K

_OF_PROTOCOL = (
    "metric",
    "scale",
    "restore_norms",
    "warm_start",
    "unscored",
    "score",
    "batch",
    "rows",
)
_OF_RESOURCES = (
    *("threads", "memory", "cache", "scratch", "scheduler"),
    *("checkpoint", "checkpoint_every"),
)
AUTO = "auto"


@dataclass(frozen=True)
class Setup:
    job: Job
    heads: list[list[Plan]]  # For each head, a plan for each try of the options that it tunes.
    imported: list[Trial]
    delays: list[int]
    seeds: int
    spans: list[RetentionSpan]
    scoring: Scoring
    audit: bool
    bursts: Audit | None  # Where `--delay auto` has needed them already.
    command: str = ""

    @property
    def plans(self) -> list[Plan]:
        return [plan for head in self.heads for plan in head]


def graph_width(heads: list[list[Plan]], usual: int, fixed: bool) -> int:
    widest = max((plan for head in heads for plan in head), key=lambda p: p.k, default=None)
    if widest and fixed and widest.k > usual:
        raise InputError(
            f"'{widest.name}' needs {widest.k} neighbours, but --graph-k is {usual}. Raise it."
        )
    if (width := max(usual, widest.k if widest else 0)) > MAX_K:
        raise InputError(f"{width:,} neighbours pass the limit of {MAX_K:,}. Take a smaller k.")
    return width


def audited_batch(heads: list[list[Plan]], protocol: Protocol) -> int:
    """The smallest of the heads', as bursts help that head most."""
    return min((head[0].batch for head in heads), default=protocol.batch)


def resolve_delays(
    given: list[Any], job: Job, scoring: Scoring, heads: list[list[Plan]]
) -> tuple[list[int], Audit | None]:
    """With the burst audit, if `auto` is among them."""
    delays = [whole_number("delay", delay, 0) for delay in given if delay != AUTO]
    if AUTO not in given:
        return delays, None
    found = bursts(job, scoring, audited_batch(heads, job.protocol), delays)
    if (auto := near_future_delay(found)) not in delays:
        delays.insert(given.index(AUTO), auto)
    return delays, found


def head_departures(plans: list[Plan], protocol: Protocol) -> list[str]:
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


def set_up(
    store: object,
    heads: list[object],
    delays: list[Any],
    predictions: list[Any],
    graph_k: int | None,
    **options: Any,
) -> Setup:
    """From all the options of `replay`."""
    if isinstance(store, str | os.PathLike):
        store = open_store(store)
    if not isinstance(store, Store):
        raise InputError("replay takes a path or a store. For arrays, use from_arrays(x, y).")
    rules = resolve_protocol(store, options["protocol"], **{k: options[k] for k in _OF_PROTOCOL})
    usual_k = whole_number("graph_k", USUAL_K if graph_k is None else graph_k, 1)
    files = HeadFiles()
    planned = [plans_for(head, rules, usual_k, files) for head in heads]
    if not (planned or predictions) or not delays:
        raise InputError("There is nothing to replay. Give at least one head and one delay.")
    if predictions and (len(delays) > 1 or AUTO in delays):
        raise InputError(
            "--predictions were made at one delay: give that --delay alone. "
            "replay-report puts runs at several delays together."
        )
    width = graph_width(planned, usual_k, graph_k is not None)
    spans = retention_spans(store, [str(h).strip() for h in options["ir"]], rules.rows)
    search = Search.checked(*(options[k] for k in ("search", "recall", "search_seed", "engine")))
    resources = checked_resources(store, **{k: options[k] for k in _OF_RESOURCES})
    if resources.scheduler is None:  # Otherwise it is the workers that need the engine.
        engines.require(search.engine)
    if options["out"] is not None:
        prepare_folder(Path(options["out"]))
    job = Job(store, rules, Labels.read(store, rules, resources.scratch), width, resources, search)
    scoring = Scoring.read(store, rules, resources.scratch)
    lags, found = resolve_delays(list(delays), job, scoring, planned)
    return Setup(
        job=job,
        heads=planned,
        imported=[imported_trial(os.fspath(p), job, scoring, lags[0]) for p in predictions],
        delays=lags,
        seeds=whole_number("seeds", options["seeds"], 1),
        spans=spans,
        scoring=scoring,
        audit=options["audit"],
        bursts=found,
    )
