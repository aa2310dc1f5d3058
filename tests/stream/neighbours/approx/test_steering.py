"""Effort follows the recall of rows already passed. All streams are synthetic."""

from functools import partial

import numpy as np
import pytest

from scripts.benchmarks import hard_streams
from stream import from_arrays
from stream.neighbours.approx.search import Lengths
from stream.neighbours.approx.steering import Efforts, Steering, checked_queries
from stream.neighbours.budget import Budget, thread_pool
from stream.neighbours.graph import Wanted
from stream.neighbours.interface import joined_blocks, recalls
from stream.neighbours.join import Join
from stream.neighbours.passes import graphs_for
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
    "one-hot columns": (hard_streams.one_hot, 0),
    "clusters, then noise": (hard_streams.clusters_then_noise, 0),
}


@pytest.fixture(autouse=True)
def _an_eighth_of_the_lengths(monkeypatch):
    lengths = Lengths(exact=4096, lists=1, thrifty=False)
    monkeypatch.setattr("stream.neighbours.approx.search.LENGTHS", lengths)


def recall(x, delay=0, **options):
    (found,) = graphs(x, 16, mode="approx", delays=[delay], **options)
    return np.nanmean(recalls(found, graphs(x, 16, delays=[delay])[0]))


@pytest.mark.parametrize("name", MOVING)
def test_a_stream_that_moves_reaches_the_recall(name):
    make, delay = MOVING[name]
    assert recall(make(np.random.default_rng(0), ROWS), delay) >= 0.98


@pytest.mark.parametrize("wanted", [0.9, 0.98])
def test_a_steady_stream_gets_little_more_than_it_asks_for(wanted):
    x = manifold(np.random.default_rng(0), 2 * ROWS, 48, inner=10)
    assert 0.55 < (1 - recall(x, 600, recall=wanted)) / (1 - wanted) < 1


def test_efforts_follow_a_sudden_change_and_come_back():
    scales = np.repeat([1, 3, 1], 2000)[:, None]
    margins, shares = scales * np.random.default_rng(0).random((2, 6000, 16))
    efforts = Steering(Efforts(margins, shares), scales[:, 0] / 2, 200, 0.9).reckoned
    missed = (margins > efforts.margins[:-1, None]) | (shares > efforts.shares[:-1, None])
    np.testing.assert_allclose(missed.reshape(3, -1).mean(axis=1), 0.085, atol=0.02)
    np.testing.assert_allclose(efforts.margins[[1999, 3999, 5999]], [0.94, 2.8, 0.94], rtol=0.1)


def test_misses_that_no_margin_mends_are_made_up_for_by_exact_searches():
    needs = Efforts(*np.random.default_rng(0).random((2, 3000, 16)))
    steering, misses = Steering(needs, np.ones(3000), 200, 0.98), np.full(3000, 0.1)
    listed = np.isfinite(steering.corrected(misses, np.zeros(3000)).margins[200:])
    assert listed.mean() == pytest.approx(0.01 / (0.1 - 0.013 - 0.01), abs=0.03)


def test_test_rows_unlike_the_stream_reach_the_recall():
    x = CLASSES(np.random.default_rng(0), ROWS, apart=3)
    options = {"test": np.random.default_rng(1).permutation(x[8000:]), "delays": ()}
    (found,), (exact,) = (graphs(x[:8000], 16, mode=m, **options) for m in ("approx", "exact"))
    assert np.mean(recalls(found, exact)) >= 0.975


class TestRaisedEffort:
    """The promises of the approximate join hold where efforts differ between rows and delays."""

    X = CLASSES(np.random.default_rng(0), 9000, classes=60, dim=16, apart=2)
    DELAYS = 600, 100, 0

    def search(self, x=X, delays=DELAYS, **options):
        return graphs(x, 16, mode="approx", delays=delays, **options)

    def test_other_delays_threads_and_memory_change_nothing(self, monkeypatch):
        usual = self.search()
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
            queries = graphs_for(join, Wanted(len(self.X), 1, self.DELAYS)).queries((0, 1, 2))
            pieces = list(join.searcher.pieces(queries, start, len(self.X), lambda _: None))
        found = map(joined_blocks, zip(*pieces, strict=True))
        assert_same(found, [block.at(slice(start, None)) for block in self.search()])


def test_checked_queries_do_not_depend_on_the_end_and_thin_out():
    whole = checked_queries([0], 20, range(900, 1000), 0, 8000)
    assert np.histogram(whole, [900, 1000, 2000, 4000, 8000])[0].tolist() == [10, 20, 20, 20]
    assert (
        checked_queries([0], 20, range(900, 1000), 0, 2500).tolist() == whole[whole < 2500].tolist()
    )
