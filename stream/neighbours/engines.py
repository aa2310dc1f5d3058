"""The engines that can run a search, and what `--engine auto` and `--search auto` stand for.

To add an engine, write a class with the members of `Engine`, list it in `_REGISTRY`, and add its
name to `settings.ENGINES`, from which `--help` offers it. No other code tests an engine's name.
"""

from dataclasses import replace
from typing import Protocol

from stream.neighbours.approx.search import OwnLists
from stream.neighbours.budget import Budget
from stream.neighbours.cuda.engine import CudaEngine
from stream.neighbours.exact.join import CpuExact, ExactJoin
from stream.neighbours.faiss.engine import FaissEngine
from stream.neighbours.interface import Exact, Searcher
from stream.neighbours.settings import Search
from stream.rows import View

AFFORDABLE = 2**46  # Pairs times columns: about 740,000 rows of 256, a minute or two on two cores.


class Engine(Protocol):
    """One value of `--engine`. It imports its libraries only when it is asked for a search."""

    name: str
    approx_suffix: str  # Sets its approximate graphs apart in the cache, if they differ from ours.

    def available(self) -> bool:
        """Whether it can run on this machine."""

    def require(self) -> None:
        """Raise an `InputError` that says what is missing, if it cannot run."""

    def speedup(self) -> float:
        """How many times the CPU's work `--search auto` lets it do exactly. This is a fixed figure
        for the hardware, and `--engine auto` takes the engine with the highest."""

    def exact(self, cpu: CpuExact, k: int, search: Search) -> Exact:
        """Its exact search of the rows that `cpu` searches, mostly for `k` neighbours."""

    def approximate(self, exact: ExactJoin, search: Search) -> Searcher:
        """Its approximate join, which leaves the recent rows to `exact`."""

    def working_bytes(self, rows: int, dim: int, budget: Budget) -> int:
        """At most what its approximate join of so many rows writes to the scratch folder."""


class CpuEngine(OwnLists):
    """`--engine cpu`: our own kernels, which run everywhere."""

    name = "cpu"

    def available(self) -> bool:
        return True

    def require(self) -> None:
        """It needs nothing."""

    def speedup(self) -> float:
        return 1

    def exact(self, cpu: CpuExact, k: int, search: Search) -> Exact:
        return cpu


_ENGINES: tuple[Engine, ...] = CpuEngine(), FaissEngine(), CudaEngine()  # The earlier wins a tie.
_REGISTRY = {engine.name: engine for engine in _ENGINES}


def installed() -> list[str]:
    """The names of the engines that can run here."""
    return [name for name, engine in _REGISTRY.items() if engine.available()]


def require(name: str) -> None:
    """Raise an `InputError` if the named engine cannot run here. `auto` always can."""
    if name != "auto":
        _REGISTRY[name].require()


def resolved(search: Search, learned: int, held_out: int, dim: int) -> Search:
    """`search` with no "auto" left, for so many learned and held-out rows of `dim` columns.

    The mode follows from the sizes and the hardware alone, never from timings or what is cached.
    """
    if search.engine == "auto":
        search = replace(search, engine=max(installed(), key=lambda n: _REGISTRY[n].speedup()))
    if search.mode == "auto":
        work = learned * (learned // 2 + held_out) * dim
        affordable = work <= AFFORDABLE * _REGISTRY[search.engine].speedup()
        search = replace(search, mode="exact" if affordable else "approx")
    return search


def candidates(search: Search) -> list[Search]:
    """The searches with no "auto" left that `search` allows here, for `--plan` to estimate."""
    found = []
    for name in installed() if search.engine == "auto" else [search.engine]:
        modes = [search.mode]
        if search.mode == "auto":
            modes = ["exact"] if _REGISTRY[name].speedup() == float("inf") else ["exact", "approx"]
        found += [replace(search, engine=name, mode=mode) for mode in modes]
    return found


def method(search: Search) -> str:
    """How a resolved search is called in its graphs' names and keys. Never change it."""
    if search.mode == "exact":
        return "exact"
    return f"approx{search.recall}-seed{search.seed}{_REGISTRY[search.engine].approx_suffix}"


def working_bytes(search: Search, rows: int, dim: int, budget: Budget) -> int:
    """At most what a resolved search of so many rows writes to the scratch folder."""
    if search.mode == "exact":
        return 0
    return _REGISTRY[search.engine].working_bytes(rows, dim, budget)


def exact_join(search: Search, memory: View, k: int, budget: Budget, *, cosine: bool) -> ExactJoin:
    """The exact join with the learned rows `memory`, on a resolved search's engine."""
    engine = _REGISTRY[search.engine]
    engine.require()
    cpu = CpuExact(memory, cosine, budget)
    return ExactJoin(cpu, k, engine.exact(cpu, k, search))


def searcher(search: Search, exact: ExactJoin) -> Searcher:
    """What finds a resolved search's graphs: `exact` itself, or an approximate join built on it."""
    if search.mode == "exact":
        return exact
    return _REGISTRY[search.engine].approximate(exact, search)
