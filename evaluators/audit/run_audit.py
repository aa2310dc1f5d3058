"""The audit of one run: bursts, the blind baselines that they call for, and duplicate rows."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

import numpy as np

from evaluators.audit.bursts import audit_bursts
from evaluators.audit.duplicates import shared_rows
from evaluators.audit.verdict import (
    Audit,
    best_blind,
    duplicate_warning,
    rival_delays,
    why_no_delay,
)
from evaluators.driver.kept import remembered
from evaluators.driver.label_pass import label_pass
from evaluators.driver.ordered_stream import OrderedStream
from evaluators.driver.passes import Driver
from evaluators.driver.storage import Storage
from evaluators.driver.trial import Predictions, Trial
from evaluators.heads.spec import Head, resolve
from evaluators.metrics import RetentionSpan, a_T_without
from evaluators.provenance import Fingerprints
from evaluators.results import Result
from evaluators.scores import result_of
from stream import InputError
from stream.runtime.formats import Arrays
from stream.runtime.progress import log


def audit_labels(stream: OrderedStream, batch: int, delays: Sequence[int], threads: int) -> Audit:
    released = stream.released(Storage(labelled=stream.protocol.labelled))
    with ThreadPoolExecutor(threads) as pool:
        return audit_bursts(stream.labels, released, stream.scored, batch, delays, pool)


def near_future_delay(audit: Audit) -> int:
    """What `--delay auto` stands for."""
    if (delay := audit["delay"]) is None:
        raise InputError(
            f"--delay auto finds no delay that keeps the blind classifier at chance, since "
            f"{why_no_delay(audit)}. Give --delay a number, and read each head against blind."
        )
    log.info("--delay auto is %d: there the blind classifier is at chance.", delay)
    return int(delay)


class RunAudit:
    """Its counts are of the run's first order. `bursts` is that audit, if it is already made."""

    def __init__(
        self,
        stream: OrderedStream,
        batch: int,
        trials: list[Trial],
        driver: Driver,
        bursts: Audit | None,
        fingerprints: Fingerprints,
    ) -> None:
        self._stream, self._driver, self._fingerprints = stream, driver, fingerprints
        self._found: Arrays | None = None  # The duplicates of the first order.
        self._without: dict[Result, dict[str, float | None]] = {}
        delays = list(dict.fromkeys(trial.delay for trial in trials))
        self._bursts = bursts or audit_labels(stream, batch, delays, driver.resources.threads)
        blind = [t for t in trials if t.head.built_in == "blind" and t.head.batch == batch]
        asked = {(trial.delay, trial.head.options["window"]) for trial in blind}
        self._baselines = []  # The best blind classifier at each delay, unless it was asked for.
        for delay in delays:
            window, _ = best_blind(self._bursts, delay)
            if (delay, window) not in asked:
                given = Head("blind", name=f"blind:window={window}", window=window, batch=batch)
                storage = Storage(labelled=stream.protocol.labelled)
                self._baselines.append(Trial(resolve(given, stream.protocol)[0], delay, 0, storage))

    def baselines(self, stream: OrderedStream, spans: list[RetentionSpan]) -> list[Result]:
        results = [result_of(stream, t, label_pass(stream, t), spans) for t in self._baselines]
        return [result for result in results if not result.error]

    def _duplicates(self, stream: OrderedStream) -> Arrays:
        """The "test" rows that are learned too, and the stored rows of "train" that warm-start.

        Finding them takes a pass over the features, so they are kept in the cache.
        """
        store, protocol, cache = stream.store, stream.protocol, self._driver.resources.cache
        drawn = stream.order.rows if protocol.partial else None  # Each order then has other rows.
        pool, none = self._driver.pool, np.empty(0, np.int64)

        def found() -> Arrays:
            train = (store["train"] if drawn is None else stream.rows.segments["train"]).features
            learned, rows = [(train, protocol.rows)], {"test": none, "train": none}
            if protocol.warm_start:
                learned.append((warm := store["pretrain"].features, len(warm)))
                own = shared_rows(warm, train, protocol.rows, pool)[1]
                rows["train"] = own if drawn is None else drawn[own]
            if "test" in store:
                each = [shared_rows(store["test"].features, *split, pool)[0] for split in learned]
                rows["test"] = np.unique(np.concatenate(each))
            return rows

        if self._found is not None and drawn is None:
            return self._found
        if cache is None or drawn is not None or not ("test" in store or protocol.warm_start):
            return found()
        return remembered(cache, ("duplicates", self._fingerprints.features), found)

    def leave_out_duplicates(
        self, stream: OrderedStream, results: dict[Trial, Result], made: dict[Trial, Predictions]
    ) -> None:
        """Score one order's results again, without the rows that a head had already been given."""
        found, order, truth = self._duplicates(stream), stream.order.rows, stream.labels.test
        self._found = self._found or found
        places = found["train"] if order is None else np.flatnonzero(np.isin(order, found["train"]))
        for trial, result in results.items():
            own = self._without[result] = {}
            if len(places) and not result.error:
                own["a_T"] = a_T_without(stream, trial, made[trial], places)
            if len(found["test"]) and result.IR:
                hits = np.delete(result.test == truth, found["test"])
                own["IR_all"] = float(hits.mean()) if len(hits) else None

    def summary(self, results: list[Result]) -> Audit:
        """The `audit` of `summary.json`."""
        assert self._found
        store, protocol = self._stream.store, self._stream.protocol
        seeing = [(r.delay, r.a_T) for r in results if r.kind != "blind" and not r.error]
        tested = {"rows": len(self._found["test"]), "of": len(store.splits.get("test", ()))}
        streamed = {"rows": len(self._found["train"]), "of": protocol.rows}
        return self._bursts | {
            "rivals_at": rival_delays(self._bursts, seeing),
            "duplicates": tested if "test" in store else None,
            "warm_start_duplicates": streamed if protocol.warm_start else None,
            "without_duplicates": [self._without[result] for result in results],
        }


def _with_and_without(results: list[Result], without: list[Audit], score: str) -> str:
    """Each head's score beside that without the duplicates, as means over its orders and seeds."""
    lines: dict[str, list[tuple[float, float | None]]] = {}
    several = len({result.delay for result in results}) > 1
    for result, own in zip(results, without, strict=True):
        if score in own:
            name = f"'{result.head}'" + (f" at delay {result.delay}" if several else "")
            name += f" at capacity {result.capacity}" if result.capacity else ""
            whole = result.a_T if score == "a_T" else result.IR["all"]
            lines.setdefault(name, []).append((whole, own[score]))
    shown = []
    for name, pairs in lines.items():
        rests = [rest for _, rest in pairs if rest is not None]
        rest = f"{fmean(rests):.4f}" if rests else "no row left"
        shown.append(f"{name} {fmean(whole for whole, _ in pairs):.4f} and {rest}")
    return f" {score} with them and without: {'; '.join(shown)}." if shown else ""


def duplicate_warnings(audit: Audit | None, results: list[Result]) -> list[str]:
    if not audit:
        return []
    texts, without = [], audit["without_duplicates"]
    if any("IR_all" in own for own in without):
        texts.append(duplicate_warning(audit) + _with_and_without(results, without, "IR_all"))
    if any("a_T" in own for own in without):
        found = audit["warm_start_duplicates"]
        texts.append(
            f"Duplicates: {found['rows']:,} of the stream's {found['of']:,} rows have the features "
            "of a warm-start row, so they were learned before they were predicted."
            + _with_and_without(results, without, "a_T")
        )
    return texts
