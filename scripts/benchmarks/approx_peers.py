"""The approximate causal join by other means, each tuned halfway through the stream.

The faiss peers search a block of rows and then add it, with a masked product within the block.
They are trained on rows from the whole stream, which our join may not do.
"""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any

import faiss
import hnswlib
import numpy as np
from threadpoolctl import threadpool_limits

from scripts.benchmarks.join_peers import Neighbours, Rows, best_of, own_block
from scripts.benchmarks.measuring import seconds

BLOCK = 1024
FACTORIES = (
    *("IVF1024,Flat", "IVF4096,Flat"),
    *("RR256,IVF1024,PQ64x4fs,RFlat", "RR256,IVF1024,PQ128x4fs,RFlat"),
    *("RR256,IVF2048,PQ128x4fs,RFlat", "HNSW16", "HNSW32"),
)
_EFFORTS = [round(4 * 1.19**step) for step in range(34)]


@dataclass(frozen=True)
class Setting:
    factory: str
    knobs: str = ""

    def __str__(self) -> str:
        return f"{self.factory} {self.knobs}"


def _trained(x: Rows, factory: str) -> Any:
    index = faiss.index_factory(x.shape[1], factory)
    if lists := faiss.try_extract_index_ivf(index):
        lists.cp.niter, lists.cp.min_points_per_centroid = 6, 1
        index.train(x[:: max(1, len(x) // (24 * lists.nlist))].copy())
    return index


def _turn(index: Any, knobs: Any) -> None:
    faiss.ParameterSpace().set_index_parameters(index, knobs)


def _searched(index: Any, x: Rows, start: int, k: int) -> Neighbours:
    queries = x[start : start + BLOCK]
    squares, rows = index.search(queries, k)
    with threadpool_limits(1, "blas"):
        return best_of([(1 - squares / 2, rows), own_block(queries, start)], k)[1]


def whole_stream(x: Rows, k: int, setting: Setting) -> Neighbours:
    index, found = _trained(x, setting.factory), np.empty((len(x), k), np.int64)
    _turn(index, setting.knobs)
    for start in range(0, len(x), BLOCK):
        found[start : start + BLOCK] = _searched(index, x, start, k)
        index.add(x[start : start + BLOCK])
    return found


def _ladders(factory: str) -> Iterator[list[str]]:
    """Knobs, in order of rising recall."""
    if "HNSW" in factory:
        yield [f"efSearch={2 * effort}" for effort in _EFFORTS]
    elif "RFlat" in factory:
        for factor in (2, 4, 8, 16, 32):
            yield [f"nprobe={effort},k_factor_rf={factor}" for effort in _EFFORTS]
    else:
        yield [f"nprobe={effort}" for effort in _EFFORTS]


def tuned(x: Rows, k: int, factory: str, wanted: float) -> tuple[Setting, float] | None:
    """The quickest knobs that reach the recall halfway, and the whole stream's seconds at that
    pace. Both search and insertion cost about their mean there."""
    middle, started = len(x) // 2, time.perf_counter()
    index = _trained(x, factory)
    training = time.perf_counter() - started
    index.add(x[: middle - 5 * BLOCK])
    # The median, since one block may pay for moving the whole index to a larger array.
    blocks = np.split(x[middle - 5 * BLOCK : middle], 5)
    adding = median(seconds(partial(index.add, block)) for block in blocks)
    queries = x[middle : middle + BLOCK]
    earlier = faiss.knn(queries, x[:middle], k, faiss.METRIC_INNER_PRODUCT)
    exact = best_of([earlier, own_block(queries, middle)], k)[1]
    options = []
    for ladder in _ladders(factory):
        reached = 0.0
        for step, knobs in enumerate(ladder):
            _turn(index, knobs)
            started = time.perf_counter()
            found = _searched(index, x, middle, k)
            taken = time.perf_counter() - started
            before, reached = reached, (found[:, :, None] == exact[:, None]).any(axis=2).mean()
            if reached >= wanted:
                options.append((min(taken, seconds(lambda: _searched(index, x, middle, k))), knobs))
            hopeless = step > 8 and reached - before < 1e-4
            if reached >= wanted or hopeless or (options and taken > 1.5 * min(options)[0]):
                break
    if not options:
        return None
    taken, knobs = min(options)
    return Setting(factory, knobs), training + (taken + adding) * len(x) / BLOCK


def hnswlib_in_stretches(
    x: Rows, k: int, starts: Iterable[int], stretch: int
) -> tuple[float, Neighbours, Neighbours]:
    """ACM's row-by-row loop from each of `starts`; the rows between are added in bulk.

    Returns the whole stream's seconds at that pace, the rows, and their neighbours."""
    index = hnswlib.Index("cosine", x.shape[1])
    index.init_index(len(x), M=25, ef_construction=200)
    timed, found, taken = list[int](), [], 0.0
    for start in starts:
        index.add_items(x[index.element_count : start], np.arange(index.element_count, start))
        started = time.perf_counter()
        for row in range(start, start + stretch):
            found.append(index.knn_query(x[row], k)[0][0])
            index.add_items(x[row : row + 1], [row])
        taken += time.perf_counter() - started
        timed += range(start, start + stretch)
    return taken * len(x) / len(timed), np.array(timed), np.array(found, np.int64)
