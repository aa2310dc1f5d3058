"""The one rule for what a head has learned when it predicts a row, and for what it still holds."""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

Row = TypeVar("Row", int, NDArray[np.int64])


def horizon(row: Row, batch: int, delay: int) -> Row:
    """The h such that exactly the rows j < h have been learned when `row` is predicted."""
    released = (row // batch * batch if batch > 1 else row) - delay
    return released * (released > 0)


def horizons(start: int, stop: int, batch: int, delay: int) -> NDArray[np.int64]:
    return horizon(np.arange(start, stop, dtype=np.int64), batch, delay)


@dataclass(frozen=True, eq=False)
class Lifetimes:
    """At horizon h, learned row j is in memory if j < h < ends[j].

    A row that is never held has the end 0. Any other leaves only as a later row arrives.
    """

    ends: NDArray[np.int32]
    most: int  # Rows held at once.
    name: str  # As part of a cached graph's name.
