"""Nearest class mean."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from evaluators.heads.interface import Codes, Rows
from evaluators.heads.prototypes import InBlocks, Prototypes, offset_rows
from stream.runtime.compiler import compiled_loosely


@compiled_loosely
def _weights(means: NDArray[np.float64], origin: NDArray[np.float64], cosine: bool) -> Rows:
    """(m, d) -> (m, d + 1): weights and a bias, for rows measured from `origin`."""
    dim = len(origin)
    out = np.empty((len(means), dim + 1), np.float32)
    shift, length = origin * (not cosine), np.sqrt((origin**2).sum())
    for j in range(len(means)):
        mean, weights, squared, along = means[j], out[j], 0.0, 0.0
        for i in range(dim):
            squared += (mean[i] - shift[i]) ** 2
            along += mean[i] * origin[i]
        factor = 1 / np.sqrt(squared) if cosine and squared > 0 else 1.0
        for i in range(dim):
            weights[i] = (mean[i] - shift[i]) * factor
        weights[dim] = along * factor - length if cosine else -squared / 2
    return out


@dataclass
class Ncm(InBlocks):
    """The class whose mean is nearest, by Euclidean distance or by cosine."""

    score: Literal["euclidean", "cosine"] = "euclidean"

    def __post_init__(self) -> None:
        self._prototypes, self._origin = Prototypes(np.float32), np.zeros(0)

    def learn_between(self, x: Rows, y: Codes, queries: Rows, visible: Codes) -> Codes:
        if not len(self._origin):
            self._origin = x[0].astype(np.float64)
        means = self._prototypes.add(x, y, average=True)
        versions = _weights(means, self._origin, self.score == "cosine")
        return self._prototypes.advance(versions, y, offset_rows(queries, self._origin), visible)

    def predict(self, x: Rows) -> Codes:
        return self._prototypes.best(offset_rows(x, self._origin))
