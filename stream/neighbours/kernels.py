"""Which filters this CPU can run, and what the join asks of a filter."""

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from stream.kernels.cpu import chosen_kernel_name, kernel_names
from stream.neighbours.blas_filter import BlasFilter
from stream.neighbours.frame import Frame
from stream.neighbours.int8_filter import Int8Filter
from stream.neighbours.operands import Memory, Queries
from stream.neighbours.register_tile import Avx2, Avx512, Vnni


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
        self, queries: Queries, query_codes: Any, memory: Memory, rows: Any, frame: Frame
    ) -> None:
        """Update the queries' best with `memory`, recent rows first."""


def available_kernels() -> dict[str, Filter]:
    """The filters that run here, fastest first."""
    tiles: dict[str, Vnni | Avx512 | Avx2] = {"vnni": Vnni(), "avx512": Avx512(), "avx2": Avx2()}
    return {n: Int8Filter(tiles[n]) if n in tiles else BlasFilter() for n in kernel_names()}


def choose_kernel() -> tuple[str, Filter]:
    """The fastest filter, or the one that the environment names."""
    name = chosen_kernel_name()
    return name, available_kernels()[name]
