"""The approximate join's lists as faiss's IVF index, which holds the sketches in float32.

Volumes have a fixed length and are filled anew for each search, so memory stays bounded and a
query's shortlist depends only on its cut. On a GPU faiss places the rows itself, since it takes
no list numbers there.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import faiss
import numpy as np
from numpy.typing import NDArray

from stream.neighbours.approx.gap_tile import GapTile
from stream.neighbours.approx.partition import Partition
from stream.neighbours.approx.sketch import Sketches, sketched
from stream.neighbours.budget import Budget
from stream.neighbours.faiss import volumes
from stream.rows import CHECKPOINT_ROWS, View

VOLUME_VALUES = 2**24
_PADDING = 8  # The first of these columns holds what the sketch leaves out.


def _among_the_earliest(rows: NDArray[np.float32], count: int) -> NDArray[np.bool_]:
    """Whether each row has fewer than `count` copies before it."""
    factors = np.random.default_rng(0).integers(2**63, size=rows.shape[1] // 2, dtype=np.uint64)
    hashes = rows.view(np.uint64) @ (2 * factors + 1)
    order, wanted = hashes.argsort(kind="stable"), np.ones(len(rows), bool)
    wanted[order[count:]] = hashes[order[count:]] != hashes[order[:-count]]
    return wanted


class IvfIndex:
    nested = False  # faiss breaks ties by the order of scanning.

    def __init__(self, memory: View, partition: Partition, _: GapTile, place: Budget) -> None:
        self._sketcher = max(partition.estimator.scanned, partition.placer, key=lambda s: s.width)
        self._memory, self._partition, self._place = memory, partition, place
        self._width = self._sketcher.width + _PADDING
        most_probes = partition.probes_at(partition.levels - 1)
        self._on_gpu = volumes.on_gpu(max(partition.longest, most_probes))
        self._quantizer = faiss.IndexFlatL2(self._width)
        self._quantizer.add(self._padded(self._centres()))
        index = faiss.IndexIVFFlat(self._quantizer, self._width, len(partition.centres))
        self._index: Any = faiss.index_cpu_to_gpu(self._gpu(), 0, index) if self._on_gpu else index

    def _gpu(self) -> Any:
        self._resources = faiss.StandardGpuResources()
        return self._resources

    def _centres(self) -> NDArray[np.float32]:
        """In the sketches' columns."""
        centres, basis = self._partition.centres.values, self._partition.placer.basis
        if self._sketcher.basis is None and basis is not None:
            return np.asarray(centres @ (basis / np.linalg.norm(basis, axis=0)).T)
        return centres

    def _padded(self, rows: NDArray[np.float32]) -> NDArray[np.float32]:
        return np.pad(rows, ((0, 0), (0, self._width - rows.shape[1])))

    def _sketched(self, values: NDArray[np.float32]) -> tuple[Sketches, NDArray[np.float32]]:
        """Rows (n, d) -> their sketches, and the columns that place them."""
        sketches, places = sketched(values, [self._sketcher, self._partition.placer])
        return sketches, places.values

    def _learned(self, start: int, stop: int) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        sketches, places = self._sketched(self._memory.read(start, stop))
        rows = self._padded(sketches.values)
        rows[:, -_PADDING] = np.sqrt(2 * sketches.extras)
        return rows, self._partition.centres.assigned(places).astype(np.int64)

    def _asking(
        self, level: int, values: NDArray[np.float32]
    ) -> tuple[NDArray[np.float32], NDArray[np.int32]]:
        sketches, places = self._sketched(values)
        return self._padded(sketches.values), self._partition.probed(places, level)

    def _add(self, volume: list[NDArray[Any]], first: int, last: int) -> None:
        numbers = first + np.flatnonzero(volume[2][first:last])
        rows, lists = volume[0][numbers], volume[1][numbers]
        if self._on_gpu:
            self._index.add_with_ids(rows, numbers)
        else:
            self._index.add_core(len(rows), *map(faiss.swig_ptr, (rows, numbers, lists)))

    def proposals(
        self,
        queries: NDArray[np.float32],
        first: int | None,
        cuts: list[NDArray[np.int64]],
        level: int,
        advance: Callable[[float], None],
    ) -> list[NDArray[np.int32]]:
        pool, length, step = self._place.pool, self._partition.length_at(level), CHECKPOINT_ROWS
        parts = np.split(queries, range(step, len(queries), step))
        asked = pool.map(partial(self._asking, level), parts)
        values, probes = map(np.concatenate, zip(*asked, strict=True))
        self._index.nprobe = probes.shape[1]
        best = [volumes.nothing_found(len(queries), length) for _ in cuts]
        size, end = max(1, VOLUME_VALUES // self._width), int(cuts[-1][-1])

        def search(part: slice) -> volumes.Found:
            lists = probes[part].astype(np.int64)
            unused = np.zeros(lists.shape, np.float32)
            return tuple(self._index.search_preassigned(values[part], length, lists, unused))

        for start in range(0, end, size):
            edges = [*range(start, min(start + size, end), step), min(start + size, end)]
            pieces = pool.map(self._learned, edges, edges[1:])
            volume = list(map(np.concatenate, zip(*pieces, strict=True)))
            add = partial(self._add, [*volume, _among_the_earliest(volume[0], length)])
            with volumes.using(self._place.threads):
                for ends, found in zip(cuts, best, strict=True):
                    self._index.reset()
                    volumes.search_volume(start, start + size, ends, add, search, found)
            advance(float((cuts[-1] - start).clip(0, size).sum() / max(1, cuts[-1].sum())))
        return [rows.astype(np.int32) for _, rows in best]
