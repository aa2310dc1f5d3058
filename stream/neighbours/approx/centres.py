"""The lists' centres: fitting them by k-means, and finding those nearest to a row.

Centres are themselves coded as residuals in a few lists, so the kernel that scans rows gives a
row's gaps to all of them.
"""

from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream.kernels.llvm import count_bits, lowest_bit
from stream.kernels.scalars import bits_of, float_of, larger, smaller
from stream.neighbours.approx.gap_tile import PANEL, QUERY_OFFSET, GapTile, at_most, gap_tile
from stream.neighbours.approx.lists import Coded, Lists, fine_codes, packed, residual_codes
from stream.neighbours.approx.residuals import encode_residual
from stream.neighbours.approx.shortlist import gap_of, gaps_of, key_of_gap, rows_of, select
from stream.neighbours.approx.sketch import Sketches
from stream.neighbours.exact.codes import aligned_zeros, round_up
from stream.neighbours.exact.register_tile import QUERIES
from stream.runtime.compiler import compiled, compiled_bare

PHASES = 1, 8  # A query's nearest so many lists come before its others.
_LEAST_GROUPS = 24
_PAIRS_PER_TASK = 2**21
_ROUNDS = 6
_NEAREST = 8
_FAINTEST = np.float32(1e-30)


class _Room(NamedTuple):
    """For six rows' gaps to all centres."""

    codes: NDArray[np.uint32]  # (6, width / 4)
    terms: NDArray[np.float32]  # (3, 6): scales, halves, and thresholds that nothing reads
    tiled: NDArray[np.float32]  # (6, the longest list)
    bits: NDArray[np.uint8]
    gaps: NDArray[np.float32]  # (6, centres): all positive, in the lists' order, then infinite
    numbers: NDArray[np.int32]  # (centres,): in the lists' order
    keys: NDArray[np.uint64]  # (centres,)


