"""Approximate graphs that an earlier version's method left in the cache.

Such a graph may have cost hours, so it is used if it is whole. It is the one case in which a cache
changes a result, and the run says so. Nothing can search for its blocks any more, so a graph that
lacks even one is passed over, and no graph ever has blocks of two methods.
"""

from concurrent.futures import Executor
from dataclasses import replace

from stream.errors import InputError
from stream.neighbours.cache import GraphCache
from stream.neighbours.graph import Graph, GraphKeys, Graphs
from stream.runtime.progress import log


class EarlierGraphs:
    """Puts them in the place of graphs that would otherwise need a search."""

    def __init__(self, keys: GraphKeys, cache: GraphCache | None, pool: Executor) -> None:
        self._cache, self._pool, self._k = cache or GraphCache([]), pool, keys.k
        versions = range(keys.version - 1, 0, -1) if cache and keys.search.mode == "approx" else ()
        self._keys = [replace(keys, version=version) for version in versions]
        self.used: set[str] = set()  # The graphs' names.

    def _listed(self, graph: Graph) -> bool:
        return all(any(self._cache.holds(key, self._k) for key in own) for own in graph.keys)

    def _whole(self, graph: Graph, graphs: Graphs) -> bool:
        """It reads every block, since damage that showed in mid-run could not be mended."""

        def sound(keys: tuple[str, ...], span: tuple[int, int]) -> bool:
            return any(self._cache.load(key, span[1] - span[0], self._k) for key in keys)

        return self._listed(graph) and all(self._pool.map(sound, graph.keys, graphs.spans()))

    def _announce(self, graph: Graph) -> None:
        if graph.name not in self.used:
            self.used.add(graph.name)
            log.warning(
                "Using the graph that an earlier version cached as %s-k%d. A new search may find "
                "other neighbours; for one, remove it with `feature-store clear-cache`.",
                graph.name,
                self._k,
            )

    def substituted(self, graphs: Graphs) -> Graphs:
        """`graphs`, with an earlier one for each that the cache does not hold in full."""
        each = list(graphs.each)
        for keys in self._keys:
            lacking = [index for index, graph in enumerate(each) if not self._listed(graph)]
            earlier = keys.graphs(graphs.wanted).each if lacking else []
            for index in lacking:
                if self._whole(earlier[index], graphs):
                    each[index] = replace(earlier[index], earlier=True)
                    self._announce(each[index])
        return replace(graphs, each=each)


def require_searchable(graphs: Graphs, which: tuple[int, ...]) -> None:
    """Raise an `InputError` if an earlier method made one of the graphs at these indexes."""
    for graph in (graphs.each[index] for index in which):
        if graph.earlier:
            raise InputError(
                f"The cached graph {graph.name} lost a block during the run, and an earlier "
                "version made the others. Run the command again, to search for all of it anew."
            )
