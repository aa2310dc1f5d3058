"""`--engine cuda`. Importing this imports neither torch nor Triton.

For tests, REPLAY_STREAM_DEVICES names torch devices to use in place of the GPUs: `cpu`, or
`cpu,cpu` for two. They run the torch path, or the Triton kernel if TRITON_INTERPRET=1 was set
before Triton was imported.
"""

import math
import os
from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from stream.errors import InputError
from stream.neighbours.approx.search import OwnLists
from stream.neighbours.cache import Block
from stream.neighbours.cuda.probe import obstacle
from stream.neighbours.exact.join import CpuExact
from stream.neighbours.interface import Exact
from stream.neighbours.settings import Search
from stream.rows import View

if TYPE_CHECKING:
    from stream.neighbours.cuda.search import GpuSearch

DEVICES_VARIABLE = "REPLAY_STREAM_DEVICES"


def exact_search(memory: View, k: int, cosine: bool, pool: Executor, threads: int) -> "GpuSearch":
    """Called as an `ExactSearch` is. It keeps rows on the devices for as long as it lives."""
    from stream.neighbours.cuda.selection import gpu_search

    return gpu_search(memory, k, cosine, pool, threads, os.environ.get(DEVICES_VARIABLE, ""))


class CudaExact:
    """A device's search is made for one k, and keeps rows there. So only the last is kept."""

    def __init__(self, cpu: CpuExact, k: int) -> None:
        pool, threads = cpu.place.pool, cpu.place.threads
        self._make = partial(
            exact_search, cpu.memory, cosine=cpu.cosine, pool=pool, threads=threads
        )
        self._searches = {k: self._make(k)}
        self.kernel_name = self._searches[k].kernel_name

    def __call__(
        self,
        values: NDArray[np.float32],
        horizons: NDArray[np.int64],
        k: int,
        advance: Callable[[int], None] = lambda _: None,
    ) -> Block:
        if k not in self._searches:
            self._searches.clear()
            self._searches[k] = self._make(k)
        return Block(*self._searches[k](values, horizons, advance))


class CudaEngine(OwnLists):
    """The exact search runs on the cards. An approximate join's lists stay on the CPU."""

    name = "cuda"

    def available(self) -> bool:
        return not obstacle()

    def require(self) -> None:
        if not os.environ.get(DEVICES_VARIABLE) and (cause := obstacle()):
            raise InputError(f"--engine cuda cannot run: {cause}, or pass --engine cpu.")

    def speedup(self) -> float:
        return math.inf

    def exact(self, cpu: CpuExact, k: int, search: Search) -> Exact:
        return CudaExact(cpu, k)
