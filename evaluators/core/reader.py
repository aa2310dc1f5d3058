"""Rows for learners: after the metric, in order through a shared window, or at random."""

import tempfile
import threading
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO

import numpy as np
from numpy.typing import NDArray

from stream.rows import CHECKPOINT_ROWS, Concatenated, StreamRows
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


class Reader:
    """Reads each chunk once for all learners, unless their delays span more than 256 MB of rows.

    Spare threads read the next chunks meanwhile. Learners on several threads may share it.
    """

    def __init__(self, source: StreamRows, threads: int, *, cosine: bool, retested: bool) -> None:
        """`retested` says that the test rows will be asked for more than once."""
        self._source, self._view, self._cosine = source, source.learned, cosine
        self._keeps_test = retested and not source.options.scale
        self._dim, self._total = source.dim, len(source.learned)
        self._chunks: OrderedDict[int, Future[Rows]] = OrderedDict()  # By their first row.
        self._room = max(4, _WINDOW_BYTES // (4 * self._dim * CHECKPOINT_ROWS))
        self._ahead = min(2 * (threads - 1), self._room // 4)
        self._pool, self._lock = ThreadPoolExecutor(threads), threading.Lock()
        self._latest = -1, np.empty((0, self._dim), np.float32)  # The chunk last asked for.
        self._spool_lock = threading.Lock()
        self._spool: IO[bytes] | None = None
        self._spooled: Rows = np.empty((0, self._dim), np.float32)
        self._test: dict[int, Rows] = {}  # The test rows that are kept, by their first.

    def _after_metric(self, rows: Rows) -> Rows:
        """A fresh copy, of unit length under cosine. A zero row stays zero."""
        out = np.empty(rows.shape, np.float32)
        _multiply(rows, _factors(rows, self._cosine), out)
        return out

    def _read(self, first: int) -> Rows:
        rows = self._view.read(first, min(first + CHECKPOINT_ROWS, self._total))
        return self._after_metric(rows) if self._cosine else rows

    def _chunk(self, first: int) -> Rows:
        if (latest := self._latest)[0] == first:
            return latest[1]
        with self._lock:
            for start in range(first, self._total, CHECKPOINT_ROWS)[: 1 + self._ahead]:
                if start not in self._chunks:
                    self._chunks[start] = self._pool.submit(self._read, start)
                self._chunks.move_to_end(start)
            while len(self._chunks) > self._room:
                self._chunks.popitem(last=False)
            reading = self._chunks[first]
        self._latest = first, reading.result()
        return reading.result()

    def rows(self, start: int, stop: int) -> Rows:
        """A copy that owns its memory, so that nothing else can be reached or changed from it."""
        out, at = np.empty((stop - start, self._dim), np.float32), start
        while at < stop:
            offset = at % CHECKPOINT_ROWS
            piece = self._chunk(at - offset)[offset : offset + stop - at]
            out[at - start : at - start + len(piece)] = piece
            at += len(piece)
        return out

    def at(self, start: int, rows: NDArray[np.int64]) -> Rows:
        """As `rows`, for these ascending ones, which count from `start`."""
        if len(rows) and (last := int(rows[-1])) - (first := int(rows[0])) < len(rows):
            return self.rows(start + first, start + last + 1)
        out = np.empty((len(rows), self._dim), np.float32)
        chunks, offsets = np.divmod(start + rows, CHECKPOINT_ROWS)
        for chunk in dict.fromkeys(chunks.tolist()):
            inside = slice(*chunks.searchsorted([chunk, chunk + 1]))
            out[inside] = self._chunk(chunk * CHECKPOINT_ROWS)[offsets[inside]]
        return out

    def forget_before(self, row: int) -> None:
        for first in [first for first in self._chunks if first + CHECKPOINT_ROWS <= row]:
            del self._chunks[first]

    def take(self, rows: NDArray[np.int64]) -> Rows:
        """Any rows that have been read before."""
        if isinstance(self._view, Concatenated):
            return self._after_metric(self._view.take(rows))
        # A scaled row depends on all before it, so scaled rows are kept in a temporary file.
        with self._spool_lock:
            self._spool = self._spool or tempfile.TemporaryFile()  # noqa: SIM115
            while (written := len(self._spooled)) <= rows.max():
                chunk = self.rows(written, min(written + CHECKPOINT_ROWS, self._total))
                self._spool.seek(0, 2)
                self._spool.write(chunk.data)
                self._spool.flush()
                shape = written + len(chunk), self._dim
                self._spooled = np.asarray(np.memmap(self._spool, np.float32, "r", shape=shape))
        return self._spooled[rows]

    def test(self, learned: int, start: int, stop: int) -> Rows:
        """Test rows, as they are seen after so many rows of the stream. They may be shared."""
        if (rows := self._test.get(start)) is None:
            rows = self._after_metric(self._source.test(learned).read(start, stop))
            if self._keeps_test and 4 * stop * self._dim <= _WINDOW_BYTES:
                self._test[start] = rows
        return rows

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        if self._spool:
            self._spool.close()
