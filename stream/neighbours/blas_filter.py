"""The filter for any CPU: a float32 product, a span of rows at a time, against the same limits."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stream.neighbours.confirm import confirm, room_for_pairs, span_start, visible_rows
from stream.neighbours.frame import Frame
from stream.neighbours.operands import WORD, Memory, Queries
from stream.runtime.compiler import compiled

Placed = tuple[NDArray[np.float32], NDArray[np.float32]]  # Rows (n, d) and their halves (n,).


@compiled
def _survivors(
    products: NDArray[np.float32], halves: NDArray[np.float32], floors: NDArray[np.float32]
) -> NDArray[np.bool_]:
    """(n, m) products -> (n, m padded to whole words)."""
    n, m = products.shape
    survives = np.zeros((n, (m + WORD - 1) // WORD * WORD), np.bool_)
    for q in range(n):
        floor, scores, out = floors[q], products[q], survives[q]
        for row in range(m):
            out[row] = not scores[row] - halves[row] < floor
    return survives


@dataclass(frozen=True)
class BlasFilter:
    survivor_cost: float = 2

    def encode_queries(self, rows: NDArray[np.float32], halves: NDArray[np.float32]) -> Placed:
        return rows, halves

    encode_memory = encode_queries

    def scan(
        self, queries: Queries, query_codes: Placed, memory: Memory, rows: Placed, frame: Frame
    ) -> None:
        codes, halves = rows
        pending, count = room_for_pairs(queries), 0
        stop = visible_rows(queries, memory)
        while stop > 0:
            start = span_start(queries, memory, stop)
            products = query_codes[0] @ codes[start:stop].T
            survives = _survivors(products, halves[start:stop], query_codes[1] - queries.limits)
            bits = np.packbits(survives, axis=1, bitorder="little").view(np.uint64)
            count = confirm(queries, memory, frame, bits, (start, stop), pending, count)
            stop = start
