"""Nearest class mean."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from evaluators.heads.interface import Codes, Rows
from evaluators.heads.prototypes import ClassSums, InBlocks
from evaluators.heads.screen import Screen, Weights
from stream.runtime.compiler import compiled_loosely


@compiled_loosely
def _normalise(means: NDArray[np.float64]) -> None:
    """Give each of (m, d) unit length. A zero stays zero."""
    for j in range(len(means)):
        mean, squared = means[j], 0.0
        for i in range(len(mean)):
            squared += mean[i] * mean[i]
        factor = 1 / np.sqrt(squared) if squared > 0 else 1.0
        for i in range(len(mean)):
            mean[i] *= factor


@dataclass
class Ncm(InBlocks):
    """The class whose mean is nearest, by Euclidean distance or by cosine."""

    score: Literal["euclidean", "cosine"] = "euclidean"

    def __post_init__(self) -> None:
        self._sums, self._screen = ClassSums(), Screen()

    def learn_between(self, x: Rows, y: Codes, queries: Rows, visible: Codes) -> Codes:
        means = self._sums.add(x, y, average=True)
        if self.score == "euclidean":
            return self._screen.advance(Weights(means), x, y, queries, visible)
        _normalise(means)
        return self._screen.advance(Weights(means, np.zeros(len(y))), x, y, queries, visible)

    def predict(self, x: Rows) -> Codes:
        return self._screen.best(x)