@compiled_bare
def _measure(tile: GapTile, lists: Lists, rows: NDArray[np.float32], room: _Room) -> None:
    """Fill `room.gaps` for up to six rows."""
    codes, terms, tiled, bits, gaps, _, _ = room
    scales, halves, done = terms[0], terms[1], 0
    for which in range(len(lists.sizes)):
        for s in range(len(rows)):
            scales[s], halves[s] = encode_residual(
                rows, s, lists.centres, which, codes, s, QUERY_OFFSET
            )
        size = lists.sizes[which]
        for place in range(0, size, PANEL):
            panel = lists.chains[lists.firsts[which] + place // PANEL]
            gap_tile(
                tile, codes, scales, terms[2], lists.panels, lists.terms, tiled, bits, panel, place
            )
        for s in range(len(rows)):
            source, target, half = tiled[s], gaps[s, done:], halves[s]
            for i in range(np.uint64(size)):
                target[i] = larger(source[i] + half, _FAINTEST)
        done += size


@compiled_bare
def _count(gaps: NDArray[np.float32], bound: np.float32) -> int:
    count = np.uint64(0)
    for first in range(0, len(gaps), PANEL):
        count += count_bits(at_most(gaps, first, bound))
    return int(np.int64(count))


@compiled_bare
def _keep(room: _Room, s: int, bound: np.float32) -> int:
    """Put the centres within `bound` in `room.keys`, and return how many they are."""
    gaps, count = room.gaps[s], np.uint64(0)
    for first in range(0, len(gaps), PANEL):
        bits = at_most(gaps, first, bound)
        while bits:
            at = np.uint64(first) + lowest_bit(bits)
            room.keys[count] = key_of_gap(gaps[at], room.numbers[at])
            bits &= bits - np.uint64(1)
            count += np.uint64(1)
    return int(np.int64(count))


@compiled_bare
def _least(room: _Room, s: int, wanted: int) -> None:
    """Put the `wanted` nearest centres first in `room.keys`. A bisection finds a few more."""
    gaps = room.gaps[s]
    low = high = bits_of(gaps[0])
    for i in range(np.uint64(len(room.numbers))):
        low, high = smaller(low, bits_of(gaps[i])), larger(high, bits_of(gaps[i]))
    if wanted == 1:
        high = low
    while low < high:
        middle = np.int32(low + (high - low) // 2)
        count = _count(gaps, float_of(middle))
        low, high = (np.int32(middle + 1), high) if count < wanted else (low, middle)
        if wanted <= count <= wanted + wanted // 2 + 16:
            break
    select(room.keys, _keep(room, s, float_of(high)), wanted)


@compiled_bare
def _nearest(
    tile: GapTile, lists: Lists, rows: NDArray[np.float32], room: _Room, out: NDArray[np.uint64]
) -> None:
    for first in range(0, len(rows), QUERIES):
        _measure(tile, lists, rows[first : first + QUERIES], room)
        for s in range(smaller(QUERIES, len(rows) - first)):
            _least(room, s, out.shape[1])
            for i in range(out.shape[1]):
                out[first + s, i] = room.keys[i]


@compiled_bare
def _within_reach(room: _Room, s: int, reach: float) -> int:
    """Put those centres in `room.keys`, as `reaches` defines them, and return how many they are."""
    few, total = smaller(_NEAREST, len(room.numbers)), 0.0
    _least(room, s, few)
    for i in range(few):
        total += float(gap_of(room.keys[i]))
    bound = (total / few + reach * np.sqrt(total / few)) * (1 + 2.0**-20)
    return _keep(room, s, np.float32(smaller(bound, 1e38)))


@compiled_bare
def _probed(
    tile: GapTile,
    lists: Lists,
    rows: NDArray[np.float32],
    effort: tuple[float, int, int],
    room: _Room,
    out: NDArray[np.int32],
) -> None:
    reach, most, level = effort
    for first in range(0, len(rows), QUERIES):
        _measure(tile, lists, rows[first : first + QUERIES], room)
        for s in range(smaller(QUERIES, len(rows) - first)):
            reached = _within_reach(room, s, reach)
            count = smaller(smaller(larger(reached, 1), most) << level, out.shape[1])
            if count != reached:
                _least(room, s, count)
            unordered = count
            for edge in (PHASES[1], PHASES[0]):
                if edge < unordered:
                    select(room.keys, unordered, edge)
                    unordered = edge
            for i in range(out.shape[1]):
                out[first + s, i] = np.int32(room.keys[i]) if i < count else -1


def reaches(keys: NDArray[np.uint64]) -> NDArray[np.float32]:
    """How far beyond a query's nearest few centres each of its sorted centres (n, m) lies.

    A boundary's distance from the query is the excess gap over the distance between centres, and
    that grows as the root of the nearest gaps. The nearest centre is always in reach.
    """
    gaps = gaps_of(keys)
    usual = gaps[:, :_NEAREST].mean(axis=1, keepdims=True, dtype=np.float64)
    beyond: NDArray[np.float32] = (gaps - usual) / np.sqrt(usual)
    beyond[:, 0] = -np.inf
    return beyond


@compiled
def list_means(
    values: NDArray[np.float32], lists: NDArray[np.int32], centres: NDArray[np.float32]
) -> NDArray[np.float32]:
    """The mean of each list's rows. A list with no rows keeps its centre."""
    sums, counts = np.zeros(centres.shape), np.zeros(len(centres))
    for r in range(len(values)):
        counts[lists[r]] += 1
        total, value = sums[lists[r]], values[r]
        for i in range(len(value)):
            total[i] += value[i]
    means = centres.copy()
    for which in range(len(means)):
        for i in range(means.shape[1] if counts[which] else 0):
            means[which, i] = sums[which, i] / counts[which]
    return means


def _groups_of(values: NDArray[np.float32], tile: GapTile) -> NDArray[np.int32]:
    """One group, unless several are much tighter: codes blur rows far from their middle."""
    one = np.zeros(len(values), np.int32)
    if len(values) <= 2 * _LEAST_GROUPS:
        return one

    def spread(middles: NDArray[np.float32]) -> float:
        return float(np.square(values - middles, dtype=np.float64).mean())

    above = k_means(values, max(len(values) // 64, _LEAST_GROUPS), tile, rounds=3)
    several = above.assigned(values)
    tighter = spread(above.values[several]) < spread(list_means(values, one, values[:1])) / 8
    return several if tighter else one


class Centres:
    """The lists' centres, coded so that the nearest to a row are found quickly."""

    def __init__(
        self, values: NDArray[np.float32], tile: GapTile, groups: NDArray[np.int32] | None = None
    ) -> None:
        """values: (lists, width). `groups` (lists,) are those of an earlier round of k-means."""
        self.values, self._tile, count = values, tile, len(values)
        self.groups = groups = _groups_of(values, tile) if groups is None else groups
        middles = list_means(values, groups, values[: groups.max() + 1])
        codes = residual_codes(Sketches(values, np.zeros(count, np.float32)), middles, groups)
        coded = Coded(codes, fine_codes(None), groups, np.arange(count, dtype=np.int32))
        self._lists = packed(coded, middles)
        self._numbers = groups.argsort(kind="stable").astype(np.int32)

    def __len__(self) -> int:
        return len(self.values)

    def _room(self) -> _Room:
        longest = round_up(int(self._lists.sizes.max()), PANEL)
        return _Room(
            aligned_zeros((QUERIES, self.values.shape[1] // 4), np.uint32),
            np.zeros((3, QUERIES), np.float32),
            aligned_zeros((QUERIES, longest), np.float32),
            np.empty((QUERIES, longest // 8), np.uint8),
            np.full((QUERIES, round_up(len(self), PANEL)), np.inf, np.float32),
            self._numbers,
            np.empty(len(self), np.uint64),
        )

    def nearest(self, rows: NDArray[np.float32], count: int) -> NDArray[np.uint64]:
        """(n, width) -> (n, count) shortlist keys, nearest first."""
        keys = np.empty((len(rows), count), np.uint64)
        _nearest(self._tile, self._lists, rows, self._room(), keys)
        if count > 1:
            keys.sort(axis=1)
        return keys

    def probed(
        self, rows: NDArray[np.float32], reach: float, most: int, level: int
    ) -> NDArray[np.int32]:
        """The lists that each row probes, and then -1: the nearest first, and others by `PHASES`.

        They are those within `reach`, up to `most`. Each level doubles their number.
        """
        lists = np.empty((len(rows), min(most << level, len(self))), np.int32)
        _probed(self._tile, self._lists, rows, (reach, most, level), self._room(), lists)
        return lists

    def assigned(
        self, rows: NDArray[np.float32], pool: Executor | None = None
    ) -> NDArray[np.int32]:
        if pool is None:
            return rows_of(self.nearest(rows, 1)[:, 0])
        step = max(1024, _PAIRS_PER_TASK // len(self))
        parts = np.split(rows, range(step, len(rows), step))
        return np.concatenate(list(pool.map(self.assigned, parts)))


def k_means(
    sample: NDArray[np.float32],
    count: int,
    tile: GapTile,
    pool: Executor | None = None,
    rounds: int = _ROUNDS,
) -> Centres:
    """At most `count` centres, starting from evenly spaced rows of the sample (n, width)."""
    centres = Centres(sample[:: -(-len(sample) // count)].copy(), tile)
    for _ in range(rounds):
        means = list_means(sample, centres.assigned(sample, pool), centres.values)
        centres = Centres(means, tile, centres.groups)
    return centres
