"""Queries through the lists that they probe: list by list, six queries at a time.

A pair's estimate is its gap from residuals. Where the lists also hold fine codes, the residuals
are only a screen of a few columns, and the estimate is

    max(stretch * the gap from residuals, the gap from fine codes).

So the fine codes are needed only for the few pairs that the screen leaves within the query's
limit, and the shortlist is still the same in whatever order the rows are seen.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream.kernels.llvm import lowest_bit, prefetch_row
from stream.kernels.scalars import float_of, larger, smaller
from stream.neighbours.approx.gap_tile import (
    HALF,
    PANEL,
    QUERY_OFFSET,
    SCALE,
    START,
    GapTile,
    code_product,
    gap_tile,
)
from stream.neighbours.approx.lists import Codes, Lists, slot_of
from stream.neighbours.approx.residuals import encode_residual
from stream.neighbours.approx.shortlist import Shortlists, close, offer, reopened
from stream.neighbours.approx.sketch import Sketches
from stream.neighbours.exact.codes import aligned_zeros
from stream.neighbours.exact.register_tile import QUERIES
from stream.runtime.compiler import compiled, compiled_bare

_WORDS = 8
_SPAN = _WORDS * PANEL  # Rows between looks at the survivors.
_AHEAD = 6
_ONE, _ALL = np.uint64(1), ~np.uint64(0)


class Probing(NamedTuple):
    """Queries, each to see the rows from its begin up to its cut. Neither ever decreases."""

    sketches: Sketches
    fine: Codes  # If the lists have them.
    stretch: np.float32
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
    words: NDArray[np.uint64]  # (6 span / 64,): the same memory as `bits`.


class _Survivors(NamedTuple):
    """Pairs that wait for one more turn of the kernel, while their fine codes are fetched."""

    queries: NDArray[np.uint32]
    places: NDArray[np.uint32]
    gaps: NDArray[np.float32]


def _empty_group(width: int) -> _Group:
    bits = np.zeros((QUERIES, _SPAN // 8), np.uint8)
    scales, halves, thresholds = np.zeros((3, QUERIES), np.float32)
    codes = aligned_zeros((QUERIES, width // 4), np.uint32)
    gaps, members = aligned_zeros((QUERIES, _SPAN), np.float32), np.zeros((QUERIES, 3), np.int64)
    words = bits.view(np.uint64).reshape(-1)
    return _Group(codes, scales, halves, thresholds, members, gaps, bits, words)


@compiled_bare
def _threshold(limit: np.float32, half: np.float32) -> np.float32:
    """Passes every value that, plus `half`, rounds to within a few steps of `limit`, or less."""
    return np.float32(limit - half + (abs(limit) + half) * np.float32(2.0**-20))


@compiled_bare
def _words_to_visit(group: _Group, size: int, span: int) -> np.uint64:
    """Clear the bits of rows that a member does not see. Returns a bit for each word with any."""
    words, visited = group.words, np.uint64(0)
    for s in range(size):
        low, high = (
            larger(group.members[s, 1] - span, 0),
            smaller(group.members[s, 2] - span, _SPAN),
        )
        if low < high:
            first, last = s * _WORDS + low // PANEL, s * _WORDS + (high - 1) // PANEL
            words[np.uint64(first)] &= _ALL << np.uint64(low % PANEL)
            words[np.uint64(last)] &= _ALL >> np.uint64(-high % PANEL)
            visited |= (np.uint64(2) << np.uint64(last)) - (_ONE << np.uint64(first))
    filled = np.uint64(0)
    for word in range(np.uint64(QUERIES * _WORDS)):
        filled |= np.uint64(words[word] != 0) << word
    return visited & filled


@compiled_bare
def _gather(
    lists: Lists, queries: Probing, group: _Group, visit: np.uint64, link: int, out: _Survivors
) -> int:
    """List the survivors in the span that begins at `chains[link]`, in a loop with one branch."""
    words, count, screened = group.words, 0 * link, len(lists.fine.words) > 0
    while visit:
        word = lowest_bit(visit)
        bits, s = words[word], word // np.uint64(_WORDS)
        nth, lane = word % np.uint64(_WORDS), lowest_bit(bits)
        at = nth * np.uint64(PANEL) + lane
        place = np.uint64(lists.chains[np.uint64(link) + nth]) * np.uint64(PANEL) + lane
        words[word] = bits = bits & (bits - _ONE)
        visit &= visit - np.uint64(bits == 0)
        q, slot = group.members[s, 0], np.uint64(count)
        out.queries[slot], out.places[slot] = q, place
        out.gaps[slot] = (group.gaps[s, at] + group.halves[s]) * queries.stretch
        count += 1
        if screened:
            prefetch_row(lists.fine.words, place)
            prefetch_row(lists.fine.terms, place)
    return count


@compiled_bare
def _fine_gap(tile: GapTile, queries: Codes, q: int, rows: Codes, place: int) -> np.float32:
    own, other = queries.terms[q], rows.terms[place]
    product = np.int16(code_product(tile, queries.words, q, rows.words, place) + other[START])
    scale = float_of(np.int32(own[SCALE])) * float_of(np.int32(other[SCALE]))
    halves = float_of(np.int32(own[HALF])) + float_of(np.int32(other[HALF]))
    return np.float32(halves - scale * np.float32(product))


@compiled_bare
def _settle(
    tile: GapTile, lists: Lists, fine: Codes, waiting: _Survivors, count: int, short: Shortlists
) -> None:
    screened = len(lists.fine.words) > 0
    for i in range(np.uint64(count)):
        q, place, gap = waiting.queries[i], waiting.places[i], waiting.gaps[i]
        if screened and gap <= short.limits[q]:
            gap = larger(gap, _fine_gap(tile, fine, q, lists.fine, place))
        if gap <= short.limits[q]:
            offer(short, q, gap, lists.rows[place])


@compiled_bare
def _search(
    tile: GapTile,
    lists: Lists,
    queries: Probing,
    which: int,
    group: _Group,
    size: int,
    waiting: _Survivors,
    count: int,
    short: Shortlists,
) -> int:
    """One group through list `which`. `count` pairs wait before it. Returns how many after."""
    codes, scales, halves, thresholds, members, gaps, bits, _ = group
    first, stop = lists.firsts[which], members[size - 1, 2]
    shrink = np.float32(1) / queries.stretch
    for span in range(members[0, 1] // PANEL * PANEL, stop, _SPAN):
        for s in range(size):
            thresholds[s] = _threshold(short.limits[members[s, 0]] * shrink, halves[s])
        for place in range(0, smaller(_SPAN, stop - span), PANEL):
            panel = lists.chains[first + (span + place) // PANEL]
            gap_tile(
                tile, codes, scales, thresholds, lists.panels, lists.terms, gaps, bits, panel, place
            )
        _settle(tile, lists, queries.fine, waiting, count, short)
        visit = _words_to_visit(group, size, span)
        count = _gather(lists, queries, group, visit, first + span // PANEL, waiting)
    return count


@compiled_bare
def _place_of(lists: Lists, which: int, low: int, high: int, row: int) -> int:
    """The first place from `low` to `high` whose row is `row` or later. Mostly it is `low`."""
    if low < high and lists.rows[slot_of(lists, which, low)] < row:
        while low < high:
            middle = (low + high) // 2
            early = lists.rows[slot_of(lists, which, middle)] < row
            low, high = (middle + 1, high) if early else (low, middle)
    return low


@compiled_bare
def _sweep(
    tile: GapTile,
    lists: Lists,
    queries: Probing,
    probers: tuple[NDArray[np.int64], NDArray[np.int32]],
    run: tuple[int, int],
    group: _Group,
    waiting: _Survivors,
    short: Shortlists,
) -> None:
    bounds, entries = probers
    values, extras = queries.sketches
    count = 0 * short.length  # A literal 0 would have numba compile each callee twice.
    for which in range(run[0], run[1]):
        rows = lists.sizes[which]
        low = high = size = 0 * which
        for entry in range(bounds[which], bounds[which + 1]):
            q = entries[entry]
            low = _place_of(lists, which, low, rows, queries.begins[q])
            high = _place_of(lists, which, high, rows, queries.cuts[q])
            if low < high:
                prefetch_row(values, entries[smaller(entry + _AHEAD, len(entries) - 1)])
                prefetch_row(queries.fine.words, q)
                group.scales[size], half = encode_residual(
                    values, q, lists.centres, which, group.codes, size, QUERY_OFFSET
                )
                group.halves[size] = half + extras[q]
                group.members[size, 0], group.members[size, 1] = q, low
                group.members[size, 2] = high
                size += 1
            if size == QUERIES or (size and entry + 1 == bounds[which + 1]):
                count = _search(tile, lists, queries, which, group, size, waiting, count, short)
                size = 0
    _settle(tile, lists, queries.fine, waiting, count, short)


@compiled
def _probers(
    probes: NDArray[np.signedinteger], first: int, stop: int, lists: int
) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
    """A counting sort of those columns: where each list's queries begin (lists + 1,), and they."""
    bounds = np.zeros(lists + 2, np.int64)
    for q in range(len(probes)):
        for j in range(first, stop):
            if probes[q, j] < 0:
                break
            bounds[probes[q, j] + 2] += 1
    bounds = np.cumsum(bounds)
    entries = np.empty(bounds[-1], np.int32)
    for q in range(len(probes)):
        for j in range(first, stop):
            if probes[q, j] < 0:
                break
            entries[bounds[probes[q, j] + 1]] = q
            bounds[probes[q, j] + 1] += 1
    return bounds[:-1], entries


def scan(
    tile: GapTile,
    lists: Lists,
    queries: Probing,
    probes: NDArray[np.signedinteger],
    kept: NDArray[np.uint64],
    phases: Sequence[int],
    runs: Sequence[int],
) -> Iterator[float]:
    """Update the shortlists `kept` (n, length) from the lists in `probes` (n, m), up to a -1.

    The lists are swept once for each of the `phases`, which are the columns at which `probes` is
    split. `runs` are edges among the lists: at each the scan pauses, and yields the share done.
    """
    short, group = reopened(kept), _empty_group(lists.centres.shape[1])
    waiting = _Survivors(*(np.empty(QUERIES * _SPAN, kind) for kind in ("u4", "u4", "f4")))
    edges = 0, *(edge for edge in phases if edge < probes.shape[1]), probes.shape[1]
    sweeps = [_probers(probes, *phase, len(lists.sizes)) for phase in pairwise(edges)]
    visits = sum(len(entries) for _, entries in sweeps)
    for bounds, entries in sweeps:
        for first, stop in pairwise(runs):
            _sweep(tile, lists, queries, (bounds, entries), (first, stop), group, waiting, short)
            yield float(bounds[stop] - bounds[first]) / visits
    close(short, kept)
