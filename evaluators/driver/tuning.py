"""Choosing options on `pretrain`, replayed as a stream of its own. No other split is read."""

from dataclasses import replace
from typing import Any

from evaluators.driver.labels import Labels
from evaluators.driver.running import Job
from evaluators.driver.trial import Trial
from evaluators.heads.plans import Plan
from evaluators.scoring import Scoring
from stream import InputError, Store
from stream.runtime.progress import log

Tuned = tuple[Plan, dict[str, Any] | None]


def _on_pretrain(job: Job, name: str) -> Job:
    if "pretrain" not in job.store:
        raise InputError(
            f"'{name}' has options to tune, and there is no 'pretrain' split to do it on. "
            "Import one, or run each value as its own head."
        )
    split = job.store["pretrain"]
    unscored = job.protocol.unscored if job.protocol.unscored < len(split) else 0
    protocol = replace(
        job.protocol, warm_start=False, unscored=unscored, rows=len(split), partial=False
    )
    store = Store({"train": split}, job.store.path)
    labels = Labels.read(store, protocol, job.resources.scratch)
    return replace(job, store=store, protocol=protocol, labels=labels)


def _best(tries: list[Trial]) -> Tuned:
    """The highest a_T; of equals, the first. A try that failed comes last."""
    scores = [None if t.error else t.accuracy.correct / max(t.accuracy.scored, 1) for t in tries]
    best = tries[max(range(len(tries)), key=lambda i: -1 if scores[i] is None else scores[i] or 0)]
    log.info(
        "Tuned '%s' on pretrain, at delay %d: %s.", best.plan.name, best.delay, best.plan.tuned
    )
    tried = [{"options": t.plan.tuned, "a_T": a_T} for t, a_T in zip(tries, scores, strict=True)]
    return best.plan, {"on": "pretrain", "chosen": best.plan.tuned, "tried": tried}


def tuned(job: Job, heads: list[list[Plan]], delays: list[int]) -> list[list[Tuned]]:
    """For each head and delay, the plan to run, and how it was chosen if there was a choice."""
    open_heads = [plans for plans in heads if plans[0].tuned]
    tries: dict[tuple[int, int], list[Trial]] = {}
    if open_heads:
        job = _on_pretrain(job, open_heads[0][0].name)
        scoring = Scoring.read(job.store, job.protocol, job.resources.scratch)
        tries = {
            (id(plans), delay): [
                Trial(p, delay, p.seed or 0, job.protocol, job.labels, scoring) for p in plans
            ]
            for plans in open_heads
            for delay in delays
        }
        job.run([trial for trials in tries.values() for trial in trials])
    return [
        [_best(tries[id(plans), d]) if plans[0].tuned else (plans[0], None) for d in delays]
        for plans in heads
    ]
