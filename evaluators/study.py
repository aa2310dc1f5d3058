"""A replay that is ready to run: all of its input is checked, and no head has run."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from evaluators.audit.run_audit import audit_labels, near_future_delay
from evaluators.audit.verdict import Audit
from evaluators.classes import scorable
from evaluators.driver.labels import Labels
from evaluators.driver.ordered_stream import OrderedStream
from evaluators.driver.resources import Resources, checked_resources
from evaluators.driver.storage import Storage
from evaluators.driver.trial import Predictions, Trial
from evaluators.heads.files import HeadFiles
from evaluators.heads.spec import USUAL_K, ResolvedHead, head_departures, resolve
from evaluators.imported import read_predictions
from evaluators.metrics import RetentionSpan, retention_spans
from evaluators.options import Options, TrialOptions
from evaluators.protocol import KEEPS, Protocol, departures, resolve_protocol
from evaluators.report.sections import check_report_folder
from evaluators.run_folder import check_run_folder
from stream import Store, open_store
from stream.errors import InputError, one_of, whole_number
from stream.neighbours import engines
from stream.neighbours.settings import Search
from stream.orders import Order, arrange, order_spec
from stream.runtime.limits import MAX_K
from stream.runtime.progress import log

AUTO, ALL = "auto", "all"


@dataclass(frozen=True, kw_only=True)
class Study:
    options: Options  # As they were asked for, but with each head as --head would give it.
    store: Store
    protocol: Protocol
    resources: Resources
    search: Search
    graph_k: int
    stored_labels: Labels
    orders: list[Order]
    first_stream: OrderedStream
    spans: list[list[RetentionSpan]]  # For each order.
    heads: list[list[ResolvedHead]]  # Each head once for each combination of the values to tune.
    delays: list[int]
    storages: list[Storage]  # One for each capacity.
    seeds: int
    imported: dict[Trial, Predictions]
    bursts: Audit | None  # The audit of the labels, where `--delay auto` has needed it already.
    departures: list[str]
    left_out: list[str]  # Warnings of the rows and splits that cannot be scored.

    def stream(self, order: Order) -> OrderedStream:
        if order is self.orders[0]:
            return self.first_stream
        scratch = self.resources.scratch
        return OrderedStream(self.store, self.protocol, order, self.stored_labels, scratch)

    def tries(self) -> list[list[Trial]]:
        """For each head, delay and capacity, a trial of each combination of the values to tune."""
        unbounded = [Storage(labelled=self.protocol.labelled)]
        return [
            [Trial(head, delay, head.seed or 0, storage) for head in combinations]
            for combinations in self.heads
            for delay in self.delays
            for storage in (self.storages if combinations[0].keeps_rows else unbounded)
        ]

    def at_each_seed(self, trial: Trial) -> list[Trial]:
        """All heads share the storage's seeds, so that they learn and hold the same rows."""
        if trial.head.seed is None and not trial.storage.random:
            return [trial]
        return [
            replace(trial, seed=trial.seed + step, storage=trial.storage.with_seed(step))
            for step in range(self.seeds)
        ]


def smallest_batch(heads: list[list[ResolvedHead]], protocol: Protocol) -> int:
    """The batch of the audit, since bursts help that head most."""
    return min((combinations[0].batch for combinations in heads), default=protocol.batch)


def _opened(store: object) -> Store:
    if isinstance(store, str | os.PathLike):
        return open_store(store)
    if not isinstance(store, Store):
        raise InputError("replay takes a path or a store. For arrays, use from_arrays(x, y).")
    return store


def _graph_width(heads: list[ResolvedHead], usual_k: int, *, fixed: bool) -> int:
    for head in heads:
        if fixed and head.k > usual_k:
            raise InputError(
                f"'{head.name}' needs {head.k} neighbours, but --graph-k is {usual_k}. Raise it."
            )
    if (width := max([usual_k, *(head.k for head in heads)])) > MAX_K:
        raise InputError(f"{width:,} neighbours pass the limit of {MAX_K:,}. Take a smaller k.")
    return width


