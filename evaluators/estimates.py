"""A score as it is shown: its mean over orders and seeds, with an interval only where one holds."""

import math
from collections.abc import Hashable, Mapping
from statistics import fmean, stdev
from typing import Any

from evaluators.intervals import Blocks, accuracy, difference, interval
from evaluators.results import Result
from evaluators.tables import Estimate

Facts = Mapping[str, Any]
Repeats = Mapping[tuple[Hashable, int], float]  # A score, by order and seed.
_LONG_BURST, _ENOUGH_BURSTS = 3, 100  # Shuffled labels repeat too, when there are few classes.
# Learners whose final state hardly depends on which rows came last, as a gradient head's does.
_STEADY = ("ncm", "slda", "ridge", "ranpac", "randumb", "fecam", "joint")
_REPEAT = "Add --orders 5 to an order such as shuffle."


def doubt(result: Result, score: str, rules: Facts, data: Facts) -> str | None:
    """Why one run's rows give no interval of a_T or an IR, and what would. None if they do.

    The cases are those in which `scripts/benchmark report_coverage` finds under 90% or over 99%.
    """
    split, counts = "train" if score == "a_T" else "test", result._counts
    assert counts
    if split == "train" and "sample" in rules:  # That interval is for the whole run's a_T.
        return None
    if result.keep not in (None, "recent") or "labelled" in rules:
        return "the draw of the rows that a head learns or holds moves it. Add --seeds 5."
    if split == "train" and data["class_ordered"]:
        return "the rows come class by class. Take --order classes:tasks=N with --orders 5."
    if split == "test" and data["test_class_ordered"]:
        return "the test rows come class by class. Shuffle the test split."
    burst = data["mean_burst"][split]
    if burst > _LONG_BURST and counts.scores[score][1].sum() < _ENOUGH_BURSTS * burst:
        return f"its rows make under {_ENOUGH_BURSTS} bursts of one label. Score more rows."
    steady = result.kind in ("neighbours", "blind") or result.source in _STEADY
    if split == "test" and (result.capacity or not steady):
        return f"the rows that came last may move it. {_REPEAT}"
    return None


def spread(values: list[float]) -> dict[str, float] | None:
    """The mean and the sample deviation of two or more."""
    return {"mean": fmean(values), "deviation": stdev(values)} if len(values) > 1 else None


def _reach(repeats: Repeats) -> float:
    """Half of Student's 95% interval of the mean, or 0 if nothing varies.

    Every order has the same seeds, so the two are each a source of noise, with its own count.
    """
    from scipy.special import stdtrit

    parts = []  # The variance of the mean from each, and its degrees of freedom.
    for axis in (0, 1):
        groups: dict[Hashable, list[float]] = {}
        for repeat, value in repeats.items():
            groups.setdefault(repeat[axis], []).append(value)
        if (means := spread(list(map(fmean, groups.values())))) and means["deviation"] > 1e-12:
            parts.append((means["deviation"] ** 2 / len(groups), len(groups) - 1))
    if not (variance := sum(part for part, _ in parts)):
        return 0.0
    degrees = variance**2 / sum(part**2 / own for part, own in parts)  # Satterthwaite's.
    return float(stdtrit(degrees, 0.975)) * math.sqrt(variance)


def _around(value: float, reach: float, least: float) -> list[float] | None:
    return [max(value - reach, least), min(value + reach, 1.0)] if reach else None


def of_repeats(repeats: Repeats, *, signed: bool = False) -> Estimate:
    """Of several orders or seeds, by their spread."""
    found = spread(list(repeats.values()))
    assert found
    bounds = _around(found["mean"], _reach(repeats), -1.0 if signed else 0.0)
    return Estimate(found["mean"], bounds, found["deviation"])


def of_rows(blocks: Blocks, doubted: object) -> Estimate:
    return Estimate(accuracy(blocks), None if doubted else interval(blocks))


def rows_minus(ours: Blocks, theirs: Blocks, doubted: object) -> Estimate:
    """Of two single results in one order."""
    change, bounds = difference(ours, theirs)
    return Estimate(change, None if doubted else bounds)


def repeats_minus(ours: Repeats, theirs: Repeats) -> Estimate:
    """Paired where both ran in the same orders. A head that has one seed stands for any."""
    change = fmean(ours.values()) - fmean(theirs.values())
    fewer, more = sorted([ours, theirs], key=len)
    by_order = {order: value for (order, _), value in fewer.items()}
    if by_order.keys() == {order for order, _ in more} and len(by_order) == len(fewer):
        reach = _reach({repeat: value - by_order[repeat[0]] for repeat, value in more.items()})
    elif fewer.keys() == more.keys():
        reach = _reach({repeat: value - fewer[repeat] for repeat, value in more.items()})
    elif min(len({order for order, _ in own}) for own in (ours, theirs)) > 1:
        reach = math.hypot(_reach(ours), _reach(theirs))
    else:
        reach = 0.0
    return Estimate(change, _around(change, reach, -1.0))
