"""Every engine's exact graphs, at several delays in one pass, against the plain loop."""

import numpy as np
import pytest

from stream import InputError
from stream.neighbours import engines
from stream.neighbours.cuda import probe
from stream.neighbours.exact import join as exact_join
from stream.neighbours.settings import ENGINES, Search
from tests import reference
from tests.gpu import needs_gpu
from tests.stream.neighbours.joining import EVERY_KIND, assert_same, graphs, manifold
from tests.streams import features


@pytest.fixture(params=["cpu", "faiss", "cuda"])
def engine(request, monkeypatch, small_blocks):
    if request.param == "faiss":
        pytest.importorskip("faiss", reason="the 'faiss' extra is not installed")
        monkeypatch.setattr("stream.neighbours.faiss.flat.STEP", 32)
        monkeypatch.setattr("stream.neighbours.faiss.flat._VOLUME_VALUES", 1500)
    if request.param == "cuda":
        monkeypatch.setenv("REPLAY_STREAM_DEVICES", "cpu")
        monkeypatch.setattr(exact_join, "_BAND_ON_CPU", 50)
    return request.param


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_exact_graphs_are_the_plain_loops(engine, kind):
    rng = np.random.default_rng(len(kind))
    # Under cosine, far rows differ by no more than the plain loop's own rounding.
    for metric in ["euclidean"] + ["cosine"] * (kind != "far"):
        dim, k, batch = rng.choice([3, 17, 40]), int(rng.choice([1, 5, 20])), rng.choice([1, 7])
        warm, x, test = np.split(features(kind, rng, 290, dim), [30, 270])
        delays, memory = (3, 0, 90, 1000), np.vstack([warm, x])
        options = {"metric": metric, "batch": int(batch), "delays": delays, "engine": engine}
        found = graphs(x, k, test=test, warm=warm, **options)
        limits = [[30 + reference.horizon(i, batch, d) for i in range(240)] for d in delays]
        cases = [(x, own) for own in limits] + [(test, [270] * 20)]
        for block, (queries, horizons) in zip(found, cases, strict=True):
            rows, apart = reference.graph(queries, memory, horizons, k, metric)
            np.testing.assert_array_equal(block.rows, rows)
            np.testing.assert_allclose(block.distances, apart, rtol=1e-6, atol=1e-14)


def test_a_band_across_tiles_gives_each_delays_own_graph():
    x, delays = manifold(np.random.default_rng(0), 20_000, 24), (0, 1, 5000, 12_000)
    assert_same(graphs(x, delays=delays), [graphs(x, delays=[d])[0] for d in delays])


def test_faiss_does_the_search_and_our_kernel_only_the_ties(monkeypatch):
    pytest.importorskip("faiss", reason="the 'faiss' extra is not installed")
    x = manifold(np.random.default_rng(0), 4000, 24)
    x[1000:1100] = x[3000:3010] = x[0]
    expected, ours, call = graphs(x), [], exact_join.CpuExact.__call__
    monkeypatch.setattr(
        exact_join.CpuExact, "__call__", lambda s, v, *a: ours.append(len(v)) or call(s, v, *a)
    )
    assert_same(graphs(x, engine="faiss"), expected)
    assert 10 <= sum(ours) < 200


@needs_gpu
@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["cuda", "faiss"])
def test_on_a_gpu(engine):
    if engine == "faiss" and not pytest.importorskip("faiss").get_num_gpus():
        pytest.skip("faiss-gpu is not installed")
    x = manifold(np.random.default_rng(0), 100_000, 64)
    exact = graphs(x, delays=(0, 20_000))
    assert_same(graphs(x, delays=(0, 20_000), engine=engine), exact)
    (near,) = graphs(x, engine=engine, mode="approx")
    assert (near.rows < np.arange(len(x))[:, None]).all()
    assert (near.distances <= exact[0].distances[:, -1:]).mean() > 0.975


@pytest.mark.parametrize(("rows", "mode"), [(580_000, "exact"), (39_000_000, "approx")])
def test_auto_without_a_card(monkeypatch, rows, mode):
    monkeypatch.setattr(probe, "driver", lambda: None)
    search = engines.resolved(Search("auto", engine="auto"), rows, rows // 10, 256)
    assert (search.mode, search.engine) == (mode, "cpu")


def test_an_absent_engine_is_named_with_its_remedy(monkeypatch):
    monkeypatch.setattr("stream.runtime.extras.find_spec", lambda _: None)
    monkeypatch.setattr(probe, "obstacle", lambda: "this machine has no NVIDIA driver")
    assert engines.installed() == ["cpu"]
    with pytest.raises(InputError, match=r"pip install 'replay-stream\[faiss\]'"):
        engines.require("faiss")
    with pytest.raises(InputError, match="no NVIDIA driver, or pass --engine cpu"):
        engines.require("cuda")


def test_the_plan_covers_what_auto_could_mean(monkeypatch):
    monkeypatch.setattr("stream.runtime.extras.find_spec", lambda _: True)
    monkeypatch.setattr(probe, "obstacle", lambda: "")
    assert ("auto", *engines.installed()) == ENGINES  # --help offers those of the registry.

    def planned(mode, engine):
        found = engines.candidates(Search(mode, 0.9, 7, engine))
        assert {(search.recall, search.seed) for search in found} == {(0.9, 7)}
        return ", ".join(f"{search.engine} {search.mode}" for search in found)

    assert planned("auto", "auto") == "cpu exact, cpu approx, faiss exact, cuda exact"
    assert planned("exact", "auto") == "cpu exact, faiss exact, cuda exact"
    assert planned("auto", "cpu") == "cpu exact, cpu approx"
    assert planned("approx", "cuda") == "cuda approx"
