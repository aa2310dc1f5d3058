"""Rows for learners: after the metric, in order through a shared window, or at random."""

import tempfile
from collections import OrderedDict
from collections.abc import Iterator
from typing import IO

import numpy as np
from numpy.typing import NDArray

from stream.rows import CHECKPOINT_ROWS, Concatenated, StreamRows
from stream.runtime.compiler import compiled_loosely

_WINDOW_BYTES = 2**28
_TESTED_AT_ONCE = 2048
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


class Reader:
    """Reads each chunk once for all learners, unless their delays span more than 256 MB of rows."""

    def __init__(self, source: StreamRows, *, cosine: bool) -> None:
        self._source, self._view, self._dim, self._cosine = (
            source,
            source.learned,
            source.dim,
            cosine,
        )
        self._chunks: OrderedDict[int, tuple[Rows, NDArray[np.float64]]] = OrderedDict()
        self._room = max(4, _WINDOW_BYTES // (4 * self._dim * CHECKPOINT_ROWS))
        self._spool: IO[bytes] | None = None
        self._spooled: Rows = np.empty((0, self._dim), np.float32)
        self._test: dict[int, Rows] = {}  # The test rows that are kept for the next test point.

    def _after_metric(self, rows: Rows) -> Rows:
        """A fresh copy, of unit length under cosine. A zero row stays zero."""
        out = np.empty(rows.shape, np.float32)
        _multiply(rows, _factors(rows, self._cosine), out)
        return out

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
            return self._after_metric(self._view.take(rows))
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

    def test(self, learned: int) -> Iterator[tuple[int, Rows]]:
        """Copies of the test rows, in pieces with their starts, as seen after `learned` rows."""
        source, total = self._source, self._source.test_rows
        again = learned < len(self._view) and not source.options.scale
        for start in range(0, total, _TESTED_AT_ONCE):
            stop = min(start + _TESTED_AT_ONCE, total)
            if start in self._test:
                yield start, self._test[start].copy()
                continue
            rows = self._after_metric(source.test(learned - source.warm_rows).read(start, stop))
            if again and 4 * stop * self._dim <= _WINDOW_BYTES:
                self._test[start] = rows.copy()
            yield start, rows

    def close(self) -> None:
        if self._spool:
            self._spool.close()
