"""Our join by itself, from a store and with no cache."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from stream import Store
from stream.neighbours.budget import Budget
from stream.neighbours.graph import Wanted
from stream.neighbours.join import Join
from stream.neighbours.passes import graphs_for
from stream.neighbours.settings import Search
from stream.runtime.machine import usable_threads
from stream.runtime.progress import progress
from stream.views import stream_rows

K = 16


def neighbours(
    store: Store,
    rows: int,
    search: Search | None = None,
    threads: int | None = None,
    delay: int = 0,
) -> NDArray[np.int32]:
    """(rows, K), at batch 1."""
    threads = threads or usable_threads()
    with ThreadPoolExecutor(threads) as pool:
        budget = Budget(pool, threads)
        join = Join(stream_rows(store), "cosine", K, search or Search(), None, budget)
        graphs = graphs_for(join, Wanted(rows, 1, (delay,)))
        with progress("Join", join.work(graphs)) as task:
            return np.concatenate([blocks[0].rows for _, blocks in join.blocks(graphs, task)])
