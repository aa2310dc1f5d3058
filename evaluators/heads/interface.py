"""What the driver gives a head, and what it takes back. Labels are indices into sorted classes."""

from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

NONE = -1  # No neighbour, or no prediction.


class Neighbours(NamedTuple):
    """Each query's learned neighbours, nearest first. Both arrays are read-only."""

    labels: NDArray[np.int32]  # (n, k)
    distances: NDArray[np.float32]  # (n, k)


class Choice(NamedTuple):
    """How the driver picks among a rule's candidates: see `evaluators.choosing`."""

    candidates: int
    first: int
    period: int
    window: int


@runtime_checkable
class NeighbourRule(Protocol):
    @property
    def k(self) -> int:
        """How many neighbours it needs."""

    @property
    def choice(self) -> Choice | None:
        """None for a rule with one candidate."""

    def vote(self, neighbours: Neighbours) -> NDArray[np.int32]:
        """(n, candidates). Output row r depends on input row r alone."""


@runtime_checkable
class LabelRule(Protocol):
    def after_each(self, labels: NDArray[np.int32]) -> NDArray[np.int32]:
        """(n,) -> (n + 1,): element h is the prediction after learning the first h labels."""
