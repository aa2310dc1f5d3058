"""Choosing online among a rule's candidates, from released labels alone."""

import numpy as np
from numpy.typing import NDArray

from evaluators.heads.interface import Choice
from stream.runtime.compiler import compiled


@compiled
def _extended(
    hits: NDArray[np.int32], candidates: NDArray[np.int32], labels: NDArray[np.int32]
) -> NDArray[np.int32]:
    longer = np.empty((len(hits) + len(labels), hits.shape[1]), np.int32)
    for c in range(hits.shape[1]):
        for i in range(len(hits)):
            longer[i, c] = hits[i, c]
        count, added = hits[-1, c], longer[len(hits) :]
        for i in range(len(labels)):
            count += candidates[i, c] == labels[i]
            added[i, c] = count
    return longer


@compiled
def _picked(
    candidates: NDArray[np.int32],
    horizons: NDArray[np.int64],
    hits: NDArray[np.int32],
    base: int,
    choice: Choice,
) -> NDArray[np.int32]:
    picked = np.empty(len(candidates), np.int32)
    best, due = choice.first, choice.period
    for r in range(len(candidates)):
        if horizons[r] >= due:
            moment = horizons[r] // choice.period * choice.period
            before, after = hits[max(moment - choice.window, 0) - base], hits[moment - base]
            best, due = 0, moment + choice.period
            for c in range(len(after)):
                if after[c] - before[c] > after[best] - before[best]:
                    best = c
        picked[r] = candidates[r, best]
    return picked


class Chooser:
    """Every `period` learned rows, takes the candidate that was right most often on the last
    `window` of them; of equals, the first. Until then it takes candidate `first`.
    """

    def __init__(self, choice: Choice, candidates: int) -> None:
        self._choice = choice
        self._base = 0
        self._hits = np.zeros((1, candidates), np.int32)  # Of rows before base + i.

    def record(self, candidates: NDArray[np.int32], labels: NDArray[np.int32]) -> None:
        """Add the next rows' candidates (n, c) and labels (n,). Horizons keep them unread."""
        self._hits = _extended(self._hits, candidates, labels)

    def chosen(self, horizons: NDArray[np.int64]) -> NDArray[np.int32]:
        """Which candidates the next `pick` will take at these of its horizons."""
        numbers = np.tile(np.arange(self._hits.shape[1], dtype=np.int32), (len(horizons), 1))
        return _picked(numbers, horizons, self._hits, self._base, self._choice)

    def pick(self, candidates: NDArray[np.int32], horizons: NDArray[np.int64]) -> NDArray[np.int32]:
        """(n, c) -> (n,). Horizons never decrease, within a call or from one to the next."""
        picked = _picked(candidates, horizons, self._hits, self._base, self._choice)
        period, window = self._choice.period, self._choice.window
        base = max(0, int(horizons[-1]) // period * period - window)
        self._hits, self._base = self._hits[base - self._base :], base
        return picked
