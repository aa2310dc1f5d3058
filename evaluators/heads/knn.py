"""k nearest neighbours."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from evaluators.heads.interface import Grid, Neighbours
from evaluators.heads.votes import distance_weights, ranking, votes


@dataclass(frozen=True)
class Knn:
    """The majority of the k nearest learned rows.

    A tie goes to the tied class with the nearest member, or to the smallest label.
    """

    k: int = 1
    weights: Literal["uniform", "distance"] = "uniform"
    ties: Literal["nearest", "smallest"] = "nearest"

    state_bytes = 0

    def grid(self, size: float) -> Grid:
        return {"k": [1, 3, 5, 10, 16, 32], "weights": ["uniform", "distance"]}

    def weights_of(self, neighbours: Neighbours, chosen: NDArray[np.int32]) -> NDArray[np.float64]:
        distances = neighbours.distances[:, : self.k]
        return (
            distance_weights(distances) if self.weights == "distance" else np.ones(distances.shape)
        )

    def vote(self, neighbours: Neighbours) -> NDArray[np.int32]:
        by_distance, to_smallest = self.weights == "distance", self.ties == "smallest"
        return votes(neighbours, [self.k], by_distance=by_distance, to_smallest=to_smallest)

    def ranking(
        self, neighbours: Neighbours, chosen: NDArray[np.int32], top: int
    ) -> NDArray[np.int32]:
        by_distance, to_smallest = self.weights == "distance", self.ties == "smallest"
        ks = np.full(len(chosen), self.k)
        return ranking(neighbours, ks, top, by_distance=by_distance, to_smallest=to_smallest)
