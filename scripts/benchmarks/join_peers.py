"""The causal join by other means. Each takes unit rows (n, d) and returns neighbours (n, k)."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import faiss
import hnswlib
import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from scripts.benchmarks.measuring import seconds
from stream.runtime.machine import usable_threads

Rows = NDArray[np.float32]
Neighbours = NDArray[np.int64]


def bare_product_seconds(x: Rows) -> float:
    """n^2 d flops at the best rate that numpy reaches, over tile shapes and repeats."""
    rates = []
    for rows, columns in ((1024, 1024), (2048, 2048), (4096, 4096), (1024, 16384), (8192, 2048)):
        left, right = x[:rows].copy(), x[:columns].T.copy()
        out = np.empty((len(left), right.shape[1]), np.float32)
        best = min(seconds(partial(np.matmul, left, right, out=out)) for _ in range(7))
        rates.append(2 * out.size / best)
    return float(len(x) ** 2 / max(rates))


def hnswlib_row_by_row(x: Rows, k: int) -> Neighbours:
    """As ACM runs: M 25, ef_construction 200, a search and an insertion for each row."""
    index = hnswlib.Index("cosine", x.shape[1])
    index.init_index(len(x), M=25, ef_construction=200)
    found = np.full((len(x), k), -1)
    for row in range(len(x)):
        if row >= 4 * k:
            found[row] = index.knn_query(x[row], k)[0]
        index.add_items(x[row : row + 1], [row])
    return found


def own_block(queries: Rows, start: int, rows: Rows | None = None) -> tuple[Rows, Neighbours]:
    """Query r sees the first r `rows`, which are the queries themselves unless they are given."""
    scores = queries @ (queries if rows is None else rows).T
    scores[np.triu_indices(len(queries))] = -np.inf
    return scores, np.broadcast_to(start + np.arange(len(queries)), scores.shape)


def best_of(parts: list[tuple[Rows, Neighbours]], k: int) -> tuple[Rows, Neighbours]:
    scores, rows = parts[0] if len(parts) == 1 else map(np.hstack, zip(*parts, strict=True))
    top = np.argpartition(scores, -min(k, scores.shape[1]), axis=1)[:, -k:]
    return np.take_along_axis(scores, top, 1), np.take_along_axis(rows, top, 1)


def faiss_flat(x: Rows, k: int, block: int, starts: Iterable[int]) -> Neighbours:
    """Flat search of the rows before each block, merged with a masked product within it."""
    faiss.cvar.distance_compute_blas_threshold = 1
    found = np.full((len(x), k), -1)
    for start in starts:
        queries = x[start : start + block]
        parts = [faiss.knn(queries, x[:start], k, faiss.METRIC_INNER_PRODUCT)] if start else []
        with threadpool_limits(1, "blas"):  # numpy's idle threads would spin against faiss's.
            found[start : start + block] = best_of([*parts, own_block(queries, start)], k)[1]
    return found


def matmul_top_k(x: Rows, k: int, block: int, starts: Iterable[int]) -> Neighbours:
    """Tiled products and argpartition, a block of queries to a thread."""
    found, tile = np.full((len(x), k), -1), 2**22 // block

    def search(start: int) -> None:
        queries = x[start : start + block]
        parts = [own_block(queries, start)]
        for first in range(0, start, tile):
            scores = queries @ x[first : min(first + tile, start)].T
            rows = np.broadcast_to(first + np.arange(scores.shape[1]), scores.shape)
            parts.append(best_of([(scores, rows)], k))
        found[start : start + block] = best_of(parts, k)[1]

    with threadpool_limits(1, "blas"), ThreadPoolExecutor(usable_threads()) as pool:
        list(pool.map(search, starts))
    return found


def tuned_exact_peer(x: Rows, k: int) -> tuple[str, Callable[[], Neighbours]]:
    """The peer and block size that search 4,096 rows from mid-stream soonest."""
    middle = len(x) // 2
    trials = {
        (peer, block): min(
            seconds(partial(peer, x, k, block, range(middle, min(middle + 4096, len(x)), block)))
            for _ in range(2)
        )
        for peer in (faiss_flat, matmul_top_k)
        for block in (256, 512, 1024, 2048)
    }
    peer, block = min(trials, key=trials.__getitem__)
    name = f"{peer.__name__.replace('_', ' ')}, blocks of {block}"
    return name, partial(peer, x, k, block, range(0, len(x), block))
