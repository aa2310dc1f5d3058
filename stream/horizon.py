"""The one rule for what a head has learned when it predicts a row."""

import numpy as np
from numpy.typing import NDArray


def horizons(start: int, stop: int, batch: int, delay: int) -> NDArray[np.int64]:
    """For each row i in start..stop, the h such that exactly the rows j < h have been learned."""
    rows = np.arange(start, stop, dtype=np.int64)
    return np.maximum(0, (rows // batch * batch if batch > 1 else rows) - delay)
