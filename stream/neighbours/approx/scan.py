"""Queries through the lists, to a shortlist each.

A query's *limit* is the largest gap on its shortlist, once that is full. The result is this loop's:

    for each list, its own first and then the others in its cell's order:
        if gap(lead, centre) < gap(lead, own centre) + reach * limit:
            for each row of the list before its horizon:
                if gap(lead, row's lead) < share * limit:
                    offer the row to the shortlist, at the gap of their fine codes

The tiles test many queries at once against limits that may be out of date. Limits only fall, and
each test is repeated when its turn comes, so it does not matter which queries go together. A query
has one such search for each delay, and they share the tiles.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream.kernels.canonical import key_of, replace_worst
from stream.kernels.llvm import prefetch_row
from stream.kernels.scalars import bits_of, float_of, larger, smaller
from stream.neighbours.approx.lists import Lists, pack
from stream.neighbours.approx.tile import (
    BLOCK,
    HALF,
    NUMBER,
    SCALE,
    SPAN,
    Blocks,
    GapTile,
    Records,
    Room,
    hit,
    hits_of,
    pair_product,
    tile_by_lane,
    tile_by_member,
)
from stream.neighbours.exact.codes import aligned_zeros
from stream.neighbours.exact.register_tile import QUERIES
from stream.runtime.compiler import compiled, compiled_bare, inlined

# One search of one query. `bar` is share * limit while it takes part in a list. `pairs` and `passed`
# count the rows that it screened, and those that the screen let by.
SEARCH = np.dtype(
    [(name, "f4") for name in ("own", "reach", "share", "limit", "bar")]
    + [(name, "i4") for name in ("horizon", "pairs", "passed")]
)
NO_LIMIT = np.float32(1e34)
_NEVER = np.float32(-np.inf)
_CENTRES_AT_ONCE = 4 * QUERIES
_WAITING, _AHEAD = 256, 6


class Task(NamedTuple):
    """Queries in order of cell, and then of time. Later searches never have earlier horizons."""

    cells: NDArray[np.int32]
    homes: NDArray[np.int32]  # Their own lists.
    leads: Records
    fine: Records
    searches: NDArray[Any]  # (n, delays) of SEARCH. One with a limit of 0 is left out.
    shortlists: NDArray[np.uint64]  # (n * delays, length): heaps
    counting: bool  # Whether to count `pairs`.


class _Work(NamedTuple):
    room: Room
    bars: NDArray[np.float32]  # (n,): the highest of each query's
    waiting: NDArray[np.int32]  # (pairs, 4): query, slot in the list, the leads' gap, and row
    blocks: Blocks  # A cell's queries.
    reaches: NDArray[np.float32]  # The furthest of each one's.
    visitors: NDArray[np.int32]  # (centres, n): the queries that are near each of a few centres
    gaps: NDArray[np.float32]  # To those centres.
    counts: NDArray[np.int64]


@inlined
def _reach(search: Any) -> np.float32:
    return np.float32(search.own + search.reach * search.limit) if search.limit > 0 else _NEVER


@inlined
def _bar(search: Any) -> np.float32:
    return np.float32(search.share * search.limit) if search.limit > 0 else _NEVER


@compiled_bare
def _settle(tile: GapTile, fine: Records, task: Task, work: _Work, count: int) -> None:
    """Offer the waiting rows. `fine` begins with their list."""
    waiting, delays = work.waiting, np.uint64(task.searches.shape[1])
    for at in range(np.uint64(count)):
        ahead = smaller(at + np.uint64(_AHEAD), np.uint64(count - 1))
        prefetch_row(task.fine, waiting[ahead, 0])
        prefetch_row(fine, waiting[ahead, 1])
        q, slot, row = np.uint64(waiting[at, 0]), np.uint64(waiting[at, 1]), waiting[at, 3]
        scale = float_of(task.fine[q, SCALE]) * float_of(fine[slot, SCALE])
        halves = float_of(task.fine[q, HALF]) + float_of(fine[slot, HALF])
        product = np.float32(pair_product(tile, task.fine, q, fine, slot))
        gap = larger(np.float32(0), halves - scale * product)
        for delay in range(delays):
            search, heap = task.searches[q, delay], q * delays + delay
            passes = (float_of(waiting[at, 2]) < search.bar) & (row < search.horizon)
            search.passed += passes
            if passes & (gap < search.limit):
                replace_worst(task.shortlists, np.int64(heap), key_of(gap, np.int64(row)))
                worst = float_of(np.int32(task.shortlists[heap, 0] >> np.uint64(32)))
                search.limit = smaller(worst, NO_LIMIT)
                search.bar = _bar(search)


@compiled_bare
def _count(blocks: Blocks, searches: NDArray[Any]) -> None:
    for delay in range(len(searches)):
        if searches[delay].bar > _NEVER:
            for block in range(len(blocks)):
                searches[delay].pairs += BLOCK * (blocks[block, NUMBER, 0] < searches[delay].horizon)


@compiled
def _visit(
    tile: GapTile, lists: Lists, which: int, task: Task, work: _Work, centre: int, count: int
) -> None:
    """Take the first `count` visitors of one of the few centres through its list, `which`."""
    blocks = lists.blocks[lists.firsts[which] : lists.firsts[which + 1]]
    fine, room, searches = lists.fine[lists.firsts[which] * BLOCK :], work.room, task.searches
    visitors, taking, last = work.visitors[centre], 0, searches.shape[1] - 1
    for at in range(np.uint64(count)):
        q, highest = np.uint32(visitors[at]), _NEVER
        for delay in range(np.uint64(last + 1)):
            search = searches[q, delay]
            search.bar = _bar(search) if work.gaps[centre, at] < _reach(search) else _NEVER
            highest = larger(highest, search.bar)
        visitors[np.uint64(taking)], work.bars[q] = q, highest
        taking += highest > _NEVER
    seen = waiting = 0 * count
    for first in range(0, taking, QUERIES):
        size = smaller(QUERIES, taking - first)
        for member in range(QUERIES):
            room.who[member] = visitors[smaller(first + member, taking - 1)]
            prefetch_row(task.leads, visitors[smaller(first + member + QUERIES, taking - 1)])
        horizon = searches[room.who[size - 1], last].horizon
        while seen < len(blocks) and blocks[seen, NUMBER, 0] < horizon:
            seen += 1
        for start in range(0, seen, SPAN):
            if start and not _renewed(searches, room.who, size, work.bars):
                break
            span = smaller(SPAN, seen - start)
            tile_by_member(
                tile, task.leads, room.who, blocks, work.bars, room.gaps, room.bits, size, start, span
            )
            for at in range(hits_of(room, size, span)):
                member, slot, gap = hit(room, at)
                q, slot = np.uint32(room.who[member]), slot + np.uint64(start * BLOCK)
                row = blocks[slot // np.uint64(BLOCK), NUMBER, slot % np.uint64(BLOCK)]
                pair = work.waiting[np.uint64(waiting)]
                pair[0], pair[1], pair[2], pair[3] = q, slot, bits_of(gap), row
                waiting += row < searches[q, np.uint64(last)].horizon
            if waiting >= _WAITING:
                _settle(tile, fine, task, work, waiting)
                waiting = 0
    _settle(tile, fine, task, work, waiting)
    for at in range(taking if task.counting else 0):
        _count(blocks, searches[visitors[at]])


@compiled_bare
def _renewed(
    searches: NDArray[Any], who: NDArray[np.int32], size: int, bars: NDArray[np.float32]
) -> bool:
    """Bring the members' bars up to date in a long list, and say whether any is still searching."""
    searching = False
    for member in range(size):
        q = who[member]
        bars[q] = _NEVER
        for delay in range(searches.shape[1]):
            bars[q] = larger(bars[q], searches[q, delay].bar)
        searching |= bars[q] > _NEVER
    return searching


