"""From a filter's survivors to each query's k best.

After every span of rows, survivors are bounded from their int16 codes, which lowers the queries'
limits. Most are overtaken by later ones, so the canonical routine waits until the end of a tile
and ranks only those still within the limit. Pairs are listed as query << 32 | row, so that each
loop over them runs with few branches.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream.kernels.canonical import (
    cosine_distance,
    dot,
    key_of,
    replace_worst,
    squared_distance,
)
from stream.kernels.llvm import count_bits, int16_product, lowest_bit, prefetch_row
from stream.kernels.scalars import bits_of, float_of, larger, smaller
from stream.neighbours.exact.codes import round_up
from stream.neighbours.exact.frame import Frame
from stream.neighbours.exact.operands import HIGH, LOW, SCALE, WORD, EncodedRows, Memory, QueryChunk
from stream.runtime.compiler import compiled_in_place, inlined

WIDEST_SPAN = 256
Count = np.uint64  # Of pairs. An unsigned index needs no test for counting from the end.
NO_PAIRS, _AHEAD, _ALL = np.uint64(0), np.uint64(4), ~np.uint64(0)
_ONE, _SHIFT, _ROW = np.uint64(1), np.uint64(32), np.uint64(0xFFFFFFFF)


class Pending(NamedTuple):
    """Pairs that wait to be ranked, and the bounds on their gaps."""

    pairs: NDArray[np.uint64]
    lows: NDArray[np.float32]
    highs: NDArray[np.float32]


def room_for_pairs(queries: QueryChunk) -> Pending:
    """Twice what one span can add."""
    size = 2 * (len(queries.limits) * WIDEST_SPAN + WORD)
    return Pending(
        np.empty(size, np.uint64), np.empty(size, np.float32), np.empty(size, np.float32)
    )


def visible_rows(horizon: int, memory: Memory) -> int:
    """How many of the memory's rows come before a horizon, rounded up to whole words."""
    return round_up(min(horizon - memory.first, len(memory.rows.values)), WORD)


