"""What the exact search asks of a filter, and which filters this CPU can run.

The int8 filter has its own file. The one here runs on any CPU: a float32 product, a span of rows at
a time, against the same limits.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from stream.kernels.cpu import chosen_kernel_name, kernel_names
from stream.neighbours.exact.codes import round_up
from stream.neighbours.exact.confirm import (
    NO_PAIRS,
    Count,
    confirm,
    room_for_pairs,
    span_start,
    visible_rows,
)
from stream.neighbours.exact.frame import Frame
from stream.neighbours.exact.int8_filter import Int8Filter
from stream.neighbours.exact.operands import WORD, Memory, QueryChunk
from stream.neighbours.exact.register_tile import Avx2, Avx512, Vnni
from stream.runtime.compiler import compiled_in_place


class Filter(Protocol):
    """Proposes every row that could be among a query's k best, and few others."""

    @property
    def survivor_cost(self) -> float:
        """How many pairs it filters, at full width, in the time that one survivor takes."""

    def encode_queries(self, rows: NDArray[np.float32], halves: NDArray[np.float32]) -> Any:
        """Placed, perhaps narrowed rows (n, width) -> codes for `scan`."""

    def encode_memory(self, rows: NDArray[np.float32], halves: NDArray[np.float32]) -> Any:
        """The same for memory rows."""

    def scan(
        self,
        queries: QueryChunk,
        query_codes: Any,
        tiles: Sequence[tuple[Memory, Any]],
        frame: Frame,
    ) -> None:
        """Update the queries' best with each tile of memory and its codes, recent rows first."""


def available_kernels() -> dict[str, Filter]:
    """The filters that run here, fastest first."""
    tiles: dict[str, Vnni | Avx512 | Avx2] = {"vnni": Vnni(), "avx512": Avx512(), "avx2": Avx2()}
    return {n: Int8Filter(tiles[n]) if n in tiles else BlasFilter() for n in kernel_names()}


def choose_kernel() -> tuple[str, Filter]:
    """The fastest filter, or the one that the environment names."""
    name = chosen_kernel_name()
    return name, available_kernels()[name]


Placed = tuple[NDArray[np.float32], NDArray[np.float32]]  # Rows (n, d) and their halves (n,).


@compiled_in_place
def _compare(
    products: NDArray[np.float32],
    halves: NDArray[np.float32],
    floors: NDArray[np.float32],
    survives: NDArray[np.bool_],
) -> None:
    for q in range(len(products)):
        floor = floors[q]
        for row in range(len(halves)):
            survives[q, row] = not products[q, row] - halves[row] < floor


def _survivors(
    products: NDArray[np.float32], halves: NDArray[np.float32], floors: NDArray[np.float32]
) -> NDArray[np.uint64]:
    """(n, m) products -> a bit for each, (n, words)."""
    survives = np.zeros((len(products), round_up(len(halves), WORD)), np.bool_)
    _compare(products, halves, floors, survives)
    return np.packbits(survives, axis=1, bitorder="little").view(np.uint64)


@dataclass(frozen=True)
class BlasFilter:
    survivor_cost: float = 2

    def encode_queries(self, rows: NDArray[np.float32], halves: NDArray[np.float32]) -> Placed:
        return rows, halves

    encode_memory = encode_queries

    def scan(
        self,
        queries: QueryChunk,
        query_codes: Placed,
        tiles: Sequence[tuple[Memory, Placed]],
        frame: Frame,
    ) -> None:
        pending, horizons = room_for_pairs(queries), queries.horizons
        for memory, (codes, halves) in tiles:
            stop, count = visible_rows(int(horizons.max()), memory), NO_PAIRS
            while stop > 0:
                start = span_start(int(horizons[0]) - memory.first - stop, stop)
                products = query_codes[0] @ codes[start:stop].T
                bits = _survivors(products, halves[start:stop], query_codes[1] - queries.limits)
                count = Count(confirm(queries, memory, frame, bits, (start, stop), pending, count))
                stop = start
