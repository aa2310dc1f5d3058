"""The blind classifier, which shows how much of a_t is due to bursts of one label."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from evaluators.heads.interface import NONE
from stream.runtime.compiler import compiled


@compiled
def _modes(labels: NDArray[np.int32], window: int) -> NDArray[np.int32]:
    modes = np.full(len(labels) + 1, NONE, np.int32)
    counts = np.zeros(labels.max() + 1, np.int64)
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
    return modes


@dataclass(frozen=True)
class Blind:
    """The mode of the last `window` learned labels, ties to the latest. It sees no feature."""

    window: int = 1

    def after_each(self, labels: NDArray[np.int32]) -> NDArray[np.int32]:
        return _modes(labels, self.window)
