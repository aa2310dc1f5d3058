"""The engines that can run a search, and what `--engine auto` and `--search auto` stand for.

To add an engine, write a class with the members of `Engine`, list it in `_ENGINES`, and add its
name to `settings.ENGINES`, from which `--help` offers it. No other code tests an engine's name.
"""

import math
from dataclasses import replace
from typing import Protocol

from stream.neighbours.approx.search import ApproxJoin
from stream.neighbours.budget import Budget
from stream.neighbours.cuda.engine import CudaEngine
from stream.neighbours.exact.join import CpuExact, ExactJoin
from stream.neighbours.faiss.engine import FaissEngine
from stream.neighbours.interface import CPU_PACE, Exact, Searcher
from stream.neighbours.settings import Search
from stream.rows import View
from stream.runtime.machine import usable_threads
from stream.runtime.progress import log

AFFORDABLE = 2**46  # Pairs times columns: about 740,000 rows of 256, a minute or two on two cores.
_BRIEF = 2**43  # An exact search that is over before another engine would have started.


class Engine(Protocol):
    """One value of `--engine`. It imports its libraries only when it is asked for a search."""

    name: str

    def available(self) -> bool:
        """Whether it can run on this machine."""

    def require(self) -> None:
        """Raise an `InputError` that says what is missing, if it cannot run."""

    def fault(self) -> str:
        """Why `auto` must pass it over, with a remedy, or nothing. Finding out may take seconds."""

    def exact_seconds(self, work: float) -> float:
        """A rough time here for an exact search of so many pairs times columns, or infinity."""

    def speedup(self) -> float:
        """Its exact search's pace over two CPU cores', as a fixed figure for its hardware."""

    def exact(self, cpu: CpuExact, k: int, search: Search) -> Exact:
        """Its exact search of the rows that `cpu` searches, mostly for `k` neighbours.

        This raises an `InputError` if it cannot run, unless `search.engine_optional`.
        """


class CpuEngine:
    """`--engine cpu`: our own kernels, which run everywhere."""

    name = "cpu"

    def available(self) -> bool:
        return True

    def require(self) -> None:
        """It needs nothing."""

    def fault(self) -> str:
        return ""

    def exact_seconds(self, work: float) -> float:
        return work / (CPU_PACE * usable_threads() / 2)

    def speedup(self) -> float:
        return 1

    def exact(self, cpu: CpuExact, k: int, search: Search) -> Exact:
        return cpu


_CPU = CpuEngine()
_ENGINES: tuple[Engine, ...] = _CPU, FaissEngine(), CudaEngine()
_REGISTRY = {engine.name: engine for engine in _ENGINES}


def installed() -> list[str]:
    """The names of the engines that can run here."""
    return [name for name, engine in _REGISTRY.items() if engine.available()]


def require(name: str) -> None:
    """Raise an `InputError` if the named engine cannot run here. `auto` always can."""
    if name != "auto":
        _REGISTRY[name].require()


def _mode(search: Search, engine: Engine, work: int) -> str:
    """The asked mode, or the one that `auto` stands for on this engine.

    An exact search grows with the square of the rows, and an approximate one about evenly, on the
    CPU. So the length at which they meet grows with the speedup, and its work with the square.
    """
    if search.mode != "auto":
        return search.mode
    return "exact" if work <= AFFORDABLE * max(engine.speedup(), 1) ** 2 else "approx"


def _automatic(search: Search, work: int) -> Search:
    """`search` on the engine that `auto` stands for: the CPU, unless another would be quicker."""
    on_cpu = replace(search, engine=_CPU.name, mode=_mode(search, _CPU, work))
    if work <= _BRIEF:
        return on_cpu
    others = [e for e in _ENGINES if e is not _CPU and e.exact_seconds(work) < math.inf]
    if not others:
        return on_cpu
    rival = min(others, key=lambda engine: engine.exact_seconds(work))
    mode = _mode(search, rival, work)
    if mode == "approx" or _CPU.exact_seconds(work) <= rival.exact_seconds(work):
        log.info("--engine auto takes cpu, as %s would be no quicker for this stream.", rival.name)
        return replace(on_cpu, mode=mode)  # So that the number of cores never decides the graph.
    if fault := rival.fault():
        log.warning("--engine auto takes cpu, as %s cannot run: %s.", rival.name, fault)
        return on_cpu
    log.info("--engine auto takes %s.", rival.name)
    return replace(search, engine=rival.name, mode=mode, engine_optional=True)


def resolved(search: Search, learned: int, held_out: int, dim: int) -> Search:
    """`search` with no "auto" left, for so many learned and held-out rows of `dim` columns.

    The mode follows from the sizes and the hardware alone, never from timings or what is cached.
    """
    work = learned * (learned // 2 + held_out) * dim
    if search.engine == "auto":
        return _automatic(search, work)
    return replace(search, mode=_mode(search, _REGISTRY[search.engine], work))


def candidates(search: Search) -> list[Search]:
    """The searches with no "auto" left that `search` allows here, for `--plan` to estimate.

    All engines share the approximate join, so only the first is listed with it.
    """
    names = installed() if search.engine == "auto" else [search.engine]
    ways = [(names[0], "exact"), (names[0], "approx"), *((name, "exact") for name in names[1:])]
    return [replace(search, engine=n, mode=m) for n, m in ways if search.mode in ("auto", m)]


def exact_join(search: Search, memory: View, k: int, budget: Budget, *, cosine: bool) -> ExactJoin:
    """The exact join with the learned rows `memory`, on a resolved search's engine."""
    cpu = CpuExact(memory, cosine, budget)
    return ExactJoin(cpu, k, _REGISTRY[search.engine].exact(cpu, k, search))


def searcher(search: Search, exact: ExactJoin) -> Searcher:
    """What finds a resolved search's graphs: `exact` itself, or an approximate join built on it."""
    return exact if search.mode == "exact" else ApproxJoin(exact, search)
