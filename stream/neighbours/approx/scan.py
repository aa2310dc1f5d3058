"""Queries through the lists that they probe: list by list, six queries at a time."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream.kernels.llvm import count_bits, lowest_bit, prefetch_row
from stream.neighbours.approx.gap_tile import PANEL, QUERY_OFFSET, GapTile, gap_tile
from stream.neighbours.approx.lists import Lists, grouped
from stream.neighbours.approx.residuals import encode_residual
from stream.neighbours.approx.shortlist import Shortlists, close, key_of_gap, reopened, thin
from stream.neighbours.exact.codes import aligned_zeros
from stream.neighbours.exact.register_tile import QUERIES
from stream.runtime.compiler import compiled_bare

_SPAN = 512  # Rows between looks at the survivors.
_AHEAD = 6
_ONE, _ALL = np.uint64(1), ~np.uint64(0)


class Probing(NamedTuple):
    """Queries, each to see the rows from its begin up to its cut. Neither ever decreases."""

    values: NDArray[np.float32]  # (n, width)
    begins: NDArray[np.int64]  # (n,)
    cuts: NDArray[np.int64]  # (n,)


class _Group(NamedTuple):
    """Six queries in one list, and what the kernel last wrote for them."""

    codes: NDArray[np.uint32]  # (6, width / 4)
    scales: NDArray[np.float32]
    halves: NDArray[np.float32]
    thresholds: NDArray[np.float32]
    members: NDArray[np.int64]  # (6, 3): the query, and the places in the list that it sees
    gaps: NDArray[np.float32]  # (6, span)
    bits: NDArray[np.uint8]  # (6, span / 8)
    words: NDArray[np.uint64]  # The same memory as `bits`.


def _empty_group(width: int) -> _Group:
    bits = np.zeros((QUERIES, _SPAN // 8), np.uint8)
    scales, halves, thresholds = np.zeros((3, QUERIES), np.float32)
    codes = aligned_zeros((QUERIES, width // 4), np.uint32)
    gaps, members = aligned_zeros((QUERIES, _SPAN), np.float32), np.zeros((QUERIES, 3), np.int64)
    return _Group(codes, scales, halves, thresholds, members, gaps, bits, bits.view(np.uint64))


@compiled_bare
def _threshold(limit: np.float32, half: np.float32) -> np.float32:
    """Passes every value that, plus `half`, rounds to `limit` or less."""
    return np.float32(limit - half + (abs(limit) + half) * np.float32(2.0**-21))


@compiled_bare
def _within(gaps: NDArray[np.float32], s: int, low: int, high: int, bound: np.float32) -> int:
    count = np.int32(0)
    for i in range(np.uint64(low), np.uint64(high)):
        count = np.int32(count + (gaps[s, i] <= bound))
    return int(count)


@compiled_bare
def _narrow(group: _Group, s: int, low: int, high: int, length: int) -> None:
    """Too many rows of a span passed: bisect for a threshold that few more than `length` pass."""
    gaps, half = group.gaps, group.halves[s]
    least, most = min(-half, np.float32(0)), group.thresholds[s]
    if most == np.inf:
        most = gaps[s, low]
        for i in range(np.uint64(low), np.uint64(low + length)):
            most = max(most, gaps[s, i])
    for _ in range(12):
        middle = np.float32(0.5) * (least + most)
        count = _within(gaps, s, low, high, middle)
        if count < length:
            least = middle
        else:
            most = middle
            if count <= length + length // 4 + 2:
                break
    bound = _threshold(most + half, half)
    for word in range(low // PANEL, (high + PANEL - 1) // PANEL):
        bits, first = np.uint64(0), np.uint64(word * PANEL)
        for i in range(np.uint64(PANEL)):
            bits |= np.uint64(gaps[s, first + i] <= bound) << i
        group.words[s, word] &= bits


@compiled_bare
def _harvest(
    group: _Group, s: int, span: int, rows: NDArray[np.int32], base: int, short: Shortlists
) -> None:
    """Move member s's survivors in the span that begins at place `span` to its shortlist."""
    q = group.members[s, 0]
    low, high = max(group.members[s, 1] - span, 0), min(group.members[s, 2] - span, _SPAN)
    if high <= low:
        return
    words, first, last = group.words, low // PANEL, (high - 1) // PANEL
    words[s, first] &= _ALL << np.uint64(low % PANEL)
    words[s, last] &= _ALL >> np.uint64(-high % PANEL)
    passed = np.uint64(0)
    for word in range(first, last + 1):
        passed += count_bits(words[s, word])
    if not passed:
        return
    if passed > short.length + short.length // 2 + 8:
        _narrow(group, s, low, high, short.length)
    half, count = group.halves[s], np.uint64(short.counts[q])
    for word in range(first, last + 1):
        survivors, place = words[s, word], np.uint64(word * PANEL)
        while survivors:
            at = place + lowest_bit(survivors)
            row = rows[np.uint64(base + span) + at]
            short.keys[q, count] = key_of_gap(group.gaps[s, at] + half, row)
            count += _ONE
            survivors &= survivors - _ONE
        if count >= short.full:
            short.counts[q] = count
            thin(short, q)
            count = np.uint64(short.length)
    short.counts[q] = count
    if count >= short.length and short.limits[q] == np.inf:
        thin(short, q)


