from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from stream import InputError, from_arrays
from stream.kernels.cpu import KERNEL_VARIABLE
from stream.neighbours.exact import search as exact
from stream.neighbours.exact.codes import quantised
from stream.neighbours.exact.filters import available_kernels, choose_kernel
from stream.neighbours.exact.int8_filter import Int8Filter
from stream.neighbours.exact.register_tile import Avx2
from stream.neighbours.exact.search import ExactSearch, Tiling
from stream.views import stream_rows
from tests import reference
from tests.stream.neighbours.exact.emulation import EmulatedVnni
from tests.stream.neighbours.joining import EVERY_KIND
from tests.streams import KINDS, features

KERNELS = available_kernels() | {"emulated vnni": Int8Filter(EmulatedVnni())}
PLAIN = {}  # The plain loop is the slow part, and every kernel meets the same cases.


@pytest.fixture(params=["vnni", "avx512", "avx2", "blas", "emulated vnni"])
def kernel(request):
    if request.param not in KERNELS:
        pytest.skip(f"this CPU cannot run the {request.param} kernel")
    return KERNELS[request.param]


def search(x, horizons, k, metric, kernel, tiling, threads=1):
    view = stream_rows(from_arrays(x, np.zeros(len(x)))).learned
    with ThreadPoolExecutor(threads) as pool:
        join = ExactSearch(view, k, metric == "cosine", kernel, tiling, pool)
        return join(view.read(0, len(x)), np.asarray(horizons), lambda pairs: None)


def narrow_to(monkeypatch, rng, width):
    """Any orthonormal basis must give the right answer, however poor it is."""

    def basis(queries, *_):
        directions = np.linalg.qr(rng.normal(size=(queries.shape[1], width))).Q.astype("f")
        directions[:, -1] = 0
        return directions

    monkeypatch.setattr(exact, "_PAIRS_WORTH_NARROWING", 1)
    monkeypatch.setattr(exact, "cheapest_basis", basis)


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
@pytest.mark.parametrize("kind", EVERY_KIND)
def test_equals_a_plain_loop(kernel, kind, metric, monkeypatch):
    rng = np.random.default_rng([list(KINDS).index(kind), len(metric)])
    for case, dim in enumerate([1, 2, 7, 21, 64, 130, 256, 300, 777]):
        rows, k = int(rng.integers(1, 600)), int(rng.choice([1, 2, 5, 16, 40]))
        batch, delay = int(rng.choice([1, 1, 7, 64])), int(rng.choice([0, 0, 1, 90]))
        x = features(kind, rng, rows, dim)
        horizons = [reference.horizon(i, batch, delay) for i in range(rows)]
        tiling = Tiling(*(int(rng.choice(c)) for c in ([50, 128, 999], [1, 3], [6, 50, 600])))
        with monkeypatch.context() as patch:
            if case % 3 == 1:
                narrow_to(patch, rng, int(rng.integers(1, dim + 1)))
            elif case % 3 == 2:
                patch.setattr(exact, "_PAIRS_WORTH_NARROWING", 1)
            found, apart = search(x, horizons, k, metric, kernel, tiling, 1 + case % 4)
        if (key := (kind, metric, dim)) not in PLAIN:
            PLAIN[key] = reference.graph(x, x, horizons, k, metric)
        expected, expected_apart = PLAIN[key]
        if (kind, metric) == ("far", "cosine"):
            # Angles so small that float64 rounding orders them: compare with ranking every row.
            expected = search(x, horizons, rows + k, metric, kernel, tiling)[0][:, :k]
        np.testing.assert_array_equal(found, expected, f"dim {dim}")
        np.testing.assert_allclose(apart, expected_apart, 2e-7, 1e-15 * (metric == "cosine"))


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
@pytest.mark.slow
def test_a_long_stream_is_narrowed_and_every_kernel_gives_the_same_bits(metric, monkeypatch):
    x = features("steep", np.random.default_rng(0), 12_000, 96)
    bases, choose = [], exact.cheapest_basis
    monkeypatch.setattr(exact, "cheapest_basis", lambda *a: bases.append(choose(*a)) or bases[-1])
    tiling = Tiling.fitting(96, len(x), 2)
    graphs = [search(x, range(len(x)), 16, metric, f, tiling, 2) for f in KERNELS.values()]
    assert len(bases) == len(KERNELS)
    assert all(basis.shape[1] <= 32 for basis in bases)
    for other in graphs[1:]:
        np.testing.assert_array_equal(other, graphs[0])
    sample = range(0, len(x), 97)
    expected, _ = reference.graph(x[sample], x, sample, 16, metric)
    np.testing.assert_array_equal(graphs[0][0][sample], expected)


def test_a_cloud_that_no_bound_resolves_overflows_nothing(kernel):
    """Every pair survives, so the list of pending pairs fills many times in a tile."""
    rng = np.random.default_rng(1)
    x = (rng.choice([-1e3, 1e3], (2500, 1)) + 1e-3 * rng.normal(size=(2500, 8))).astype("f")
    x[::2] = np.abs(x[::2])
    found, _ = search(x, range(len(x)), 3, "euclidean", kernel, Tiling(4096, 1, 48))
    np.testing.assert_array_equal(found, reference.graph(x, x, range(len(x)), 3, "euclidean")[0])


@pytest.mark.parametrize("dim", [8, 64, 256, 1000])
@pytest.mark.parametrize("kind", ["isotropic", "steep", "one_hot", "ties", "cone"])
def test_avx2_codes_fit_their_sums_and_bound_every_gap(kind, dim):
    x = features(kind, np.random.default_rng(dim), 192, dim)
    halves = (x**2).sum(axis=1) / 2 * np.float32(1 - 1e-4)
    forms = Int8Filter(Avx2())._formats
    q, m = quantised(x, halves, *forms), quantised(x, halves, *forms[::-1])
    assert np.abs(q.codes).max() <= 63
    columns = np.arange(q.codes.shape[1])
    for part in np.unique(sums := columns // 256 * 2 + columns % 4 // 2):
        products = q.codes[:, sums == part].astype(int) @ m.codes[:, sums == part].T
        assert np.abs(products).max() <= 32767
    products = (q.codes.astype(int) @ m.codes.T) * np.outer(q.scales, m.scales)
    gaps = np.array([reference.distances(row, x, "euclidean") for row in x], float) ** 2 / 2
    excess = gaps - (q.lows[:, None] + m.lows - products)
    assert excess.min() >= 0
    assert np.median(excess / (halves[:, None] + halves + 1e-9)) < 0.06  # Tight enough to filter.


def test_the_environment_forces_a_kernel(monkeypatch):
    for name in available_kernels():
        monkeypatch.setenv(KERNEL_VARIABLE, name)
        assert choose_kernel()[0] == name
    monkeypatch.setenv(KERNEL_VARIABLE, "sve")
    with pytest.raises(InputError, match="blas"):
        choose_kernel()
