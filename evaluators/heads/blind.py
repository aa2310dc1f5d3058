"""The blind classifier, which shows how much of a_t is due to bursts of one label."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from evaluators.heads.interface import NONE, Grid
from stream.runtime.compiler import compiled, compiled_in_place


@compiled_in_place
def _modes(
    labels: NDArray[np.int32], window: int, counts: NDArray[np.int32], modes: NDArray[np.int32]
) -> None:
    """Fills `modes` (n + 1,) from its second place on. `counts` (C,) holds 0."""
    mode = labels[0]
    for i in range(len(labels)):
        counts[labels[i]] += 1
        if i >= window:
            counts[labels[i - window]] -= 1
            if labels[i - window] == mode != labels[i]:  # The mode lost a member: look again.
                mode = labels[i]
                for j in range(i - 1, i - window, -1):
                    if counts[labels[j]] > counts[mode]:
                        mode = labels[j]
        if counts[labels[i]] >= counts[mode]:
            mode = labels[i]
        modes[i + 1] = mode


@compiled
def _ranked(
    labels: NDArray[np.int32],
    window: int,
    learned: NDArray[np.int64],
    merits: NDArray[np.int64],
    best: NDArray[np.int32],
) -> None:
    """Fills `best` (len(learned), top), which holds NONE. `merits` (C,) holds 0.

    A class's merit is its count in the window times len(labels), plus its latest row. `order` lists
    the window's classes by falling merit, and each step moves two of them.
    """
    order, size, unit, done = np.empty(len(merits), np.int32), 0, len(labels), 0
    for query in range(len(learned)):
        for i in range(done, learned[query]):
            if i >= window:
                label, at = labels[i - window], 0
                merits[label] -= unit
                while order[at] != label:
                    at += 1
                while at + 1 < size and merits[order[at + 1]] > merits[label]:
                    order[at], at = order[at + 1], at + 1
                order[at] = label
                size -= int(merits[label] < unit)
            label, at = labels[i], 0
            while at < size and order[at] != label:
                at += 1
            size += int(at == size)
            merits[label] = (merits[label] // unit + 1) * unit + i
            while at and merits[order[at - 1]] < merits[label]:
                order[at], at = order[at - 1], at - 1
            order[at] = label
        done = learned[query]
        for place in range(min(size, best.shape[1])):
            best[query, place] = order[place]


@dataclass(frozen=True)
class Blind:
    """The mode of the last `window` learned labels, ties to the latest. It sees no feature."""

    window: int = 1

    def grid(self, size: float) -> Grid:
        return {"window": [1, 5, 25, 100]}

    @property
    def state_bytes(self) -> int:
        return 4 * self.window

    def after_each(self, labels: NDArray[np.int32]) -> NDArray[np.int32]:
        modes = np.full(len(labels) + 1, NONE, np.int32)
        _modes(labels, self.window, np.zeros(labels.max() + 1, np.int32), modes)
        return modes

    def ranking(
        self, labels: NDArray[np.int32], counts: NDArray[np.int64], top: int
    ) -> NDArray[np.int32]:
        best = np.full((len(counts), top), NONE, np.int32)
        _ranked(labels, self.window, counts, np.zeros(labels.max() + 1, np.int64), best)
        return best
