"""The rank of each true match in the gallery, found by counting the rows that are ahead of it.

`query_blocks` measures the true matches of a block of queries. In `count_ahead` the gallery then
passes by in tiles that fit the cache. A row whose bounds lie between two of a query's matches is
counted there, and only one that straddles a match is measured exactly. So the counts are those of
a full sort of exact distances, and nothing of the size queries x gallery is stored.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from threading import Event
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evaluators.identity.bounds import (
    QUERIES,
    Floats,
    Int16Codes,
    Int16Tile,
    Vectors,
    as_vectors,
    bound_tile,
    centre_of,
    chosen_tile,
    distance,
    distances,
    encoded,
)
from stream.kernels.llvm import lowest_bit
from stream.runtime.compiler import compiled
from stream.store.features import Features

Integers = NDArray[np.int64]
DROPPED = -1  # The label of a gallery row that no query counts.
TILE_BYTES = 2**19
BLOCK_MATCHES = 2**21  # Fewer beyond eight threads, as each has counters of its own.
BLOCK_VALUES = 2**24
_COSINE_ROUNDING = 1e-10


class Matches(NamedTuple):
    """True matches. Query i has `starts[i]` to `starts[i + 1]`, by distance and then by row."""

    starts: Integers
    distances: Floats
    rows: Integers


class RowsAhead(NamedTuple):
    """For each match, the rows of other identities that are ahead of it."""

    ahead: Integers  # Nearer, or as near and earlier.
    nearer: Integers
    as_near: Integers  # Nearer, or as near.


class Side(NamedTuple):
    """Queries or gallery. Labels and cameras are codes that both sides share."""

    features: Features
    labels: Integers
    cameras: Integers | None


class QueryBlock(NamedTuple):
    queries: Vectors
    labels: Integers
    matches: Matches


def _tiles_of(gallery: Features, span: range, threads: int) -> list[range]:
    rows = min(TILE_BYTES // (2 * gallery.shape[1]), -(-len(span) // threads))
    rows = max(64, -(-rows // 64) * 64)
    return [span[first : first + rows] for first in range(0, len(span), rows)]


def _shared_out(
    work: Callable[[Iterator[range]], Any], tiles: list[range], threads: int
) -> list[Any]:
    """Each thread's result of `work`, which takes tiles until none is left."""
    left, stopping = iter(tiles), Event()
    with ThreadPoolExecutor(threads) as pool:
        own = [(t for t in left if not stopping.is_set()) for _ in tiles[:threads]]
        try:
            return list(pool.map(work, own))
        finally:  # On Ctrl-C the threads end with the tiles that they hold.
            stopping.set()


def _measured(
    queries: Vectors, owners: Integers, gallery: Features, rows: Integers, threads: int
) -> Floats:
    """The distance of each pair, reading the gallery once and in order."""
    order, found = np.argsort(rows, kind="stable"), np.empty(len(rows))
    ordered = rows[order]

    def work(tiles: Iterator[range]) -> None:
        for tile in tiles:
            pairs = order[slice(*np.searchsorted(ordered, [tile.start, tile.stop]))]
            if len(pairs):
                held = as_vectors(gallery[tile.start : tile.stop], cosine=queries.cosine)
                found[pairs] = distances(queries, owners[pairs], held, rows[pairs] - tile.start)

    _shared_out(work, _tiles_of(gallery, range(len(gallery)), threads), threads)
    return found


@compiled
def _nearest_first(starts: Integers, found: Floats) -> Integers:
    order = np.empty(len(found), np.int64)
    for query in range(len(starts) - 1):
        start, stop = starts[query], starts[query + 1]
        order[start:stop] = start + np.argsort(found[start:stop], kind="mergesort")
    return order


