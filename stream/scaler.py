"""The running standardiser: row i by the mean and deviation of rows 0..i, and by nothing later."""

import threading
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stream.compiled import compiled
from stream.limits import MAX_MAGNITUDE
from stream.view import View, read_only

CHECKPOINT_ROWS = 4096


@compiled
def _absorb(
    rows: NDArray[np.float32], seen: int, moments: NDArray[np.float64], out: NDArray[np.float32]
) -> None:
    """Welford's update of moments (2, d): mean, and summed squared deviations.

    The last len(out) rows are also standardised, into `out`.
    """
    mean, squares = moments[0], moments[1]
    for r in range(len(rows)):
        row, count = rows[r], seen + r + 1
        for j in range(len(row)):
            step = row[j] - mean[j]
            mean[j] += step / count
            squares[j] += step * (row[j] - mean[j])
        if r >= len(rows) - len(out):
            scaled = out[r - (len(rows) - len(out))]
            for j in range(len(row)):
                deviation = np.sqrt(squares[j] / count)
                scaled[j] = (row[j] - mean[j]) / (deviation if deviation > 0 else 1.0)


class OnlineScaled:
    """Any range reads the same, bit for bit, as in one pass: it resumes from a checkpoint."""

    def __init__(self, raw: View) -> None:
        self._raw = raw
        self._dim = raw.read(0, 1).shape[1]
        self._checkpoints = [np.zeros((2, self._dim))]
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._raw)

    def _resume(self, index: int, stop: int, out: NDArray[np.float32]) -> NDArray[np.float64]:
        """The moments of rows 0..stop, from checkpoint `index`."""
        moments, seen = self._checkpoints[index].copy(), index * CHECKPOINT_ROWS
        _absorb(self._raw.read(seen, stop), seen, moments, out)
        return moments

    def _scale(self, start: int, stop: int) -> tuple[NDArray[np.float32], NDArray[np.float64]]:
        out = np.empty((stop - start, self._dim), np.float32)
        with self._lock:
            while (known := len(self._checkpoints)) <= start // CHECKPOINT_ROWS:
                self._checkpoints.append(self._resume(known - 1, known * CHECKPOINT_ROWS, out[:0]))
        return out, self._resume(start // CHECKPOINT_ROWS, stop, out)

    def read(self, start: int, stop: int) -> NDArray[np.float32]:
        return read_only(self._scale(start, stop)[0])

    def statistics(self, rows: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Mean (d,) and deviation (d,) of the first `rows` rows; a deviation of 0 becomes 1."""
        mean, squares = self._scale(rows - 1, rows)[1]
        return mean, np.where(squares > 0, np.sqrt(squares / rows), 1.0)


@dataclass(frozen=True)
class FinallyScaled:
    """Held-out rows, by the statistics of the stream's first `learned` rows."""

    raw: View
    stream: OnlineScaled
    learned: int

    def __len__(self) -> int:
        return len(self.raw)

    def read(self, start: int, stop: int) -> NDArray[np.float32]:
        mean, deviation = self.stream.statistics(self.learned)
        scaled = (self.raw.read(start, stop) - mean) / deviation
        return read_only(scaled.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE).astype(np.float32))