@compiled_bare
def _search(
    tile: GapTile, lists: Lists, which: int, group: _Group, size: int, short: Shortlists
) -> None:
    codes, scales, halves, thresholds, members, gaps, bits, _ = group
    first, stop = lists.firsts[which], members[size - 1, 2]
    for span in range(members[0, 1] // PANEL * PANEL, stop, _SPAN):
        for s in range(size):
            thresholds[s] = _threshold(short.limits[members[s, 0]], halves[s])
        for place in range(0, min(_SPAN, stop - span), PANEL):
            panel = first + (span + place) // PANEL
            gap_tile(
                tile, codes, scales, thresholds, lists.panels, lists.terms, gaps, bits, panel, place
            )
        for s in range(size):
            _harvest(group, s, span, lists.rows, first * PANEL, short)


@compiled_bare
def _place_of(rows: NDArray[np.int32], base: int, low: int, high: int, row: int) -> int:
    """The first place from `low` to `high` whose row is `row` or later. Mostly it is `low`."""
    if low < high and rows[base + low] < row:
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if rows[base + middle] < row else (low, middle)
    return low


@compiled_bare
def _sweep(
    tile: GapTile,
    lists: Lists,
    queries: Probing,
    probers: tuple[NDArray[np.int64], NDArray[np.int32]],
    group: _Group,
    short: Shortlists,
) -> None:
    bounds, entries = probers
    values, begins, cuts = queries
    for which in range(len(lists.sizes)):
        base, rows = lists.firsts[which] * PANEL, lists.sizes[which]
        low = high = size = 0 * which  # A literal 0 would have numba compile each callee twice.
        for entry in range(bounds[which], bounds[which + 1]):
            q = entries[entry]
            low = _place_of(lists.rows, base, low, rows, begins[q])
            high = _place_of(lists.rows, base, high, rows, cuts[q])
            if low < high:
                prefetch_row(values, entries[min(entry + _AHEAD, len(entries) - 1)])
                group.scales[size], group.halves[size] = encode_residual(
                    values, q, lists.centres, which, group.codes, size, QUERY_OFFSET
                )
                group.members[size, 0], group.members[size, 1] = q, low
                group.members[size, 2] = high
                size += 1
            if size == QUERIES or (size and entry + 1 == bounds[which + 1]):
                _search(tile, lists, which, group, size, short)
                size = 0


def scan(
    tile: GapTile,
    lists: Lists,
    queries: Probing,
    phases: list[NDArray[np.int32]],
    kept: NDArray[np.uint64],
) -> None:
    """Update the shortlists `kept` (n, length) from the lists that each phase (n, m) names."""
    short, group = reopened(kept, PANEL), _empty_group(lists.centres.shape[1])
    for probes in phases:
        probers = grouped(np.ascontiguousarray(probes), len(lists.sizes))
        _sweep(tile, lists, queries, probers, group, short)
    close(short, kept)
