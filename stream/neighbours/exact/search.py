"""The exact join of one block of queries with the rows before their horizons.

Memory is read a few tiles at a time, newest first, and encoded on the way, in a frame fitted to
the block. Encoding again for every block costs a few percent and keeps nothing that grows with the
stream. Each thread takes a chunk of queries, so no two threads write to the same heap.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream.kernels.canonical import merged, ranked
from stream.neighbours.cache import Block
from stream.neighbours.exact.filters import Filter
from stream.neighbours.exact.frame import (
    Frame,
    cheapest_basis,
    frame_around,
    narrowed,
    placed,
    unrounded_gaps,
)
from stream.neighbours.exact.operands import (
    Memory,
    QueryChunk,
    as_memory,
    as_queries,
    limit_to,
    prepared,
    weights_of,
)
from stream.neighbours.exact.register_tile import QUERIES
from stream.rows import CHECKPOINT_ROWS, View, read_only

_SAMPLED_QUERIES, _SAMPLED_MEMORY = 512, 2048
_PAIRS_WORTH_NARROWING = 2**26
Fit = tuple[Frame, NDArray[np.float32] | None]  # With the basis that narrows it, if one pays.


class Known(NamedTuple):
    """Each query's neighbours among the rows before its start. Starts never decrease."""

    starts: NDArray[np.int64]
    block: Block

    def at(self, part: slice) -> "Known":
        return Known(self.starts[part], self.block.at(part))


