"""A join's blocks shared out, among the parts of a job array or the workers of a cluster.

Either way the blocks meet in the cache, and a replay then reads them as any others.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stream.neighbours.budget import on_worker
from stream.neighbours.cache import GraphCache
from stream.neighbours.graph import Graphs, Wanted
from stream.neighbours.join import Gap, Join, runs
from stream.neighbours.passes import graphs_for
from stream.neighbours.sample import exact_sample
from stream.neighbours.settings import Search
from stream.rows import StreamRows
from stream.runtime.cluster import Cluster
from stream.runtime.progress import Task, progress
from stream.runtime.scratch import Scratch

_UNITS_PER_WORKER = 2  # Of an approximate join, each of which reads all earlier rows again.


class BlockRange(NamedTuple):
    """A piece of a join's work: blocks `first`..`stop`, or with none the audit's sample."""

    wanted: Wanted
    first: int = 0
    stop: int = 0

    def __str__(self) -> str:
        return f"graph blocks {self.first} to {self.stop - 1}" if self.stop else "the audit"


def _gaps(join: Join, graphs: Graphs, unit: BlockRange) -> list[Gap]:
    return [gap for gap in join.gaps(graphs) if unit.first <= gap.number < unit.stop]


def _do(join: Join, unit: BlockRange, task: Task) -> None:
    assert join.cache
    graphs = graphs_for(join, unit.wanted)
    if not unit.stop:
        exact_sample(join, graphs)
    for run in runs(_gaps(join, graphs, unit)):
        for blocks in join.searched(graphs, run, task):
            if join.cache.failure:  # Nobody would ever see the rest.
                raise join.cache.failure
            task.advance(len(blocks[0].rows), 0)


def _shares(costs: list[float], count: int) -> list[int]:
    """For each block in order, which of `count` stretches of about equal cost it falls in."""
    each = np.add(costs, 1.0)
    return list(map(int, (each.cumsum() - each / 2) / each.sum() * count))


def _audits(join: Join, passes: list[Graphs]) -> list[BlockRange]:
    return [BlockRange(graphs.wanted) for graphs in passes] if join.search.mode == "approx" else []


def search_part(join: Join, passes: list[Graphs], part: int, parts: int) -> int:
    """Cache the blocks of part `part`, from 1, and count them. What is cached moves no border."""
    blocks = [
        (graphs, Gap(number, *span, (len(graphs.each) - 1,)))
        for graphs in passes
        for number, span in enumerate(graphs.spans())
    ]
    owners = _shares([join.cost(*block) for block in blocks], parts)
    own = [block for block, owner in zip(blocks, owners, strict=True) if owner == part - 1]
    units, work = [], 0.0
    for graphs in passes:
        if numbers := [gap.number for of, gap in own if of is graphs]:
            units.append(BlockRange(graphs.wanted, numbers[0], numbers[-1] + 1))
            work += sum(join.cost(graphs, gap) for gap in _gaps(join, graphs, units[-1]))
    with progress(f"Neighbours, part {part}", work) as task:
        for unit in units + _audits(join, passes)[part - 1 :: parts]:
            _do(join, unit, task)
    return len(own)


@dataclass
class _JoinOnWorker:
    """A worker opens the store and keys the blocks itself, and keeps its lists between units."""

    open_rows: Callable[[Scratch], StreamRows]
    metric: str
    k: int
    search: Search
    folders: list[Path]
    memory: int
    scratch: Path

    @cached_property
    def _join(self) -> Join:
        place = on_worker(self.memory, self.scratch)
        inputs = self.open_rows(place.scratch)
        return Join(inputs, self.metric, self.k, self.search, GraphCache(self.folders), place)

    def __call__(self, unit: BlockRange) -> list[str]:
        join = self._join
        assert join.cache
        join.cache.refresh()
        _do(join, unit, Task(1, lambda *_: None))
        return list(join.kernels)


def search_on(
    cluster: Cluster, join: Join, passes: list[Graphs], open_rows: Callable[[Scratch], StreamRows]
) -> None:
    """Have the workers cache all that is lacking. `open_rows` gives a worker the join's rows."""
    assert join.cache
    costs: dict[BlockRange, float] = {}
    for graphs in passes:
        gaps = join.gaps(graphs)
        each = [join.cost(graphs, gap) for gap in gaps]
        owners = list(range(len(gaps)))
        if gaps and join.search.mode == "approx":
            owners = _shares(each, _UNITS_PER_WORKER * cluster.workers)
        for owner in dict.fromkeys(owners):
            first, stop = owners.index(owner), owners.index(owner) + owners.count(owner)
            unit = BlockRange(graphs.wanted, gaps[first].number, gaps[stop - 1].number + 1)
            costs[unit] = sum(each[first:stop])
    if not (units := list(costs)):
        return
    if join.search.mode == "exact":  # The longest first, so that the workers end together.
        units.sort(key=costs.__getitem__, reverse=True)
    folders = [folder.absolute() for folder in join.cache.folders]
    settings = join.metric, join.k, join.search, folders, join.place.memory
    worker = _JoinOnWorker(open_rows, *settings, join.place.scratch.folder.absolute())
    with join.timed(), progress("Neighbours, on the cluster", sum(costs.values())) as task:
        for unit, kernels in cluster.run(worker, units + _audits(join, passes)):
            join.kernels |= dict.fromkeys(kernels)
            task.advance(0, costs.get(unit, 0))
    join.cache.refresh()
