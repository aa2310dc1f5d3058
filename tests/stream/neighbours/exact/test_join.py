"""Bands of recent rows, against a plain loop. All streams are synthetic."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from stream import from_arrays
from stream.neighbours.budget import Budget
from stream.neighbours.cache import Block
from stream.neighbours.exact import join
from stream.neighbours.exact import search as exact
from stream.neighbours.exact.join import CpuExact, ExactJoin
from stream.neighbours.exact.search import Known
from stream.rows import taken
from stream.views import stream_rows
from tests import reference
from tests.stream.neighbours.joining import EVERY_KIND
from tests.streams import KINDS, features


def completed(x, starts, horizons, k, metric, tile, threads=1):
    view, cosine = stream_rows(from_arrays(x, np.zeros(len(x)))).learned, metric == "cosine"
    with ThreadPoolExecutor(threads) as pool:
        cpu, values = CpuExact(view, cosine, Budget(pool, threads)), view.read(0, len(x))
        known = Known(starts, cpu(values, starts, k))
        return ExactJoin(cpu, k).completed(values, horizons, known, tile)


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
@pytest.mark.parametrize("kind", [kind for kind in EVERY_KIND if kind.values != ("far",)])
def test_a_band_completes_the_graph(kind, metric, monkeypatch):
    monkeypatch.setattr(exact, "_PAIRS_WORTH_NARROWING", 1)
    monkeypatch.setattr(join, "_QUERIES_PER_FIT", 170)
    monkeypatch.setattr(join, "_QUERIES_PER_TASK", 100)
    rng = np.random.default_rng([list(KINDS).index(kind), len(metric)])
    for width, batch in ((0, 1), (30, 7), (350, 1)):  # The last is too wide to read in one go.
        x, k = features(kind, rng, 500, int(rng.choice([3, 70]))), int(rng.choice([1, 5, 40]))
        horizons = np.array([reference.horizon(i, batch, 20) for i in range(len(x))])
        starts = np.maximum(horizons - width, 0)
        found = completed(x, starts, horizons, k, metric, 64, int(rng.integers(1, 4)))
        expected = Block(*reference.graph(x, x, horizons, k, metric))
        np.testing.assert_array_equal(found.rows, expected.rows)
        np.testing.assert_allclose(found.distances, expected.distances, 2e-7, 1e-15)


def test_near_known_neighbours_allow_a_narrower_filter():
    x = features("isotropic", np.random.default_rng(0), 3000, 128)
    loose, tight = (
        exact.cheapest_basis(x[:500], x[500:], 0.1, np.full(500, limit), 1e4)
        for limit in (np.inf, 1e-4)
    )
    assert loose is None
    assert tight.shape == (128, 16)


@pytest.mark.parametrize("delays", [(30, 5, 0), (300, 0)], ids=["narrow bands", "a wide band"])
def test_scattered_queries_search_only_the_tiles_of_their_bands(delays, monkeypatch):
    monkeypatch.setattr(join, "_BAND_TILE", 16)
    monkeypatch.setattr(join, "_BAND_ON_CPU", 100)
    monkeypatch.setattr(exact.Tiling, "fitting", lambda *_: exact.Tiling(16, 2, 48))
    visits, scan = [], exact.Scan._scan
    monkeypatch.setattr(exact.Scan, "_scan", lambda *a: visits.append(1) or scan(*a))
    x, rows = features("ties", np.random.default_rng(0), 8000, 8), np.arange(17, 8000, 200)
    view = stream_rows(from_arrays(x, np.zeros(len(x)))).learned
    horizons = [np.maximum(rows - delay, 0) for delay in delays]
    with ThreadPoolExecutor(2) as pool:
        cpu = CpuExact(view, False, Budget(pool, 2))
        found = ExactJoin(cpu, 5).scattered(taken(view, rows), horizons)
    for block, own in zip(found, horizons, strict=True):
        np.testing.assert_array_equal(
            block.rows, reference.graph(x[rows], x, own, 5, "euclidean")[0]
        )
    assert len(visits) < 1000  # Each of 40 chunks in each of 250 waves would be 10,000.
