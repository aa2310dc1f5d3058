"""`--engine faiss`. Importing this does not import faiss."""

import math

from stream.neighbours.exact.join import CpuExact
from stream.neighbours.interface import Exact
from stream.neighbours.settings import Search
from stream.neighbours.spot_check import SpotChecked
from stream.runtime import extras


class FaissEngine:
    """faiss's flat index for the exact search. An approximate join's lists are ours."""

    name = "faiss"

    def available(self) -> bool:
        return not extras.missing("faiss")

    def require(self) -> None:
        extras.require("faiss", "--engine faiss")

    def fault(self) -> str:
        return "" if self.available() else extras.remedy("faiss")

    def exact_seconds(self, work: float) -> float:
        """It runs only when it is named."""
        return math.inf

    def speedup(self) -> float:
        return 1

    def exact(self, cpu: CpuExact, k: int, search: Search) -> Exact:
        self.require()
        from stream.neighbours.faiss.flat import FlatExact, on_gpu

        return SpotChecked(FlatExact(cpu), cpu) if on_gpu() else FlatExact(cpu)
