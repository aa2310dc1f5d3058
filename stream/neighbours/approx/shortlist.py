"""Each query's rows of least estimated gap.

An entry is one uint64 key: the gap's bits, made to order as the gap does, above the row number.
A shortlist is exactly the least keys offered, so the order in which they come changes nothing.
Keys are appended as they come, and thinned when there are half as many again as are kept.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream.runtime.compiler import compiled, compiled_bare

EMPTY = np.uint64(0xFF800000_FFFFFFFF)  # An infinite gap, and row -1.
_SHIFT, _SIGN = np.uint64(32), np.uint32(0x80000000)


class Shortlists(NamedTuple):
    keys: NDArray[np.uint64]  # (n, room)
    counts: NDArray[np.int32]  # (n,)
    limits: NDArray[np.float32]  # (n,): no gap that will be kept is larger
    length: int


@compiled_bare
def key_of_gap(gap: np.float32, row: int) -> np.uint64:
    bits = np.float32(gap).view(np.int32)
    ordered = np.uint32(np.uint32(bits) ^ (np.uint32(bits >> 31) | _SIGN))
    return np.uint64(ordered) << _SHIFT | np.uint64(row)


@compiled_bare
def gap_of(key: np.uint64) -> np.float32:
    ordered = np.uint32(key >> _SHIFT)
    return np.uint32(ordered ^ _SIGN if ordered & _SIGN else ~ordered).view(np.float32)


def rows_of(keys: NDArray[np.uint64]) -> NDArray[np.int32]:
    return keys.astype(np.uint32).view(np.int32)


def gaps_of(keys: NDArray[np.uint64]) -> NDArray[np.float32]:
    ordered = (keys >> _SHIFT).astype(np.uint32)
    return np.where(ordered & _SIGN, ordered ^ _SIGN, ~ordered).view(np.float32)


@compiled_bare
def select(keys: NDArray[np.uint64], count: int, wanted: int) -> None:
    """Bring the least `wanted` of the first `count` keys to the front, the largest of them last.

    This is quickselect, with no branch on a key.
    """
    low, high, last = 0, count - 1, wanted - 1
    while low < high:
        middle = (low + high) // 2
        a, b, c = keys[low], keys[middle], keys[high]
        pivot = max(min(a, b), min(max(a, b), c))
        keys[low if pivot == a else middle if pivot == b else high] = c
        below = np.uint64(low)
        for i in range(np.uint64(low), np.uint64(high)):
            key = keys[i]
            keys[i] = keys[below]
            keys[below] = key
            below += np.uint64(key < pivot)
        at = int(np.int64(below))
        keys[high] = keys[at]
        keys[at] = pivot
        low, high = (at + 1 if at <= last else low), (at - 1 if at >= last else high)


@compiled_bare
def _thin(short: Shortlists, q: int) -> None:
    select(short.keys[q], int(np.int64(short.counts[q])), short.length)
    short.counts[q] = short.length
    short.limits[q] = gap_of(short.keys[q, short.length - 1])


@compiled_bare
def offer(short: Shortlists, q: int, gap: np.float32, row: int) -> None:
    """Add a row whose gap is within the query's limit."""
    short.keys[q, np.uint64(short.counts[q])] = key_of_gap(gap, row)
    short.counts[q] += 1
    if short.counts[q] == short.keys.shape[1]:
        _thin(short, q)


@compiled
def reopened(kept: NDArray[np.uint64]) -> Shortlists:
    """From what `close` left in `kept` (n, length)."""
    n, length = kept.shape
    keys = np.empty((n, length + length // 2 + 1), np.uint64)
    counts, limits = np.zeros(n, np.int32), np.empty(n, np.float32)
    for q in range(n):
        limits[q] = gap_of(kept[q, length - 1])
        while counts[q] < length and kept[q, counts[q]] != EMPTY:
            keys[q, counts[q]] = kept[q, counts[q]]
            counts[q] += 1
    return Shortlists(keys, counts, limits, length)


@compiled_bare
def close(short: Shortlists, kept: NDArray[np.uint64]) -> None:
    """Write each shortlist to `kept`, its largest key last, and EMPTY where it is too short."""
    for q in range(len(kept)):
        if short.counts[q] >= short.length:
            _thin(short, q)
        for i in range(short.counts[q]):
            kept[q, i] = short.keys[q, i]
