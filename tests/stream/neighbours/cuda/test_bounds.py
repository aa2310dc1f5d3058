"""The two proofs: that no neighbour scores above its ceiling, and that distances are canonical."""

import numpy as np
import pytest
import torch

from stream.neighbours.cuda.codes import ceilings, encoded, memory_lows, weights_of
from stream.neighbours.cuda.distances import DeviceRows, bounds, canonical, distances
from stream.neighbours.exact.frame import frame_around
from tests.gpu import ON_A_GPU
from tests.stream.neighbours.cuda.cases import on_the_cpu
from tests.stream.neighbours.joining import EVERY_KIND
from tests.streams import KINDS, features

DEVICES = ["cpu", pytest.param("cuda:0", marks=ON_A_GPU)]


def every_pair(x, cosine):
    """Each pair's row numbers, and its distance by the CPU's search, which is canonical."""
    with on_the_cpu(x, "cosine" if cosine else "euclidean") as cpu:
        rows, apart = cpu(cpu.memory.read(0, len(x)), np.full(len(x), len(x)), len(x))
    return *np.divmod(np.arange(len(x) ** 2), len(x)), np.take_along_axis(
        apart, rows.argsort(), 1
    ).ravel()


def truncating_products(a, b):
    """As the worst tensor core might add: one product at a time, always rounding down."""
    total = np.zeros(len(a), np.float32)
    for column in (a.astype(float) * b).T:
        exact = total + column
        total = exact.astype(np.float32)
        total = np.where(total > exact, np.nextafter(total, np.float32(-np.inf)), total)
    return total


def room_under_ceilings(x, frame):
    """For each pair, were it the query's k-th neighbour."""
    q, m, apart = every_pair(x, frame.cosine)
    weights = weights_of(values := torch.tensor(x), frame.cosine)
    codes, lows, lengths = encoded(values, weights, frame)
    products = truncating_products(codes[q].numpy(), codes[m].numpy())
    scores = memory_lows(lows, weights, frame)[m].numpy() - products
    limits = ceilings(torch.tensor(apart), lows[q], lengths[q], frame).numpy()
    return limits.astype(float) - scores, (lows[q] + lows[m]).numpy()


@pytest.mark.parametrize("cosine", [True, False])
@pytest.mark.parametrize("kind", EVERY_KIND)
def test_every_row_scores_below_the_ceiling_of_its_own_distance(kind, cosine):
    for dim in (1, 3, 256):
        x = features(kind, np.random.default_rng(dim), 40, dim)
        fitted = frame_around(x, weights_of(torch.tensor(x), cosine).numpy(), cosine)
        for factor in (1, 1e-7, 1e5):  # Any frame is valid, even where codes vanish or are clamped.
            room, sizes = room_under_ceilings(x, fitted._replace(zoom=fitted.zoom * factor))
            assert room.min() > 0
            if factor == 1 and dim == 256 and kind in ("clusters", "isotropic", "cone"):
                assert np.median(room / sizes) < 0.004  # Tight enough to filter.


def test_rows_that_rounding_pulls_apart_as_far_as_it_can():
    """Every value lies just to one side of a midpoint between two float16 values."""
    middle = (1 + 2.0**-11) / 64
    for far in (0, 2.0**-10, 2.0**-6, 1):
        x = np.array([[middle - 1e-8] * 16, [middle + far / 64 + 1e-8] * 16], np.float32)
        frame = frame_around(x, np.ones(2), False)._replace(centre=np.zeros(16), zoom=1.0)
        assert room_under_ceilings(x, frame)[0].min() > 0


def near_copies(rng, rows, dim):
    """At every distance down to float32's last bit."""
    noise = rng.normal(size=(rows, dim)) * 10 ** rng.uniform(-8, -2, (rows, 1))
    return (rng.normal(size=dim) + noise).astype(np.float32)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("cosine", [True, False])
@pytest.mark.slow
def test_the_device_gives_the_canonical_bits_and_bounds_around_them(cosine, device):
    rng = np.random.default_rng(0)
    streams = [features(kind, rng, 40, 256) for kind in KINDS]
    for x in streams + [near_copies(rng, 60, dim) for dim in (1, 15, 16, 100, 256)]:
        q, m, expected = every_pair(x, cosine)
        rows = DeviceRows(values := torch.tensor(x, device=device), weights_of(values, cosine))
        q, m = (torch.tensor(numbers, device=device) for numbers in (q, m))
        for found in (
            distances(rows, rows, q, m, cosine, 2**17),
            canonical(values[q], values[m], cosine),
        ):
            np.testing.assert_array_equal(found.cpu().numpy().view("u4"), expected.view("u4"))
        each = m[: len(x)]
        low, high = (b.cpu().numpy().ravel() for b in bounds(rows, rows, each, each, cosine))
        assert (low <= expected).all()
        assert (expected <= high).all()
