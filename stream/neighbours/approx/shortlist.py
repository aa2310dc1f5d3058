"""Each query's rows of least estimated gap.

An entry is one uint64 key: the gap's bits, made to order as the gap does, above the row number.
A shortlist is exactly the least keys offered, so the order in which they come changes nothing.
Keys are appended as they come, and thinned when there are about twice too many.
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
    full: int  # The count at which to thin.


@compiled_bare
def key_of_gap(gap: np.float32, row: int) -> np.uint64:
    bits = np.float32(gap).view(np.int32)
    ordered = np.uint32(np.uint32(bits) ^ (np.uint32(bits >> 31) | _SIGN))
    return np.uint64(ordered) << _SHIFT | np.uint64(row)


@compiled_bare
def _gap_of(key: np.uint64) -> np.float32:
    ordered = np.uint32(key >> _SHIFT)
    return np.uint32(ordered ^ _SIGN if ordered & _SIGN else ~ordered).view(np.float32)


def rows_of(keys: NDArray[np.uint64]) -> NDArray[np.int32]:
    return keys.astype(np.uint32).view(np.int32)


def gaps_of(keys: NDArray[np.uint64]) -> NDArray[np.float32]:
    ordered = (keys >> _SHIFT).astype(np.uint32)
    return np.where(ordered & _SIGN, ordered ^ _SIGN, ~ordered).view(np.float32)


@compiled_bare
def thin(short: Shortlists, q: int) -> None:
    """Keep the least `length` of query q's keys: quickselect, with no branch on a key."""
    keys, last = short.keys, short.length - 1
    low, high = 0, short.counts[q] - 1
    while low < high:
        middle = (low + high) // 2
        a, b, c = keys[q, low], keys[q, middle], keys[q, high]
        pivot = max(min(a, b), min(max(a, b), c))
        keys[q, low if pivot == a else middle if pivot == b else high] = c
        below = np.uint64(low)
        for i in range(np.uint64(low), np.uint64(high)):
            key = keys[q, i]
            keys[q, i] = keys[q, below]
            keys[q, below] = key
            below += np.uint64(key < pivot)
        at = int(np.int64(below))
        keys[q, high] = keys[q, at]
        keys[q, at] = pivot
        low, high = (at + 1 if at <= last else low), (at - 1 if at >= last else high)
    short.counts[q] = short.length
    short.limits[q] = _gap_of(keys[q, last])


@compiled
def reopened(kept: NDArray[np.uint64], spare: int) -> Shortlists:
    """From what `close` left in `kept` (n, length), with room for `spare` keys past `full`."""
    n, length = kept.shape
    full = 2 * length + 4
    keys = np.empty((n, full + spare), np.uint64)
    counts, limits = np.zeros(n, np.int32), np.empty(n, np.float32)
    for q in range(n):
        limits[q] = _gap_of(kept[q, length - 1])
        while counts[q] < length and kept[q, counts[q]] != EMPTY:
            keys[q, counts[q]] = kept[q, counts[q]]
            counts[q] += 1
    return Shortlists(keys, counts, limits, length, full)


@compiled_bare
def close(short: Shortlists, kept: NDArray[np.uint64]) -> None:
    """Write each shortlist to `kept`, its largest key last, and EMPTY where it is too short."""
    for q in range(len(kept)):
        if short.counts[q] >= short.length:
            thin(short, q)
        for i in range(short.counts[q]):
            kept[q, i] = short.keys[q, i]
