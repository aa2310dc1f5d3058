"""`--engine faiss`. Importing this does not import faiss."""

import math

from stream.neighbours.approx.search import ApproxJoin
from stream.neighbours.budget import Budget
from stream.neighbours.exact.join import CpuExact, ExactJoin
from stream.neighbours.interface import Exact, Searcher
from stream.neighbours.settings import Search
from stream.neighbours.spot_check import SpotChecked
from stream.runtime import extras


class FaissEngine:
    """faiss's flat index for the exact search, and its IVF index for the approximate one."""

    name = "faiss"
    approx_suffix = "-faiss"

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
        from stream.neighbours.faiss.flat import FlatExact
        from stream.neighbours.faiss.volumes import on_gpu

        return SpotChecked(FlatExact(cpu), cpu) if on_gpu(1) else FlatExact(cpu)

    def approximate(self, exact: ExactJoin, search: Search) -> Searcher:
        from stream.neighbours.faiss.ivf import IvfIndex

        name = exact.kernel_name.replace("flat", "ivf")
        # On a GPU faiss places rows by their sketches, so the placing columns cannot be evened.
        return ApproxJoin(exact, search, IvfIndex, name, own_lists=False)

    def working_bytes(self, rows: int, dim: int, budget: Budget) -> int:
        """Its volumes are filled anew for each search, and never go to disk."""
        return 0
