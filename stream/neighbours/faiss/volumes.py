"""A causal search with any faiss index: add the rows up to a cut, then search with its queries.

Horizons are kept by adding after searching, since faiss's GPU indexes ignore id selectors.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import faiss
import numpy as np
from numpy.typing import NDArray

MOST_ON_GPU = 2048  # Neighbours, or probed lists.
_QUERIES_AT_ONCE = 8192
Found = tuple[NDArray[np.float32], NDArray[np.int64]]  # Squared distances and rows, nearest first.


def on_gpu(count: int) -> bool:
    return count <= MOST_ON_GPU and faiss.get_num_gpus() > 0


def to_gpus(index: Any) -> Any:
    return faiss.index_cpu_to_all_gpus(index)


@contextmanager
def using(threads: int) -> Iterator[None]:
    before = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(threads)
    try:
        yield
    finally:
        faiss.omp_set_num_threads(before)


def nothing_found(queries: int, length: int) -> Found:
    return np.full((queries, length), np.inf, np.float32), np.full((queries, length), -1)


def search_volume(
    start: int,
    stop: int,
    cuts: NDArray[np.int64],
    add: Callable[[int, int], None],
    search: Callable[[slice], Found],
    best: Found,
) -> None:
    """Merge into `best` what each query finds among rows `start`..`stop` before its cut.

    Cuts never decrease. `add` takes a range of the volume's rows, and `search` one of queries.
    """
    ends, added = cuts.clip(start, stop) - start, 0
    for first, last in pairwise([*np.flatnonzero(np.diff(ends, prepend=0)).tolist(), len(ends)]):
        add(added, int(ends[first]))
        added = int(ends[first])
        for at in range(first, last, _QUERIES_AT_ONCE):
            part = slice(at, min(at + _QUERIES_AT_ONCE, last))
            squares, rows = search(part)
            squares = np.hstack([best[0][part], np.where(rows < 0, np.inf, squares)])
            rows = np.hstack([best[1][part], np.where(rows < 0, -1, rows + start)])
            order = squares.argsort(axis=1, kind="stable")[:, : best[0].shape[1]]
            best[0][part], best[1][part] = (
                np.take_along_axis(a, order, 1) for a in (squares, rows)
            )
