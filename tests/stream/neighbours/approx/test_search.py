"""The approximate join, on both engines, with short epochs. All streams are synthetic."""

import numpy as np
import pytest

from stream.kernels.cpu import KERNEL_VARIABLE
from stream.neighbours.approx import index, search
from stream.neighbours.approx.tuner import Tuner
from stream.neighbours.budget import Budget
from stream.neighbours.cache import Block
from stream.neighbours.exact import filters
from stream.neighbours.sample import recalls
from tests import reference
from tests.stream.neighbours.joining import EVERY_KIND, assert_same, graphs, manifold
from tests.streams import features

pytestmark = pytest.mark.usefixtures("short_epochs")
X = manifold(np.random.default_rng(0), 3300, 48)
X, TEST = X[:3000], X[3000:]


@pytest.fixture(params=["cpu", "faiss"])
def approx(request, monkeypatch):
    if request.param == "faiss":
        pytest.importorskip("faiss", reason="the 'faiss' extra is not installed")
        monkeypatch.setattr("stream.neighbours.faiss.ivf.VOLUME_VALUES", 50_000)
    return lambda x, *k, **options: graphs(x, *k, mode="approx", engine=request.param, **options)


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
def test_the_recall_follows_the_one_asked_for(approx, metric):
    exact = graphs(X, test=TEST, metric=metric)
    for wanted, most in ((0.8, 0.97), (0.98, 0.9999)):
        stream, test = approx(X, test=TEST, metric=metric, recall=wanted)
        assert wanted <= recall(stream, exact[0]) < most
        assert wanted - 0.01 <= recall(test, exact[1], slice(None))
        assert_sound(stream, X, X, np.arange(len(X)), metric)
        assert_sound(test, TEST, X, [len(X)] * len(TEST), metric)


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_awkward_streams(approx, kind):
    rng = np.random.default_rng(len(kind))
    metric, dim = rng.choice(["cosine", "euclidean"]), rng.choice([2, 9, 30])
    x = features(kind, rng, 1500, dim)
    options = {"metric": str(metric), "batch": 5, "delays": [40]}
    (found,), (exact,) = approx(x, **options), graphs(x, **options)
    assert_sound(found, x, x, [reference.horizon(i, 5, 40) for i in range(len(x))], metric)
    assert recall(found, exact, slice(None)) >= 0.97


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.slow
def test_later_rows_change_nothing(approx, scale):
    options = {"recall": 0.8, "scale": scale, "warm": TEST, "delays": [7]}
    (whole,) = approx(X, **options)
    for cut in (724, 725, 1801):  # The last row of an epoch, the first of one, and between.
        changed = np.vstack([X[:cut], 9 + X[cut:][::-1]])
        for x in (X[:cut], changed):
            assert_same([approx(x, **options)[0].at(slice(cut))], [whole.at(slice(cut))])


@pytest.mark.slow
def test_only_the_seed_moves_the_graph(approx, monkeypatch):
    x = X.round()  # With many ties.
    options = {"recall": 0.8, "test": TEST, "delays": (0, 3, 700)}
    usual = approx(x, **options)
    assert_same(approx(x, threads=3, **options), usual)
    assert_same([approx(x, recall=0.8, delays=[d])[0] for d in (0, 3, 700)], usual[:3])
    assert (approx(x, seed=1, **options)[0].rows != usual[0].rows).any()
    on_disk, real = [], index._in_turns
    monkeypatch.setattr(index, "_in_turns", lambda *a: on_disk.append(1) or real(*a))
    monkeypatch.setattr(Budget, "index_bytes", 60_000)
    monkeypatch.setattr(Budget, "batch_bytes", 400_000)
    monkeypatch.setattr(Budget, "task_bytes", 50_000)
    monkeypatch.setattr("stream.neighbours.graph.BLOCK_ROWS", 333)
    assert_same(approx(x, **options), usual)
    graphs(x, mode="approx")
    assert on_disk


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
def test_streams_that_break_partitions_stay_right_and_cheap(change, monkeypatch):
    """Cost is counted in pairs: those in probed lists, and those searched exactly."""
    rng = np.random.default_rng(1)
    change(rng, x := manifold(rng, 20_000, 16, inner=4))
    (exact,) = graphs(x, metric="euclidean")
    pairs, real_scan, join = [], index.scan, search.ExactJoin
    real_completed, real_pieces = join.completed, join.pieces

    def counted_scan(tile, lists, queries, probes, *rest):
        for q, own in enumerate(probes[::50]):
            for which in own[own >= 0]:
                chain = lists.chains[lists.firsts[which] : lists.firsts[which + 1]]
                rows = lists.rows.reshape(-1, 64)[chain].ravel()[: lists.sizes[which]]
                pairs.append(50 * (rows < queries.cuts[50 * q]).sum())
        return real_scan(tile, lists, queries, probes, *rest)

    def counted_completed(self, values, horizons, known, tile=0):
        pairs.append((horizons - known.starts).sum())
        return real_completed(self, values, horizons, known, tile)

    def counted_pieces(self, queries, start, stop, advance):
        pairs.append(sum(range(start, stop)))
        return real_pieces(self, queries, start, stop, advance)

    monkeypatch.setattr(index, "scan", counted_scan)
    monkeypatch.setattr(join, "completed", counted_completed)
    monkeypatch.setattr(join, "pieces", counted_pieces)
    (found,) = graphs(x, mode="approx", metric="euclidean")
    assert recall(found, exact) >= 0.975
    assert min(recall(found, exact, slice(at, at + 1000)) for at in range(0, len(x), 1000)) > 0.94
    assert sum(pairs) < 0.15 * len(x) ** 2 / 2


def test_huge_fits_keep_their_lists_and_the_recall_with_fewer_probes(monkeypatch):
    fits, fit = [], Tuner.fit
    monkeypatch.setattr(Tuner, "fit", lambda *a: fits.append(fit(*a)) or fits[-1])
    graphs(X, mode="approx", recall=0.9)
    usual = fits[-1]
    monkeypatch.setattr("stream.neighbours.approx.tuner._HUGE", 0)
    assert recall(graphs(X, mode="approx", recall=0.9)[0], graphs(X)[0]) >= 0.9
    np.testing.assert_array_equal(fits[-1].centres.values, usual.centres.values)
    assert fits[-1].reach < usual.reach


def test_where_lists_cannot_reach_the_recall_the_search_is_exact(monkeypatch):
    x = features("isotropic", np.random.default_rng(0), 1500, 200)
    fits, fit = [], Tuner.fit
    monkeypatch.setattr(Tuner, "fit", lambda *a: fits.append(fit(*a)) or fits[-1])
    assert_same(graphs(x, mode="approx", recall=0.999), graphs(x))
    assert fits == [None, None]


def test_faiss_may_place_the_rows_itself_as_on_a_gpu(monkeypatch):
    faiss = pytest.importorskip("faiss", reason="the 'faiss' extra is not installed")
    monkeypatch.setattr(faiss, "get_num_gpus", lambda: 1)
    monkeypatch.setattr(faiss, "StandardGpuResources", object, raising=False)
    monkeypatch.setattr(faiss, "index_cpu_to_gpu", lambda _, __, index: index, raising=False)
    monkeypatch.setattr(faiss, "index_cpu_to_all_gpus", lambda index: index)
    assert recall(graphs(X, mode="approx", engine="faiss")[0], graphs(X)[0]) >= 0.98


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
