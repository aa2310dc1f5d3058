"""The audit of one run: bursts, the blind baselines that they call for, and duplicate test rows."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from evaluators.audit.bursts import audit_bursts
from evaluators.audit.duplicates import count_duplicates
from evaluators.audit.verdict import Audit, best_blind, rival_delays, why_no_delay
from evaluators.driver.kept import remembered
from evaluators.driver.label_pass import label_pass
from evaluators.driver.ordered_stream import OrderedStream
from evaluators.driver.passes import Driver
from evaluators.driver.storage import Storage
from evaluators.driver.trial import Trial
from evaluators.heads.spec import Head, resolve
from evaluators.metrics import RetentionSpan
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
    """It looks at the run's first order. `bursts` is that audit, if it has been made already."""

    def __init__(
        self,
        stream: OrderedStream,
        batch: int,
        trials: list[Trial],
        driver: Driver,
        bursts: Audit | None,
    ) -> None:
        self._stream, self._driver = stream, driver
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

    def _duplicates(self, fingerprints: Fingerprints) -> dict[str, int] | None:
        """The count takes a pass over the features, so it is kept in the cache."""
        stream, cache = self._stream, self._driver.resources.cache
        store, protocol = stream.store, stream.protocol
        if "test" not in store:
            return None

        def counted() -> Arrays:
            train = stream.rows.segments["train"] if protocol.partial else store["train"]
            learned = [(train.features, protocol.rows)]
            if protocol.warm_start:
                learned.append((store["pretrain"].features, stream.labels.warm_rows))
            count = count_duplicates(learned, store["test"].features, self._driver.pool)
            return {"rows": np.array(count)}

        if cache is None or (protocol.partial and stream.order.rows is not None):
            found = counted()
        else:
            found = remembered(cache, ("duplicates", fingerprints.features), counted)
        return {"rows": int(found["rows"]), "of": len(store["test"])}

    def summary(self, results: list[Result], fingerprints: Fingerprints) -> Audit:
        """The `audit` of `summary.json`."""
        seeing = [(r.delay, r.a_T) for r in results if r.kind != "blind" and not r.error]
        rivals = rival_delays(self._bursts, seeing)
        return self._bursts | {"rivals_at": rivals, "duplicates": self._duplicates(fingerprints)}
