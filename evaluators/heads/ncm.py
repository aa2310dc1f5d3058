"""Nearest class mean."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from evaluators.heads.interface import Codes, Grid, Rows, Table
from evaluators.heads.prototypes import ClassSums, Doubles, InBlocks, classes_in
from evaluators.heads.screen import Screen, Weights
from stream.runtime.compiler import compiled_loosely


@compiled_loosely
def _normalise(means: Doubles) -> None:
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

    def grid(self, size: float) -> Grid:
        return {"score": ["euclidean", "cosine"]}

    @property
    def state_bytes(self) -> int:
        return self._sums.state_bytes

    def _weights(self, means: Doubles) -> Weights:
        if self.score == "euclidean":
            return Weights(means)
        _normalise(means)
        return Weights(means, np.zeros(len(means)))

    def learn(self, x: Rows, y: Codes) -> None:
        self._sums.add(x, y)
        changed = classes_in(y)
        self._screen.keep(self._weights(self._sums.means(changed)), x, changed)

    def learn_between(
        self, x: Rows, y: Codes, queries: Rows, visible: Codes, scores: Table = None
    ) -> Codes:
        self._sums.add(x, y, versions=(means := np.empty(x.shape)))
        return self._screen.advance(self._weights(means), x, y, queries, visible, scores)

    def predict(self, x: Rows) -> Codes:
        return self._screen.best(x)

    def scores(self, x: Rows) -> Doubles:
        return self._screen.scores(x)
