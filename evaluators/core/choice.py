"""Choosing online among a rule's candidates, from released labels alone."""

import numpy as np
from numpy.typing import NDArray

from evaluators.heads.interface import NONE, Choice
from stream.runtime.compiler import compiled_in_place

Int32s = NDArray[np.int32]
_RECORDED_AT_ONCE = 2**16


@compiled_in_place
def _count(hits: Int32s, candidates: Int32s, labels: Int32s) -> None:
    for c in range(hits.shape[1]):
        count = hits[0, c]
        for i in range(len(labels)):
            count += candidates[i, c] == labels[i]
            hits[i + 1, c] = count


def _extended(hits: Int32s, candidates: Int32s, labels: Int32s) -> Int32s:
    """Running counts (m, c) of each candidate's right answers, with those of n more rows."""
    longer = np.empty((len(hits) + len(labels), hits.shape[1]), np.int32)
    longer[: len(hits)] = hits
    _count(longer[len(hits) - 1 :], candidates, labels)
    return longer


@compiled_in_place
def _pick(
    candidates: Int32s, learned: NDArray[np.int64], winners: Int32s, period: int, out: Int32s
) -> None:
    best, due = winners[0], period
    for r in range(len(candidates)):
        if learned[r] >= due:  # Dividing for every row would double the time.
            periods = learned[r] // period
            best, due = winners[periods], (periods + 1) * period
        out[r] = candidates[r, best]


class Chooser:
    """Every `period` learned rows, takes the candidate that was right most often on the last
    `window` of them; of equals, the first. Until then it takes candidate `first`.
    """

    def __init__(self, choice: Choice, candidates: int, rows: int) -> None:
        self._choice, self._recorded, self.candidates = choice, 0, candidates
        self._hits = np.zeros((1, candidates), np.int32)  # Running counts, for the last `window`.
        self._winners = np.zeros(rows // choice.period + 1, np.int32)  # One for each period.
        self._winners[0] = choice.first

    def record(self, numbers: NDArray[np.int64], candidates: Int32s, labels: Int32s) -> None:
        """Add the candidates (n, c) of the labelled rows with these ascending numbers.

        `labels` are those of all labelled rows. One that is passed over counts for no candidate.
        """
        end = int(numbers[-1]) + 1 if len(numbers) else 0
        for start in range(self._recorded, end, _RECORDED_AT_ONCE):
            stop = min(start + _RECORDED_AT_ONCE, end)
            voted = slice(*numbers.searchsorted([start, stop]))
            if len(own := candidates[voted]) < stop - start:
                own = np.full((stop - start, self.candidates), NONE, np.int32)
                own[numbers[voted] - start] = candidates[voted]
            self._add(own, labels[start:stop])

    def _add(self, candidates: Int32s, labels: Int32s) -> None:
        period, window = self._choice.period, self._choice.window
        hits, before = _extended(self._hits, candidates, labels), self._recorded
        self._recorded += len(labels)
        base = self._recorded + 1 - len(hits)  # hits[i] counts the rows before base + i.
        periods = np.arange(before // period + 1, self._recorded // period + 1)
        ends, starts = periods * period, (periods * period - window).clip(0)
        self._winners[periods] = (hits[ends - base] - hits[starts - base]).argmax(axis=1)
        self._hits = hits[-window:]

    def pick(self, candidates: Int32s, learned: NDArray[np.int64]) -> Int32s:
        """(n, c) -> (n,), for queries that come after these ascending counts of recorded rows."""
        picked = np.empty(len(candidates), np.int32)
        _pick(candidates, learned, self._winners, self._choice.period, picked)
        return picked
