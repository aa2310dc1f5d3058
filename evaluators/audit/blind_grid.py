"""The blind classifier's exact score at many windows and delays, in one pass over the labels."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor

import numpy as np
from numpy.typing import NDArray

from evaluators.core.schedule import Given
from evaluators.core.scored_rows import ScoredRows
from evaluators.heads.blind import Blind
from evaluators.heads.interface import NONE
from stream.horizon import horizon

WINDOWS = (1, 5, 25, 100)
STEP = 2**16  # Horizons at a time: their predictions stay in the CPU's cache for all delays.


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
