"""Neighbour graphs of the stream and of the test split, a block at a time, through the cache.

Nothing here or below it can reach a label.
"""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from stream.horizon import horizons
from stream.inputs import Inputs
from stream.neighbours.cache import FORMAT, Block, GraphCache
from stream.neighbours.digests import Digests, digest_of
from stream.neighbours.exact import ExactSearch, Tiling
from stream.neighbours.kernels import choose_kernel
from stream.progress import Task
from stream.view import View

BLOCK_ROWS = 65_536
_VALUES_PER_PASS = 2**25  # Wide rows take several passes to a block, to bound memory.


@dataclass(frozen=True)
class Graph:
    """Queries 0..rows, which are rows `first`.. of the view, and the keys of their blocks.

    A block has a second key when the graph stops short of the split's end: that of the whole block.
    """

    queries: Callable[[], View]
    first: int
    rows: int
    horizons: Callable[[int, int], NDArray[np.int64]]
    keys: list[tuple[str, ...]]

    def spans(self) -> Iterator[tuple[int, int, tuple[str, ...]]]:
        for index, start in enumerate(range(0, self.rows, BLOCK_ROWS)):
            yield start, min(start + BLOCK_ROWS, self.rows), self.keys[index] if self.keys else ()


class Join:
    """The k nearest learned rows of each query. Rows are numbered as in `Inputs`."""

    def __init__(
        self,
        inputs: Inputs,
        metric: str,
        k: int,
        cache: GraphCache | None,
        threads: int,
        pool: Executor,
        digests: Digests,
    ) -> None:
        self._inputs, self._metric, self._k, self._cache = inputs, metric, k, cache
        self._threads, self._pool = threads, pool
        self._digests = digests
        self.kernel_name, self._kernel = choose_kernel()
        self.computed_blocks = 0
        self.seconds = 0.0

    @contextmanager
    def _timed(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - started

    def _chain(self, split: str, rows: int | None = None) -> list[str]:
        if self._cache is None:
            return []
        segment = self._inputs.segment(split)
        with self._timed():
            return self._digests.chain(segment, min(rows or len(segment), len(segment)), BLOCK_ROWS)

    @cached_property
    def _settings(self) -> tuple[object, ...]:
        warm = self._chain("pretrain")[-1:] if self._inputs.warm_start else []
        return FORMAT, "exact", self._metric, self._inputs.scale, warm

    def of_stream(self, rows: int, batch: int, delay: int) -> Graph:
        warm = self._inputs.warm_rows
        chains = (
            self._chain("train", rows),
            self._chain("train", -(-rows // BLOCK_ROWS) * BLOCK_ROWS),
        )
        keys = [
            tuple(
                digest_of(self._settings, "train", batch, delay, link)
                for link in dict.fromkeys(links)
            )
            for links in zip(*chains, strict=True)
        ]

        def limits(start: int, stop: int) -> NDArray[np.int64]:
            return warm + horizons(start, stop, batch, delay)

        return Graph(lambda: self._inputs.learned, warm, rows, limits, keys)

    def of_test(self, rows: int) -> Graph:
        """Test rows against everything learned by the end of `rows` rows of the stream."""
        learned, stream = self._inputs.warm_rows + rows, self._chain("train", rows)[-1:]
        keys: list[tuple[str, ...]] = [
            (digest_of(self._settings, "test", stream, link),) for link in self._chain("test")
        ]

        def limits(start: int, stop: int) -> NDArray[np.int64]:
            return np.full(stop - start, learned)

        return Graph(
            lambda: self._inputs.test(rows), 0, len(self._inputs.store["test"]), limits, keys
        )

    def _missing(self, graph: Graph) -> list[tuple[int, int]]:
        return [
            (start, stop)
            for start, stop, keys in graph.spans()
            if not (self._cache and any(self._cache.holds(key, self._k) for key in keys))
        ]

    def reserve(self, graphs: list[Graph]) -> None:
        if self._cache:
            rows = sum(stop - start for graph in graphs for start, stop in self._missing(graph))
            self._cache.reserve(8 * self._k * rows)

    def work(self, graph: Graph) -> int:
        """What `blocks` will report in all: one for each row, and for each pair to be searched."""
        return graph.rows + sum(int(graph.horizons(*span).sum()) for span in self._missing(graph))

    def _compute(self, graph: Graph, start: int, stop: int, task: Task) -> Block:
        queries, dim = graph.queries(), self._inputs.store["train"].features.shape[1]
        step = _VALUES_PER_PASS // dim
        tiling = Tiling.fitting(dim, min(step, stop - start), self._threads)
        search = ExactSearch(
            self._inputs.learned,
            self._k,
            self._metric == "cosine",
            self._kernel,
            tiling,
            self._pool,
        )
        found = []
        with threadpool_limits(1, "blas"):  # Each of our threads makes its own BLAS calls.
            for first in range(start, stop, step):
                last = min(first + step, stop)
                values = queries.read(graph.first + first, graph.first + last)
                found.append(
                    search(values, graph.horizons(first, last), lambda n: task.advance(0, n))
                )
        self.computed_blocks += 1
        return Block(*map(np.concatenate, zip(*found, strict=True)))

    def _load(self, start: int, stop: int, keys: tuple[str, ...]) -> Block | None:
        loads = (self._cache.load(key, stop - start, self._k) for key in keys if self._cache)
        return next(filter(None, loads), None)

    def blocks(self, graph: Graph, task: Task) -> Iterator[tuple[int, Block]]:
        """Each block in order, with its first query. The next is read while the caller works."""
        spans = list(graph.spans())
        loading = self._pool.submit(self._load, *spans[0])
        for index, (start, stop, keys) in enumerate(spans):
            with self._timed():
                block = loading.result()
                if index + 1 < len(spans):
                    loading = self._pool.submit(self._load, *spans[index + 1])
                if block is None:
                    block = self._compute(graph, start, stop, task)
                    if self._cache:
                        self._cache.save(keys[0], block)
            yield start, block
            task.advance(stop - start)
