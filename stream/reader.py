"""Rows for learners: after the metric, in order through a shared window, or at random."""

import tempfile
from collections import OrderedDict
from typing import IO

import numpy as np
from numpy.typing import NDArray

from stream.compiled import compiled_loosely
from stream.scaler import CHECKPOINT_ROWS
from stream.view import Concatenated, View

_WINDOW_BYTES = 2**28
Rows = NDArray[np.float32]


@compiled_loosely
def _copy_rows(rows: Rows, unit: bool, out: Rows) -> None:
    for r in range(len(rows)):
        row, copy, squared = rows[r], out[r], 0.0
        for i in range(len(row) if unit else 0):
            squared += np.float64(row[i]) * row[i]
        factor = 1 / np.sqrt(squared) if squared > 0 else 1.0
        for i in range(len(row)):
            copy[i] = row[i] * factor


def seen_by_heads(rows: Rows, cosine: bool) -> Rows:
    """A fresh copy, of unit length under cosine. A zero row stays zero."""
    out = np.empty(rows.shape, np.float32)
    _copy_rows(rows, cosine, out)
    return out


class Reader:
    """Reads each chunk once for all learners, unless their delays span more than 256 MB of rows."""

    def __init__(self, view: View, dim: int, cosine: bool) -> None:
        self._view, self._dim, self._cosine = view, dim, cosine
        self._chunks: OrderedDict[int, Rows] = OrderedDict()
        self._room = max(4, _WINDOW_BYTES // (4 * dim * CHECKPOINT_ROWS))
        self._spool: IO[bytes] | None = None
        self._spooled: Rows = np.empty((0, dim), np.float32)

    def _read(self, first: int) -> Rows:
        return self._view.read(first, min(first + CHECKPOINT_ROWS, len(self._view)))

    def _chunk(self, first: int) -> Rows:
        if first not in self._chunks:
            self._chunks[first] = seen_by_heads(self._read(first), self._cosine)
            if len(self._chunks) > self._room:
                self._chunks.popitem(last=False)
        self._chunks.move_to_end(first)
        return self._chunks[first]

    def rows(self, start: int, stop: int) -> Rows:
        """A copy that owns its memory, so that nothing else can be reached or changed from it."""
        out, at = np.empty((stop - start, self._dim), np.float32), start
        while at < stop:
            offset = at % CHECKPOINT_ROWS
            piece = self._chunk(at - offset)[offset : offset + stop - at]
            out[at - start : at - start + len(piece)] = piece
            at += len(piece)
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
            chunk = self._chunks.get(written)
            chunk = seen_by_heads(self._read(written), self._cosine) if chunk is None else chunk
            self._spool.seek(0, 2)
            self._spool.write(chunk.data)
            self._spool.flush()
            shape = written + len(chunk), self._dim
            self._spooled = np.asarray(np.memmap(self._spool, np.float32, "r", shape=shape))
        return self._spooled[rows]

    def close(self) -> None:
        if self._spool:
            self._spool.close()
