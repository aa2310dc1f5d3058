"""The exact search on faiss's flat index.

faiss proposes a few more rows than k, by float32 squared distances in the queries' frame. With s
the frame's slack, a row at the true square D is given at most D (1 + 4 s) + 6 s |q|^2. Where the
last proposal lies beyond that for the k-th neighbour, no other row can be nearer. The other
queries, which have many ties, and the last rows before each horizon go to our own kernel.

Horizons are kept by adding rows after searching, since faiss's GPU indexes ignore id selectors.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise

import faiss
import numpy as np
from numpy.typing import NDArray

from stream.neighbours.cache import Block
from stream.neighbours.exact.frame import Frame, frame_around, gaps_at, placed
from stream.neighbours.exact.join import CpuExact, ExactJoin, spans
from stream.neighbours.exact.operands import weights_of
from stream.neighbours.exact.rerank import rescored
from stream.neighbours.exact.search import Known
from stream.rows import read_only

STEP = 1024  # faiss searches up to a multiple of this.
_VOLUME_VALUES, _QUERIES_AT_ONCE = 2**23, 8192
_MOST_ON_GPU = 2048  # Neighbours.
_LONGEST_QUERY = 1e20  # Squared. The frame misplaces rows that are far longer still.


def on_gpu(neighbours: int = 1) -> bool:
    return neighbours <= _MOST_ON_GPU and faiss.get_num_gpus() > 0


@contextmanager
def _using(threads: int) -> Iterator[None]:
    """faiss multiplies matrices only for large blocks of queries, unless it is told to."""
    before = faiss.omp_get_max_threads(), faiss.cvar.distance_compute_blas_threshold
    faiss.omp_set_num_threads(threads)
    faiss.cvar.distance_compute_blas_threshold = 32
    try:
        yield
    finally:
        faiss.omp_set_num_threads(before[0])
        faiss.cvar.distance_compute_blas_threshold = before[1]


class FlatExact:
    def __init__(self, cpu: CpuExact) -> None:
        self._cpu = cpu
        self.kernel_name = "faiss-flat-gpu" if on_gpu() else "faiss-flat"

    def _placed(self, values: NDArray[np.float32], frame: Frame) -> tuple[NDArray[np.float32], ...]:
        return placed(values, weights_of(values, self._cpu.cosine), frame)

    def _proposals(
        self,
        queries: NDArray[np.float32],
        cuts: NDArray[np.int64],
        length: int,
        frame: Frame,
        advance: Callable[[int], None],
    ) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        """The squares and rows (n, length) that each query finds before its cut, nearest first."""
        squares = np.full((len(queries), length), np.inf, np.float32)
        rows = np.full(squares.shape, -1)
        index: faiss.Index = faiss.IndexFlatL2(queries.shape[1])
        index = faiss.index_cpu_to_all_gpus(index) if on_gpu(length) else index
        size = max(1, _VOLUME_VALUES // queries.shape[1] // STEP) * STEP

        def merge(part: slice, start: int) -> None:
            more, found = index.search(queries[part], length)
            both = np.hstack([squares[part], np.where(found < 0, np.inf, more)])
            found = np.hstack([rows[part], np.where(found < 0, -1, found + start)])
            order = both.argsort(axis=1, kind="stable")[:, :length]
            squares[part], rows[part] = (np.take_along_axis(a, order, 1) for a in (both, found))

        for start in range(0, int(cuts[-1]), size):
            index.reset()
            ends = cuts.clip(start, start + size)
            for first, last in pairwise([*np.flatnonzero(np.diff(ends, prepend=start)), len(ends)]):
                values = self._cpu.memory.read(start + index.ntotal, int(ends[first]))
                index.add(self._placed(values, frame)[0])
                for span in spans(first, last, _QUERIES_AT_ONCE):
                    merge(slice(*span), start)
            advance(int((ends - start).sum()))
        return squares, rows

    def __call__(
        self,
        values: NDArray[np.float32],
        horizons: NDArray[np.int64],
        k: int,
        advance: Callable[[int], None] = lambda _: None,
    ) -> Block:
        """See `Exact`. Here the horizons must never decrease."""
        cpu, cuts = self._cpu, horizons // STEP * STEP
        sample = read_only(values[:: max(1, len(values) // 512)].copy())
        frame = frame_around(sample, weights_of(sample, cpu.cosine), cpu.cosine)
        queries, halves = self._placed(values, frame)
        with _using(cpu.place.threads):
            squares, rows = self._proposals(queries, cuts, k + k // 8 + 8, frame, advance)
        proposals = rows.astype(np.int32)[:, None]
        (far,) = rescored(cpu.memory, values, proposals, k, cpu.cosine, cpu.place.pool)
        block = ExactJoin(cpu, k).completed(values, horizons, Known(cuts, far), STEP)
        usable = (halves >= 0) & (halves < _LONGEST_QUERY)
        limit = 2 * gaps_at(block.distances[:, -1], frame) * (1 + 4 * frame.slack)
        limit += 12 * frame.slack * np.where(usable, halves, 0)
        every_row = cuts <= (rows >= 0).sum(axis=1)
        sure = every_row | usable & (rows[:, -1] >= 0) & (squares[:, -1] > limit)
        if len(unsure := np.flatnonzero(~sure)):
            again = cpu(read_only(values[unsure]), horizons[unsure], k)
            block.rows[unsure], block.distances[unsure] = again
        advance(int((horizons - cuts).sum()))
        return block
