"""A replay that is ready to run: all of its input is checked, and no head has run."""

from dataclasses import asdict, dataclass
from typing import Any

from evaluators.audit.auditing import bursts, near_future_delay
from evaluators.audit.verdict import Audit
from evaluators.driver.running import Job
from evaluators.driver.trial import Trial
from evaluators.heads.catalogue import BUILT_IN
from evaluators.heads.plans import Plan
from evaluators.metrics import RetentionSpan
from evaluators.protocol import Protocol
from evaluators.scoring import Scoring
from stream.errors import InputError, whole_number

MAX_K = 4096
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
    command: str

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
