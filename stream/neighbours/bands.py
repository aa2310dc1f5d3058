"""The exact search of the few rows between each query's start and its horizon.

Here rows cost more to encode than to scan. So each thread takes a run of queries from first to
last, with the rows that they see, and many runs share the fitting of one frame.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from stream.neighbours.budget import Budget
from stream.neighbours.cache import Block
from stream.neighbours.exact import ExactSearch, Known, Tiling
from stream.rows import View

_QUERIES_PER_FIT, _QUERIES_PER_TASK = 65_536, 8192
_TILES_AT_ONCE = 4


@dataclass(frozen=True)
class _Stretch:
    """A view's rows from `first` on, read in one go: a tile is too short to pay for a read."""

    first: int
    rows: NDArray[np.float32]

    def __len__(self) -> int:
        return self.first + len(self.rows)

    def read(self, start: int, stop: int) -> NDArray[np.float32]:
        return self.rows[start - self.first : stop - self.first]


def _held(view: View, start: int, stop: int, room: int) -> View:
    return _Stretch(start, view.read(start, stop)) if 0 < stop - start <= room else view


def searched_bands(
    search: ExactSearch,
    values: NDArray[np.float32],
    horizons: NDArray[np.int64],
    known: Known,
    tile: int,
    place: Budget,
) -> Block:
    """As `search`, in tiles of `tile` rows."""
    alone = replace(search, tiling=Tiling(tile, _TILES_AT_ONCE, tile), pool=None)
    count, each = len(values), 12 * values.shape[1] + 48 * search.k
    size = min(_QUERIES_PER_TASK, place.task_bytes // each, -(-count // place.threads))
    size = -(-max(size, 1) // tile) * tile
    spans = [slice(at, at + _QUERIES_PER_FIT) for at in range(0, count, _QUERIES_PER_FIT)]
    fits = list(place.pool.map(lambda s: alone.fit(values[s], horizons[s], known.at(s)), spans))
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
