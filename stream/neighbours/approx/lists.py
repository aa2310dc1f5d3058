"""An epoch's rows in lists around k-means centres, each list in time order.

A few coarse centres, the cells, give the lists an order for each region: the nearest first, and
then the rest by number. A row joins the best of its cell's first lists. Centres and cells are
fitted on earlier rows alone, so where a row goes depends on no later row.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream.neighbours.approx.codes import WIDEST_LEAD, Coder, as_short, fine_words, values_of
from stream.neighbours.approx.tile import (
    BLOCK,
    HALF,
    LARGEST,
    NUMBER,
    SCALE,
    SPAN,
    TERMS,
    Blocks,
    GapTile,
    Records,
    Room,
    hit,
    hits_of,
    tile_by_lane,
)
from stream.neighbours.budget import Budget
from stream.neighbours.exact.codes import aligned_zeros, round_up
from stream.neighbours.exact.join import spans
from stream.neighbours.exact.register_tile import QUERIES
from stream.rows import CHECKPOINT_ROWS, View, spread_rows, taken
from stream.runtime.compiler import compiled, compiled_bare
from stream.runtime.scratch import Scratch

NO_ROW = np.int32(2**31 - 1)
_INFINITE = np.float32(np.inf).view(np.int32)
_MOST_STAGES = 64
_ROWS_PER_CELL, _MOST_CELLS, _CELL_ROUNDS = 8192, 128, 4
_TRAINING_PER_LIST, _ROUNDS = 48, 6
_PLACED_AMONG, _LEAST_PLACED_AMONG = 0.4, 384  # Of a cell's lists.
_NEAR, _LEAST_NEAR = 1 / 16, 64


class Places(NamedTuple):
    """Where some rows belong."""

    cells: NDArray[np.int32]
    lists: NDArray[np.int32]
    gaps: NDArray[np.float32]  # To the centres of those lists.


class Lists(NamedTuple):
    centres: Records
    orders: NDArray[np.int32]  # (cells, lists)
    near: int  # So many lists come first in each order. The rest ascend.
    firsts: NDArray[np.int64]  # (lists + 1,): where each list begins among the blocks
    blocks: Blocks  # Of screens. Spare rows are numbered `NO_ROW`, and are infinitely far.
    fine: Records  # Of the same rows.


def _gaps_between(left: Records, right: Records) -> NDArray[np.float64]:
    """(n, m) for leads, with the same bits on every CPU, since their products are exact."""
    a, b = (side[:, TERMS:].view(np.int8).astype(np.float32) for side in (left, right))
    x, y = (side[:, :TERMS].view(np.float32).astype(np.float64) for side in (left, right))
    return np.asarray(x[:, [HALF]] + y[:, HALF] - x[:, [SCALE]] * y[:, SCALE] * (a @ b.T))


@compiled_bare
def pack(records: Records, rows: NDArray[np.int32], blocks: Blocks) -> None:
    """Put these records in the first blocks, and fill the last of those with spare rows."""
    for place in range(np.uint64((len(rows) + BLOCK - 1) // BLOCK * BLOCK)):
        block, lane = blocks[place // np.uint64(BLOCK)], place % np.uint64(BLOCK)
        if place < len(rows):
            record = records[rows[place]]
            for word in range(np.uint64(TERMS)):
                block[word, lane] = record[word]
            for word in range(np.uint64(TERMS), np.uint64(len(record))):
                # Flipping the signs' bits adds 128 to each byte, and none is then below 38.
                block[word, lane] = (record[word] ^ 0x80808080) - (128 - LARGEST) * 0x01010101
        else:
            block[SCALE, lane], block[HALF, lane], block[NUMBER, lane] = 0, _INFINITE, NO_ROW


@compiled
def _place(
    tile: GapTile,
    leads: Records,
    by_cell: NDArray[np.int32],
    centres: Records,
    orders: NDArray[np.int32],
    room: Room,
    blocks: Blocks,
    out: Places,
) -> None:
    """Find each row's nearest centre among `orders[its cell]`, and the first of equals."""
    best, start = np.empty(len(blocks) * BLOCK, np.float32), 0
    while start < len(by_cell):
        cell, stop = out.cells[by_cell[start]], start + 1
        while stop < min(len(by_cell), start + len(best)) and out.cells[by_cell[stop]] == cell:
            stop += 1
        rows, count = by_cell[start:stop], (stop - start + BLOCK - 1) // BLOCK
        pack(leads, rows, blocks)
        best[:] = np.inf
        for first in range(0, orders.shape[1], QUERIES):
            size = min(QUERIES, orders.shape[1] - first)
            for member in range(QUERIES):
                room.who[member] = orders[cell, first + min(member, size - 1)]
            tile_by_lane(
                tile, centres, room.who, blocks, best, room.gaps, room.bits, size, 0, count
            )
            for at in range(hits_of(room, size, count)):
                member, place, gap = hit(room, at)
                if gap < best[place]:
                    best[place] = out.gaps[rows[place]] = gap
                    out.lists[rows[place]] = room.who[member]
        start = stop


