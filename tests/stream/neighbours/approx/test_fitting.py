"""When lists are fitted, and on which columns. All streams are synthetic."""

import numpy as np

from stream import from_arrays
from stream.neighbours.approx.epochs import EpochSchedule, Lengths
from stream.neighbours.approx.gap_tile import Portable
from stream.neighbours.approx.tuner import Tuner
from stream.neighbours.sample import recalls
from stream.views import stream_rows
from tests.stream.neighbours.joining import graphs, manifold


def test_a_steady_streams_epochs_double_and_then_grow_faster():
    x = manifold(np.random.default_rng(0), 12_000, 16)
    view = stream_rows(from_arrays(x, np.zeros(len(x), int))).learned
    lengths = Lengths(exact=512, look=128, long=2048)
    epochs = EpochSchedule(view, True, 0, lengths, Portable()).epochs(0, len(x))
    assert [epoch.start for epoch in epochs] == [0, 512, 1024, 2048, 4608, 10_368]
    assert [epoch.stop for epoch in epochs] == [512, 1024, 2048, 4608, 10_368, 12_000]


def test_clusters_in_weak_directions_get_lists_on_evened_columns(monkeypatch):
    """200 clusters in the last 156 columns, under noise that is strongest in the first."""
    rng, placings, real = np.random.default_rng(0), [], Tuner._placing
    x = rng.normal(size=(9000, 256)) * np.where(np.arange(256) < 100, 1.5, 0.3)
    x[:, 100:] += rng.normal(size=(200, 156))[rng.integers(200, size=len(x))]
    x = x.astype(np.float32)
    monkeypatch.setattr("stream.neighbours.approx.search.LENGTHS", Lengths(exact=8192, recent=64))
    monkeypatch.setattr(Tuner, "_placing", lambda *a: placings.append(real(*a)) or placings[-1])
    (found,), (exact,) = graphs(x, mode="approx"), graphs(x)
    assert [own.placer.width for own in placings] == [64, 128, 192]
    assert placings[2].scanned < 0.75 * placings[1].scanned
    assert 0.975 <= recalls(found, exact)[8192:].mean() < 1
