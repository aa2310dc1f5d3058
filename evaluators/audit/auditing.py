"""The audit of one run."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from evaluators.audit.bursts import audit_bursts
from evaluators.audit.duplicates import count_duplicates
from evaluators.audit.verdict import Audit, best_blind, why_no_delay
from evaluators.driver.rules import run_label_rule
from evaluators.driver.running import Job
from evaluators.driver.saving import remembered
from evaluators.driver.trial import Trial
from evaluators.heads.loading import HeadFiles
from evaluators.heads.plans import plans_for
from evaluators.heads.specs import Head
from evaluators.provenance import Fingerprints, learned_splits
from evaluators.scoring import Scoring
from stream import InputError
from stream.runtime.progress import log


def bursts(job: Job, scoring: Scoring, batch: int, delays: Sequence[int]) -> Audit:
    with ThreadPoolExecutor(job.resources.threads) as pool:
        return audit_bursts(job.labels, scoring, batch, delays, pool)


def near_future_delay(audit: Audit) -> int:
    if (delay := audit["delay"]) is None:
        raise InputError(
            f"--delay auto finds no delay that keeps the blind classifier at chance, since "
            f"{why_no_delay(audit)}. Give --delay a number, and read each head against blind."
        )
    log.info("--delay auto is %d: there the blind classifier is at chance.", delay)
    return int(delay)


def duplicates(job: Job, fingerprints: Fingerprints) -> dict[str, int] | None:
    """The count takes a pass over the features, so it is kept in the cache."""
    if "test" not in job.store:
        return None
    test, cache = job.store["test"].features, job.resources.cache

    def counted() -> dict[str, np.ndarray]:
        learned = [(job.store[name].features, rows) for name, rows in learned_splits(job).items()]
        with ThreadPoolExecutor(job.resources.threads) as pool:
            return {"rows": np.array(count_duplicates(learned, test, pool))}

    found = (
        remembered(cache, ("duplicates", fingerprints.features), counted) if cache else counted()
    )
    return {"rows": int(found["rows"]), "of": len(test)}


def baselines(job: Job, scoring: Scoring, audit: Audit, trials: list[Trial]) -> list[Trial]:
    """The best blind classifier at each delay of the trials, unless it is one of them."""
    blind = [t for t in trials if t.plan.built_in == "blind" and t.plan.batch == audit["batch"]]
    made = []
    for delay in dict.fromkeys(trial.delay for trial in trials):
        window, _ = best_blind(audit, delay)
        if not any(t.delay == delay and t.plan.options["window"] == window for t in blind):
            head = Head("blind", name=f"blind:window={window}", window=window, batch=audit["batch"])
            (plan,) = plans_for(head, job.protocol, 1, HeadFiles())
            made.append(Trial(plan, delay, 0, job.protocol, job.labels, scoring))
            run_label_rule(made[-1], job.labels)
    return made
