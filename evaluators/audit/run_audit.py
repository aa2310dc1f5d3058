"""The audit of one run: bursts, the blind baselines that they call for, and duplicate rows."""

from collections.abc import Sequence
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
from evaluators.core.kept import remembered
from evaluators.core.schedule import Schedule, Storage
from evaluators.core.stream import Stream
from evaluators.core.trial import Answers, Trial
from evaluators.heads.spec import Head, resolve
from evaluators.provenance import Fingerprints
from evaluators.results import Result
from evaluators.scores import online_accuracy
from stream import InputError
from stream.neighbours.budget import thread_pool
from stream.runtime.formats import Arrays
from stream.runtime.progress import log


def _schedule(stream: Stream, batch: int, delay: int = 0) -> Schedule:
    return Schedule(stream, batch, delay, Storage(labelled=stream.options.labelled))


def audit_labels(stream: Stream, batch: int, delays: Sequence[int]) -> Audit:
    with thread_pool(stream.machine.threads) as pool:
        given = _schedule(stream, batch).given
        return audit_bursts(stream.labels, given, stream.scored, batch, delays, pool)


def near_future_delay(audit: Audit) -> int:
    """What `--delay auto` stands for."""
    if (delay := audit["delay"]) is None:
        raise InputError(
            f"--delay auto finds no delay that keeps the blind classifier at chance, since "
            f"{why_no_delay(audit)}. Give --delay a number, and read each head against blind."
        )
    log.info("--delay auto is %d: there the blind classifier is at chance.", delay)
    return int(delay)


def _duplicates(stream: Stream) -> Arrays:
    """The "test" rows that are learned too, and the stored rows of "train" that warm-start."""
    store, none = stream.store, np.empty(0, np.int64)
    drawn = stream.order.rows if stream.rows < len(store["train"]) else None
    train = (store["train"] if drawn is None else stream.features.segments["train"]).features
    learned, rows = [(train, stream.rows)], {"test": none, "train": none}
    with thread_pool(stream.machine.threads) as pool:
        if stream.warm:
            learned.append((warm := store["pretrain"].features, len(warm)))
            own = shared_rows(warm, train, stream.rows, pool)[1]
            rows["train"] = own if drawn is None else drawn[own]
        if "test" in store:
            each = [shared_rows(store["test"].features, *split, pool)[0] for split in learned]
            rows["test"] = np.unique(np.concatenate(each))
    return rows


class RunAudit:
    """Its counts are of the run's first order. `bursts` is that audit, if it is already made."""

    def __init__(
        self, fingerprints: Fingerprints, batch: int, delays: list[int], bursts: Audit | None
    ) -> None:
        self._first, self._fingerprints = fingerprints.stream, fingerprints
        self._batch, self._delays = batch, list(dict.fromkeys(delays))
        self._bursts = bursts or audit_labels(self._first, batch, self._delays)
        self._without: dict[Result, dict[str, float | None]] = {}

    def baselines(self, stream: Stream, trials: list[Trial]) -> list[Trial]:
        """The best blind classifier at each delay, unless it is among the trials."""
        blind = [t for t in trials if t.head.source == "blind" and t.head.batch == self._batch]
        asked, found = {(t.schedule.delay, t.head.options["window"]) for t in blind}, []
        for delay in self._delays:
            if (delay, window := best_blind(self._bursts, delay)[0]) not in asked:
                head = Head(
                    "blind", name=f"blind:window={window}", window=window, batch=self._batch
                )
                ((recipe,),) = resolve([head], stream.options)
                found.append(Trial(recipe, _schedule(stream, self._batch, delay)))
        return found

    def _found(self, stream: Stream) -> Arrays:
        """Finding duplicates takes a pass over the features, so they are kept in the cache."""
        first, cache = self._first, stream.machine.cache
        if stream.order.rows is not None and stream.rows < len(stream.store["train"]):
            return stream.shared("duplicates", lambda: _duplicates(stream))  # Of its own rows.

        def kept() -> Arrays:
            if not cache or not ("test" in first.store or first.warm):
                return _duplicates(first)
            key = "duplicates", self._fingerprints.features
            return remembered(cache, key, lambda: _duplicates(first))

        return first.shared("duplicates", kept)

    def leave_out_duplicates(self, trial: Trial, answers: Answers, result: Result) -> None:
        """Score a result again, without the rows that its head had already been given."""
        found, order = self._found(trial.stream), trial.stream.order.rows
        own = self._without[result] = {}
        if len(places := found["train"]) and result.scored:
            places = places if order is None else np.flatnonzero(np.isin(order, places))
            own["a_T"] = online_accuracy(trial, answers, without=places)
        if len(found["test"]) and result.IR:
            hits = np.delete(result.test == trial.stream.labels.test, found["test"])
            own["IR_all"] = float(hits.mean()) if len(hits) else None

    def summary(self, results: list[Result]) -> Audit:
        """The `audit` of `summary.json`."""
        store, found = self._first.store, self._found(self._first)
        seeing = [(r.delay, r.a_T) for r in results if r.kind != "blind" and r.scored]
        tested = {"rows": len(found["test"]), "of": len(store.splits.get("test", ()))}
        streamed = {"rows": len(found["train"]), "of": self._first.rows}
        return self._bursts | {
            "rivals_at": rival_delays(self._bursts, seeing),
            "duplicates": tested if "test" in store else None,
            "warm_start_duplicates": streamed if self._first.warm else None,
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


def duplicate_warnings(audit: Audit, results: list[Result]) -> list[str]:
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
