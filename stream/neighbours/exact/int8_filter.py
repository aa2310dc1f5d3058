"""The int8 filter: packs codes for the register tile, and drives it over a tile of memory."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream.neighbours.exact.codes import Format, aligned_zeros, quantised
from stream.neighbours.exact.confirm import (
    WIDEST_SPAN,
    confirm,
    room_for_pairs,
    span_start,
    visible_rows,
)
from stream.neighbours.exact.frame import Frame
from stream.neighbours.exact.operands import WORD, Memory, QueryChunk
from stream.neighbours.exact.register_tile import QUERIES, UNROLL, Tile, filter_tile
from stream.runtime.compiler import compiled


class QueryCodes(NamedTuple):
    groups: NDArray[np.uint32]  # (n / 6, d / 4, 6)
    starts: NDArray[np.uint32]  # (n, runs)
    scales: NDArray[np.float32]  # (n,)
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


@compiled
def _starts(codes: NDArray[np.int8], tile: Tile) -> NDArray[np.uint32]:
    """-128 * sum(code) for each query and run, as one 32-bit sum or two 16-bit ones."""
    starts = np.empty((len(codes), (codes.shape[1] + tile.run - 1) // tile.run), np.uint32)
    for q in range(len(codes)):
        for r in range(starts.shape[1]):
            run = codes[q, r * tile.run : (r + 1) * tile.run]
            low = high = 0
            for i in range(len(run) // 4):
                low -= 128 * (run[4 * i] + run[4 * i + 1])
                high -= 128 * (run[4 * i + 2] + run[4 * i + 3])
            starts[q, r] = (low & 0xFFFF) | (high << 16) if tile.sums_per_lane == 2 else low + high
    return starts


@compiled
def _scan(
    tile: Tile,
    queries: QueryChunk,
    query_codes: QueryCodes,
    memory: Memory,
    rows: RowCodes,
    frame: Frame,
) -> None:
    groups, starts, query_scales, query_lows = query_codes
    panels, scales, lows = rows
    offsets, slopes = np.empty(len(starts), np.float32), np.empty(len(starts), np.float32)
    for q in range(len(starts)):
        offsets[q], slopes[q] = 0, 1 / query_scales[q]
    words = np.empty((len(starts), WIDEST_SPAN // WORD), np.uint64)
    bits = words.view(np.uint8)
    pending, count = room_for_pairs(queries), int(np.int64(0))  # A literal 0 would compile twice.
    stop = visible_rows(queries, memory)
    while stop > 0:
        start = span_start(queries, memory, stop)
        for q, limit in enumerate(queries.limits):
            offsets[q] = (query_lows[q] - limit) * slopes[q]
        for panel in range(start // tile.rows, stop // tile.rows):  # A panel stays in L1.
            byte = (panel * tile.rows - start) // 8
            for group in range(len(groups)):
                filter_tile(
                    tile, groups, starts, offsets, slopes, panels, scales, lows, bits,
                    group, panel, byte,
                )  # fmt: skip
        count = confirm(queries, memory, frame, words, (start, stop), pending, count)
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
        codes, *terms = quantised(rows, halves, *self._formats)
        return QueryCodes(_interleaved(codes, QUERIES, flip=0), _starts(codes, self.tile), *terms)

    def encode_memory(self, rows: NDArray[np.float32], halves: NDArray[np.float32]) -> RowCodes:
        codes, *terms = quantised(rows, halves, *self._formats[::-1])
        return RowCodes(_interleaved(codes, self.tile.rows, flip=0x80808080), *terms)

    def scan(
        self,
        queries: QueryChunk,
        query_codes: QueryCodes,
        memory: Memory,
        rows: RowCodes,
        frame: Frame,
    ) -> None:
        _scan(self.tile, queries, query_codes, memory, rows, frame)
