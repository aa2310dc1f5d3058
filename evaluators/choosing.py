"""Choosing online among a rule's candidates, from released labels alone."""

import numpy as np
from numpy.typing import NDArray

from evaluators.heads.interface import Choice


class Chooser:
    """After every `period` learned rows, takes the candidate that was right most often on the last
    `window` of them; of equals, the first. Until then it takes candidate `first`.
    """

    def __init__(self, choice: Choice) -> None:
        self._choice = choice
        self._base = 0
        self._hits: NDArray[np.int32] | None = None  # [i, c]: c's hits before row base + i.

    def record(self, candidates: NDArray[np.int32], labels: NDArray[np.int32]) -> None:
        """Add the next rows' candidates (n, c) and labels (n,). Horizons keep them unread."""
        hits = np.zeros((1, candidates.shape[1]), np.int32) if self._hits is None else self._hits
        added = (candidates == labels[:, None]).cumsum(axis=0, dtype=np.int32)
        self._hits = np.concatenate([hits, added + hits[-1]])

    def _best_at(self, moments: NDArray[np.int64]) -> NDArray[np.int64]:
        assert self._hits is not None
        starts = np.maximum(moments - self._choice.window, 0)
        best = (self._hits[moments - self._base] - self._hits[starts - self._base]).argmax(axis=1)
        return np.where(moments == 0, self._choice.first, best)

    def pick(self, candidates: NDArray[np.int32], horizons: NDArray[np.int64]) -> NDArray[np.int32]:
        """(n, c) -> (n,). Horizons never decrease, within a call or from one to the next."""
        period = self._choice.period
        turns = horizons // period
        best = self._best_at(np.arange(turns[0], turns[-1] + 1) * period)
        assert self._hits is not None
        base = max(0, int(turns[-1]) * period - self._choice.window)
        self._hits, self._base = self._hits[base - self._base :], base
        return np.take_along_axis(candidates, best[turns - turns[0], None], axis=1)[:, 0]
