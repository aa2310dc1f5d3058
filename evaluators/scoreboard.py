"""What a run says of its results together: their spread, their differences, and its warnings."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np

from evaluators.core.trial import SCORES, Answers, Trial
from evaluators.estimates import Facts, doubt, rows_minus, spread
from evaluators.results import MEASURES, Result

Line = list[Result]  # One head at one delay and capacity, by order and then by seed.


def spreads(lines: list[Line]) -> list[dict[str, Any]]:
    """`over_seeds`: the mean and sample deviation of each line that has several results."""

    def over(field: str, line: Line, keys: Any) -> dict[str, Any]:
        each = [getattr(result, field) for result in line]
        return {key: spread([own[key] for own in each if own[key] is not None]) for key in keys}

    found, stop = [], 0
    for line in lines:
        start, stop, one = stop, stop + len(line), line[0]
        if len(line) == 1 or any(result.error for result in line):
            continue
        found.append(
            own := {"head": one.head, "delay": one.delay, "results": [*range(start, stop)]}
        )
        own |= {"a_T": spread([r.a_T for r in line if r.scored]), "IR": over("IR", line, one.IR)}
        if one.capacity:
            own["capacity"] = one.capacity
        if one.retention:
            own["retention"] = over("retention", line, MEASURES)
        if all(result.top for result in line):
            own["top"] = over("top", line, [key for key in one.top or () if key != "k"])
    return found


def differences(results: list[Result], rules: Facts, data: Facts) -> list[dict[str, Any]]:
    """Each result minus the best by a_T at its delay and order, with paired intervals."""
    blocks = {at: result._counts.scores for at, result in enumerate(results) if result._counts}
    worst_first = sorted(
        (at for at in blocks if results[at].scored), key=lambda at: (results[at].a_T, -at)
    )
    best = {(results[at].delay, results[at].order_seed): at for at in worst_first}

    def minus(ours: int, theirs: int, score: str) -> dict[str, Any] | None:
        if score not in blocks[ours]:
            return None
        doubted = any(doubt(results[at], score, rules, data) for at in (ours, theirs))
        found = rows_minus(blocks[ours][score], blocks[theirs][score], doubted)
        return {"change": found.value, "interval": found.interval}

    found = []
    for at in blocks:
        if (leader := best.get((results[at].delay, results[at].order_seed), at)) != at:
            shared = [key for key in results[at].IR if key in results[leader].IR]
            spans = {key: minus(at, leader, f"IR_{key}") for key in shared}
            found.append(
                {"result": at, "minus": leader, "a_T": minus(at, leader, "a_T"), "IR": spans}
            )
    return found


def head_warnings(trial: Trial, answers: Answers) -> Iterator[str]:
    head, top = trial.head, trial.stream.options.top
    if top and answers.unranked and not answers.error:
        yield f"'{head.name}' gives no scores, so it has no top-{top} and keeps its top-1."
    if trial.stream.options.test_scores and not (SCORES in answers.arrays or answers.error):
        yield f"'{head.name}' gives no scores, so it has no calibration error."
    if answers.unlearned:
        times = f"{answers.unlearned:,} times"
        yield f"'{head.name}' predicted unlearned classes {times}. Those count as wrong."
    for option, why in answers.idle_options.items():
        if option in head.given:
            yield f"The {option} of '{head.name}' never took effect on a_t: {why}."


def seed_warnings(line: Line) -> Iterator[str]:
    for _, group in groupby(line, lambda result: result.order_seed):
        first, *others = group
        if others and all(
            not other.error
            and np.array_equal(other.online, first.online)
            and np.array_equal(other.test, first.test)  # type: ignore[arg-type]
            for other in others
        ):
            yield (
                f"All {len(others) + 1} seeds of '{first.head}' gave identical predictions, so "
                "their spread says nothing. Check that its random numbers come from its `seed`."
            )
