"""The burst audit: how far labels alone predict the stream, and the delay that puts an end to it.

Chance is the share of the commonest class: the most that a guess can score if it ignores both the
features and the order of the rows.
"""

import math
from collections.abc import Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluators.audit.blind_grid import STEP, WINDOWS, blind_counts
from evaluators.core.schedule import Given
from evaluators.core.scored_rows import ScoredRows
from evaluators.core.stream import Labels, mean_burst, repeats

_LONGEST_DELAY = 1 / 20  # Of the stream. What lasts longer is drift.
_PER_DECADE = (12, 15, 20, 30, 50, 70, 100)
_ANCHORS, _LONGEST_PERIOD = 256, 2**20


def tried_delays(rows: int) -> list[int]:
    longest = max(min(10, rows // 2), int(rows * _LONGEST_DELAY))
    spaced = (step * 10**power for power in range(9) for step in _PER_DECADE)
    return sorted({d for d in (*range(11), *spaced, longest) if d <= longest})


def _return_rate(labels: NDArray[np.int32], groups: NDArray[np.int32] | None, lag: int) -> float:
    """The share of rows with the label of the row `lag` before, among those of another group."""
    if groups is None:
        return repeats(labels, lag) / (len(labels) - lag)
    same = pairs = 0
    for first in range(0, len(labels) - lag, STEP):
        stop = min(first + STEP, len(labels) - lag)
        earlier, later = slice(first, stop), slice(first + lag, stop + lag)
        apart = groups[earlier] != groups[later]
        same += int(np.count_nonzero(apart & (labels[earlier] == labels[later])))
        pairs += int(np.count_nonzero(apart))
    return same / max(pairs, 1)


def _chance(labels: NDArray[np.int32], classes: int) -> float:
    steps = range(0, len(labels), 16 * STEP)
    sizes = sum(np.bincount(labels[i : i + 16 * STEP], minlength=classes) for i in steps)
    return int(np.max(sizes)) / len(labels)


def _period(
    labels: NDArray[np.int32], groups: NDArray[np.int32] | None, beyond: int, share: float
) -> int | None:
    """A lag past `beyond` at which more than `share` of the labels come back.

    A few rows propose it, since no grid of delays would meet every period. All rows confirm it.
    Where rows are scored by group, a label that comes back within a group does no harm.
    """
    if (longest := min(len(labels) // 4, _LONGEST_PERIOD)) <= beyond:
        return None
    votes = np.zeros(longest, np.int16)
    for row in np.random.default_rng(0).integers(longest, len(labels), _ANCHORS):
        before = slice(row - longest, row)
        same = labels[before] == labels[row]
        votes += same if groups is None else same & (groups[before] != groups[row])
    votes = votes[::-1][beyond:]  # Element i is for the lag beyond + 1 + i.
    # Multiples of a period do as well as the period, so the first near the best goes first.
    for proposed in int((votes >= 0.8 * votes.max()).argmax()), 0:
        nearby = votes[proposed : 2 * proposed + beyond + 1 if proposed else None]
        lag = beyond + 1 + proposed + int(nearby.argmax())
        if _return_rate(labels, groups, lag) > share:
            return lag
    return None


def audit_bursts(
    labels: Labels,
    given: Given,
    scoring: ScoredRows,
    batch: int,
    delays: Sequence[int],
    pool: Executor,
) -> dict[str, Any]:
    """`delays` are scored too, but have no say in the delay that is named."""
    stream, tried = labels.stream, tried_delays(len(labels.stream))
    every = sorted({*tried, *delays})
    counts = blind_counts(labels.learned, labels.warm, given, scoring, batch, every, pool)
    accuracy = counts[:, :-1] / np.maximum(counts[:, -1:], 1)
    chance = _chance(stream[scoring.unscored :], len(labels.classes))
    bursts = len(stream) - repeats(stream, 1)
    noise = math.sqrt(chance * (1 - chance) / bursts)  # A burst is one draw, however long.
    margin = min(max(3 * noise, 0.01), (1 - chance) / 10)
    best = dict(zip(every, accuracy.max(axis=1).tolist(), strict=True))
    delay = next((d for d in tried if best[d] <= chance + margin), None)
    period = None
    if delay is not None:
        share = chance + max((1 - chance) / 4, 4 * noise)
        period = _period(stream, scoring.groups, delay + batch, share)
    return {
        "chance": chance,
        "margin": margin,
        "mean_burst": len(stream) / bursts,
        "test_mean_burst": mean_burst(labels.test),
        "delay": None if period else delay,
        "period": period,
        "longest_tried": tried[-1],
        "batch": batch,
        "windows": list(WINDOWS),
        "delays": every,
        "blind": accuracy.T.tolist(),
        "scored": counts[:, -1].tolist(),
    }
