"""What the audit means, in sentences for the terminal and the page."""

from collections.abc import Iterable
from typing import Any

Audit = dict[str, Any]


def best_blind(audit: Audit, delay: int) -> tuple[int, float]:
    """The best window at this delay, and its a_T. Of equals, the smallest."""
    scores = [by_delay[audit["delays"].index(delay)] for by_delay in audit["blind"]]
    return audit["windows"][scores.index(max(scores))], max(scores)


def rival_delays(audit: Audit, scores: Iterable[tuple[int, float]]) -> list[int]:
    """Where the blind classifier beats chance by at least half as much as the best head does.

    `scores` holds the delay and a_T of each head that sees features.
    """
    chance, best = audit["chance"], dict(sorted(scores))
    leads = {delay: best_blind(audit, delay)[1] - chance for delay in best}
    return [d for d, lead in leads.items() if audit["margin"] < lead >= (best[d] - chance) / 2]


def why_no_delay(audit: Audit) -> str:
    if audit["period"]:
        return f"the labels are periodic, coming back after {audit['period']:,} rows"
    longest = audit["longest_tried"]
    return (
        f"the labels drift: {longest:,} rows late, the blind classifier still scores "
        f"{best_blind(audit, longest)[1]:.4f}, where chance is {audit['chance']:.4f}"
    )


def remedy(audit: Audit) -> str:
    if audit["delay"] is None:
        return f"No delay removes this, since {why_no_delay(audit)}."
    return f"It is at chance with --delay {audit['delay']}, which --delay auto picks."


def burst_warning(audit: Audit, delay: int) -> str:
    window, score = best_blind(audit, delay)
    return (
        f"Bursts: at delay {delay}, blind:window={window} rivals the heads without seeing a "
        f"feature (a_T {score:.4f}, chance {audit['chance']:.4f}). {remedy(audit)}"
    )


def duplicate_warning(audit: Audit) -> str:
    found = audit["duplicates"]
    return (
        f"Duplicates: {found['rows']:,} of {found['of']:,} test rows have the features of a "
        "learned row, so they are not held out."
    )


def class_order_warning(*, tested: bool) -> str:
    remedy = "Judge heads by retention" if tested else "Add a test split, and judge heads by it"
    return (
        "Rows come class by class, so a_T rewards a head that names the latest classes and forgets "
        f"the rest. {remedy}."
    )
