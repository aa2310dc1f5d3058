"""Which engine and mode `auto` stands for, and the searcher for each."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from stream.neighbours.budget import Budget
from stream.neighbours.cache import Block
from stream.neighbours.cuda import engine as cuda
from stream.neighbours.exact import Exact
from stream.neighbours.searching import CpuEngine, ExactJoin, Searcher
from stream.neighbours.settings import Search
from stream.rows import View
from stream.runtime import extras

AFFORDABLE = 2**46  # Pairs times columns: about 740,000 rows of 256, a minute or two on two cores.


def installed() -> list[str]:
    return ["cpu"] + ["faiss"] * (not extras.missing("faiss")) + ["cuda"] * cuda.available()


def require(engine: str) -> None:
    if engine == "cuda":
        cuda.require()
    if engine == "faiss":
        extras.require("faiss", "--engine faiss")


def resolved(search: Search, learned: int, held_out: int, dim: int) -> Search:
    """The mode follows from sizes and the engine alone, never from timings or what is cached."""
    if search.engine == "auto":
        search = replace(search, engine="cuda" if cuda.available() else "cpu")
    if search.mode == "auto":
        affordable = learned * (learned // 2 + held_out) * dim <= AFFORDABLE
        search = replace(
            search, mode="exact" if affordable or search.engine == "cuda" else "approx"
        )
    return search


class _Cuda:
    """A device's search is made for one k, and keeps rows there. So only the last is kept."""

    def __init__(self, memory: View, k: int, cosine: bool, place: Budget) -> None:
        self._make = partial(
            cuda.exact_search, memory, cosine=cosine, pool=place.pool, threads=place.threads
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


def exact_join(engine: str, memory: View, k: int, cosine: bool, place: Budget) -> ExactJoin:
    require(engine)
    cpu = CpuEngine(memory, cosine, place)
    other: Exact | None = None
    if engine == "cuda":
        other = _Cuda(memory, k, cosine, place)
    if engine == "faiss":
        from stream.neighbours.faiss.flat import FlatEngine

        other = FlatEngine(cpu)
    return ExactJoin(cpu, k, other)


def searcher(search: Search, exact: ExactJoin) -> Searcher:
    if search.mode == "exact":
        return exact
    from stream.neighbours.approx.search import ApproxJoin

    if search.engine == "faiss":
        from stream.neighbours.faiss.ivf import IvfIndex

        return ApproxJoin(exact, search, IvfIndex)
    return ApproxJoin(exact, search)
