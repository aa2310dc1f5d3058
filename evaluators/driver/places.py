"""Which rows of the stream are predicted: all of them, or those of --sample."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from evaluators.driver.labels import Count
from evaluators.protocol import Protocol

Int64s = NDArray[np.int64]


def drawn_places(start: int, stop: int, count: int, seed: int = 0) -> Int64s:
    """One random row from each of `count` stretches of equal length, or all if they are fewer.

    Where lengths must differ by one, the longer stretches are drawn too. A fixed pattern of them
    could keep step with a stream's bursts.
    """
    rng, count = np.random.default_rng([seed, 4]), min(count, stop - start)
    length, longer = divmod(stop - start, count)
    lengths = length + (rng.permutation(count) < longer)
    return np.asarray(start + lengths.cumsum() - lengths + rng.integers(lengths))


@dataclass(frozen=True, eq=False)
class Places:
    """The predicted rows, by their places in replay order. Each has one online prediction."""

    rows: int  # Of the stream.
    sample: Int64s | None = None  # Ascending.

    @classmethod
    def of(cls, protocol: Protocol) -> "Places":
        if protocol.sample is None:
            return cls(protocol.rows)
        return cls(protocol.rows, drawn_places(protocol.unscored, protocol.rows, protocol.sample))

    def __len__(self) -> int:
        return self.rows if self.sample is None else len(self.sample)

    def before(self, row: Count) -> Count:
        """How many of them come before a row, or before each of several."""
        return row if self.sample is None else self.sample.searchsorted(row)  # type: ignore[return-value]

    def span(self, start: int, stop: int) -> slice:
        """Where the predictions of the stream's rows start..stop lie among all."""
        return slice(self.before(start), self.before(stop))

    def at(self, span: slice) -> Int64s:
        """The rows of these predictions."""
        return np.arange(span.start, span.stop) if self.sample is None else self.sample[span]

    def among(self, rows: Int64s) -> tuple[slice | Int64s, slice]:
        """Which of `rows` are predicted, and their span. `rows` ascend, and skip no such row."""
        span = self.span(int(rows[0]), int(rows[-1]) + 1)
        return slice(None) if self.sample is None else rows.searchsorted(self.sample[span]), span