@compiled
def _own_lists(
    tile: GapTile, lists: Lists, task: Task, work: _Work, by_home: NDArray[np.int32]
) -> None:
    count = 0 * len(by_home)
    for at in range(len(by_home)):
        q = by_home[at]
        work.visitors[0, count], work.gaps[0, count] = q, _NEVER
        count += 1
        then = by_home[smaller(at + 1, len(by_home) - 1)]
        if then == q or task.homes[then] != task.homes[q] or task.cells[then] != task.cells[q]:
            _visit(tile, lists, np.int64(task.homes[q]), task, work, 0 * count, count)
            count = 0


@compiled
def _walk(
    tile: GapTile,
    lists: Lists,
    task: Task,
    work: _Work,
    queries: NDArray[np.int32],
    order: NDArray[np.int32],
) -> None:
    """Take the queries of one cell to those of these lists that they reach."""
    room, reaches, counts = work.room, work.reaches, work.counts
    blocks, base = (len(queries) + BLOCK - 1) // BLOCK, queries[0]
    pack(task.leads, queries, work.blocks)
    for at in range(0, len(order), _CENTRES_AT_ONCE):
        some = order[at : at + _CENTRES_AT_ONCE]
        if at < 8 * _CENTRES_AT_ONCE or at % (8 * _CENTRES_AT_ONCE) == 0:
            for i in range(len(queries)):
                reaches[i] = _NEVER
                for delay in range(task.searches.shape[1]):
                    reaches[i] = larger(reaches[i], _reach(task.searches[base + i, delay]))
        for centre in range(len(some)):
            counts[centre] = 0
        for start in range(0, blocks, SPAN):
            span = smaller(SPAN, blocks - start)
            for first in range(0, len(some), QUERIES):
                size = smaller(QUERIES, len(some) - first)
                for member in range(QUERIES):
                    room.who[member] = some[smaller(first + member, len(some) - 1)]
                tile_by_lane(
                    tile, lists.centres, room.who, work.blocks, reaches, room.gaps, room.bits,
                    size, start, span,
                )  # fmt: skip
                for i in range(hits_of(room, size, span)):
                    member, place, gap = hit(room, i)
                    centre, q = member + np.uint64(first), place + np.uint64(base + start * BLOCK)
                    end = np.uint64(counts[centre])
                    work.visitors[centre, end], work.gaps[centre, end] = q, gap
                    counts[centre] += task.homes[q] != room.who[member]
        for which in range(len(some)):
            if counts[which]:
                _visit(tile, lists, np.int64(some[which]), task, work, which, counts[which])


