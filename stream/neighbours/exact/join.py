"""The exact join of a run of queries, at one or more delays, on any engine.

The engine searches up to the least horizons. Each further set of horizons adds only a band of rows,
which the CPU searches with the neighbours so far as its limits. In a narrow band rows cost more to
encode than to scan. So each thread takes a run of queries from first to last, with the rows that
they see, and many runs share the fitting of one frame.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from stream.neighbours.budget import Budget
from stream.neighbours.cache import Block
from stream.neighbours.exact.filters import choose_kernel
from stream.neighbours.exact.search import ExactSearch, Known, Scan, Tiling
from stream.neighbours.interface import Advance, Exact, Queries, joined_blocks
from stream.rows import View, read_only

_LONGEST_PASS = 65_536
_BAND_ON_CPU = 8192  # Beside a device, a wider band is quicker searched afresh.
_BAND_TILE = 512
_QUERIES_PER_FIT, _QUERIES_PER_TASK = 65_536, 8192
_TILES_AT_ONCE = 4


@dataclass(frozen=True)
class CpuExact:
    """The exact search with our own CPU kernels."""

    memory: View
    cosine: bool
    place: Budget

    @property
    def kernel_name(self) -> str:
        return choose_kernel()[0]

    @cached_property
    def dim(self) -> int:
        return int(self.memory.read(0, 1).shape[1])

    def tiling(self, queries: int) -> Tiling:
        tiling = Tiling.fitting(self.dim, queries, self.place.threads)
        # A tile is held as values, placed rows and two kinds of code.
        room = self.place.index_bytes // (12 * tiling.tile_rows * self.dim)
        return replace(tiling, tiles_at_once=max(1, min(tiling.tiles_at_once, room)))

    def search(self, values: NDArray[np.float32], k: int) -> ExactSearch:
        tiling = self.tiling(len(values))
        return ExactSearch(self.memory, k, self.cosine, choose_kernel()[1], tiling, self.place.pool)

    def __call__(
        self,
        values: NDArray[np.float32],
        horizons: NDArray[np.int64],
        k: int,
        advance: Callable[[int], None] = lambda _: None,
    ) -> Block:
        return Block(*self.search(values, k)(values, horizons, advance))


class ExactJoin:
    """Searches for the least horizons, then only the band up to each further set."""

    def __init__(self, cpu: CpuExact, k: int, engine: Exact | None = None) -> None:
        self.memory, self.cosine, self.place, self.k = cpu.memory, cpu.cosine, cpu.place, k
        self.cpu, self.engine = cpu, engine or cpu
        self.kernel_name, self.dim = self.engine.kernel_name, cpu.dim

    def _bytes_per_query(self, graphs: int) -> int:
        return 8 * self.dim + (40 + 8 * graphs) * self.k

    def batch_rows(self, learned: int, graphs: int) -> int:
        room = self.place.batch_bytes // self._bytes_per_query(graphs)
        return max(1, min(_LONGEST_PASS, 2**25 // self.dim, room))

    def bytes_held(self, learned: int, graphs: int) -> int:
        queries = min(learned, self.batch_rows(learned, graphs)) * self._bytes_per_query(graphs)
        tiling = self.cpu.tiling(_LONGEST_PASS)
        return queries + min(learned, tiling.tile_rows * tiling.tiles_at_once) * 12 * self.dim

    def completed(
        self, values: NDArray[np.float32], horizons: NDArray[np.int64], known: Known, tile: int = 0
    ) -> Block:
        """The neighbours among those `known` and the rows from their starts to the horizons.

        Give a `tile` where the queries' bands are narrow. Each then begins at a multiple of it.
        """
        if tile:
            search = self.cpu.search(values, self.k)
            return _searched_bands(search, values, horizons, known, tile, self.place)
        found, step = [], self.batch_rows(0, 1)
        for first in range(0, len(values), step):
            part = slice(first, first + step)
            search, own = self.cpu.search(values[part], self.k), known.at(part)
            found.append(Block(*search(values[part], horizons[part], lambda _: None, own)))
        return joined_blocks(found)

    def scattered(
        self,
        values: NDArray[np.float32],
        horizons: list[NDArray[np.int64]],
        advance: Advance = lambda _: None,
    ) -> list[Block]:
        """For queries from all over the stream: two passes, however many the sets of horizons."""
        least, *others = horizons
        first, count = self.engine(values, least, self.k, advance), len(others)
        if not count:
            return [first]
        again = np.arange(len(least)).repeat(count)
        known, ends = Known(least[again], first.at(again)), np.stack(others, axis=1).ravel()
        tile = _BAND_TILE if (ends - known.starts).max() <= _BAND_ON_CPU else 0
        rest = self.completed(read_only(values[again]), ends, known, tile)
        return [first, *(rest.at(slice(at, None, count)).copy() for at in range(count))]

    def pieces(
        self, queries: Queries, start: int, stop: int, advance: Advance
    ) -> Iterator[list[Block]]:
        step = self.batch_rows(stop, len(queries.horizons))
        for first, last in spans(start, stop, step):
            values = queries.view.read(queries.first + first, queries.first + last)
            before = queries.horizons[0](first, last)
            blocks = [self.engine(values, before, self.k, advance)]
            for limits in queries.horizons[1:]:
                horizons = limits(first, last)
                band = horizons - before
                narrow, known = band.max() <= _BAND_ON_CPU, Known(before, blocks[-1])
                if narrow or self.engine is self.cpu:
                    tile = _BAND_TILE if narrow else 0
                    blocks.append(self.completed(values, horizons, known, tile))
                else:
                    blocks.append(self.engine(values, horizons, self.k))
                advance(float(band.sum()))
                before = horizons
            yield blocks


class GrowingJoin(ExactJoin):
    """The same held-out rows at one horizon after another, each search going on from the last.

    It keeps the encoded queries between searches, as far as memory allows.
    """

    def __init__(self, cpu: CpuExact, k: int, last_horizon: int) -> None:
        super().__init__(cpu, k)
        self._last_horizon = last_horizon
        self._scans: dict[int, Scan] = {}  # By their first query.

    def pieces(
        self, queries: Queries, start: int, stop: int, advance: Advance
    ) -> Iterator[list[Block]]:
        step, horizon = self.batch_rows(stop, 1), int(queries.horizons[0](0, 1)[0])
        for first, last in spans(start, stop, step):
            scan = self._scans.pop(first, None)
            if scan is None or scan.covered > horizon or len(scan) != last - first:
                values = queries.view.read(first, last)
                horizons = np.full(len(values), self._last_horizon)
                scan = Scan(self.cpu.search(values, self.k), values, horizons)
            advance(float(scan.covered) * len(scan))
            scan.cover(horizon, advance)
            if last * self._bytes_per_query(1) <= self.place.batch_bytes:
                self._scans[first] = scan
            found = Block(*scan.found())
            early = found.rows >= horizon  # A zero query is given the first k rows at once.
            found.rows[early], found.distances[early] = -1, np.inf
            yield [found]


def spans(start: int, stop: int, step: int) -> Iterator[tuple[int, int]]:
    return ((first, min(first + step, stop)) for first in range(start, stop, step))


@dataclass(frozen=True)
class Stretch:
    """A view's rows from `first` on, read in one go: a tile is too short to pay for a read."""

    first: int
    rows: NDArray[np.float32]

    def __len__(self) -> int:
        return self.first + len(self.rows)

    def read(self, start: int, stop: int) -> NDArray[np.float32]:
        return self.rows[start - self.first : stop - self.first]


