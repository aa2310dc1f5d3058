"""Codes, lists and the scan, beside plain numpy. All rows are synthetic."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from stream.kernels.canonical import NO_NEIGHBOUR
from stream.neighbours.approx.codes import Coder, as_short, values_of
from stream.neighbours.approx.lists import NO_ROW, Index, pack
from stream.neighbours.approx.scan import NO_LIMIT, SEARCH, Task, scan
from stream.neighbours.approx.search import working_bytes
from stream.neighbours.approx.tile import (
    BLOCK,
    HALF,
    NUMBER,
    SCALE,
    TERMS,
    Portable,
    Room,
    hit,
    hits_of,
    pair_product,
    tile_by_member,
)
from stream.neighbours.budget import Budget
from stream.neighbours.exact import filters
from stream.neighbours.exact.int8_filter import Int8Filter
from stream.neighbours.interface import HeldRows
from stream.rows import read_only
from stream.runtime.compiler import compiled
from tests.stream.neighbours.joining import manifold

TILES = [k.tile for k in filters.available_kernels().values() if isinstance(k, Int8Filter)]
TILES.append(Portable())
X = read_only(manifold(np.random.default_rng(0), 3000, 150, inner=12))


def products(left, right):
    a, b = (side[:, TERMS:].view(np.int8).astype(int) for side in (left, right))
    return a @ b.T


def terms(records):
    return records.view(np.float32)[:, SCALE], records.view(np.float32)[:, HALF]


def tile_gaps(members, rows):
    """(members, rows), rounded as the tile rounds."""
    (m_scales, m_halves), (r_scales, r_halves) = terms(members), terms(rows)
    scaled = products(members, rows).astype("f") * r_scales
    return (r_halves - scaled.astype("d") * m_scales[:, None]).astype("f") + m_halves[:, None]


def fine_gaps(left, right):
    (l_scales, l_halves), (r_scales, r_halves) = terms(left), terms(right)
    scaled = l_scales[:, None] * r_scales * products(left, right).astype("f")
    return (l_halves[:, None] + r_halves - scaled).clip(0)


def indexed(tile, x=X, count=100):
    with ThreadPoolExecutor(2) as pool:
        coder = Coder.fitted(x[:1000], False, 2**22)
        return Index(tile, HeldRows(x), coder, 2000, len(x), 0, Budget(pool, 2), count)


@compiled
def _one_tile(tile, members, blocks, limits, room, size, pairs):
    count = len(blocks)
    tile_by_member(tile, members, room.who, blocks, limits, room.gaps, room.bits, size, 0, count)
    for at in range(hits_of(room, size, count)):
        member, row, gap = hit(room, at)
        pairs[member, row] = gap
    return pair_product(tile, members, 0, members, 1)


@pytest.mark.parametrize("tile", TILES, ids=lambda tile: type(tile).__name__)
def test_a_tile_gives_the_pairs_below_their_limits_even_for_the_longest_codes(tile):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 64)) * (rng.random((200, 64)) < rng.random((200, 1)))
    x[:6] = np.sign(x[6:9].repeat(2, axis=0)) * np.array([1, -1] * 3)[:, None]
    x[9:15], x[15], x[16] = x[:6], 0, np.eye(64)[0]
    leads = as_short(x.astype("f"))
    for size, rows in (1, 1), (2, 17), (3, 64), (4, 81), (5, 130), (6, 200):
        blocks = np.zeros((-(-rows // BLOCK), leads.shape[1], BLOCK), np.int32)
        pack(leads, np.arange(rows, dtype=np.int32), blocks)
        room, plain = Room.empty(), tile_gaps(leads[:size], leads[:rows])
        room.who[:] = np.arange(6).clip(max=size - 1)
        limits, found = np.quantile(plain, 0.8, axis=1).astype("f"), np.full(plain.shape, np.inf)
        assert (
            _one_tile(tile, leads, blocks, limits, room, size, found)
            == products(leads, leads)[0, 1]
        )
        np.testing.assert_array_equal(found, np.where(plain < limits[:, None], plain, np.inf))


def test_codes_keep_gaps_and_do_not_depend_on_the_rows_beside_them():
    coder = Coder.fitted(X[:1000], False, 1000)
    leads, screens, fine = coder(X)
    true = ((X[:50, None] - X[50:]) ** 2).sum(axis=2) / 2 * coder.frame.zoom**2
    np.testing.assert_allclose(fine_gaps(fine[:50], fine[50:]), true, rtol=0.02)
    np.testing.assert_allclose(tile_gaps(screens[:50], screens[50:]), true, rtol=0.1)
    for part in slice(7, 8), slice(100, 133):
        for own, whole in zip(coder(X[part]), (leads, screens, fine), strict=True):
            np.testing.assert_array_equal(own, whole[part])
    for own, whole in zip((coder.leads(X), *coder.listed(X)), (leads, screens, fine), strict=True):
        np.testing.assert_array_equal(own, whole)


def test_a_long_streams_leads_are_damped_and_as_long_as_before():
    plain, damped = (values_of(Coder.fitted(X, False, n).leads(X)).var(axis=0) for n in (1, 2**22))
    assert damped.sum() == pytest.approx(plain.sum(), rel=0.03)
    assert damped[0] / damped[10] == pytest.approx((plain[0] / plain[10]) ** 0.75, rel=0.05)


def test_every_row_is_in_the_list_of_its_nearest_centre_in_time_order():
    index = indexed(TILES[0])
    lists, (leads, _, fine) = index.lists, index.coder(X)
    plain = tile_gaps(lists.centres, leads)
    np.testing.assert_array_equal(index.places.lists, plain.argmin(axis=0))
    np.testing.assert_array_equal(index.places.gaps, plain.min(axis=0))
    assert plain.min(axis=0).mean() < 0.5 * np.square(values_of(leads)).sum(axis=1).mean() / 2
    for which, (first, last) in enumerate(zip(lists.firsts, lists.firsts[1:], strict=False)):
        rows = np.flatnonzero(index.places.lists == which)
        numbers = lists.blocks[first:last, NUMBER].ravel()
        assert numbers.tolist() == [*rows, *[NO_ROW] * (-len(rows) % BLOCK)]
        np.testing.assert_array_equal(lists.fine[first * BLOCK :][: len(rows)], fine[rows])
    assert (np.sort(lists.orders, axis=1) == np.arange(len(lists.centres))).all()


def plain_search(index, q, horizon, margin, share, length):
    """The loop at the top of `scan.py`."""
    (leads, screens, fine), (cells, homes, own) = index.coder(X), index.places
    to_centres = tile_gaps(index.lists.centres, leads[[q]])[:, 0]
    screened, gaps = tile_gaps(screens[[q]], screens)[0], fine_gaps(fine[[q]], fine)[0]
    best, limit = [], NO_LIMIT
    for which in dict.fromkeys([homes[q], *index.lists.orders[cells[q]]]):
        for row in np.flatnonzero(homes[:horizon] == which):
            reach = (2 * own[q] + max(own[q], limit)) * np.float32(1 / 3) + margin
            near = which == homes[q] or to_centres[which] < reach
            if near and screened[row] < share * limit and gaps[row] < limit:
                best = sorted([*best, (gaps[row], row)])[:length]
                limit = best[-1][0] if len(best) == length else limit
    return [row for _, row in best]


@pytest.mark.parametrize("tile", TILES, ids=lambda tile: type(tile).__name__)
@pytest.mark.parametrize("count", [600, 3], ids=["short lists", "long lists"])
def test_a_scan_is_its_plain_loop_in_one_stage_or_in_several(tile, count, monkeypatch):
    monkeypatch.setattr("stream.neighbours.approx.lists._ROWS_PER_CELL", 500)
    index, rng = indexed(tile, count=count), np.random.default_rng(1)
    queries = np.argsort(index.places.cells, kind="stable")
    searches = np.zeros((len(X), 2), SEARCH)
    searches["own"], searches["limit"] = index.places.gaps[queries, None], NO_LIMIT
    searches["horizon"] = (queries[:, None] - [300, 0]).clip(0)
    searches["margin"] = rng.uniform(-0.1, 0.3, searches.shape)
    searches["share"] = rng.uniform(0.5, 1.1, searches.shape)
    count, found = len(index.lists.centres), []
    for stages in [(0, count)], [(0, 0), (0, count // 2), (count // 2, count)]:
        keys, homes = np.full((2 * len(X), 5), NO_NEIGHBOUR), index.places.lists[queries]
        coded = index.coder(read_only(X[queries]))
        task = Task(index.places.cells[queries], homes, *coded, searches.copy(), keys)
        for stage, rest in enumerate(stages):
            scan(tile, index.lists, task, rest, near=not stage)
        found.append(np.sort(keys, axis=1).astype(np.int32).reshape(len(X), 2, -1))
    np.testing.assert_array_equal(*found)
    for at in range(0, len(X), 97):
        for rows, search in zip(found[0][at], searches[at], strict=True):
            how = search["horizon"], search["margin"], search["share"], 5
            assert rows[rows >= 0].tolist() == plain_search(index, queries[at], *how)


def test_screens_are_as_wide_as_near_rows_differ_and_not_as_clusters_do():
    rng = np.random.default_rng(0)
    clusters = 5 * rng.normal(size=(10, 128))[rng.integers(10, size=2000)] + rng.normal(
        size=(2000, 128)
    )
    for x, least, most in (clusters, 96, 128), (manifold(rng, 2000, 900, inner=12), 32, 32):
        coder = Coder.fitted(read_only(x.astype("f")), False, 10**5)
        assert least <= coder.screen <= most


@pytest.mark.parametrize("dim", [3, 48, 1000])
def test_the_disk_reserved_holds_the_lists(dim):
    index = indexed(
        TILES[0], read_only(np.random.default_rng(0).normal(size=(8000, dim)).astype("f")), 50
    )
    arrays = *index.places, index.lists.blocks, index.lists.fine
    assert sum(own.nbytes for own in arrays) <= working_bytes(8000, dim, Budget(None, 1, 1000))
