"""What a join asks of a way of searching, and the exact way."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from stream.neighbours.bands import searched_bands
from stream.neighbours.budget import Budget
from stream.neighbours.cache import Block
from stream.neighbours.exact import Exact, ExactSearch, Known, Tiling
from stream.neighbours.kernels import choose_kernel
from stream.rows import View

Advance = Callable[[float], None]
Horizons = Callable[[int, int], NDArray[np.int64]]
_LONGEST_PASS = 65_536
_BAND_ON_CPU = 8192  # Beside a device, a wider band is quicker searched afresh.
_BAND_TILE = 512


@dataclass(frozen=True)
class Queries:
    """Query i is row `first` + i of the view. Each set of horizons reaches as far as the last."""

    view: View
    first: int
    horizons: list[Horizons]
    held_out: bool


class Searcher(Protocol):
    kernel_name: str

    def batch_rows(self, learned: int, graphs: int) -> int:
        """About how many queries are searched at once, when `learned` rows are."""

    def bytes_held(self, learned: int, graphs: int) -> int:
        """About the most that a search of `learned` rows allocates."""

    def pieces(
        self, queries: Queries, start: int, stop: int, advance: Advance
    ) -> Iterator[list[Block]]:
        """Queries `start`..`stop` in order, some at a time: a block for each set of horizons.

        `advance` is told of progress in the units of `Search.cost`.
        """


def joined_blocks(blocks: Sequence[Block]) -> Block:
    return blocks[0] if len(blocks) == 1 else Block(*map(np.concatenate, zip(*blocks, strict=True)))


@dataclass(frozen=True)
class CpuEngine:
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

    def __init__(self, cpu: CpuEngine, k: int, engine: Exact | None = None) -> None:
        self.memory, self.cosine, self.place, self.k = cpu.memory, cpu.cosine, cpu.place, k
        self._cpu, self.engine = cpu, engine or cpu
        self.kernel_name, self.dim = self.engine.kernel_name, cpu.dim

    def _bytes_per_query(self, graphs: int) -> int:
        return 8 * self.dim + (40 + 8 * graphs) * self.k

    def batch_rows(self, learned: int, graphs: int) -> int:
        room = self.place.batch_bytes // self._bytes_per_query(graphs)
        return max(1, min(_LONGEST_PASS, 2**25 // self.dim, room))

    def bytes_held(self, learned: int, graphs: int) -> int:
        queries = min(learned, self.batch_rows(learned, graphs)) * self._bytes_per_query(graphs)
        tiling = self._cpu.tiling(_LONGEST_PASS)
        return queries + min(learned, tiling.tile_rows * tiling.tiles_at_once) * 12 * self.dim

    def completed(
        self, values: NDArray[np.float32], horizons: NDArray[np.int64], known: Known, tile: int = 0
    ) -> Block:
        """`known`, and the rows from its starts on. A `tile` suits queries whose narrow bands
        overlap, and each band then begins at a multiple of it."""
        if tile:
            search = self._cpu.search(values, self.k)
            return searched_bands(search, values, horizons, known, tile, self.place)
        found, step = [], self.batch_rows(0, 1)
        for first in range(0, len(values), step):
            part = slice(first, first + step)
            search, own = self._cpu.search(values[part], self.k), known.at(part)
            found.append(Block(*search(values[part], horizons[part], lambda _: None, own)))
        return joined_blocks(found)

    def pieces(
        self, queries: Queries, start: int, stop: int, advance: Advance
    ) -> Iterator[list[Block]]:
        step = self.batch_rows(stop, len(queries.horizons))
        for first in range(start, stop, step):
            last = min(first + step, stop)
            values = queries.view.read(queries.first + first, queries.first + last)
            before = queries.horizons[0](first, last)
            blocks = [self.engine(values, before, self.k, advance)]
            for limits in queries.horizons[1:]:
                horizons = limits(first, last)
                band = horizons - before
                narrow, known = band.max() <= _BAND_ON_CPU, Known(before, blocks[-1])
                if narrow or self.engine is self._cpu:
                    blocks.append(self.completed(values, horizons, known, _BAND_TILE * narrow))
                else:
                    blocks.append(self.engine(values, horizons, self.k))
                advance(float(band.sum()))
                before = horizons
            yield blocks
