"""The approximate join, with short epochs. All streams are synthetic."""

import numpy as np
import pytest

from stream.kernels.cpu import KERNEL_VARIABLE
from stream.neighbours.approx import search
from stream.neighbours.budget import Budget
from stream.neighbours.cache import Block
from stream.neighbours.exact import filters
from stream.neighbours.interface import recalls
from tests import reference
from tests.stream.neighbours.joining import EVERY_KIND, assert_same, graphs, manifold
from tests.streams import features

pytestmark = pytest.mark.usefixtures("short_epochs")
X = manifold(np.random.default_rng(0), 3300, 48)
X, TEST = X[:3000], X[3000:]


def approx(x, *k, **options):
    return graphs(x, *k, mode="approx", **options)


def recall(found, exact, rows=slice(1024, None)):
    return np.nanmean(recalls(found.at(rows), exact.at(rows)))


def assert_sound(block, queries, memory, horizons, metric):
    """Distinct rows within the horizon, in order, at their true distances."""
    assert (block.rows < np.asarray(horizons)[:, None]).all()
    for i in range(0, len(queries), 37):
        rows = block.rows[i][block.rows[i] >= 0]
        assert len(set(rows)) == len(rows) == min(horizons[i], block.rows.shape[1])
        apart = block.distances[i, : len(rows)]
        true = reference.distances(queries[i], memory[rows], metric)
        np.testing.assert_allclose(apart, true, rtol=1e-6, atol=1e-14)
        assert list(zip(apart, rows, strict=True)) == sorted(zip(apart, rows, strict=True))


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
def test_the_recall_follows_the_one_asked_for(metric):
    exact = graphs(X, test=TEST, metric=metric)
    for wanted, most in ((0.8, 0.92), (0.98, 0.995)):
        stream, test = approx(X, test=TEST, metric=metric, recall=wanted)
        assert wanted <= recall(stream, exact[0]) < most
        assert wanted - 0.01 <= recall(test, exact[1], slice(None))
        assert_sound(stream, X, X, np.arange(len(X)), metric)
        assert_sound(test, TEST, X, [len(X)] * len(TEST), metric)


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_awkward_streams(kind):
    rng = np.random.default_rng(len(kind))
    metric, dim = rng.choice(["cosine", "euclidean"]), rng.choice([2, 9, 30])
    x = features(kind, rng, 1500, dim)
    options = {"metric": str(metric), "batch": 5, "delays": [40]}
    (found,), (exact,) = approx(x, **options), graphs(x, **options)
    assert_sound(found, x, x, [reference.horizon(i, 5, 40) for i in range(len(x))], metric)
    assert recall(found, exact, slice(None)) >= 0.97


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.slow
def test_later_rows_change_nothing(scale):
    options = {"recall": 0.8, "scale": scale, "warm": TEST, "delays": [7]}
    (whole,) = approx(X, **options)
    for cut in (724, 725, 1801):  # The last row of an epoch, the first of one, and between.
        changed = np.vstack([X[:cut], 9 + X[cut:][::-1]])
        for x in (X[:cut], changed):
            assert_same([approx(x, **options)[0].at(slice(cut))], [whole.at(slice(cut))])


@pytest.mark.slow
def test_only_the_seed_moves_the_graph(monkeypatch):
    x = X.round()  # With many ties.
    options = {"recall": 0.8, "test": TEST, "delays": (0, 3, 700)}
    usual = approx(x, **options)
    assert_same(approx(x, threads=3, **options), usual)
    assert_same([approx(x, recall=0.8, delays=[d])[0] for d in (0, 3, 700)], usual[:3])
    assert (approx(x, seed=1, **options)[0].rows != usual[0].rows).any()
    stages, real = set(), search.scan
    monkeypatch.setattr(search, "scan", lambda *a, near: stages.add(near) or real(*a, near=near))
    monkeypatch.setattr(Budget, "index_bytes", 60_000)
    monkeypatch.setattr(Budget, "batch_bytes", 400_000)
    monkeypatch.setattr(Budget, "task_bytes", 50_000)
    monkeypatch.setattr("stream.neighbours.graph.BLOCK_ROWS", 333)
    assert_same(approx(x, **options), usual)
    assert stages == {True, False}


@pytest.mark.slow
def test_every_kernel_gives_the_same_graph(monkeypatch):
    usual = graphs(X, mode="approx", recall=0.8)
    for name in filters.available_kernels():
        monkeypatch.setenv(KERNEL_VARIABLE, name)
        assert_same(graphs(X, mode="approx", recall=0.8), usual)


def _half_identical(rng, x):
    x[rng.random(len(x)) < 0.5] = x[0]


def _class_after_class(rng, x):
    x += np.repeat(30 * rng.normal(size=(10, x.shape[1])), len(x) // 10, axis=0)


def _sudden_shift(rng, x):
    x[len(x) * 9 // 20 :] += 100 * rng.normal(size=x.shape[1])


@pytest.mark.parametrize("change", [_half_identical, _class_after_class, _sudden_shift])
@pytest.mark.slow
def test_streams_that_break_partitions_keep_their_recall_throughout(change):
    rng = np.random.default_rng(1)
    change(rng, x := manifold(rng, 20_000, 16, inner=4))
    (found,), (exact,) = approx(x, metric="euclidean"), graphs(x, metric="euclidean")
    assert recall(found, exact) >= 0.975
    assert min(recall(found, exact, slice(at, at + 2000)) for at in range(0, len(x), 2000)) > 0.95


def test_where_lists_would_cost_as_much_the_search_is_exact(monkeypatch):
    x = features("isotropic", np.random.default_rng(0), 5000, 200)
    assert (approx(x)[0].rows != graphs(x)[0].rows).any()
    monkeypatch.setattr(search, "LENGTHS", search.Lengths(exact=512))
    assert_same(approx(x), graphs(x))


@pytest.mark.parametrize("k", [1, 40])
def test_few_and_many_neighbours(k):
    x = manifold(np.random.default_rng(0), 16_000, 48, inner=10)
    assert 0.89 <= recall(approx(x, k, recall=0.9)[0], graphs(x, k)[0], slice(2048, None)) < 0.95


def test_faiss_gives_the_same_graph():
    pytest.importorskip("faiss", reason="the 'faiss' extra is not installed")
    assert_same(approx(X, engine="faiss"), approx(X))


def test_recall_counts_ties_as_found_and_skips_rows_with_no_neighbours():
    inf = np.inf
    exact = Block(
        np.array([[0, 1], [0, 1], [0, -1], [-1, -1]]), [[1, 2], [1, 2], [1, inf], [inf] * 2]
    )
    found = Block(
        np.array([[0, 5], [1, 6], [0, -1], [-1, -1]]), [[1, 2], [2, 3], [1, inf], [inf] * 2]
    )
    found, exact = (Block(b.rows, np.array(b.distances)) for b in (found, exact))
    np.testing.assert_array_equal(recalls(found, exact), [1, 0.5, 1, np.nan])
