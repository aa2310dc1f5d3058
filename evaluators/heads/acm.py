"""ACM: Prabhu et al. 2023, Online Continual Learning Without the Storage Constraint."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from evaluators.heads.interface import Choice, Grid, Neighbours
from evaluators.heads.votes import ranking, votes
from stream import InputError


@dataclass(frozen=True)
class Acm:
    """kNN, ties to the smallest label, with k chosen online among 1, 2, 4, ... up to `max_k`.

    After every `period` learned rows it takes the k that predicted best on the last `window`.
    """

    max_k: int = 16
    period: int = 1000
    window: int = 1000
    start_k: int = 2

    state_bytes = 0

    def __post_init__(self) -> None:
        if self.start_k & (self.start_k - 1):
            raise InputError(f"acm's start_k must be a power of two, not {self.start_k}.")

    def grid(self, size: float) -> Grid:
        return {"max_k": [16, 4, 32], "period": [1000, 100], "window": [1000, 100]}

    @property
    def k(self) -> int:
        return 1 << (self.max_k.bit_length() - 1)

    @property
    def choice(self) -> Choice:
        first = min(self.start_k, self.k).bit_length() - 1
        return Choice(first, self.period, self.window)

    def vote(self, neighbours: Neighbours) -> NDArray[np.int32]:
        ks = [2**power for power in range(self.k.bit_length())]
        return votes(neighbours, ks, by_distance=False, to_smallest=True)

    def weights_of(self, neighbours: Neighbours, chosen: NDArray[np.int32]) -> NDArray[np.bool_]:
        return np.asarray(np.arange(self.k) < 2 ** chosen[:, None])

    def ranking(
        self, neighbours: Neighbours, chosen: NDArray[np.int32], top: int
    ) -> NDArray[np.int32]:
        ks = 2 ** chosen.astype(np.int64)
        return ranking(neighbours, ks, top, by_distance=False, to_smallest=True)