@dataclass(frozen=True)
class Tiling:
    """How work is cut up. No choice here changes a result."""

    tile_rows: int
    tiles_at_once: int
    chunk_queries: int

    @classmethod
    def fitting(cls, dim: int, queries: int, threads: int) -> "Tiling":
        """Tiles of about 8 MB, and chunks whose codes stay in L2 but keep all threads busy."""
        chunk = min(1008, 2**19 // dim, queries // (4 * threads)) // QUERIES * QUERIES
        tile = min(8192, max(256, 2**21 // dim))
        return cls(tile, min(2 * threads, 32), max(8 * QUERIES, chunk))


@dataclass(frozen=True)
class ExactSearch:
    """A search of the learned rows `memory` for each query's k nearest, with one filter."""

    memory: View
    k: int
    cosine: bool
    kernel: Filter
    tiling: Tiling
    pool: Executor | None  # Without one, the calling thread does all the work.
    ends: NDArray[np.int64] | None = None  # The horizon at which each row leaves, if any does.

    def _memory_sample(self, first: int, stop: int) -> NDArray[np.float32]:
        """Short runs from all over these rows, where the scaler can start cheaply."""
        starts = range(first - first % CHECKPOINT_ROWS, stop, CHECKPOINT_ROWS)
        starts = starts[:: -(-len(starts) // 32)]
        length = _SAMPLED_MEMORY // len(starts)
        runs = [self.memory.read(start, min(start + length, stop)) for start in starts]
        return read_only(np.concatenate(runs))

    def fit(
        self, values: NDArray[np.float32], horizons: NDArray[np.int64], known: Known | None
    ) -> Fit:
        """The frame for these queries."""
        some = slice(None, None, max(1, len(values) // _SAMPLED_QUERIES))
        sample = read_only(values[some].copy())
        frame = frame_around(sample, weights_of(sample, self.cosine), self.cosine)
        starts = known.starts if known else np.zeros(1, np.int64)
        seen = horizons - starts
        if seen.sum() < _PAIRS_WORTH_NARROWING:
            return frame, None
        queries, memory = (
            placed(rows, weights_of(rows, self.cosine), frame)[0]
            for rows in (sample, self._memory_sample(int(starts[0]), int(horizons.max())))
        )
        furthest = known.block.distances[some, -1] if known else np.full(len(sample), np.inf, "f")
        # Limits start high, so on average they admit about twice the final k rows.
        share, limits = 2 * self.k / float(seen.mean()), unrounded_gaps(furthest, frame)
        cost = self.kernel.survivor_cost * values.shape[1]
        return frame, cheapest_basis(queries, memory, share, limits, cost)

    def __call__(
        self,
        values: NDArray[np.float32],
        horizons: NDArray[np.int64],
        advance: Callable[[int], None],
        known: Known | None = None,
        fit: Fit | None = None,
    ) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        """Queries (n, d) -> neighbours (n, k) and distances (n, k); -1 and inf where none.

        `advance` is told how many pairs have been searched since it was last called. Tiles that
        end before a query's start are not searched, and `known` stands in for them.
        """
        scan = Scan(self, values, horizons, known, fit)
        scan.cover(int(horizons.max()), advance)
        return scan.found()


class Scan:
    """One search under way: its queries, encoded once, and their best among the rows covered."""

    def __init__(
        self,
        search: ExactSearch,
        values: NDArray[np.float32],
        horizons: NDArray[np.int64],
        known: Known | None = None,
        fit: Fit | None = None,
    ) -> None:
        self._search, self._horizons, self._known = search, horizons, known
        self._each: Callable[..., Iterator[Any]] = search.pool.map if search.pool else map
        self._frame, self._basis = fit or search.fit(values, horizons, known)
        starts, tile = known.starts if known else np.zeros_like(horizons), search.tiling.tile_rows
        self._starts = starts // tile * tile
        self._parts = self._cut_into_chunks()
        self._chunks = list(self._each(partial(self._chunk, values), self._parts))
        self.covered = int(self._starts[0])  # The rows before it are done.

    def __len__(self) -> int:
        return len(self._horizons)

    def _cut_into_chunks(self) -> list[slice]:
        """A chunk's queries all start in the same tile."""
        edges = np.flatnonzero(np.diff(self._starts)) + 1
        size = self._search.tiling.chunk_queries
        runs = pairwise([0, *edges.tolist(), len(self._starts)])
        return [slice(at, min(at + size, end)) for run, end in runs for at in range(run, end, size)]

    def _chunk(self, values: NDArray[np.float32], part: slice) -> tuple[QueryChunk, Any]:
        search, frame = self._search, self._frame
        rows, in_frame, halves = prepared(values[part], frame)
        queries = as_queries(rows, self._horizons[part], search.k)
        if self._known:
            limit_to(queries, self._known.block.distances[part, -1], frame)
        return queries, search.kernel.encode_queries(narrowed(in_frame, self._basis, frame), halves)

    def _tile(self, stop: int, first: int) -> tuple[Memory, Any]:
        search, frame = self._search, self._frame
        last = min(first + search.tiling.tile_rows, stop)
        rows, in_frame, halves = prepared(search.memory.read(first, last), frame)
        codes = search.kernel.encode_memory(narrowed(in_frame, self._basis, frame), halves)
        ends = np.zeros(0, np.int64) if search.ends is None else search.ends[first:last]
        return as_memory(rows, first, search.k, ends, stop), codes

    def _scan(self, tiles: list[tuple[Memory, Any]], index: int) -> None:
        first_query, (queries, query_codes) = self._parts[index].start, self._chunks[index]
        start, end = int(self._starts[first_query]), int(queries.horizons.max())

        def is_seen(memory: Memory) -> bool:
            all_left = len(memory.ends) and memory.ends.max() <= self._horizons[first_query]
            return start <= memory.first < end and not all_left

        if seen := [tile for tile in tiles if is_seen(tile[0])]:
            self._search.kernel.scan(queries, query_codes, seen, self._frame)

    def cover(self, stop: int, advance: Callable[[int], None]) -> None:
        """Search the further rows before `stop`, newest first."""
        tiling, searched = self._search.tiling, 0
        firsts = range(self.covered, stop, tiling.tile_rows)[::-1]
        starts = self._starts[[part.start for part in self._parts]]
        ends = np.array([queries.horizons.max() for queries, _ in self._chunks])
        for wave in range(0, len(firsts), tiling.tiles_at_once):
            wave_firsts = firsts[wave : wave + tiling.tiles_at_once]
            seen = (starts[:, None] <= wave_firsts) & (ends[:, None] > wave_firsts)
            needed = np.compress(seen.any(axis=0), wave_firsts).tolist()
            tiles = list(self._each(partial(self._tile, stop), needed))
            # Late chunks see the most rows: starting with them evens out the threads.
            list(self._each(partial(self._scan, tiles), np.flatnonzero(seen.any(axis=1))[::-1]))
            pairs = int((self._horizons.clip(wave_firsts[-1], stop) - wave_firsts[-1]).sum())
            advance(pairs - searched)
            searched = pairs
        self.covered = stop

    def found(self) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        """The neighbours (n, k) so far, and their distances."""

        def of_chunk(part: slice, chunk: tuple[QueryChunk, Any]) -> tuple[Any, Any]:
            best = chunk[0].best
            return merged(best, *self._known.block.at(part)) if self._known else ranked(best)

        rows, distances = zip(*self._each(of_chunk, self._parts, self._chunks), strict=True)
        return np.concatenate(rows), np.concatenate(distances)
