"""Effort follows the recall of rows already passed. All streams are synthetic."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from scripts.benchmarks import hard_streams
from stream import from_arrays
from stream.neighbours.approx import checks
from stream.neighbours.approx.epochs import Lengths
from stream.neighbours.budget import Budget, thread_pool
from stream.neighbours.graph import Wanted
from stream.neighbours.interface import joined_blocks
from stream.neighbours.join import Join
from stream.neighbours.sample import recalls
from stream.neighbours.settings import Search
from stream.views import stream_rows
from tests.stream.neighbours.joining import assert_same, graphs, manifold

ROWS = 12_000
CLASSES = hard_streams.class_after_class
MOVING = {  # A stream's maker, and its delay.
    "400 classes far apart": (partial(CLASSES, apart=3), 600),
    "20 classes": (partial(CLASSES, classes=20, apart=2), 600),
    "100 classes in 128-d": (partial(CLASSES, classes=100, dim=128, apart=2), 600),
    "a random walk": (partial(hard_streams.random_walk, dim=4), 1000),
}


@pytest.fixture(autouse=True)
def _an_eighth_of_the_lengths(monkeypatch):
    lengths = Lengths(exact=4096, step=64, recent=128, look=512, patience=24)
    monkeypatch.setattr("stream.neighbours.approx.search.LENGTHS", lengths)


@pytest.fixture
def levels(monkeypatch):
    """Gathers the level of each query that lists were fitted for, in each graph."""
    found, real = [], checks.Checks.levels

    def gathering(*arguments):
        own = real(*arguments)
        found.extend(np.concatenate(own))
        return own

    monkeypatch.setattr(checks.Checks, "levels", gathering)
    return found


def recall(x, delay=0, **options):
    (found,) = graphs(x, 16, mode="approx", delays=[delay], **options)
    return np.nanmean(recalls(found, graphs(x, 16, delays=[delay])[0]))


@pytest.mark.parametrize("name", MOVING)
def test_a_stream_that_moves_needs_the_checks_and_reaches_the_recall(name, monkeypatch):
    make, delay = MOVING[name]
    x = make(np.random.default_rng(0), ROWS)
    assert recall(x, delay) >= 0.975
    monkeypatch.setattr(checks, "_TOLERANCE", np.inf)
    assert recall(x, delay) < 0.975


def test_rows_with_many_ties_reach_the_recall_on_lists_as_tuned(levels):
    assert recall(hard_streams.one_hot(np.random.default_rng(0), 2 * ROWS)) >= 0.975
    assert np.mean(np.equal(levels, 0)) > 0.9


def test_clusters_that_turn_to_noise_take_more_effort_from_then_on(levels):
    assert recall(hard_streams.clusters_then_noise(np.random.default_rng(0), ROWS)) >= 0.98
    assert max(levels[-4000:]) > 0


def test_a_batchs_own_results_check_it_as_a_second_search_would(levels, monkeypatch):
    x, searches = hard_streams.clusters_then_noise(np.random.default_rng(0), ROWS), []
    real, options = checks.Checks._values, {"mode": "approx", "delays": (0, 300)}
    monkeypatch.setattr(checks.Checks, "_values", lambda *a: searches.append(1) or real(*a))
    monkeypatch.setattr(Budget, "batch_bytes", 2_000_000)
    usual, usual_levels, fewer = graphs(x, 16, **options), levels.copy(), len(searches)
    levels.clear()
    searches.clear()
    monkeypatch.setattr(checks.Checks, "searched", lambda *_: None)
    assert_same(graphs(x, 16, **options), usual)
    assert levels == usual_levels
    assert max(levels) > 0
    assert fewer < len(searches)


def test_a_steady_stream_takes_little_more_effort(levels):
    assert recall(manifold(np.random.default_rng(0), ROWS, 48, inner=10), 600) >= 0.975
    assert np.mean(levels) < 0.25


@pytest.mark.parametrize("engine", ["cpu", "faiss"])
def test_where_more_lists_are_enough_the_search_is_not_exact(engine, levels):
    if engine == "faiss":
        pytest.importorskip("faiss", reason="the 'faiss' extra is not installed")
    x = CLASSES(np.random.default_rng(0), ROWS, classes=60, dim=16, apart=2)
    assert 0.975 <= recall(x, 600, engine=engine) < 0.999
    assert np.mean(levels) > 1


def test_test_rows_unlike_the_stream_reach_the_recall():
    x = CLASSES(np.random.default_rng(0), ROWS, apart=3)
    options = {"test": np.random.default_rng(1).permutation(x[8000:]), "delays": ()}
    (found,), (exact,) = (graphs(x[:8000], 16, mode=m, **options) for m in ("approx", "exact"))
    assert np.mean(recalls(found, exact)) >= 0.975


class TestRaisedEffort:
    """The promises of the approximate join hold where levels differ between rows and delays."""

    X = CLASSES(np.random.default_rng(0), 9000, classes=60, dim=16, apart=2)
    DELAYS = 600, 100, 0

    def search(self, x=X, delays=DELAYS, **options):
        return graphs(x, 16, mode="approx", delays=delays, **options)

    def test_other_delays_threads_and_memory_change_nothing(self, levels, monkeypatch):
        usual = self.search()
        assert len(set(levels)) > 2
        assert_same([self.search(delays=[delay])[0] for delay in self.DELAYS], usual)
        monkeypatch.setattr(Budget, "index_bytes", 200_000)
        monkeypatch.setattr(Budget, "batch_bytes", 2_000_000)
        assert_same(self.search(threads=3), usual)

    @pytest.mark.parametrize("cut", [4097, 6001])
    def test_later_rows_change_nothing(self, cut):
        usual = [block.at(slice(cut)) for block in self.search()]
        for x in (self.X[:cut], np.vstack([self.X[:cut], -self.X[cut:]])):
            assert_same([block.at(slice(cut)) for block in self.search(x)], usual)

    @pytest.mark.parametrize("start", [4500, 7777])
    def test_a_search_may_start_anywhere(self, start):
        rows = stream_rows(from_arrays(self.X, np.zeros(len(self.X), int)))
        with thread_pool(1) as pool:
            join = Join(rows, "cosine", 16, Search("approx"), None, Budget(pool, 1))
            queries = join.graphs(Wanted(len(self.X), 1, self.DELAYS)).queries((0, 1, 2))
            pieces = list(join.searcher.pieces(queries, start, len(self.X), lambda _: None))
        found = map(joined_blocks, zip(*pieces, strict=True))
        assert_same(found, [block.at(slice(start, None)) for block in self.search()])


def test_checked_rows_do_not_depend_on_the_range_and_thin_out():
    whole = checks.checked_rows(0, 10, 0, 1280)
    assert np.histogram(whole, [0, 160, 320, 640, 1280])[0].tolist() == [10] * 4
    assert checks.checked_rows(0, 10, 150, 700).tolist() == [r for r in whole if 150 <= r < 700]


def test_test_rows_are_checked_no_more_closely_after_a_long_stream():
    def checked(fitted, held_out):
        queries = SimpleNamespace(held_out=held_out, first=fitted, horizons=[None])
        wanted, exact = Search("approx"), SimpleNamespace(k=16)
        return len(checks.Checks(exact, queries, 390_000, fitted, wanted, None, 1)._rows)

    assert checked(21_000_000, True) == checked(100_000, True) < 3400
    assert checked(21_000_000, False) > 2 * checked(100_000, False)


def test_a_level_is_barred_after_its_misses_and_comes_back():
    misses = np.array([0, 0, 1, 1, 1, 1, 1, 0, 0, 0.0])  # Debts: 0 0 .5 1 1.5 1.5 1.5 1 .5 0
    assert np.flatnonzero(checks.barred(misses, 0.5, 0.75)).tolist() == [4, 5, 6, 7, 8]
