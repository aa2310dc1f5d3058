"""Which rows a learner gets in each call of `learn`. Rows count from the first warm-start row."""

from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from stream.horizon import horizon


@dataclass(frozen=True)
class Schedule:
    warm: int
    rows: int  # Of the stream.
    batch: int
    delay: int
    cost: Fraction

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
