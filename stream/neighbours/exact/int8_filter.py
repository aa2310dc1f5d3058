"""The int8 filter: packs codes for the register tile, and drives it over a tile of memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream.kernels.scalars import smaller
from stream.neighbours.exact.codes import Format, aligned_zeros, quantised
from stream.neighbours.exact.confirm import (
    NO_PAIRS,
    WIDEST_SPAN,
    Pending,
    confirm,
    room_for_pairs,
    span_start,
    visible_rows,
)
from stream.neighbours.exact.frame import Frame
from stream.neighbours.exact.operands import WORD, Memory, QueryChunk
from stream.neighbours.exact.register_tile import QUERIES, UNROLL, Tile, filter_tile
from stream.runtime.compiler import compiled_in_place


class QueryCodes(NamedTuple):
    groups: NDArray[np.uint32]  # (n / 6, d / 4, 6)
    starts: NDArray[np.uint32]  # (n, runs)
    slopes: NDArray[np.float32]  # (n,): 1 / scale
    lows: NDArray[np.float32]  # (n,)


class RowCodes(NamedTuple):
    panels: NDArray[np.uint32]  # (m / rows, d / 4, rows)
    scales: NDArray[np.float32]  # (m,)
    lows: NDArray[np.float32]  # (m,)


def _interleaved(codes: NDArray[np.int8], rows: int, flip: int) -> NDArray[np.uint32]:
    """(n, d) bytes -> (n / rows, d / 4, rows) words."""
    words = codes.view(np.uint32).reshape(len(codes) // rows, rows, -1).transpose(0, 2, 1)
    packed = aligned_zeros(words.shape, np.uint32)
    np.bitwise_xor(words, np.uint32(flip), out=packed)
    return packed


@compiled_in_place
def _sum_runs(codes: NDArray[np.int8], tile: Tile, out: NDArray[np.uint32]) -> None:
    for q in range(len(codes)):
        for r in range(out.shape[1]):
            first = r * tile.run
            low = high = 0
            for i in range(smaller(tile.run, codes.shape[1] - first) // 4):
                at = np.uint64(first + 4 * i)
                low -= 128 * (codes[q, at] + codes[q, at + np.uint64(1)])
                high -= 128 * (codes[q, at + np.uint64(2)] + codes[q, at + np.uint64(3)])
            out[q, r] = (low & 0xFFFF) | (high << 16) if tile.sums_per_lane == 2 else low + high


def _starts(codes: NDArray[np.int8], tile: Tile) -> NDArray[np.uint32]:
    """-128 * sum(code) for each query and run, as one 32-bit sum or two 16-bit ones."""
    starts = np.empty((len(codes), -(-codes.shape[1] // tile.run)), np.uint32)
    _sum_runs(codes, tile, starts)
    return starts


@compiled_in_place
def _scan(
    tile: Tile,
    queries: QueryChunk,
    query_codes: QueryCodes,
    memory: Memory,
    rows: RowCodes,
    stop: int,
    frame: Frame,
    offsets: NDArray[np.float32],
    bits: NDArray[np.uint64],
    pending: Pending,
) -> None:
    """Search the memory's rows before `stop`. The last three arguments are room to work in."""
    groups, starts, slopes, query_lows = query_codes
    panels, scales, lows = rows
    limits, count = queries.limits, NO_PAIRS
    while stop > 0:
        start = span_start(queries.horizons[0] - memory.first - stop, stop)
        for q in range(len(limits)):
            offsets[q] = (query_lows[q] - limits[q]) * slopes[q]
        for panel in range(start // tile.rows, stop // tile.rows):  # A panel stays in L1.
            byte = (panel * tile.rows - start) // 8
            for group in range(len(groups)):
                filter_tile(
                    tile, groups, starts, offsets, slopes, panels, scales, lows, bits,
                    group, panel, byte,
                )  # fmt: skip
        count = confirm(queries, memory, frame, bits, (start, stop), pending, count)
        stop = start


@dataclass(frozen=True)
class Int8Filter:
    tile: Tile

    @property
    def survivor_cost(self) -> float:
        return self.tile.survivor_cost

    @property
    def _formats(self) -> tuple[Format, Format]:
        """Of queries, and of memory."""
        run = self.tile.run if self.tile.sums_per_lane == 2 else 0
        queries = Format(QUERIES, 4 * UNROLL, self.tile.largest_query_code, run)
        return queries, queries._replace(row_multiple=WORD, largest=127)

    def encode_queries(self, rows: NDArray[np.float32], halves: NDArray[np.float32]) -> QueryCodes:
        codes, scales, lows = quantised(rows, halves, *self._formats)
        groups = _interleaved(codes, QUERIES, flip=0)
        return QueryCodes(groups, _starts(codes, self.tile), np.reciprocal(scales), lows)

    def encode_memory(self, rows: NDArray[np.float32], halves: NDArray[np.float32]) -> RowCodes:
        codes, *terms = quantised(rows, halves, *self._formats[::-1])
        return RowCodes(_interleaved(codes, self.tile.rows, flip=0x80808080), *terms)

    def scan(
        self,
        queries: QueryChunk,
        query_codes: QueryCodes,
        tiles: Sequence[tuple[Memory, RowCodes]],
        frame: Frame,
    ) -> None:
        padded, horizon = len(query_codes.starts), int(queries.horizons.max())
        bits = np.empty((padded, WIDEST_SPAN // WORD), np.uint64)
        room = np.zeros(padded, np.float32), bits, room_for_pairs(queries)
        for memory, rows in tiles:
            stop = visible_rows(horizon, memory)
            _scan(self.tile, queries, query_codes, memory, rows, stop, frame, *room)
