"""The one rule for what a head has learned when it predicts a row."""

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
