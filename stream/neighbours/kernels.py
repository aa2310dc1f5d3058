"""Which filters this CPU can run, and what the join asks of a filter."""

import os
from typing import Any, Protocol

import numpy as np
from numba.core.registry import cpu_target
from numpy.typing import NDArray

from stream.errors import InputError
from stream.neighbours.blas_filter import BlasFilter
from stream.neighbours.frame import Frame
from stream.neighbours.int8_filter import Int8Filter
from stream.neighbours.operands import Memory, Queries
from stream.neighbours.register_tile import Avx2, Avx512, Vnni

KERNEL_VARIABLE = "REPLAY_STREAM_KERNEL"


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
    # The features numba compiles for: the host's, unless its NUMBA_CPU_* settings say otherwise.
    features = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
    kernels: dict[str, Filter] = {}
    if "+avx512vnni" in features and "+avx512bw" in features:
        kernels["vnni"] = Int8Filter(Vnni())
    if "+avx512bw" in features:
        kernels["avx512"] = Int8Filter(Avx512())
    if "+avx2" in features:
        kernels["avx2"] = Int8Filter(Avx2())
    return kernels | {"blas": BlasFilter()}


def choose_kernel() -> tuple[str, Filter]:
    """The fastest filter, or the one that the environment names."""
    kernels = available_kernels()
    name = os.environ.get(KERNEL_VARIABLE) or next(iter(kernels))
    if name not in kernels:
        raise InputError(
            f"{KERNEL_VARIABLE} is '{name}', which this CPU cannot run. "
            f"Unset it, or set it to one of: {', '.join(kernels)}."
        )
    return name, kernels[name]
