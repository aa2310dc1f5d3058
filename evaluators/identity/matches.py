"""Each query's true matches, a block of queries at a time so that memory stays bounded."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from evaluators.identity.codes import Floats, Rows, as_rows, distances
from evaluators.identity.counting import DROPPED, Integers, Matches, shared_out, tiles_of
from stream.runtime.compiler import compiled
from stream.store.features import Features

BLOCK_MATCHES = 2**21  # Fewer beyond eight threads, as each has counters of its own.
BLOCK_VALUES = 2**24


class Side(NamedTuple):
    """Queries or gallery. Labels and cameras are codes that both sides share."""

    features: Features
    labels: Integers
    cameras: Integers | None


class Block(NamedTuple):
    queries: Rows
    labels: Integers
    matches: Matches


def _measured(
    queries: Rows, owners: Integers, gallery: Features, rows: Integers, threads: int
) -> Floats:
    """The distance of each pair, reading the gallery once and in order."""
    order, found = np.argsort(rows, kind="stable"), np.empty(len(rows))
    ordered = rows[order]

    def work(tiles: Iterator[range]) -> None:
        for tile in tiles:
            if len(pairs := order[slice(*np.searchsorted(ordered, [tile.start, tile.stop]))]):
                held = as_rows(gallery[tile.start : tile.stop], queries.cosine)
                found[pairs] = distances(queries, owners[pairs], held, rows[pairs] - tile.start)

    shared_out(work, tiles_of(gallery, range(len(gallery)), threads), threads)
    return found


@compiled
def _nearest_first(starts: Integers, found: Floats) -> Integers:
    order = np.empty(len(found), np.int64)
    for query in range(len(starts) - 1):
        start, stop = starts[query], starts[query + 1]
        order[start:stop] = start + np.argsort(found[start:stop], kind="mergesort")
    return order


def blocks(query: Side, gallery: Side, cosine: bool, threads: int) -> Iterator[Block]:
    """A match has the query's label, and another camera if there are cameras."""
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
        queries = as_rows(query.features[start:stop], cosine)
        found = _measured(queries, owners, gallery.features, rows, threads)
        starts = np.searchsorted(owners, np.arange(len(own) + 1))
        order = _nearest_first(starts, found)
        yield Block(queries, query.labels[start:stop], Matches(starts, found[order], rows[order]))
        start = stop
