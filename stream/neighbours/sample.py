"""Exact neighbours of some of a graph's queries, from all over its split, with no index.

They serve --sample, and the audit of an approximate graph. Nothing found here reaches that search.
"""

from collections.abc import Iterator
from math import isqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream.neighbours.cache import Block
from stream.neighbours.graph import Graphs
from stream.neighbours.interface import (
    Advance,
    HeldRows,
    Horizons,
    Queries,
    horizons_at,
    joined_blocks,
    recalls,
)
from stream.neighbours.join import Join
from stream.rows import spread_rows, taken
from stream.runtime.compiler import work_clock
from stream.runtime.hashing import digest_of
from stream.runtime.progress import Task, progress

LEAST_ROWS, _MOST_ROWS = 2000, 8192
_VALUES_AT_ONCE = 2**23  # Of the queries that share a pass over the learned rows.
_AUDITS, _SAMPLES = "audits", "samples"  # Their names in the cache.
Int64s = NDArray[np.int64]


class Sample(NamedTuple):
    queries: Int64s  # (n,), ascending
    exact: list[Block]  # For each graph.


def _among_held(
    join: Join, values: NDArray[np.float32], horizons: list[Int64s], advance: Advance
) -> list[Block]:
    """Under lifetimes, the queries are searched as a short stream of their own."""

    def limits(own: Int64s) -> Horizons:
        return lambda start, stop: own[start:stop]

    queries = Queries(HeldRows(values), 0, list(map(limits, horizons)), held_out=False)
    pieces = join.searcher.pieces(queries, 0, len(values), advance)
    return [joined_blocks(own) for own in zip(*pieces, strict=True)]


def _searched(join: Join, graphs: Graphs, chosen: Int64s, advance: Advance) -> list[Block]:
    """The chosen queries' neighbours in each graph."""
    queries = graphs.queries(tuple(range(len(graphs.each))))
    values = taken(queries.view, queries.first + chosen)
    horizons = [horizons_at(limits, chosen) for limits in queries.horizons]
    if join.lifetimes:
        return _among_held(join, values, horizons, advance)
    return join.exact.scattered(values, horizons, advance)


class SomeQueries:
    """The exact graphs of these ascending queries alone. They are cached as whole graphs are."""

    def __init__(self, join: Join, graphs: Graphs, chosen: Int64s, name: str = _SAMPLES) -> None:
        self._join, self._graphs, self._name = join, graphs, name
        step = max(_MOST_ROWS, _VALUES_AT_ONCE // (join.inputs.dim * len(graphs.each)))
        self._pieces = [chosen[first : first + step] for first in range(0, len(chosen), step)]
        self.seconds = 0.0  # What searching those taken so far took, in whichever run.

    def _pairs(self, piece: Int64s) -> float:
        return float(horizons_at(self._graphs.each[0].horizons, piece).sum())

    def work(self) -> float:
        """What `blocks` will report in all."""
        return sum(map(self._pairs, self._pieces))

    def _piece(self, piece: Int64s, task: Task) -> list[Block]:
        join, cache, keys = self._join, self._join.cache, []
        if cache:
            rows = digest_of(piece.tolist())
            keys = [digest_of(self._name, graph.keys[-1][0], rows) for graph in self._graphs.each]
            found = [block for key in keys if (block := cache.load(key, len(piece), join.k))]
            if len(found) == len(keys):
                self.seconds += cache.paces[keys[0]] * len(piece)
                task.advance(0, self._pairs(piece))
                return found
        with join.searching():
            started = work_clock()
            found = _searched(join, self._graphs, piece, lambda pairs: task.advance(0, pairs))
            seconds = work_clock() - started
        self.seconds += seconds
        if self._name == _SAMPLES:
            join.kernels[join.exact.kernel_name] = None
        if cache:
            for key, block in zip(keys, found, strict=True):
                cache.save(self._name, key, block, seconds / len(piece))
        return found

    def blocks(self, task: Task) -> Iterator[tuple[Int64s, list[Block]]]:
        """Some of the queries at a time, with a block for each graph."""
        return ((piece, self._piece(piece, task)) for piece in self._pieces)


def sample_size(graphs: Graphs) -> int:
    size = min(max(LEAST_ROWS, isqrt(graphs.rows)), _MOST_ROWS)
    return size // 2 if graphs.held_out else size


def audited_queries(join: Join, graphs: Graphs) -> Int64s:
    rng = np.random.default_rng([join.search.seed, 3])
    return spread_rows(rng, 0, graphs.rows, sample_size(graphs))


def exact_sample(join: Join, graphs: Graphs) -> Sample:
    """The audit's queries with their exact neighbours."""
    chosen = audited_queries(join, graphs)
    some = SomeQueries(join, graphs, chosen, _AUDITS)
    with progress("Auditing the search", some.work()) as task:
        pieces = [blocks for _, blocks in some.blocks(task)]
    return Sample(chosen, [joined_blocks(own) for own in zip(*pieces, strict=True)])


def cached_recall(join: Join, graphs: Graphs) -> float | None:
    """What the audit finds of one cached graph, or None if a block is damaged."""
    (graph,), chosen, found = graphs.each, audited_queries(join, graphs), []
    for number, (start, stop) in enumerate(graphs.spans()):
        with join.timed():
            if (block := join.cached(graph, number, stop - start)) is None:
                return None
        found.append(block.at(chosen[(start <= chosen) & (chosen < stop)] - start))
    shares = recalls(joined_blocks(found), exact_sample(join, graphs).exact[0])
    return 1.0 if np.isnan(shares).all() else float(np.nanmean(shares))