@compiled
def _means(leads: Records, lists: NDArray[np.int32], old: NDArray[np.float32]) -> NDArray[Any]:
    """The mean of each list's leads. A list with no rows keeps its centre."""
    sums, counts = np.zeros(old.shape, np.float32), np.zeros(len(old), np.float32)
    octets, terms = leads.view(np.int8), leads.view(np.float32)
    for r in range(len(leads)):
        counts[lists[r]] += 1
        total, code, scale = sums[lists[r]], octets[r], terms[r, SCALE]
        for i in range(len(total)):
            total[i] += scale * np.float32(code[4 * TERMS + i])
    for which in range(len(old)):
        for i in range(old.shape[1]):
            sums[which, i] = sums[which, i] / counts[which] if counts[which] else old[which, i]
    return sums


@compiled
def _take_slots(lists: NDArray[np.int32], free: NDArray[np.int64], out: NDArray[np.int64]) -> None:
    for row in range(len(lists)):
        out[row] = free[lists[row]]
        free[lists[row]] += 1


@compiled
def _to_blocks(blocks: Blocks, firsts: NDArray[np.int64], sizes: NDArray[np.int64]) -> None:
    """Each block of these lists holds plain records, which are packed where they lie."""
    lanes = np.arange(BLOCK).astype(np.int32)
    for which in range(len(sizes)):
        for at in range(firsts[which], firsts[which + 1]):
            left = sizes[which] - (at - firsts[which]) * BLOCK
            pack(blocks[at].copy().reshape(BLOCK, -1), lanes[: min(left, BLOCK)], blocks[at:])


def _each(pool: Executor, work: Callable[[slice], Any], rows: int, step: int) -> Iterator[Any]:
    return pool.map(work, [slice(at, min(at + step, rows)) for at in range(0, rows, step)])


