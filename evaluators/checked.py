"""A replay that is ready to run: all of its input is checked, and no head has learned a row."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from evaluators.audit.run_audit import audit_labels, near_future_delay
from evaluators.audit.verdict import Audit
from evaluators.classes import scorable
from evaluators.core.graphs import Searching
from evaluators.core.machine import checked_machine
from evaluators.core.schedule import Storage
from evaluators.core.stream import Labels, Stream
from evaluators.core.trial import Answers, Entrant, Trial
from evaluators.heads.spec import USUAL_K, Recipe, head_departures, resolve
from evaluators.imported import made_online, read_predictions
from evaluators.options import ALL, AUTO, Options
from evaluators.protocol import departures, settled
from evaluators.report.sections import check_report_folder
from evaluators.results import CALIBRATION, MEASURES
from evaluators.retention import RetentionSpan, retention_spans
from evaluators.run_folder import check_run_folder
from evaluators.tuning import Ground, row_size, tuning_ground
from stream import Store, open_store
from stream.errors import InputError
from stream.importers.text import text_encoding
from stream.neighbours import engines
from stream.neighbours.settings import Search
from stream.orders import Order, arrange, order_spec
from stream.runtime.limits import MAX_K
from stream.runtime.progress import log


@dataclass(frozen=True, kw_only=True)
class Checked:
    command: str
    first: Stream  # In the first order. It has the store, the settled options and the machine.
    stored: Labels
    orders: list[Order]
    spans: list[list[RetentionSpan]]  # For each order.
    searching: Searching
    tries: list[list[Entrant]]  # For each head, delay and capacity, each combination to tune.
    grounds: dict[bool, Ground]  # Where that is done, for offline heads and for the others.
    imported: dict[Trial, Answers]
    smallest_batch: int  # That of the audit, since bursts help that head most.
    bursts: Audit | None  # The audit of the labels, where `--delay auto` has needed it already.
    departures: list[str]
    left_out: list[str]  # Warnings of the rows and splits that cannot be scored.

    @property
    def possible_scores(self) -> list[str]:
        """By their headings in tables."""
        options = self.first.options
        scores = ["a_T", *(f"IR_{span.key}" for span in self.spans[0])]
        scores += [f"top-{options.top} {name}" for name in ("a_T", "IR_all") if options.top]
        return [*scores, *MEASURES * bool(options.test_every), *[CALIBRATION] * options.test_scores]

    def stream(self, order: Order) -> Stream:
        first = self.first
        if order is first.order:
            return first
        return Stream(first.store, first.options, order, first.machine, self.stored)

    def anew(self, order: Order) -> Callable[[], Stream]:
        """How to make that stream again, for a trained head. It holds no copy of the rows."""
        first = self.first
        options = replace(first.options, tasks=None, test_every=None, top=None)
        machine = replace(first.machine, checkpoints=None)
        return partial(Stream, first.store, options, order, machine, self.stored)


def _opened(store: object) -> Store:
    if isinstance(store, str | os.PathLike):
        return open_store(store)
    if not isinstance(store, Store):
        raise InputError("replay takes a path or a store. For arrays, use from_arrays(x, y).")
    return store


def _graph_width(heads: list[Recipe], asked: int | None) -> int:
    for head in heads:
        if asked and head.k > asked:
            raise InputError(
                f"'{head.name}' needs {head.k} neighbours, but --graph-k is {asked}. Raise it."
            )
    if (width := max([asked or USUAL_K, *(head.k for head in heads)])) > MAX_K:
        raise InputError(f"{width:,} neighbours pass the limit of {MAX_K:,}. Take a smaller k.")
    return width


def _storages(head: Recipe, options: Options) -> list[Storage]:
    """A head that --capacity does not bound has one."""
    unbounded = Storage(labelled=options.labelled)
    capacities: Any = options.capacity if head.bounded and options.capacity else [ALL]
    keep = options.keep if head.holds_rows else unbounded.keep
    return [
        unbounded if size == ALL else replace(unbounded, capacity=size, keep=keep)
        for size in dict.fromkeys(capacities)
    ]


def _check_trials(options: Options, heads: list[Recipe], store: Store) -> None:
    if not (heads or options.predictions) or not options.delays:
        raise InputError("There is nothing to replay. Give at least one head and one delay.")
    online = any(made_online(os.fspath(given)) for given in options.predictions)
    if online and (len(options.delays) > 1 or AUTO in options.delays):
        raise InputError(
            "--predictions were made at one delay: give that --delay alone. "
            "replay-report puts runs at several delays together."
        )
    if online and options.orders != 1:
        raise InputError(
            "--predictions were made in one order: leave out --orders. "
            "replay-report puts runs in several orders together."
        )
    for head in heads:
        if head.offline and "test" not in store:
            raise InputError(
                f"'{head.name}' is scored on the test split alone, and this run has none. "
                "Add one, or leave that head out."
            )
    if options.test_scores and "test" not in store:
        raise InputError("--test-scores needs a test split. Add one, or leave that option out.")
    if not set(options.capacity) - {ALL}:
        if options.keep != Options.keep:
            raise InputError(
                f"--keep {options.keep} says which rows a full memory holds. Add --capacity M."
            )
    elif not any(head.bounded for head in heads):
        log.warning("--capacity bounds heads that hold rows. It changes none of these heads.")


def check_replay(given: object, asked: Options) -> Checked:
    """Raise an `InputError` for anything that is wrong with the store or the options."""
    store = _opened(given)
    machine, stored_rows = checked_machine(store, asked), len(store["train"])
    store, labels, left_out = scorable(store, asked, machine.scratch)
    with text_encoding(asked.encoding):
        spec = order_spec(asked.order, store, stored_rows)
    options = settled(store, asked, spec)

    size = row_size(store, options) if options.tune else None
    combinations = resolve(asked.heads, options, machine.threads, size)
    heads = [head for own in combinations for head in own]
    _check_trials(options, heads, store)
    search = Search.checked(options.search, options.recall, options.search_seed, options.engine)
    searching = Searching(search, _graph_width(heads, options.graph_k), machine.cache)
    if options.scheduler is None:  # Otherwise it is the workers that need the engine.
        engines.require(search.engine)
    if options.out is not None:
        check_run_folder(Path(options.out))
        if options.report:
            check_report_folder(Path(options.out))

    classes, seeds = len(labels.classes), spec.seeds(options.orders)
    orders = [arrange(spec, seed, store, labels.stream, labels.test, classes) for seed in seeds]
    first = Stream(store, options, orders[0], machine, labels)
    spans = [retention_spans(store, order, options.ir, first.rows) for order in orders]

    delays, bursts = [delay for delay in options.delays if delay != AUTO], None
    batch = min((head.batch for head in heads if not head.offline), default=options.batch)
    if AUTO in options.delays:
        bursts = audit_labels(first, batch, delays)
        if (auto := near_future_delay(bursts)) not in delays:
            delays.insert(options.delays.index(AUTO), auto)
    with text_encoding(options.encoding):
        imported = dict(
            read_predictions(os.fspath(p), first, labels, delays[0]) for p in options.predictions
        )
    kinds = sorted({head.offline for head in heads if head.tuned})
    if options.tune_on is not None and not kinds:
        raise InputError("--tune-on says where to tune, and no head has values to try. Add --tune.")
    grounds = {offline: tuning_ground(first, spec, offline=offline) for offline in kinds}
    departed = []
    if options.protocol:
        departed = departures(options, store, delays) + head_departures(heads, options)
    for departure in departed:
        log.warning("Departure from the %s protocol: %s.", options.protocol, departure)
    return Checked(
        command=replace(asked, heads=[own[0].in_command for own in combinations]).command(
            store.path
        ),
        first=first,
        stored=labels,
        orders=orders,
        spans=spans,
        searching=searching,
        tries=[
            [Entrant(head, delay, storage) for head in own]
            for own in combinations
            for delay in delays
            for storage in _storages(own[0], options)
        ],
        grounds=grounds,
        imported=imported,
        smallest_batch=batch,
        bursts=bursts,
        departures=departed,
        left_out=left_out,
    )
