"""`--engine cuda`. Importing this imports neither torch nor Triton.

For tests, REPLAY_STREAM_DEVICES names torch devices to use in place of the GPUs: `cpu`, or
`cpu,cpu` for two. They run the torch path, or the Triton kernel if TRITON_INTERPRET=1 was set
before Triton was imported.
"""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from stream.errors import InputError
from stream.neighbours.cache import Block
from stream.neighbours.cuda import probe
from stream.neighbours.cuda.probe import CardFault
from stream.neighbours.exact.join import CpuExact
from stream.neighbours.interface import CPU_PACE, Exact
from stream.neighbours.settings import Search
from stream.neighbours.spot_check import SpotChecked
from stream.runtime.hashing import digest_of
from stream.runtime.machine import user_cache_folder
from stream.runtime.progress import log

if TYPE_CHECKING:
    from stream.neighbours.cuda.search import GpuSearch

DEVICES_VARIABLE = "REPLAY_STREAM_DEVICES"
_START_SECONDS = 15  # A guess at importing torch, and testing and timing the kernels.


def device_names() -> list[str]:
    """torch's names of the devices to search on."""
    if names := os.environ.get(DEVICES_VARIABLE):
        return names.split(",")
    if cause := probe.obstacle():
        raise CardFault(cause)
    return [f"cuda:{card.number}" for card in probe.best_cards()]


def _refusal(fault: CardFault) -> InputError:
    return InputError(f"--engine cuda cannot run: {fault}, or pass --engine cpu.")


class CudaExact:
    """The `Exact` search on the cards. If they fail and are `optional`, the CPU takes over."""

    def __init__(self, cpu: CpuExact, k: int, *, optional: bool) -> None:
        self._cpu, self._optional = cpu, optional
        self._searches: dict[int, GpuSearch] = {}  # Only the last k's, as each keeps rows there.
        self._failed, self.kernel_name = False, cpu.kernel_name
        try:
            search = self._search(k)
        except CardFault as fault:
            self._give_way(fault)
        else:
            self.kernel_name = search.kernel_name
            log.info("The exact search runs on %s.", search.description)

    def _search(self, k: int) -> "GpuSearch":
        if k not in self._searches:
            names = device_names()
            from stream.neighbours.cuda.selection import gpu_search

            self._searches.clear()
            self._searches[k] = gpu_search(self._cpu, k, names)
        return self._searches[k]

    def _give_way(self, fault: CardFault) -> None:
        if not self._optional:
            raise _refusal(fault) from None
        log.warning(
            "The GPU cannot search: %s. The CPU goes on, to the same graph. If that is too slow, "
            "run again with --engine cpu, so that --search auto can choose for the CPU.",
            fault,
        )
        self._failed, self.kernel_name = True, self._cpu.kernel_name
        self._searches.clear()

    def __call__(
        self,
        values: NDArray[np.float32],
        horizons: NDArray[np.int64],
        k: int,
        advance: Callable[[int], None] = lambda _: None,
    ) -> Block:
        if not self._failed:
            try:
                return Block(*self._search(k)(values, horizons, advance))
            except CardFault as fault:
                self._give_way(fault)
        return self._cpu(values, horizons, k, advance)


class CudaEngine:
    """The exact search runs on the cards. An approximate join's lists stay on the CPU."""

    name = "cuda"

    def available(self) -> bool:
        return not probe.obstacle()

    def require(self) -> None:
        try:
            device_names()
        except CardFault as fault:
            raise _refusal(fault) from None

    def fault(self) -> str:
        """Only torch can tell whether it has code for a card. A success is remembered, as an empty
        file, so that a later run whose graph is cached need not import it."""
        passed = user_cache_folder() / "cards" / digest_of(probe.driver(), probe.torch_build())
        try:
            names = device_names()
            if os.path.exists(passed):  # noqa: PTH110, as `Path.exists` raises for a closed folder.
                return ""
            from stream.neighbours.cuda.devices import working_devices

            working_devices(names)
        except CardFault as fault:
            return str(fault)
        with suppress(OSError):
            passed.parent.mkdir(parents=True, exist_ok=True)
            passed.touch()
        return ""

    def exact_seconds(self, work: float) -> float:
        speedup = probe.team_speedup(probe.best_cards())
        return _START_SECONDS + work / (CPU_PACE * speedup) if speedup else math.inf

    def speedup(self) -> float:
        """With no card here, the search is for a cluster's cards, which are taken to suffice."""
        return probe.team_speedup(probe.best_cards()) or math.inf

    def exact(self, cpu: CpuExact, k: int, search: Search) -> Exact:
        return SpotChecked(CudaExact(cpu, k, optional=search.engine_optional), cpu)