@compiled
def _walk_cells(
    tile: GapTile, lists: Lists, task: Task, work: _Work, near: bool, low: int, high: int
) -> None:
    every, start = np.arange(len(task.cells)).astype(np.int32), 0
    for stop in range(1, len(every) + 1):
        if stop == len(every) or task.cells[stop] != task.cells[start]:
            order = lists.orders[task.cells[start]]
            rest = order[lists.near :]
            first = 0 if near else lists.near + np.searchsorted(rest, low)
            order = order[first : lists.near + np.searchsorted(rest, high)]
            _walk(tile, lists, task, work, every[start:stop], order)
            start = stop


def scan(tile: GapTile, lists: Lists, task: Task, rest: tuple[int, int], *, near: bool) -> None:
    """With `near`, search the queries' own and near lists. Then the others with numbers in `rest`."""
    count = len(task.cells)
    blocks = aligned_zeros((-(-count // BLOCK), task.leads.shape[1], BLOCK), np.int32)
    work = _Work(
        Room.empty(),
        np.zeros(count, np.float32),
        np.empty((_WAITING + QUERIES * SPAN * BLOCK, 4), np.int32),
        blocks,
        np.zeros(len(blocks) * BLOCK, np.float32),
        *(np.empty((_CENTRES_AT_ONCE, count + 1), kind) for kind in (np.int32, np.float32)),
        np.zeros(_CENTRES_AT_ONCE, np.int64),
    )
    if near:
        _own_lists(tile, lists, task, work, task.homes.argsort(kind="stable").astype(np.int32))
    _walk_cells(tile, lists, task, work, near, *rest)
