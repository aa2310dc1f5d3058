"""Rows for learners: after the metric, in order through a shared window, or at random."""

import tempfile
from collections import OrderedDict
from typing import IO

import numpy as np
from numpy.typing import NDArray

from stream.rows import CHECKPOINT_ROWS, Concatenated, View
from stream.runtime.compiler import compiled_loosely

_WINDOW_BYTES = 2**28
Rows = NDArray[np.float32]


@compiled_loosely
def _factors(rows: Rows, unit: bool) -> NDArray[np.float64]:
    factors = np.ones(len(rows))
    for r in range(len(rows) if unit else 0):
        squared = 0.0
        for i in range(rows.shape[1]):
            squared += np.float64(rows[r, i]) * rows[r, i]
        factors[r] = 1 / np.sqrt(squared) if squared > 0 else 1.0
    return factors


@compiled_loosely
def _multiply(rows: Rows, factors: NDArray[np.float64], out: Rows) -> None:
    for r in range(len(rows)):
        factor = factors[r]
        if factor < 1e30:  # float32 is quicker, but the factor of a tiny row does not fit it.
            for i in range(rows.shape[1]):
                out[r, i] = rows[r, i] * np.float32(factor)
        else:
            for i in range(rows.shape[1]):
                out[r, i] = rows[r, i] * factor


def seen_by_heads(rows: Rows, cosine: bool) -> Rows:
    """A fresh copy, of unit length under cosine. A zero row stays zero."""
    out = np.empty(rows.shape, np.float32)
    _multiply(rows, _factors(rows, cosine), out)
    return out


class Reader:
    """Reads each chunk once for all learners, unless their delays span more than 256 MB of rows."""

    def __init__(self, view: View, dim: int, cosine: bool) -> None:
        self._view, self._dim, self._cosine = view, dim, cosine
        self._chunks: OrderedDict[int, tuple[Rows, NDArray[np.float64]]] = OrderedDict()
        self._room = max(4, _WINDOW_BYTES // (4 * dim * CHECKPOINT_ROWS))
        self._spool: IO[bytes] | None = None
        self._spooled: Rows = np.empty((0, dim), np.float32)

    def _chunk(self, first: int) -> tuple[Rows, NDArray[np.float64]]:
        if first not in self._chunks:
            rows = self._view.read(first, min(first + CHECKPOINT_ROWS, len(self._view)))
            self._chunks[first] = rows, _factors(rows, self._cosine)
            if len(self._chunks) > self._room:
                self._chunks.popitem(last=False)
        self._chunks.move_to_end(first)
        return self._chunks[first]

    def rows(self, start: int, stop: int) -> Rows:
        """A copy that owns its memory, so that nothing else can be reached or changed from it."""
        out, at = np.empty((stop - start, self._dim), np.float32), start
        while at < stop:
            offset = at % CHECKPOINT_ROWS
            rows, factors = self._chunk(at - offset)
            _multiply(rows[offset : offset + stop - at], factors[offset:], out[at - start :])
            at += CHECKPOINT_ROWS - offset
        return out

    def forget_before(self, row: int) -> None:
        for first in [first for first in self._chunks if first + CHECKPOINT_ROWS <= row]:
            del self._chunks[first]

    def take(self, rows: NDArray[np.int64]) -> Rows:
        if isinstance(self._view, Concatenated):
            return seen_by_heads(self._view.take(rows), self._cosine)
        # A scaled row depends on all before it, so scaled rows are kept in a temporary file.
        self._spool = self._spool or tempfile.TemporaryFile()  # noqa: SIM115
        while (written := len(self._spooled)) <= rows.max():
            chunk = self.rows(written, min(written + CHECKPOINT_ROWS, len(self._view)))
            self._spool.seek(0, 2)
            self._spool.write(chunk.data)
            self._spool.flush()
            shape = written + len(chunk), self._dim
            self._spooled = np.asarray(np.memmap(self._spool, np.float32, "r", shape=shape))
        return self._spooled[rows]

    def close(self) -> None:
        if self._spool:
            self._spool.close()
