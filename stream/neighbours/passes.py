"""Which graphs serve a run, and which of them share a pass over the stream."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby

from stream.errors import InputError
from stream.neighbours import graph as sizes
from stream.neighbours.graph import Graph, Graphs, Wanted
from stream.neighbours.join import Join
from stream.neighbours.sample import cached_recall
from stream.runtime.progress import log
from stream.runtime.scratch import gigabytes

_BLOCKS_HELD = 4  # One being read, one in use, and their copies.


def _served(join: Join, graphs: Graphs, others: Iterable[Graph]) -> Graph:
    """The one graph of `graphs`, or a whole one of another method that passes its audit.

    Today's needs no audit to serve, since a search would give the same graph again.
    """
    for graph in others if join.cache and join.gaps(graphs) else ():
        alone = replace(graphs, each=[graph])
        if join.gaps(alone) or (recall := cached_recall(join, alone)) is None:
            continue
        name = f"{graph.name}-k{join.k}"
        found = f"An earlier version cached {name}, at a recall of {recall:.4f}."
        if recall >= join.search.recall:
            log.warning("%s It is used; `feature-store clear-cache` would remove it.", found)
            return replace(graph, earlier=True)
        log.info("%s It is searched again.", found)
    return graphs.each[0]


def graphs_for(join: Join, wanted: Wanted) -> Graphs:
    with join.timed():
        graphs = join.keys.graphs(wanted)
    each = []
    for index, graph in enumerate(graphs.each):
        one = wanted._replace(delays=wanted.delays[index : index + 1])
        others = (keys.graphs(one).each[0] for keys in join.keys.of_other_methods())
        each.append(_served(join, Graphs(one, join.inputs, [graph]), others))
    return replace(graphs, each=each)


def passes(join: Join, rows: int, timings: Iterable[tuple[int, int]]) -> list[Graphs]:
    """The graphs of `rows` rows at each (batch, delay), and of the test split, by pass.

    The delays of one batch share a pass over the stream while memory allows.
    """
    block = 8 * join.k * min(sizes.BLOCK_ROWS, rows)
    together = join.place.block_bytes // (_BLOCKS_HELD * block)
    if not together:
        raise InputError(
            f"{gigabytes(join.place.memory)} of memory is too little for {join.k:,} neighbours "
            "a row. Raise --memory, or take a smaller k."
        )
    wanted = []
    for batch, group in groupby(sorted(set(timings), reverse=True), lambda pair: pair[0]):
        delays = tuple(delay for _, delay in group)
        firsts = range(0, len(delays), together)
        wanted += [Wanted(rows, batch, delays[at : at + together]) for at in firsts]
    if join.inputs.test_rows:
        wanted.append(Wanted(rows))
    return [graphs_for(join, one) for one in wanted]


def at_test_points(join: Join, rows: int, points: Iterable[int]) -> list[Graphs]:
    """The test split's graphs when so many of the stream's `rows` rows are learned.

    Take them in ascending order, before the test split's own pass: the searches of an exact
    join then cost about as much together as that one alone.
    """
    join.tested_until = join.inputs.warm_rows + rows
    return [graphs_for(join, Wanted(rows, point=point)) for point in points]
