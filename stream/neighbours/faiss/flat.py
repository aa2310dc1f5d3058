"""The exact search on faiss's flat index.

faiss proposes a few more rows than k, by float32 squared distances in the queries' frame. With s
the frame's slack, a row at the true square D is given at most D (1 + 4 s) + 6 s |q|^2. Where the
last proposal lies beyond that for the k-th neighbour, no other row can be nearer. The other
queries, which have many ties, and the last rows before each horizon go to our own kernel.
"""

from collections.abc import Callable
from functools import partial

import faiss
import numpy as np
from numpy.typing import NDArray

from stream.neighbours.cache import Block
from stream.neighbours.exact.frame import Frame, frame_around, gaps_at, placed
from stream.neighbours.exact.join import CpuExact, ExactJoin
from stream.neighbours.exact.operands import weights_of
from stream.neighbours.exact.rerank import rescored
from stream.neighbours.exact.search import Known
from stream.neighbours.faiss import volumes
from stream.rows import read_only

STEP = 1024  # faiss searches up to a multiple of this.
_VOLUME_VALUES = 2**23
_LONGEST_QUERY = 1e20  # Squared. The frame misplaces rows that are far longer still.


class FlatExact:
    def __init__(self, cpu: CpuExact) -> None:
        self._cpu = cpu
        self.kernel_name = "faiss-flat-gpu" if volumes.on_gpu(1) else "faiss-flat"

    def _placed(self, values: NDArray[np.float32], frame: Frame) -> tuple[NDArray[np.float32], ...]:
        return placed(values, weights_of(values, self._cpu.cosine), frame)

    def _proposals(
        self,
        queries: NDArray[np.float32],
        cuts: NDArray[np.int64],
        length: int,
        frame: Frame,
        advance: Callable[[int], None],
    ) -> volumes.Found:
        best, end = volumes.nothing_found(len(queries), length), int(cuts[-1])
        index = faiss.IndexFlatL2(queries.shape[1])
        index = volumes.to_gpus(index) if volumes.on_gpu(length) else index
        size = max(1, _VOLUME_VALUES // queries.shape[1] // STEP) * STEP

        def add(start: int, first: int, last: int) -> None:
            index.add(self._placed(self._cpu.memory.read(start + first, start + last), frame)[0])

        def search(part: slice) -> volumes.Found:
            squares, rows = index.search(queries[part], length)
            return squares, rows

        for start in range(0, end, size):
            index.reset()
            volumes.search_volume(start, start + size, cuts, partial(add, start), search, best)
            advance(int((cuts - start).clip(0, size).sum()))
        return best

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
        # faiss multiplies matrices only for large enough blocks of queries, unless told to.
        usual, faiss.cvar.distance_compute_blas_threshold = (
            faiss.cvar.distance_compute_blas_threshold,
            32,
        )
        try:
            with volumes.using(cpu.place.threads):
                squares, rows = self._proposals(queries, cuts, k + k // 8 + 8, frame, advance)
        finally:
            faiss.cvar.distance_compute_blas_threshold = usual
        proposals = [rows.astype(np.int32)]
        (far,) = rescored(cpu.memory, values, proposals, [cuts], k, cpu.cosine, cpu.place.pool)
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
