"""The approximate causal join by other means, each tuned halfway through the stream.

faiss and rabitqlib search a block of rows and then add it, with a masked product within the block.
They are trained on rows from the whole stream, which our join may not do. LoRANN and ScaNN are
built once, on the first half. They pay twice that, as if each row were indexed once and for free at
any time, so their times are lower bounds.
"""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from scripts.benchmarks.join_peers import Neighbours, Rows, best_of, own_block
from scripts.benchmarks.measuring import seconds
from stream.runtime.machine import usable_threads

BLOCK = 1024
_EFFORTS = [round(4 * 1.19**step) for step in range(34)]
_PLACES = 4  # Blocks on which a setting is tried.
PEERS = {  # The indexes of each library that are worth trying.
    "faiss": [f"RR256,IVF{lists},PQ128x4fs,RFlat" for lists in (1024, 2048)] + ["HNSW16"],
    "rabitqlib": ["1024,4", "2048,5", "1024,32"],  # Lists, and bits a column.
    "lorann": ["1024,128,32", "2048,192,32"],  # Lists, leading columns, and rank.
    "scann": ["1024,2,0", "2048,2,1.5"],  # Lists, columns a code, and SOAR's lambda.
}


class Delayed(NamedTuple):
    """Query i sees the rows before i."""

    queries: Rows
    rows: Rows

    @classmethod
    def of(cls, x: Rows, delay: int) -> "Delayed":
        return cls(x[delay:], x[: len(x) - delay])


@dataclass(frozen=True)
class Peer:
    """An index of the rows so far."""

    # Queries, k, an effort and a multiple of k to rescore -> similarities and rows, (n, k) each.
    search: Callable[[Rows, int, int, int], tuple[Rows, Neighbours]]
    add: Callable[[Rows], object] | None
    multiples: tuple[int, ...] = (2, 4, 8, 16, 32)


