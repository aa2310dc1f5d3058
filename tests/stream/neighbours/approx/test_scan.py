"""Centres, lists and the scan, beside plain numpy. All rows are synthetic."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from stream.neighbours.approx.centres import PHASES, Centres, reaches
from stream.neighbours.approx.gap_tile import PANEL, QUERY_OFFSET, Portable
from stream.neighbours.approx.growing import GrowingLists
from stream.neighbours.approx.index import _in_turns
from stream.neighbours.approx.lists import (
    Coded,
    appended,
    empty_lists,
    fine_codes,
    most_panels,
    packed,
    residual_codes,
)
from stream.neighbours.approx.partition import Estimator, Partition
from stream.neighbours.approx.scan import Probing, scan
from stream.neighbours.approx.search import OwnLists
from stream.neighbours.approx.shortlist import EMPTY, gaps_of, rows_of
from stream.neighbours.approx.sketch import Sketches
from stream.neighbours.approx.tuner import widest_basis
from stream.neighbours.budget import Budget
from stream.neighbours.exact import filters
from stream.neighbours.exact.int8_filter import Int8Filter
from stream.runtime.scratch import Scratch

TILES = [k.tile for k in filters.available_kernels().values() if isinstance(k, Int8Filter)]
every_tile = pytest.mark.parametrize("tile", [*TILES, Portable()], ids=lambda t: type(t).__name__)


def gaps(queries, rows):
    return ((queries[:, None] - rows) ** 2).sum(axis=2) / 2


def sketches(x, width):
    return Sketches(x[:, :width].copy(), np.zeros(len(x), "f"))


def coded(x, centres, lists, screened, first=0):
    residuals = residual_codes(sketches(x, centres.shape[1]), centres, lists)
    fine = fine_codes(sketches(x, x.shape[1]) if screened else None)
    return Coded(residuals, fine, lists, np.arange(first, first + len(x), dtype=np.int32))


@every_tile
@pytest.mark.parametrize("screened", [False, True])
def test_a_scan_keeps_the_rows_of_least_estimate_in_its_lists(tile, screened):
    rng = np.random.default_rng(0)
    x, queries, centres = (rng.normal(size=(n, 80)).astype("f") for n in (4000, 50, 5))
    homes, stretch = rng.integers(5, size=4000, dtype=np.int32), np.float32(2.2 if screened else 1)
    centres = centres[:, :32].copy()
    lists = empty_lists(centres, 32 * screened, most_panels(4000, 5))
    for at in range(0, 4000, 800):  # So that no list's panels lie together.
        part = slice(at, at + 800)
        lists = appended(lists, [coded(x[part], centres, homes[part], screened, at)])
    begins, cuts = np.sort(rng.integers(4000, size=100)).reshape(2, 50)
    probes = np.array([rng.permutation(5)[:3] for _ in range(50)], np.int32)
    fine = fine_codes(sketches(queries, 80) if screened else None, QUERY_OFFSET)

    def shortlists(length, phases=(), runs=(0, 5), probes=probes):
        kept = np.full((50, length), EMPTY)
        probing = Probing(sketches(queries, 32), fine, stretch, begins, cuts)
        assert sum(scan(tile, lists, probing, probes, kept, phases, runs)) == pytest.approx(1)
        return np.sort(kept, axis=1)

    plain = stretch * gaps(queries[:, :32], x[:, :32])
    if screened:
        plain = np.maximum(plain, gaps(queries, x))
    whole = shortlists(4000)
    for q, keys in enumerate(whole):
        keys = keys[keys != EMPTY]
        seen = [row for row in range(begins[q], cuts[q]) if homes[row] in probes[q]]
        assert sorted(rows_of(keys)) == seen
        np.testing.assert_allclose(gaps_of(keys), plain[q, rows_of(keys)], rtol=0.05)
        assert plain[q, rows_of(keys[:10])].max() <= 1.05 * np.sort(plain[q, seen])[9]
    for steps in ([], [(1, 8)], [(2,), (0, 1, 4, 5)], [(1,), (0, 5), np.roll(probes, 1, axis=1)]):
        np.testing.assert_array_equal(shortlists(10, *steps), whole[:, :10])


@pytest.mark.parametrize("screened", [False, True])
@pytest.mark.parametrize("memory", [10**9, 2 * 10**7, 10**5], ids=["memory", "moved", "disk"])
def test_lists_are_in_time_order_however_they_grow(memory, screened, tmp_path):
    rng = np.random.default_rng(1)
    x, centres = (rng.normal(size=(n, 16)).astype("f") for n in (60_000, 7))
    homes = rng.integers(6, size=len(x), dtype=np.int32)  # The last list stays empty.
    sketcher = SimpleNamespace(width=16)
    estimator = Estimator(sketcher, 20, sketcher if screened else None)
    partition = Partition(estimator, None, None, centres, 3, 1.0, 1)
    with ThreadPoolExecutor(3) as pool:
        growing = GrowingLists(partition, len(x), Budget(pool, 3, memory, Scratch(tmp_path)))
        for at in range(0, len(x), 3000):
            growing.add([coded(x[at : at + 3000], centres, homes[at : at + 3000], screened, at)])
            if at in (0, 3000, 39_000):
                assert growing.whole().sizes.sum() == at + 3000
            if at == 0:
                assert growing.on_disk == (memory == 10**5)
        lists, runs = growing.whole(), growing.runs()
    assert growing.on_disk == (memory < 10**9) == (len(runs) > 2)
    assert (runs[0], runs[-1]) == (0, 7)
    whole = coded(x, centres, homes, screened)
    for which in range(7):
        rows = np.flatnonzero(homes == which)
        links, lanes = divmod(np.arange(lists.sizes[which]), PANEL)
        panels = lists.chains[lists.firsts[which] + links]
        places = PANEL * panels + lanes
        np.testing.assert_array_equal(lists.rows[places], rows)
        np.testing.assert_array_equal(lists.panels[panels, :, lanes], whole.residuals.words[rows])
        np.testing.assert_array_equal(lists.terms[panels, :, lanes], whole.residuals.terms[rows])
        if screened:
            np.testing.assert_array_equal(lists.fine.words[places], whole.fine.words[rows])
            np.testing.assert_array_equal(lists.fine.terms[places], whole.fine.terms[rows])


def test_tasks_take_turns_so_many_at_a_time():
    tasks = [iter(steps) for steps in ([1, 2, 3], [0, 20], [100, 200], [], [7])]
    with ThreadPoolExecutor(2) as pool:
        assert list(_in_turns(tasks, 3, pool)) == [1, 0, 100, 2, 20, 200, 3, 7]


@pytest.mark.parametrize("lists", [2, 2**15, 2**15 + 1, 10**6])
def test_probes_can_name_the_last_list(lists):
    partition = Partition(None, None, range(lists), None, 1, 1.0, 1)
    assert np.array([lists - 1, -1]).astype(partition.probe_type).tolist() == [lists - 1, -1]


@pytest.mark.parametrize("dim", [48, 256, 768])
def test_the_disk_reserved_holds_lists_with_the_widest_screen(dim):
    x, centres = np.ones((1000, dim), "f"), np.zeros((1, widest_basis(dim)), "f")
    lists = packed(coded(x, centres, np.zeros(1000, np.int32), True), centres)
    written = sum(own.nbytes for own in (lists.panels, lists.terms, lists.rows, *lists.fine))
    assert written <= OwnLists().working_bytes(1000, dim, Budget(None, 1, memory=1000))


@every_tile
@pytest.mark.parametrize("spread", [0, 300], ids=["one cloud", "far clumps"])
def test_the_nearest_centres(tile, spread):
    rng = np.random.default_rng(2)
    clumps = spread * rng.normal(size=(4, 32))
    values, rows = (rng.normal(size=(n, 32)) + rng.choice(clumps, n) for n in (333, 41))
    centres, rows = Centres(values.astype("f"), tile), rows.astype("f")
    whole = centres.nearest(rows, 333)
    assert (np.sort(rows_of(whole), axis=1) == np.arange(333)).all()
    plain = np.take_along_axis(gaps(rows, values), rows_of(whole), 1)
    np.testing.assert_allclose(gaps_of(whole), plain, rtol=0.06)
    for count in (1, 2, 60):
        np.testing.assert_array_equal(centres.nearest(rows, count), whole[:, :count])


@pytest.mark.parametrize(
    ("reach", "most", "level"), [(-9, 8, 0), (1, 200, 0), (2, 60, 0), (1, 200, 1), (2, 60, 3)]
)
def test_a_row_probes_the_centres_in_its_reach(reach, most, level):
    rng = np.random.default_rng(3)
    values, rows = (rng.normal(size=(n, 32)).astype("f") for n in (333, 41))
    centres = Centres(values, Portable())
    whole = centres.nearest(rows, 333)
    counts = (reaches(whole) <= reach).sum(axis=1).clip(max=most) << level
    probed = centres.probed(rows, reach, most, level)
    for own, order, count in zip(probed, rows_of(whole), counts, strict=True):
        assert (own[count:] == -1).all()
        for edge in (edge for edge in (1, *PHASES, count) if edge <= count):
            assert set(own[:edge]) == set(order[:edge])
