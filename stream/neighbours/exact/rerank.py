"""Canonical distances for proposed pairs, in one pass through the learned rows, in their order."""

from concurrent.futures import Executor

import numpy as np
from numpy.typing import NDArray

from stream.kernels.canonical import cosine_distance, dot, keys_of, ranked, squared_distance
from stream.kernels.llvm import prefetch_row
from stream.neighbours.cache import Block
from stream.neighbours.exact.operands import weights_of
from stream.rows import CHECKPOINT_ROWS, View
from stream.runtime.compiler import compiled, compiled_bare

_TILE = CHECKPOINT_ROWS
_QUERIES_PER_TASK, _MOST_TASKS = 8192, 32
_AHEAD = 4
_SHIFT, _LOW = np.uint64(32), np.uint64(0xFFFFFFFF)
Weighted = tuple[NDArray[np.float32], NDArray[np.float64]]


@compiled
def _by_tile(
    rows: NDArray[np.int32], first: int, tiles: int
) -> tuple[NDArray[np.int64], NDArray[np.uint64]]:
    """Where tiles begin, and the pairs by tile, as row in the tile << 32 | `first` + place."""
    bounds = np.zeros(tiles + 2, np.int64)
    for row in rows:
        bounds[row // _TILE + 2] += row >= 0
    bounds = np.cumsum(bounds)
    pairs = np.empty(bounds[-1], np.uint64)
    for place, row in enumerate(rows):
        if row >= 0:
            pair = np.uint64(row % _TILE) << _SHIFT | np.uint64(first + place)
            pairs[bounds[row // _TILE + 1]] = pair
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
    each, last, distance = np.uint32(length), ~np.uint64(0), 0.0
    for i in range(len(pairs)):
        ahead = pairs[min(i + _AHEAD, len(pairs) - 1)]
        prefetch_row(q_values, np.uint32(ahead) // each)
        q, m = np.uint32(pairs[i]) // each, pairs[i] >> _SHIFT
        if ahead >> _SHIFT != m:
            prefetch_row(m_values, ahead >> _SHIFT)
        if last != m << _SHIFT | q:  # Several of a query's sets may propose a row.
            last = m << _SHIFT | q
            if cosine:
                product = dot(q_values, q, m_values, m)
                distance = cosine_distance(product, q_weights[q], m_weights[m])
            else:
                distance = np.sqrt(squared_distance(q_values, q, m_values, m))
        out[pairs[i] & _LOW] = distance


def rescored(
    memory: View,
    queries: NDArray[np.float32],
    proposals: NDArray[np.int32],
    k: int,
    cosine: bool,
    pool: Executor,
) -> list[Block]:
    """The k nearest of each set of proposals (n, sets, length >= k), where -1 is none."""
    count, sets, length = proposals.shape
    step = max(_QUERIES_PER_TASK, count // _MOST_TASKS)
    parts = [slice(first, first + step) for first in range(0, count, step)]
    stop = 1 + max(pool.map(lambda part: int(proposals[part].max()), parts))
    tiles, weights = -(-stop // _TILE), np.empty(count)
    distances = np.empty(proposals.shape, np.float32)

    def prepared(part: slice) -> tuple[NDArray[np.int64], NDArray[np.uint64]]:
        weights[part], distances[part] = weights_of(queries[part], cosine), np.inf
        return _by_tile(proposals[part].reshape(-1), part.start * sets * length, tiles)

    def measure(index: int) -> None:
        pairs = np.concatenate([own[bounds[index] : bounds[index + 1]] for bounds, own in work])
        if len(pairs):
            values = memory.read(index * _TILE, min((index + 1) * _TILE, stop))
            sides = (queries, weights), (values, weights_of(values, cosine))
            _measure(*sides, cosine, _by_row(pairs), sets * length, distances.reshape(-1))

    def rank(part: slice) -> None:
        for at, block in enumerate(blocks):
            keys = keys_of(proposals[part, at], distances[part, at])
            block.rows[part], block.distances[part] = ranked(keys, k)

    work = list(pool.map(prepared, parts))
    list(pool.map(measure, range(tiles)))
    work.clear()
    blocks = [Block(*(np.empty((count, k), kind) for kind in ("i4", "f4"))) for _ in range(sets)]
    list(pool.map(rank, parts))
    return blocks