def query_blocks(query: Side, gallery: Side, threads: int, *, cosine: bool) -> Iterator[QueryBlock]:
    """The queries with their true matches, in blocks so that memory stays bounded.

    A match has the query's label, and another camera if there are cameras.
    """
    by_label = np.argsort(gallery.labels, kind="stable")
    firsts, lasts = (
        np.searchsorted(gallery.labels[by_label], query.labels, side) for side in ("left", "right")
    )
    sizes = np.where(query.labels == DROPPED, 0, lasts - firsts)
    ends, start = np.cumsum(sizes), 0
    room = BLOCK_MATCHES * 8 // max(8, threads)
    while start < len(sizes):
        stop = int(np.searchsorted(ends, ends[start] - sizes[start] + room, "right"))
        stop = max(start + 1, min(stop, start + BLOCK_VALUES // query.features.shape[1]))
        own = sizes[start:stop]
        owners = np.repeat(np.arange(len(own)), own)
        rows = by_label[np.arange(len(owners)) + (firsts[start:stop] - own.cumsum() + own)[owners]]
        if query.cameras is not None and gallery.cameras is not None:
            kept = query.cameras[start + owners] != gallery.cameras[rows]
            owners, rows = owners[kept], rows[kept]
        queries = as_vectors(query.features[start:stop], cosine=cosine)
        found = _measured(queries, owners, gallery.features, rows, threads)
        starts = np.searchsorted(owners, np.arange(len(own) + 1))
        order = _nearest_first(starts, found)
        yield QueryBlock(
            queries, query.labels[start:stop], Matches(starts, found[order], rows[order])
        )
        start = stop


@compiled
def _first_from(values: Floats, start: int, stop: int, value: float) -> int:
    """The first place with at least `value`, which the last one has. No branch to mispredict."""
    at, left = np.uint64(start), np.uint64(stop - start)
    while left > 1:
        half = left >> np.uint64(1)
        at += half * np.uint64(values[at + half - np.uint64(1)] < value)
        left -= half
    return np.int64(at)  # type: ignore[return-value]


@compiled
def _count_exactly(
    matches: Matches, at: int, stop: int, exact: float, row: int, steps: NDArray[np.int32]
) -> None:
    tied = at + np.searchsorted(matches.distances[at:stop], exact)
    farther = at + np.searchsorted(matches.distances[at:stop], exact, "right")
    if farther < stop:
        steps[0, farther] += 1
    if tied < farther:
        steps[1, tied + np.searchsorted(matches.rows[tied:farther], row)] += 1
        steps[1, farther] -= 1
        steps[2, tied] += 1
        steps[2, farther] -= 1


@compiled
def _scan(
    tile: Int16Tile,
    queries: tuple[Vectors, Int16Codes, Integers],
    gallery: tuple[Vectors, Int16Codes, Integers],
    first: int,
    matches: Matches,
    steps: NDArray[np.int32],
) -> None:
    """Count one tile of the gallery, which starts at row `first`, for all the queries.

    `steps` (3, matches + 1) holds the rises, from match to match, of the rows that are nearer,
    of those that tie and are earlier, and of all that tie.
    """
    (query_rows, query_codes, query_labels), (rows, codes, labels) = queries, gallery
    starts, bounds = matches.starts, matches.distances
    rho, slack = query_codes.rho + codes.rho, _COSINE_ROUNDING * rows.cosine
    query_terms = np.full((3, len(query_codes.scales)), -np.inf)
    for query in range(len(query_codes.scales)):
        query_terms[0, query] = 2 * query_codes.scales[query]
        query_terms[1, query] = (1 - rho) * query_codes.halves[query] - slack
        if query < len(query_labels) and starts[query] < starts[query + 1]:
            query_terms[2, query] = bounds[starts[query + 1] - 1]
    row_terms = np.full((2, len(codes.scales)), np.inf)
    for row in range(len(codes.scales)):
        row_terms[0, row] = codes.scales[row]
        if row < len(labels) and labels[row] != DROPPED:
            row_terms[1, row] = (1 - rho) * codes.halves[row]
    groups, panels, halves, nearer = query_codes.panels, codes.panels, codes.halves, steps[0]
    lower, bits = np.empty((QUERIES, tile.rows)), np.empty(QUERIES, np.uint64)
    unsure = np.empty((2, tile.rows), np.int64)
    for group in range(len(groups)):
        for panel in range(len(panels)):
            bound_tile(tile, groups, query_terms, panels, row_terms, lower, bits, group, panel)
            for q in range(QUERIES):
                word, query, waiting = bits[q], group * QUERIES + q, 0
                if not word:
                    continue
                start, stop, label = starts[query], starts[query + 1], query_labels[query]
                width = 2 * (rho * query_codes.halves[query] + slack)
                while word:
                    lane = lowest_bit(word)
                    word &= word - np.uint64(1)
                    own = np.uint64(panel * tile.rows) + lane
                    at = np.uint64(_first_from(bounds, start, stop, lower[q, lane]))
                    if labels[own] == label:
                        continue
                    if lower[q, lane] + width + 2 * rho * halves[own] < bounds[at]:
                        nearer[at] += 1
                    else:
                        unsure[0, waiting], unsure[1, waiting] = own, at
                        waiting += 1
                for n in range(waiting):
                    exact = distance(query_rows, query, rows, unsure[0, n])
                    _count_exactly(matches, unsure[1, n], stop, exact, first + unsure[0, n], steps)


def count_ahead(
    queries: Vectors,
    query_labels: Integers,
    gallery: Features,
    labels: Integers,
    matches: Matches,
    threads: int,
    span: range | None = None,
) -> RowsAhead:
    """RowsAhead the gallery's rows in `span` whose label is neither the query's nor DROPPED."""
    tile, centre = chosen_tile(), centre_of(queries)
    ours = queries, encoded(queries, centre, QUERIES), query_labels

    def work(tiles: Iterator[range]) -> NDArray[np.int32]:
        steps = np.zeros((3, len(matches.rows) + 1), np.int32)
        for own in tiles:
            rows = as_vectors(gallery[own.start : own.stop], cosine=queries.cosine)
            theirs = rows, encoded(rows, centre, tile.rows), labels[own.start : own.stop]
            _scan(tile, ours, theirs, own.start, matches, steps)
        return steps

    tiles = _tiles_of(gallery, span or range(len(gallery)), threads)
    steps = reduce(np.add, _shared_out(work, tiles, threads))
    rises, earlier, tied = np.cumsum(steps[:, :-1], 1, np.int64)
    before = np.concatenate([[0], rises])[matches.starts[:-1]]
    nearer = rises - np.repeat(before, np.diff(matches.starts))
    return RowsAhead(nearer + earlier, nearer, nearer + tied)
