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
