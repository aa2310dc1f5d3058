"""Which rows a learner gets in each call of `learn`, and which it can ask for again.

Rows count from the first warm-start row.
"""

from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from evaluators.driver.labels import Labels, Released
from evaluators.driver.storage import Storage
from evaluators.driver.trial import Trial
from stream.horizon import horizon
from stream.store.codes import NONE


@dataclass(frozen=True)
class Schedule:
    warm: int
    rows: int  # Of the stream.
    batch: int
    delay: int
    cost: Fraction

    @classmethod
    def of(cls, trial: Trial, labels: Labels) -> "Schedule":
        cost = Fraction(trial.head.cost).limit_denominator(1000)
        return cls(labels.warm_rows, len(labels.stream), trial.head.batch, trial.delay, cost)

    def horizon(self, row: int) -> int:
        return self.warm + horizon(row, self.batch, self.delay)

    def batch_end(self, start: int) -> int:
        """The end of the batch of labels that is released together, starting at `start`."""
        if start < self.warm:
            return min(start + self.batch, self.warm)
        releasing = ((start - self.warm + self.delay) // self.batch + 1) * self.batch
        return min(self.horizon(releasing), self.warm + self.rows)

    def _number(self, start: int) -> int:
        """Of the stream's batch that starts at `start`. A delay shortens batch 0."""
        return -((self.warm - start) // self.batch)

    def trains_on(self, start: int) -> bool:
        """The batches numbered floor(n * cost), for n = 0, 1, ...; and all warm-start rows."""
        if start < self.warm or self.cost == 1:
            return True
        number = self._number(start)
        return -(-number // self.cost) * self.cost < number + 1

    def trained_rows(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """The rows at these positions among the rows trained on."""
        if self.cost == 1:
            return positions
        second = self.warm + self.batch - self.delay % self.batch  # Where batch 1 starts.
        batches, within = np.divmod(positions - second, self.batch)
        numbers = (batches + 1) * self.cost.numerator // self.cost.denominator
        return np.where(positions < second, positions, second + (numbers - 1) * self.batch + within)


class Buffer:
    """The rows that a replaying learner holds. It keeps their numbers, and the store keeps them."""

    def __init__(
        self, schedule: Schedule, released: Released, storage: Storage, labels: NDArray[np.int32]
    ) -> None:
        self._schedule, self._trained = schedule, None
        if storage.capacity is None and released.rows is None:
            return  # It holds all that it trains on, and the schedule can tell which those are.
        rows = schedule.trained_rows(np.arange(len(labels)))
        rows = rows[rows < len(labels)]
        if released.rows is not None:
            rows = np.intersect1d(rows, released.rows, assume_unique=True)
        slots = storage.slots(labels[rows])
        self._trained, self._slots = rows[slots != NONE], slots[slots != NONE]
        self._held, self._entered = np.zeros(slots.max(initial=0) + 1, np.int64), 0

    def rows_at(self, slots: NDArray[np.int64], learned: int) -> NDArray[np.int64]:
        """The rows in these slots, once the learner has passed `learned` rows."""
        if self._trained is None:
            return self._schedule.trained_rows(slots)
        new = slice(self._entered, int(self._trained.searchsorted(learned)))
        np.maximum.at(self._held, self._slots[new], self._trained[new])  # The latest stays.
        self._entered = new.stop
        return self._held[slots]
