"""Queries through the lists, to a shortlist each.

A query's *limit* is the largest gap on its shortlist, once that is full. *Own* is the gap of its
lead to its own list's centre. The result is this loop's:

    for each list, its own first and then the others in its cell's order:
        for each row of the list before its horizon:
            if it is its own list, or gap(lead, centre) < (2 own + max(own, limit)) / 3 + margin:
                if gap(screen, row's screen) < share * limit:
                    offer the row to the shortlist, at the gap of their fine codes

The tiles test many queries at once against limits that may be out of date. Limits only fall, and
both tests are repeated when a row's turn comes, so it does not matter which queries go together. A
query has one such search for each delay, and they share the tiles.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream.kernels.canonical import key_of
from stream.kernels.llvm import prefetch_row
from stream.kernels.scalars import float_of, larger, smaller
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

# One search of one query. `pairs` and `passed` count the rows that it screened, and that passed.
SEARCH = np.dtype(
    [(name, "f4") for name in ("own", "margin", "share", "limit")]
    + [(name, "i4") for name in ("horizon", "pairs", "passed")]
)
NO_LIMIT = np.float32(1e34)
_NEVER = np.float32(-np.inf)
_CENTRES_AT_ONCE = 4 * QUERIES
_WAITING = 64
# A row that waits for its turn: its place in the lists, and the gaps of its screen and its centre.
_PAIR = np.dtype(
    [("slot", "u8"), ("query", "u4"), ("row", "i4"), ("screen", "f4"), ("centre", "f4")]
)


class Task(NamedTuple):
    """Queries in order of cell, and then of time. Later searches never have earlier horizons."""

    cells: NDArray[np.int32]
    homes: NDArray[np.int32]  # Their own lists.
    leads: Records
    screens: Records
    fine: Records
    searches: NDArray[Any]  # (n, delays) of SEARCH. One with a limit of 0 is left out.
    shortlists: NDArray[np.uint64]  # (n * delays, length): keys, the worst first
    counting: bool = False  # Whether to count `pairs`.


class _Work(NamedTuple):
    room: Room
    reaches: NDArray[np.float32]  # (n,): the largest gap to a centre that any search would take
    bars: NDArray[np.float32]  # (n,): the same for a row's screen
    waiting: NDArray[Any]
    waits: NDArray[np.int64]  # (1,): how many
    fine: NDArray[np.float32]  # The gaps of their fine codes.
    blocks: Blocks  # A cell's leads.
    visitors: NDArray[np.int32]  # (centres, n): the queries that are near each of a few centres
    gaps: NDArray[np.float32]  # To those centres.
    counts: NDArray[np.int64]


@inlined
def _reach(search: Any) -> np.float32:
    base = (search.own + search.own + larger(search.own, search.limit)) * np.float32(1 / 3)
    return np.float32(base + search.margin) if search.limit > 0 else _NEVER


@inlined
def _renew(searches: NDArray[Any], q: Any, reaches: NDArray[Any], bars: NDArray[Any]) -> None:
    reach = bar = _NEVER
    for delay in range(np.uint64(searches.shape[1])):
        search = searches[q, delay]
        reach = larger(reach, _reach(search))
        bar = larger(bar, search.share * search.limit if search.limit > 0 else _NEVER)
    reaches[q], bars[q] = reach, bar


@inlined
def _insert(keys: NDArray[np.uint64], key: np.uint64) -> None:
    """In the place of the worst. It has no branches, which a heap would mispredict."""
    last, one = np.uint64(len(keys) - 1), np.uint64(1)
    for at in range(last):
        keys[at] = larger(keys[at + one], smaller(keys[at], key))
    keys[last] = smaller(keys[last], key)


@compiled_bare
def _settle(tile: GapTile, fine: Records, task: Task, work: _Work) -> None:
    """Give the waiting rows their turns."""
    waiting, count = work.waiting, np.uint64(work.waits[0])
    delays = np.uint64(task.searches.shape[1])
    for at in range(count):  # The gaps come first, so that no branch holds up their loads.
        q, slot = waiting[at].query, waiting[at].slot
        scale = float_of(task.fine[q, SCALE]) * float_of(fine[slot, SCALE])
        halves = float_of(task.fine[q, HALF]) + float_of(fine[slot, HALF])
        product = np.float32(pair_product(tile, task.fine, q, fine, slot))
        work.fine[at] = larger(np.float32(0), halves - scale * product)
    for at in range(count):
        pair, gap = waiting[at], work.fine[at]
        for delay in range(delays):
            search = task.searches[pair.query, delay]
            passes = (pair.centre < _reach(search)) & (pair.screen < search.share * search.limit)
            passes &= pair.row < search.horizon
            search.passed += passes
            if passes & (gap < search.limit):
                keys = task.shortlists[pair.query * delays + delay]
                _insert(keys, key_of(gap, np.int64(pair.row)))
                search.limit = smaller(float_of(np.int32(keys[0] >> np.uint64(32))), NO_LIMIT)
                _renew(task.searches, pair.query, work.reaches, work.bars)
    work.waits[0] = 0


@compiled_bare
def _count(blocks: Blocks, searches: NDArray[Any], centre: np.float32) -> None:
    for delay in range(len(searches)):
        search = searches[delay]
        for block in range(len(blocks) if centre < _reach(search) else 0):
            search.pairs += BLOCK * (blocks[block, NUMBER, 0] < search.horizon)


@compiled
def _visit(
    tile: GapTile, lists: Lists, which: Any, task: Task, work: _Work, centre: int, count: int
) -> None:
    """Take the first `count` visitors of one of the few centres through its list, `which`."""
    base, room, last = lists.firsts[which], work.room, np.uint64(task.searches.shape[1] - 1)
    blocks, seen = lists.blocks[base : lists.firsts[which + 1]], np.uint64(0)
    visitors, centres = work.visitors[centre], work.gaps[centre]
    for first in range(np.uint64(0), np.uint64(count), np.uint64(QUERIES)):
        final, size = np.uint64(count - 1), smaller(QUERIES, count - np.int64(first))
        for member in range(np.uint64(QUERIES)):
            room.who[member] = visitors[smaller(first + member, final)]
            prefetch_row(
                task.screens, visitors[smaller(first + member + np.uint64(QUERIES), final)]
            )
        horizon = task.searches[np.uint32(room.who[QUERIES - 1]), last].horizon
        while seen < np.uint64(len(blocks)) and blocks[seen, NUMBER, 0] < horizon:
            seen += np.uint64(1)
        for start in range(0, np.int64(seen), SPAN):
            if work.waits[0] >= _WAITING or task.counting:
                _settle(tile, lists.fine, task, work)
            searching = start == 0  # Among many copies, searches soon end.
            for i in range(size if start or task.counting else 0):
                searching |= work.bars[room.who[i]] > _NEVER
                if task.counting:
                    some, own = blocks[start : start + SPAN], centres[np.int64(first) + i]
                    _count(some, task.searches[room.who[i]], own)
            if not searching:
                break
            span, waits = smaller(SPAN, np.int64(seen) - start), np.uint64(work.waits[0])
            tile_by_member(
                tile, task.screens, room.who, blocks, work.bars, room.gaps, room.bits,
                size, start, span,
            )  # fmt: skip
            for at in range(hits_of(room, size, span)):
                member, slot, gap = hit(room, at)
                slot += np.uint64((base + start) * BLOCK)
                pair = work.waiting[waits]
                pair.slot, pair.query, pair.screen = slot, room.who[member], gap
                pair.row = lists.blocks[slot // np.uint64(BLOCK), NUMBER, slot % np.uint64(BLOCK)]
                pair.centre = centres[first + member]
                if pair.row < task.searches[pair.query, last].horizon:
                    prefetch_row(lists.fine, slot)
                    waits += np.uint64(1)
            work.waits[0] = waits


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
    room, counts, base = work.room, work.counts, queries[0]
    blocks, reaches = (len(queries) + BLOCK - 1) // BLOCK, work.reaches[base:]
    pack(task.leads, queries, work.blocks)
    for at in range(0, len(order), _CENTRES_AT_ONCE):
        some = order[at : at + _CENTRES_AT_ONCE]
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
def _catch_up(tile: GapTile, fine: Records, task: Task, work: _Work) -> None:
    _settle(tile, fine, task, work)
    for q in range(len(task.searches)):
        _renew(task.searches, q, work.reaches, work.bars)


def scan(tile: GapTile, lists: Lists, task: Task, rest: tuple[int, int], *, near: bool) -> None:
    """With `near`, search the queries' own and near lists. Then the others numbered in `rest`."""
    count, most = len(task.cells), _WAITING + QUERIES * SPAN * BLOCK
    work = _Work(
        room=Room.empty(),
        reaches=np.zeros(count + BLOCK, np.float32),
        bars=np.zeros(count, np.float32),
        waiting=np.zeros(most, _PAIR),
        waits=np.zeros(1, np.int64),
        fine=np.zeros(most, np.float32),
        blocks=aligned_zeros((-(-count // BLOCK), task.leads.shape[1], BLOCK), np.int32),
        visitors=np.empty((_CENTRES_AT_ONCE, count + 1), np.int32),
        gaps=np.empty((_CENTRES_AT_ONCE, count + 1), np.float32),
        counts=np.zeros(_CENTRES_AT_ONCE, np.int64),
    )
    _catch_up(tile, lists.fine, task, work)
    if near:
        _own_lists(tile, lists, task, work, task.homes.argsort(kind="stable").astype(np.int32))
        _catch_up(tile, lists.fine, task, work)
    edges = np.flatnonzero(np.diff(task.cells)) + 1
    for queries in np.split(np.arange(count, dtype=np.int32), edges):
        order = lists.orders[task.cells[queries[0]]]
        first, last = lists.near + order[lists.near :].searchsorted(np.array(rest, np.int32))
        _walk(tile, lists, task, work, queries, order[0 if near else first : last])
    _catch_up(tile, lists.fine, task, work)
