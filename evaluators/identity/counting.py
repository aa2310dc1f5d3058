"""Counting the gallery rows that are nearer to a query than each of its true matches.

The gallery passes by in tiles that fit the cache. A row whose bounds lie between two of a query's
matches is counted there, and only one that straddles a match is measured exactly. So the counts
are those of a full sort of exact distances, and nothing of the size queries x gallery is stored.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from threading import Event
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evaluators.identity.codes import Codes, Floats, Rows, as_rows, centre_of, distance, encoded
from evaluators.identity.products import QUERIES, Tile, bound_tile, chosen_tile
from stream.kernels.llvm import lowest_bit
from stream.runtime.compiler import compiled
from stream.store.features import Features

Integers = NDArray[np.int64]
DROPPED = -1  # The label of a gallery row that no query counts.
TILE_BYTES = 2**19
_COSINE_ROUNDING = 1e-10


class Matches(NamedTuple):
    """Query i has those from `starts[i]` to `starts[i + 1]`, ordered by distance, then by row."""

    starts: Integers
    distances: Floats
    rows: Integers


class Counts(NamedTuple):
    """For each match, the rows of other identities that are ahead of it."""

    ahead: Integers  # Nearer, or as near and earlier.
    nearer: Integers
    as_near: Integers  # Nearer, or as near.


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
    tile: Tile,
    queries: tuple[Rows, Codes, Integers],
    gallery: tuple[Rows, Codes, Integers],
    first: int,
    matches: Matches,
    steps: NDArray[np.int32],
) -> None:
    """`steps` (3, matches + 1) holds the rises, from match to match, of the rows that are nearer,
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


def tiles_of(gallery: Features, span: range, threads: int) -> list[range]:
    rows = min(TILE_BYTES // (2 * gallery.shape[1]), -(-len(span) // threads))
    rows = max(64, -(-rows // 64) * 64)
    return [span[first : first + rows] for first in range(0, len(span), rows)]


def shared_out(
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


def count_ahead(
    queries: Rows,
    query_labels: Integers,
    gallery: Features,
    labels: Integers,
    matches: Matches,
    threads: int,
    span: range | None = None,
) -> Counts:
    """Counts the gallery's rows in `span` whose label is neither the query's nor DROPPED."""
    tile, centre = chosen_tile(), centre_of(queries)
    ours = queries, encoded(queries, centre, QUERIES), query_labels

    def work(tiles: Iterator[range]) -> NDArray[np.int32]:
        steps = np.zeros((3, len(matches.rows) + 1), np.int32)
        for own in tiles:
            rows = as_rows(gallery[own.start : own.stop], queries.cosine)
            theirs = rows, encoded(rows, centre, tile.rows), labels[own.start : own.stop]
            _scan(tile, ours, theirs, own.start, matches, steps)
        return steps

    tiles = tiles_of(gallery, span or range(len(gallery)), threads)
    steps = reduce(np.add, shared_out(work, tiles, threads))
    rises, earlier, tied = np.cumsum(steps[:, :-1], 1, np.int64)
    before = np.concatenate([[0], rises])[matches.starts[:-1]]
    nearer = rises - np.repeat(before, np.diff(matches.starts))
    return Counts(nearer + earlier, nearer, nearer + tied)