def _nearest(
    tile: GapTile, leads: Records, cells: NDArray[np.int32], centres: Records, among: NDArray[Any]
) -> Places:
    out = Places(cells, np.zeros(len(leads), np.int32), np.zeros(len(leads), np.float32))
    by_cell = cells.astype(np.uint8).argsort(kind="stable").astype(np.int32)
    blocks = aligned_zeros((SPAN // 2, leads.shape[1], BLOCK), np.int32)
    _place(tile, leads, by_cell, centres, among, Room.empty(), blocks, out)
    return out


class _Centres:
    """Those of the cells and of the lists."""

    def __init__(self, tile: GapTile, cells: Records, lists: Records, pool: Executor) -> None:
        self._tile, self.cells, self.lists = tile, cells, lists
        count = min(len(lists), max(_LEAST_PLACED_AMONG, int(_PLACED_AMONG * len(lists))))

        def outwards(part: slice) -> NDArray[np.int32]:
            gaps = _gaps_between(cells[part], lists).clip(0).astype(np.float32)
            keys = gaps.view(np.uint32).astype(np.uint64) << np.uint64(32)
            keys |= np.arange(len(lists), dtype=np.uint64)
            return np.sort(keys, axis=1)[:, :count].astype(np.int32)

        self.outwards = np.concatenate(list(_each(pool, outwards, len(cells), 16)))
        self.step = max(1024, 64 * len(cells))  # Rows that fill the tile in every cell.

    def places(self, leads: Records) -> Places:
        every = np.arange(len(self.cells), dtype=np.int32)[None]
        cells = _nearest(self._tile, leads, np.zeros(len(leads), np.int32), self.cells, every).lists
        return _nearest(self._tile, leads, cells, self.lists, self.outwards)

    def orders(self, near: int) -> NDArray[np.int32]:
        rest = np.ones((len(self.cells), len(self.lists)), bool)
        np.put_along_axis(rest, self.outwards[:, :near], False, axis=1)
        numbers = np.broadcast_to(np.arange(len(self.lists), dtype=np.int32), rest.shape)
        return np.hstack([self.outwards[:, :near], numbers[rest].reshape(len(rest), -1)])


def _k_means(
    tile: GapTile, cells: Records, sample: Records, count: int, rounds: int, pool: Executor
) -> _Centres:
    """At most `count` centres, starting from evenly spaced rows of the sample."""
    means = values_of(sample[:: -(-len(sample) // count)])
    for _ in range(rounds):
        now = _Centres(tile, cells, as_short(means), pool)
        found = pool.map(now.places, np.split(sample, range(now.step, len(sample), now.step)))
        means = _means(sample, np.concatenate([places.lists for places in found]), means)
    return _Centres(tile, cells, as_short(means), pool)


def bytes_per_row(dim: int) -> int:
    """At most, in an `Index`."""
    screen_words = TERMS + min(WIDEST_LEAD, round_up(dim, BLOCK)) // 4
    return (4 * (screen_words + fine_words(dim)) + 20) * 9 // 8


class Index:
    """The rows before `stop`, in about `count` lists that were fitted on those before `fitted`."""

    def __init__(
        self, tile: GapTile, memory: View, coder: Coder, fitted: int, stop: int, seed: int,
        place: Budget, count: int,
    ) -> None:  # fmt: skip
        self.coder, self.memory, self.pool = coder, memory, place.pool
        self._scratch = scratch = Scratch(place.scratch.folder, place.index_bytes)
        self.centres = centres = self._fitted(tile, fitted, count, seed)
        self.places = Places(*(scratch.empty((stop,), kind) for kind in ("i4", "i4", "f4")))
        self._by_rows(self._place, round_up(centres.step, CHECKPOINT_ROWS))
        near = min(centres.outwards.shape[1], max(_LEAST_NEAR, int(_NEAR * len(centres.lists))))
        self.lists = Lists(centres.lists, centres.orders(near), near, *self._filled())
        # Ranges of lists. Where the memory does not hold them all, a batch takes its near lists
        # first, and then one range at a time, so that those are read from disk once.
        parts = -(-(self.lists.blocks.nbytes + self.lists.fine.nbytes) // place.index_bytes)
        edges = np.linspace(0, len(centres.lists), min(parts, _MOST_STAGES) + 1).astype(int)
        self.stages = [(0, 0)] * (parts > 1) + list(pairwise(edges.tolist()))

    def _fitted(self, tile: GapTile, rows: int, count: int, seed: int) -> _Centres:
        rng = np.random.default_rng([seed, rows])
        chosen = spread_rows(rng, 0, rows, _TRAINING_PER_LIST * count)
        sample = np.empty((len(chosen), TERMS + len(self.coder.factors) // 4), np.int32)

        def encode(part: slice) -> None:
            sample[part] = self.coder.leads(taken(self.memory, chosen[part]))

        list(_each(self.pool, encode, len(chosen), CHECKPOINT_ROWS))
        cells = int(np.clip(rows // _ROWS_PER_CELL, 1, _MOST_CELLS))
        few = sample[:: max(1, len(sample) // (_TRAINING_PER_LIST * cells))].copy()
        coarse = _k_means(tile, few[:1], few, cells, _CELL_ROUNDS, self.pool).lists
        return _k_means(tile, coarse, sample, count, _ROUNDS, self.pool)

    def _by_rows(self, work: Callable[[slice], None], step: int) -> None:
        list(_each(self.pool, work, len(self.places.lists), step))

    def _place(self, part: slice) -> None:
        pieces = spans(part.start, part.stop, CHECKPOINT_ROWS)
        leads = np.concatenate([self.coder.leads(self.memory.read(*span)) for span in pieces])
        for whole, own in zip(self.places, self.centres.places(leads), strict=True):
            whole[part] = own

    def _filled(self) -> tuple[NDArray[np.int64], Blocks, Records]:
        homes, words, empty = self.places.lists, TERMS + self.coder.screen // 4, self._scratch.empty
        sizes = np.bincount(homes, minlength=len(self.centres.lists))
        firsts = np.append(0, (-(-sizes // BLOCK)).cumsum())
        count, slots = int(firsts[-1]), empty((len(homes),), np.int64)
        _take_slots(homes, BLOCK * firsts, slots)
        blocks = empty((count, words, BLOCK), np.int32)
        fine = empty((count * BLOCK, fine_words(len(self.coder.directions))), np.int32)

        def fill(part: slice) -> None:
            values = self.memory.read(part.start, part.stop)
            screens, fine[slots[part]] = self.coder.listed(values)
            screens[:, NUMBER] = np.arange(part.start, part.stop)
            blocks.reshape(-1, words)[slots[part]] = screens

        def to_blocks(part: slice) -> None:
            _to_blocks(blocks, firsts[part.start :], sizes[part])

        self._by_rows(fill, CHECKPOINT_ROWS)
        list(_each(self.pool, to_blocks, len(sizes), 256))
        return firsts, blocks, fine
