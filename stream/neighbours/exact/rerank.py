"""Canonical distances for proposed pairs, in one pass through the learned rows, in their order."""

from concurrent.futures import Executor

import numpy as np
from numpy.typing import NDArray

from stream.kernels.canonical import (
    NO_NEIGHBOUR,
    cosine_distance,
    dot,
    key_of,
    ranked,
    squared_distance,
)
from stream.kernels.llvm import prefetch_row
from stream.neighbours.cache import Block
from stream.neighbours.exact.operands import weights_of
from stream.rows import CHECKPOINT_ROWS, View
from stream.runtime.compiler import compiled, compiled_bare

_TILE = CHECKPOINT_ROWS
_QUERIES_PER_TASK = 8192
_AHEAD = 4
_SHIFT, _LOW = np.uint64(32), np.uint64(0xFFFFFFFF)
Weighted = tuple[NDArray[np.float32], NDArray[np.float64]]


@compiled
def _by_tile(
    rows: NDArray[np.int32], begins: NDArray[np.int64], tiles: int
) -> tuple[NDArray[np.int64], NDArray[np.uint64]]:
    """Pairs as row << 32 | place in `rows` (n, length), sorted by tile, and where tiles begin."""
    bounds = np.zeros(tiles + 2, np.int64)
    for q in range(len(rows)):
        for j in range(rows.shape[1]):
            bounds[rows[q, j] // _TILE + 2] += rows[q, j] >= begins[q]
    bounds = np.cumsum(bounds)
    pairs = np.empty(bounds[-1], np.uint64)
    for q in range(len(rows)):
        for j in range(rows.shape[1]):
            row = rows[q, j]
            if row >= begins[q]:
                place = np.uint64(q * rows.shape[1] + j)
                pairs[bounds[row // _TILE + 1]] = np.uint64(row % _TILE) << _SHIFT | place
                bounds[row // _TILE + 1] += 1
    return bounds[:-1], pairs


@compiled
def _by_row(pairs: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """A tile's pairs, so that each of its rows is fetched once."""
    places, ordered = np.zeros(_TILE + 1, np.int64), np.empty_like(pairs)
    for pair in pairs:
        places[1:][pair >> _SHIFT] += 1
    places = np.cumsum(places)
    for pair in pairs:
        ordered[places[pair >> _SHIFT]] = pair
        places[pair >> _SHIFT] += 1
    return ordered


@compiled_bare
def _measure(
    queries: Weighted,
    tile: Weighted,
    cosine: bool,
    pairs: NDArray[np.uint64],
    length: int,
    out: NDArray[np.float32],
) -> None:
    (q_values, q_weights), (m_values, m_weights) = queries, tile
    each = np.uint32(length)
    for i in range(len(pairs)):
        ahead = pairs[min(i + _AHEAD, len(pairs) - 1)]
        prefetch_row(q_values, np.uint32(ahead) // each)
        q, m = np.uint32(pairs[i]) // each, pairs[i] >> _SHIFT
        if ahead >> _SHIFT != m:
            prefetch_row(m_values, ahead >> _SHIFT)
        if cosine:
            distance = cosine_distance(dot(q_values, q, m_values, m), q_weights[q], m_weights[m])
        else:
            distance = np.sqrt(squared_distance(q_values, q, m_values, m))
        out[pairs[i] & _LOW] = distance


@compiled
def _keys(
    rows: NDArray[np.int32],
    distances: NDArray[np.float32],
    begins: NDArray[np.int64],
    earlier: tuple[NDArray[np.int32], NDArray[np.float32]],
) -> NDArray[np.uint64]:
    """Rows before a query's begin take their distances from the earlier set. Both ascend."""
    keys = np.empty(rows.shape, np.uint64)
    for q in range(len(rows)):
        at = 0
        for j in range(rows.shape[1]):
            if 0 <= rows[q, j] < begins[q]:
                while earlier[0][q, at] < rows[q, j]:
                    at += 1
                distances[q, j] = earlier[1][q, at]
            keys[q, j] = NO_NEIGHBOUR if rows[q, j] < 0 else key_of(distances[q, j], rows[q, j])
    return keys


def rescored(
    memory: View,
    queries: NDArray[np.float32],
    proposals: list[NDArray[np.int32]],
    cuts: list[NDArray[np.int64]],
    k: int,
    cosine: bool,
    pool: Executor,
) -> list[Block]:
    """The k nearest of each set of proposals (n, length >= k), where -1 is none.

    A set's rows are below its cuts (n,), and those below the cuts of the set before are in that
    set too, so they are measured once. The sets may be sorted in place.
    """
    stop, length = max(int(cut.max()) for cut in cuts), proposals[0].shape[1]
    begins = [np.zeros(len(queries), np.int64), *cuts[:-1]]
    if len(proposals) > 1:
        list(pool.map(lambda rows: rows.sort(axis=1), proposals))
    weights = pool.submit(weights_of, queries, cosine)
    work = list(pool.map(_by_tile, proposals, begins, [-(-stop // _TILE)] * len(cuts)))
    weighted = queries, weights.result()
    distances = [np.empty(rows.shape, np.float32) for rows in proposals]

    def measure(index: int) -> None:
        shares = [pairs[bounds[index] : bounds[index + 1]] for bounds, pairs in work]
        if any(map(len, shares)):
            values = memory.read(index * _TILE, min((index + 1) * _TILE, stop))
            tile = values, weights_of(values, cosine)
            for pairs, out in zip(shares, distances, strict=True):
                _measure(weighted, tile, cosine, _by_row(pairs), length, out.reshape(-1))

    list(pool.map(measure, range(-(-stop // _TILE))))
    work.clear()
    shape = len(queries), k
    blocks = [Block(np.empty(shape, np.int32), np.empty(shape, np.float32)) for _ in cuts]

    def rank(first: int) -> None:
        part = slice(first, first + _QUERIES_PER_TASK)
        for at, block in enumerate(blocks):
            earlier = proposals[at - 1][part], distances[at - 1][part]
            keys = _keys(proposals[at][part], distances[at][part], begins[at][part], earlier)
            block.rows[part], block.distances[part] = ranked(keys, k)

    list(pool.map(rank, range(0, len(queries), _QUERIES_PER_TASK)))
    return blocks