@inlined
def span_start(scanned: int, stop: int) -> int:
    """Where the span of rows that ends at `stop` starts, after `scanned` later rows.

    A filter sees new limits only between spans. They fall quickly at first, so those are short.
    """
    return larger(0, stop - smaller(larger(scanned // 8 // WORD, 1) * WORD, WIDEST_SPAN))


@inlined
def _list(
    horizons: NDArray[np.int64],
    first_row: int,
    eligible: NDArray[np.uint64],
    bits: NDArray[np.uint64],
    span: tuple[int, int],
    pairs: NDArray[np.uint64],
    count: Count,
) -> Count:
    """List the eligible survivors before each query's horizon, after the `count` pairs so far."""
    start, stop = span
    first_word = np.uint64(start // WORD)
    for q in range(len(horizons)):
        visible = smaller(horizons[q] - first_row, stop) - start
        for word in range((visible + WORD - 1) // WORD):
            beyond = np.uint64(larger(0, (word + 1) * WORD - visible))
            survivors = bits[q, word] & eligible[first_word + np.uint64(word)] & (_ALL >> beyond)
            base = (np.uint64(q) << _SHIFT) + np.uint64(start + word * WORD)
            at = count
            count += count_bits(survivors)
            while True:  # Four at a time, whether they exist or not; spare ones are overwritten.
                for _ in range(4):
                    pairs[at] = base + lowest_bit(survivors)
                    survivors &= survivors - _ONE
                    at += _ONE
                if not survivors:
                    break
    return count


@inlined
def _still_held(
    horizons: NDArray[np.int64],
    ends: NDArray[np.int64],
    pairs: NDArray[np.uint64],
    first: Count,
    last: Count,
) -> Count:
    """Drop the pairs `first`..`last` whose row has left by their query's horizon."""
    kept = first
    for i in range(first, last):
        pairs[kept] = pair = pairs[i]
        kept += np.uint64(horizons[pair >> _SHIFT] < ends[pair & _ROW])
    return kept


@inlined
def _bound(
    queries: EncodedRows, memory: EncodedRows, pending: Pending, first: Count, last: Count
) -> None:
    """Bound the gaps of pairs `first`..`last`."""
    pairs, q_terms, m_terms = pending.pairs, queries.terms, memory.terms
    for i in range(first, last):
        q, m = pairs[i] >> _SHIFT, pairs[i] & _ROW
        prefetch_row(memory.codes, pairs[i + _AHEAD] & _ROW)
        product = np.float32(int16_product(queries.codes, q, memory.codes, m))
        product *= q_terms[q, SCALE] * m_terms[m, SCALE]
        pending.lows[i] = q_terms[q, LOW] + m_terms[m, LOW] - product
        pending.highs[i] = q_terms[q, HIGH] + m_terms[m, HIGH] - product


@inlined
def _within(limits: NDArray[np.float32], pending: Pending, first: Count, last: Count) -> Count:
    """Keep those of pairs `first`..`last` that may be within the limit, and return their end.

    This is apart from the products, which would otherwise wait for each other through `kept`.
    """
    pairs, lows, highs = pending
    kept = first
    for i in range(first, last):
        pairs[kept] = pair = pairs[i]
        lows[kept] = low = lows[i]
        highs[kept] = highs[i]
        kept += np.uint64(low <= limits[pair >> _SHIFT])
    return kept


@inlined
def _tighten(
    bounds: NDArray[np.float32],
    limits: NDArray[np.float32],
    frame: Frame,
    pending: Pending,
    first: Count,
    last: Count,
) -> None:
    """Merge the pairs' upper bounds into their queries' k least, with no branch."""
    for i in range(first, last):
        # Floats that are not negative order as their bits do, and integer loops vectorise.
        q, high = pending.pairs[i] >> _SHIFT, bits_of(pending.highs[i])
        for j in range(bounds.shape[1] - 1):
            moved_up = larger(bits_of(bounds[q, j + 1]), high)
            bounds[q, j] = float_of(smaller(bits_of(bounds[q, j]), moved_up))
        limits[q] = bounds[q, 0] * (1 + frame.slack) + frame.grain


@inlined
def _rank(
    queries: EncodedRows,
    memory: EncodedRows,
    first_row: int,
    cosine: bool,
    pairs: NDArray[np.uint64],
    count: Count,
    best: NDArray[np.uint64],
) -> None:
    q_values, m_values = queries.values, memory.values
    for i in range(count):
        ahead = pairs[smaller(i + _ONE + _ONE, count - _ONE)]  # Its rows are seldom in a cache.
        prefetch_row(m_values, ahead & _ROW)
        prefetch_row(q_values, ahead >> _SHIFT)
        q, m = pairs[i] >> _SHIFT, pairs[i] & _ROW
        if cosine:
            product = dot(q_values, q, m_values, m)
            distance = cosine_distance(product, queries.weights[q], memory.weights[m])
        else:
            distance = math.sqrt(squared_distance(q_values, q, m_values, m))
        key = key_of(distance, first_row + np.int64(m))
        if key < best[q, 0]:
            replace_worst(best, q, key)


@compiled_in_place
def confirm(
    queries: QueryChunk,
    memory: Memory,
    frame: Frame,
    bits: NDArray[np.uint64],
    span: tuple[int, int],
    pending: Pending,
    count: Count,
) -> Count:
    """Take in one span's survivors, given `count` pending pairs, and return the new count.

    bits: (n or more, words). The span that starts at row 0 is the last, and leaves none pending.
    """
    horizons, limits, pairs = queries.horizons, queries.limits, pending.pairs
    listed = _list(horizons, memory.first, memory.eligible, bits, span, pairs, count)
    if len(memory.ends):
        listed = _still_held(horizons, memory.ends, pairs, count, listed)
    _bound(queries.rows, memory.rows, pending, count, listed)
    kept = _within(limits, pending, count, listed)
    _tighten(queries.bounds, limits, frame, pending, count, kept)
    if span[0] == 0 or 2 * np.int64(kept) > len(pairs):
        kept = _within(limits, pending, NO_PAIRS, kept)
        _rank(queries.rows, memory.rows, memory.first, frame.cosine, pairs, kept, queries.best)
        kept = NO_PAIRS
    return kept
