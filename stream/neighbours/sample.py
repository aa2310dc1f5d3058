"""Exact neighbours of rows from all over a split, against which an approximate graph is audited.

Nothing found here reaches the search.
"""

from math import isqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream.neighbours.cache import Block
from stream.neighbours.exact.search import Known
from stream.neighbours.graph import Graphs
from stream.neighbours.join import Join
from stream.rows import read_only, spread_rows, taken
from stream.runtime.hashing import digest_of
from stream.runtime.progress import progress

LEAST_ROWS, _MOST_ROWS = 2000, 8192
NAME = "audits"


class Sample(NamedTuple):
    queries: NDArray[np.int64]  # (n,), ascending
    exact: list[Block]  # For each graph.


def _searched(join: Join, graphs: Graphs, chosen: NDArray[np.int64]) -> list[Block]:
    """The chosen queries' neighbours in each graph, in two passes however many the delays."""
    queries, exact = graphs.queries(tuple(range(len(graphs.each)))), join.exact
    with join.searching():
        values = taken(queries.view, queries.first + chosen)
        least, *others = (
            np.concatenate([limits(row, row + 1) for row in chosen.tolist()])
            for limits in queries.horizons
        )
        with progress("Auditing the search", float(least.sum())) as task:
            first = exact.engine(values, least, join.k, lambda pairs: task.advance(0, pairs))
        count = len(others)
        if not count:
            return [first]
        known = Known(least.repeat(count), first.at(np.arange(len(least)).repeat(count)))
        repeated = read_only(values.repeat(count, axis=0))
        rest = exact.completed(repeated, np.stack(others, axis=1).reshape(-1), known)
        return [first, *(rest.at(slice(at, None, count)).copy() for at in range(count))]


def sample_size(graphs: Graphs) -> int:
    size = min(max(LEAST_ROWS, isqrt(graphs.rows)), _MOST_ROWS)
    return size // 2 if graphs.held_out else size


def exact_sample(join: Join, graphs: Graphs) -> Sample:
    """The audit's sampled queries with their exact neighbours, which are cached as graphs are."""
    rng = np.random.default_rng([join.search.seed, 3])
    chosen = spread_rows(rng, 0, graphs.rows, sample_size(graphs))
    if not (cache := join.cache):
        return Sample(chosen, _searched(join, graphs, chosen))
    rows = digest_of(chosen.tolist())
    keys = [digest_of(NAME, graph.keys[-1][0], rows) for graph in graphs.each]
    found = [block for key in keys if (block := cache.load(key, len(chosen), join.k))]
    if len(found) < len(keys):
        found = _searched(join, graphs, chosen)
        for key, block in zip(keys, found, strict=True):
            cache.save(NAME, key, block)
    return Sample(chosen, found)


def recalls(found: Block, exact: Block) -> NDArray[np.float64]:
    """(n,): the share of true neighbours found, or NaN where there are none.

    A row as near as the k-th counts as true, since ties among copies are arbitrary.
    """
    hits = (found.rows >= 0) & (found.distances <= exact.distances[:, -1:])
    true = (exact.rows >= 0).sum(axis=1)
    return np.where(true > 0, hits.sum(axis=1) / true.clip(1), np.nan)
