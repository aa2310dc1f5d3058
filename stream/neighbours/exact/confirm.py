"""From a filter's survivors to each query's k best.

After every span of rows, survivors are bounded from their int16 codes, which lowers the queries'
limits. Most are overtaken by later ones, so the canonical routine waits until the end of a tile
and ranks only those still within the limit. Pairs are listed as query << 32 | row, so that each
loop over them runs with few branches.
"""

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
from stream.neighbours.exact.frame import Frame
from stream.neighbours.exact.operands import HIGH, LOW, SCALE, WORD, Memory, QueryChunk
from stream.runtime.compiler import compiled

WIDEST_SPAN = 256
_AHEAD = np.uint64(4)
_ONE, _SHIFT, _ROW = np.uint64(1), np.uint64(32), np.uint64(0xFFFFFFFF)


class Pending(NamedTuple):
    """Pairs that wait to be ranked, and the bounds on their gaps."""

    pairs: NDArray[np.uint64]
    lows: NDArray[np.float32]
    highs: NDArray[np.float32]


@compiled
def room_for_pairs(queries: QueryChunk) -> Pending:
    """Twice what one span can add."""
    size = 2 * (len(queries.limits) * WIDEST_SPAN + WORD)
    return Pending(
        np.empty(size, np.uint64), np.empty(size, np.float32), np.empty(size, np.float32)
    )


@compiled
def visible_rows(queries: QueryChunk, memory: Memory) -> int:
    """How many of the memory's rows some query may see, rounded up to whole words."""
    rows = min(queries.horizons.max() - memory.first, len(memory.rows.values))
    return int((rows + WORD - 1) // WORD * WORD)


@compiled
def span_start(queries: QueryChunk, memory: Memory, stop: int) -> int:
    """Where the next span of rows starts, going backwards from `stop`.

    A filter sees new limits only between spans. They fall quickly at first, so those are short.
    """
    scanned = queries.horizons[0] - memory.first - stop
    return int(max(0, stop - min(max(scanned // 8 // WORD, 1) * WORD, WIDEST_SPAN)))


@compiled
def _list(
    queries: QueryChunk,
    memory: Memory,
    bits: NDArray[np.uint64],
    span: tuple[int, int],
    pairs: NDArray[np.uint64],
) -> int:
    """List the eligible survivors before each query's horizon, and count them."""
    start, stop = span
    horizons, eligible = queries.horizons, memory.eligible[start // WORD :]
    count = np.uint64(0)
    for q in range(len(horizons)):
        visible = min(horizons[q] - memory.first, stop) - start
        for word in range((visible + WORD - 1) // WORD):
            beyond = np.uint64(max(0, (word + 1) * WORD - visible))
            survivors = bits[q, word] & eligible[word] & (~np.uint64(0) >> beyond)
            base = (np.uint64(q) << _SHIFT) + np.uint64(start + word * WORD)
            at, count = count, count + count_bits(survivors)
            while True:  # Four at a time, whether they exist or not; spare ones are overwritten.
                for _ in range(4):
                    pairs[at] = base + lowest_bit(survivors)
                    survivors &= survivors - _ONE
                    at += _ONE
                if not survivors:
                    break
    return int(np.int64(count))


@compiled
def _still_held(
    queries: QueryChunk, memory: Memory, pending: Pending, first: int, last: int
) -> int:
    """Drop the pairs `first`..`last` whose row has left by their query's horizon."""
    pairs, kept = pending.pairs, first
    for i in range(first, last):
        pairs[kept] = pair = pairs[i]
        kept += int(queries.horizons[pair >> _SHIFT] < memory.ends[pair & _ROW])
    return kept


@compiled
def _bound(queries: QueryChunk, memory: Memory, pending: Pending, first: int, last: int) -> int:
    """Bound pairs `first`..`last`, keep those within the limit, and return where they end."""
    (_, _, q_codes, q_terms), (_, _, m_codes, m_terms) = queries.rows, memory.rows
    pairs, lows, highs = pending
    limits = queries.limits
    for i in range(np.uint64(first), np.uint64(last)):
        q, m = pairs[i] >> _SHIFT, pairs[i] & _ROW
        prefetch_row(m_codes, pairs[i + _AHEAD] & _ROW)
        product = np.float32(int16_product(q_codes, q, m_codes, m))
        product *= q_terms[q, SCALE] * m_terms[m, SCALE]
        lows[i] = q_terms[q, LOW] + m_terms[m, LOW] - product
        highs[i] = q_terms[q, HIGH] + m_terms[m, HIGH] - product
    # Apart from the products, which would otherwise wait for each other through `kept`.
    kept = np.uint64(first)
    for i in range(np.uint64(first), np.uint64(last)):
        pair, low = pairs[i], lows[i]
        pairs[kept], lows[kept], highs[kept] = pair, low, highs[i]
        kept += np.uint64(low <= limits[pair >> _SHIFT])
    return int(np.int64(kept))


@compiled
def _tighten(queries: QueryChunk, frame: Frame, pending: Pending, first: int, last: int) -> None:
    """Merge the pairs' upper bounds into their queries' k least, with no branch."""
    bounds, limits = queries.bounds, queries.limits
    # Floats that are not negative order as their bits do, and integer loops vectorise.
    ordered, highs = bounds.view(np.int32), pending.highs.view(np.int32)
    for i in range(first, last):
        q, high = pending.pairs[i] >> _SHIFT, highs[i]
        for j in range(ordered.shape[1] - 1):
            ordered[q, j] = min(ordered[q, j], max(ordered[q, j + 1], high))
        limits[q] = bounds[q, 0] * (1 + frame.slack) + frame.grain


@compiled
def _rank(queries: QueryChunk, memory: Memory, cosine: bool, pending: Pending, count: int) -> None:
    (q_values, q_weights, _, _), _, _, limits, best = queries
    m_values, m_weights, _, _ = memory.rows
    pairs, lows, _ = pending
    kept = 0
    for i in range(count):
        pairs[kept] = pair = pairs[i]
        kept += int(lows[i] <= limits[pair >> _SHIFT])
    for i in range(kept):
        ahead = pairs[min(i + 2, kept - 1)]  # Its rows are seldom in a cache.
        prefetch_row(m_values, ahead & _ROW)
        prefetch_row(q_values, ahead >> _SHIFT)
        q, m = pairs[i] >> _SHIFT, pairs[i] & _ROW
        if cosine:
            distance = cosine_distance(dot(q_values, q, m_values, m), q_weights[q], m_weights[m])
        else:
            distance = np.sqrt(squared_distance(q_values, q, m_values, m))
        key = key_of(distance, memory.first + int(np.int64(m)))
        if key < best[q, 0]:
            replace_worst(best, q, key)


@compiled
def confirm(
    queries: QueryChunk,
    memory: Memory,
    frame: Frame,
    bits: NDArray[np.uint64],
    span: tuple[int, int],
    pending: Pending,
    count: int,
) -> int:
    """Take in one span's survivors, given `count` pending pairs, and return the new count.

    bits: (n or more, words). The span that starts at row 0 is the last, and leaves none pending.
    """
    listed = count + _list(queries, memory, bits, span, pending.pairs[count:])
    if len(memory.ends):
        listed = _still_held(queries, memory, pending, count, listed)
    kept = _bound(queries, memory, pending, count, listed)
    _tighten(queries, frame, pending, count, kept)
    if span[0] > 0 and 2 * kept <= len(pending.pairs):
        return kept
    _rank(queries, memory, frame.cosine, pending, kept)
    return 0