def _storages(asked: TrialOptions, heads: list[ResolvedHead], labelled: float) -> list[Storage]:
    keep, storages = one_of("keep", asked.keep, KEEPS), []
    for capacity in dict.fromkeys(asked.capacity or [ALL]):
        if capacity == ALL:
            storages.append(Storage(labelled=labelled))
        else:
            rows = whole_number("capacity", capacity, 1)
            storages.append(Storage(capacity=rows, keep=keep, labelled=labelled))
    if not any(storage.capacity for storage in storages):
        if keep != TrialOptions.keep:
            raise InputError(
                f"--keep {keep} says which rows a full memory holds. Add --capacity M."
            )
    elif not any(head.keeps_rows for head in heads):
        log.warning("--capacity bounds neighbour heads and er. It changes none of these heads.")
    return storages


def _check_trials(asked: TrialOptions, heads: list[ResolvedHead], store: Store) -> None:
    if not (heads or asked.predictions) or not asked.delays:
        raise InputError("There is nothing to replay. Give at least one head and one delay.")
    if asked.predictions and (len(asked.delays) > 1 or AUTO in asked.delays):
        raise InputError(
            "--predictions were made at one delay: give that --delay alone. "
            "replay-report puts runs at several delays together."
        )
    if asked.predictions and asked.orders != 1:
        raise InputError(
            "--predictions were made in one order: leave out --orders. "
            "replay-report puts runs in several orders together."
        )
    for head in heads:
        if head.tuned and "pretrain" not in store:
            raise InputError(
                f"'{head.name}' has options to tune, and there is no 'pretrain' split to do it on. "
                "Import one, or run each value as its own head."
            )


def _check_out(options: Options) -> None:
    if options.machine.out is not None:
        check_run_folder(Path(options.machine.out))
        if options.output.report:
            check_report_folder(Path(options.machine.out))


def check_study(given: object, options: Options) -> Study:
    """Raise an `InputError` for anything that is wrong with the store or the options."""
    store, asked, searching = _opened(given), options.trials, options.search
    resources, stored = checked_resources(store, options.machine), len(store["train"])
    store, labels, left_out = scorable(store, options, resources.scratch)
    spec = order_spec(options.protocol.order, store, stored)
    protocol = resolve_protocol(store, options.protocol, spec)

    fixed_k = searching.graph_k is not None
    usual_k = whole_number("graph_k", searching.graph_k, 1) if fixed_k else USUAL_K
    files = HeadFiles()
    heads = [resolve(head, protocol, usual_k, files) for head in asked.heads]
    every = [head for combinations in heads for head in combinations]
    _check_trials(asked, every, store)
    graph_k = _graph_width(every, usual_k, fixed=fixed_k)
    storages = _storages(asked, every, protocol.labelled)
    seeds = whole_number("seeds", asked.seeds, 1)
    order_seeds = spec.seeds(whole_number("orders", asked.orders, 1))
    delays = [whole_number("delay", delay, 0) for delay in asked.delays if delay != AUTO]

    search = Search.checked(
        searching.search, searching.recall, searching.search_seed, searching.engine
    )
    if resources.scheduler is None:  # Otherwise it is the workers that need the engine.
        engines.require(search.engine)
    _check_out(options)

    classes = len(labels.classes)
    orders = [
        arrange(spec, seed, store, labels.stream, labels.test, classes) for seed in order_seeds
    ]
    stream = OrderedStream(store, protocol, orders[0], labels, resources.scratch)
    ir = [str(span).strip() for span in asked.ir]
    spans = [retention_spans(store, order, ir, protocol.rows) for order in orders]

    bursts = None
    if AUTO in asked.delays:
        bursts = audit_labels(stream, smallest_batch(heads, protocol), delays, resources.threads)
        if (auto := near_future_delay(bursts)) not in delays:
            delays.insert(asked.delays.index(AUTO), auto)
    imported = dict(read_predictions(os.fspath(p), stream, delays[0]) for p in asked.predictions)
    names = tuple(combinations[0].in_command for combinations in heads)
    departed = departures(protocol, store, delays) + head_departures(every, protocol)
    if protocol.name and any(storage.capacity for storage in storages):
        departed.append("storage is bounded")
    for departure in departed:
        log.warning("Departure from the %s protocol: %s.", protocol.name, departure)
    return Study(
        options=replace(options, trials=replace(asked, heads=names)),
        store=store,
        protocol=protocol,
        resources=resources,
        search=search,
        graph_k=graph_k,
        stored_labels=labels,
        orders=orders,
        first_stream=stream,
        spans=spans,
        heads=heads,
        delays=delays,
        storages=storages,
        seeds=seeds,
        imported=imported,
        bursts=bursts,
        departures=departed,
        left_out=left_out,
    )