def _held(view: View, start: int, stop: int, room: int) -> View:
    return Stretch(start, view.read(start, stop)) if 0 < stop - start <= room else view


def _searched_bands(
    search: ExactSearch,
    values: NDArray[np.float32],
    horizons: NDArray[np.int64],
    known: Known,
    tile: int,
    place: Budget,
) -> Block:
    """What `search` would find from `known` on, searched in tiles of `tile` rows."""
    alone = replace(search, tiling=Tiling(tile, _TILES_AT_ONCE, tile), pool=None)
    count, each = len(values), 12 * values.shape[1] + 48 * search.k
    size = min(_QUERIES_PER_TASK, place.task_bytes // each, -(-count // place.threads))
    size = -(-max(size, 1) // tile) * tile
    fitted = [slice(at, at + _QUERIES_PER_FIT) for at in range(0, count, _QUERIES_PER_FIT)]
    fits = list(place.pool.map(lambda s: alone.fit(values[s], horizons[s], known.at(s)), fitted))
    found = Block(np.empty((count, search.k), np.int32), np.empty((count, search.k), np.float32))

    def fill(first: int) -> None:
        part, fit = slice(first, first + size), fits[first // _QUERIES_PER_FIT]
        start, stop = int(known.starts[first]) // tile * tile, int(horizons[part].max())
        own = replace(alone, memory=_held(search.memory, start, stop, 2 * size))
        found.rows[part], found.distances[part] = own(
            values[part], horizons[part], lambda _: None, known.at(part), fit
        )

    list(place.pool.map(fill, range(0, count, size)))
    return found
