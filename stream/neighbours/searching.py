"""What a join asks of a way of searching, and the exact way."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from stream.neighbours.cache import Block
from stream.neighbours.exact import Exact, ExactSearch, Known, Tiling
from stream.neighbours.kernels import choose_kernel
from stream.neighbours.workplace import Workplace
from stream.view import View

Advance = Callable[[float], None]
Horizons = Callable[[int, int], NDArray[np.int64]]
_LONGEST_PASS = 65_536
_BAND_ON_CPU = 8192  # Beside a device, a wider band is quicker searched afresh.


@dataclass(frozen=True)
class Queries:
    """Query i is row `first` + i of the view. Each set of horizons reaches as far as the last."""

    view: View
    first: int
    horizons: list[Horizons]
    held_out: bool


class Searcher(Protocol):
    kernel_name: str

    def cost(self, horizons: NDArray[np.int64]) -> float:
        """Of queries with these horizons, in the units that `advance` is given."""

    def pieces(
        self, queries: Queries, start: int, stop: int, advance: Advance
    ) -> Iterator[list[Block]]:
        """Queries `start`..`stop` in order, some at a time: a block for each set of horizons."""


def joined_blocks(blocks: list[Block]) -> Block:
    return blocks[0] if len(blocks) == 1 else Block(*map(np.concatenate, zip(*blocks, strict=True)))


@dataclass(frozen=True)
class CpuEngine:
    memory: View
    cosine: bool
    place: Workplace

    @property
    def kernel_name(self) -> str:
        return choose_kernel()[0]

    def search(self, values: NDArray[np.float32], k: int) -> ExactSearch:
        tiling = Tiling.fitting(values.shape[1], len(values), self.place.threads)
        # A tile is held as values, placed rows and two kinds of code.
        room = self.place.index_bytes // (12 * tiling.tile_rows * values.shape[1])
        tiling = replace(tiling, tiles_at_once=max(1, min(tiling.tiles_at_once, room)))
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
        self.kernel_name = self.engine.kernel_name

    @staticmethod
    def cost(horizons: NDArray[np.int64]) -> float:
        return float(horizons.sum())

    def _step(self, dim: int, graphs: int) -> int:
        each = 8 * dim + (40 + 8 * graphs) * self.k
        return max(1, min(_LONGEST_PASS, 2**25 // dim, self.place.batch_bytes // each))

    def completed(
        self, values: NDArray[np.float32], horizons: NDArray[np.int64], known: Known, tile: int = 0
    ) -> Block:
        """`known`, and the rows from its starts on. Given `tile`, starts are multiples of it."""
        found, step = [], min(self._step(values.shape[1], 1), 16_384 if tile else _LONGEST_PASS)
        for first in range(0, len(values), step):
            part = slice(first, first + step)
            search = self._cpu.search(values[part], self.k)
            if tile:
                at_once = search.tiling.tiles_at_once * search.tiling.tile_rows // tile
                search = replace(search, tiling=Tiling(tile, max(1, at_once), tile))
            own = Known(known.starts[part], Block(*(a[part] for a in known.block)))
            found.append(Block(*search(values[part], horizons[part], lambda _: None, own)))
        return joined_blocks(found)

    def pieces(
        self, queries: Queries, start: int, stop: int, advance: Advance
    ) -> Iterator[list[Block]]:
        step = self._step(self.memory.read(0, 1).shape[1], len(queries.horizons))
        for first in range(start, stop, step):
            last = min(first + step, stop)
            values = queries.view.read(queries.first + first, queries.first + last)
            before = queries.horizons[0](first, last)
            blocks = [self.engine(values, before, self.k, advance)]
            for limits in queries.horizons[1:]:
                horizons = limits(first, last)
                band = horizons - before
                if self.engine is self._cpu or band.max() <= _BAND_ON_CPU:
                    blocks.append(self.completed(values, horizons, Known(before, blocks[-1])))
                else:
                    blocks.append(self.engine(values, horizons, self.k))
                advance(self.cost(band))
                before = horizons
            yield blocks