def _faiss(x: Rows, settings: str) -> Peer:
    faiss = import_module("faiss")
    index = faiss.index_factory(x.shape[1], settings)
    if lists := faiss.try_extract_index_ivf(index):
        lists.cp.niter, lists.cp.min_points_per_centroid = 6, 1
        index.train(x[:: max(1, len(x) // (24 * lists.nlist))].copy())
    refines = "RFlat" in settings

    def search(queries: Rows, k: int, effort: int, multiple: int) -> tuple[Rows, Neighbours]:
        knobs = f"nprobe={effort}" if lists else f"efSearch={2 * effort}"
        knobs += f",k_factor_rf={multiple}" if refines else ""
        faiss.ParameterSpace().set_index_parameters(index, knobs)
        squares, rows = index.search(queries, k)
        return 1 - squares / 2, rows

    return Peer(search, index.add) if refines else Peer(search, index.add, (1,))


def _rabitqlib(x: Rows, settings: str) -> Peer:
    lists, bits = map(int, settings.split(","))
    index = import_module("rabitqlib").IvfIndex(x.shape[1], lists, nbits=bits, seed=0)
    index.train(x[:: max(1, len(x) // (24 * lists))].copy())

    def search(queries: Rows, k: int, effort: int, multiple: int) -> tuple[Rows, Neighbours]:
        if not len(index):
            return np.full((len(queries), k), -np.inf, np.float32), np.full((len(queries), k), -1)
        rows, squares = index.search(queries, k * multiple, effort, num_threads=0)
        if bits == 32:  # It has rescored them itself.
            return 1 - squares / 2, rows
        return np.where(rows < 0, -np.inf, (x[rows] @ queries[:, :, None])[..., 0]), rows

    return Peer(search, partial(index.add, fast_quantization=True), (1,) if bits == 32 else (2,))


def _lorann(x: Rows, settings: str) -> Peer:
    lists, columns, rank = map(int, settings.split(","))
    index = import_module("lorann").LorannIndex(x, lists, columns, rank=rank, train_size=2)
    index.build()

    def search(queries: Rows, k: int, effort: int, multiple: int) -> tuple[Rows, Neighbours]:
        rows, apart = index.search(queries, k, effort, k * multiple, return_distances=True)
        return -apart, rows

    return Peer(search, None)


def _scann(x: Rows, settings: str) -> Peer:
    lists, columns, spill = map(float, settings.split(","))
    builder = import_module("scann").scann_ops_pybind.builder(x, 16, "dot_product")
    options = {"training_iterations": 6, "spherical": True, "soar_lambda": spill or None}
    builder = builder.tree(int(lists), 1, 24 * int(lists), quantize_centroids=True, **options)
    index = builder.score_ah(int(columns), 0.2, 25_000).reorder(32).build()
    index.set_num_threads(usable_threads())

    def search(queries: Rows, k: int, effort: int, multiple: int) -> tuple[Rows, Neighbours]:
        rows, similarities = index.search_batched_parallel(queries, k, k * multiple, effort)
        return similarities, rows.astype(np.int64)

    return Peer(search, None)


_GROWING = {"faiss": _faiss, "rabitqlib": _rabitqlib}
_BUILT_ONCE = {"lorann": _lorann, "scann": _scann}


class Setting(NamedTuple):
    library: str
    settings: str
    effort: int
    multiple: int

    def __str__(self) -> str:
        return f"{self.library} {self.settings}, effort {self.effort}, rescoring {self.multiple} k"

    @property
    def grows(self) -> bool:
        return self.library in _GROWING


def _searched(peer: Peer, stream: Delayed, start: int, k: int, *knobs: int) -> Neighbours:
    queries, rows = (side[start : start + BLOCK] for side in stream)
    earlier = peer.search(queries, k, *knobs)
    with threadpool_limits(1, "blas"):
        return best_of([earlier, own_block(queries, start, rows)], k)[1]


def whole_stream(stream: Delayed, k: int, setting: Setting) -> Neighbours:
    peer = _GROWING[setting.library](stream.rows, setting.settings)
    assert peer.add
    found = np.empty((len(stream.rows), k), np.int64)
    for start in range(0, len(found), BLOCK):
        knobs = setting.effort, setting.multiple
        found[start : start + BLOCK] = _searched(peer, stream, start, k, *knobs)
        peer.add(stream.rows[start : start + BLOCK])
    return found


def _halfway(x: Rows, library: str, settings: str) -> tuple[Peer, float]:
    """The index of the first half, and the seconds that indexing all rows would take."""
    middle, started = len(x) // 2, time.perf_counter()
    if library in _BUILT_ONCE:
        return _BUILT_ONCE[library](x[:middle], settings), 2 * (time.perf_counter() - started)
    peer = _GROWING[library](x, settings)
    training = time.perf_counter() - started
    assert peer.add
    peer.add(x[: middle - 5 * BLOCK])
    # The median, since one block may pay for moving the whole index to a larger array.
    blocks = np.split(x[middle - 5 * BLOCK : middle], 5)
    adding = float(np.median([seconds(partial(peer.add, block)) for block in blocks]))
    return peer, training + adding * len(x) / BLOCK


def tuned(
    stream: Delayed, k: int, library: str, settings: str, wanted: float
) -> tuple[Setting, float] | None:
    """The quickest knobs that reach the recall halfway, and the whole stream's seconds at that
    pace. Both search and insertion cost about their mean there."""
    middle = len(stream.rows) // 2
    peer, indexing = _halfway(stream.rows, library, settings)
    # Rows come in albums, so one block alone says little. Each stands in for the next to come.
    blocks = [Delayed(*(side[at * BLOCK :] for side in stream)) for at in range(_PLACES)]
    exact, faiss = [], import_module("faiss")
    for block in blocks:
        queries, rows = (side[middle : middle + BLOCK] for side in block)
        earlier = faiss.knn(queries, stream.rows[:middle], k, faiss.METRIC_INNER_PRODUCT)
        exact.append(best_of([earlier, own_block(queries, middle, rows)], k)[1])

    def tried(*knobs: int) -> tuple[float, float]:
        started = time.perf_counter()
        found = np.array([_searched(peer, block, middle, k, *knobs) for block in blocks])
        taken = (time.perf_counter() - started) / _PLACES
        return taken, (found[..., None] == np.array(exact)[:, :, None]).any(axis=-1).mean()

    options = []
    for multiple in peer.multiples:
        low, high = 0, len(_EFFORTS) - 1
        while low < high:  # The least effort that is enough.
            step = (low + high) // 2
            taken, reached = tried(_EFFORTS[step], multiple)
            if reached >= wanted:
                options.append((taken, _EFFORTS[step], multiple))
            if reached >= wanted or (options and taken > 1.5 * min(options)[0]):
                high = step
            else:
                low = step + 1
    if not options:
        return None
    taken, *knobs = min(options)
    taken = min(taken, tried(*knobs)[0])
    return Setting(library, settings, *knobs), indexing + taken * len(stream.rows) / BLOCK


def hnswlib_in_stretches(
    stream: Delayed, k: int, starts: Iterable[int], stretch: int
) -> tuple[float, Neighbours, Neighbours]:
    """ACM's row-by-row loop from each of `starts`; the rows between are added in bulk.

    Returns the whole stream's seconds at that pace, the rows, and their neighbours."""
    queries, x = stream
    index: Any = import_module("hnswlib").Index("cosine", x.shape[1])
    index.init_index(len(x), M=25, ef_construction=200)
    timed, found, taken = list[int](), [], 0.0
    for start in starts:
        index.add_items(x[index.element_count : start], np.arange(index.element_count, start))
        started = time.perf_counter()
        for row in range(start, start + stretch):
            found.append(index.knn_query(queries[row], k)[0][0])
            index.add_items(x[row : row + 1], [row])
        taken += time.perf_counter() - started
        timed += range(start, start + stretch)
    return taken * len(x) / len(timed), np.array(timed), np.array(found, np.int64)
