"""The burst audit: how far labels alone predict the stream, and the delay that puts an end to it.

Chance is the share of the commonest class: the most that a guess can score if it ignores both the
features and the order of the rows.
"""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluators.core.schedule import Given
from evaluators.core.scored_rows import ScoredRows
from evaluators.core.stream import Labels, mean_burst, repeats
from evaluators.heads.blind import Blind
from evaluators.heads.interface import NONE
from stream.horizon import horizon

WINDOWS = (1, 5, 25, 100)
STEP = 2**16  # Horizons at a time: their predictions stay in the CPU's cache for all delays.
_LONGEST_DELAY = 1 / 20  # Of the stream. What lasts longer is drift.
_PER_DECADE = (12, 15, 20, 30, 50, 70, 100)
_ANCHORS, _LONGEST_PERIOD = 256, 2**20


def _guesses(given: Given, low: int, high: int) -> Iterator[NDArray[np.int32]]:
    """For each window, the guess once each count of rows from `low` to before `high` is learned."""
    start = max(0, given.before(low) - max(WINDOWS))
    recent = given.labels[start : given.before(high - 1)]
    which: slice | NDArray[np.int64] = slice(low - start, None)
    if given.rows is not None:
        which = given.before(np.arange(low, high)) - start
    for window in WINDOWS:
        if window == 1 or not len(recent):
            yield np.insert(recent, 0, NONE)[which]
        else:
            yield Blind(window).after_each(recent)[which]


def blind_counts(
    learned: NDArray[np.int32],
    warm: int,
    given: Given,
    scoring: ScoredRows,
    batch: int,
    delays: Sequence[int],
    pool: Executor,
) -> NDArray[np.int64]:
    """(delays, windows + 1): the correct rows for each window, and last the scored rows.

    These are the blind classifier's exact scores, from one pass over the labels.
    `learned` holds the labels of `warm` warm-start rows and then of the stream.
    """
    labels = learned[warm:]
    rows = len(labels)
    batch = min(batch, rows)
    narrow = np.int16 if learned.max() < 2**15 else np.int32  # Twice as many to an instruction.

    def first_row(reached: int, delay: int) -> int:
        """The first row whose horizon is at least `reached`."""
        return min(-(-(reached + delay) // batch) * batch, rows) if reached else 0

    def of_horizons(low: int, high: int) -> NDArray[np.int64]:
        guesses = [guess.astype(narrow) for guess in _guesses(given, warm + low, warm + high)]
        found = np.zeros((len(delays), len(WINDOWS) + 1), np.int64)
        for at, delay in enumerate(delays):
            first, stop = first_row(low, delay), first_row(high, delay)
            for piece in range(first, stop, STEP):
                end = min(piece + STEP, stop)
                if batch == 1 and low:
                    which = slice(horizon(piece, 1, delay) - low, horizon(end, 1, delay) - low)
                    spread = [guess[which] for guess in guesses]
                else:
                    starts = np.arange(piece - piece % batch, end, batch)
                    sizes = np.diff(starts.clip(piece), append=end)
                    known = horizon(starts, batch, delay) - low
                    spread = [guess[known].repeat(sizes) for guess in guesses]
                scored = scoring.of_range(piece, end, batch, delay)
                truth = labels[piece:end].astype(narrow)
                for window, guess in enumerate(spread):
                    hits = guess == truth
                    found[at, window] += np.count_nonzero(hits if scored is None else hits & scored)
                found[at, -1] += len(truth) if scored is None else np.count_nonzero(scored)
        return found

    edges = [0, *range(1, rows, STEP), rows]  # Horizon 0 is apart: it serves any number of rows.
    return np.asarray(sum(pool.map(of_horizons, edges[:-1], edges[1:])))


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
