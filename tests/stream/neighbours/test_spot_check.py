"""The CPU's check of a GPU's answers, on a search that is spoiled on purpose."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from evaluators import replay
from stream import from_arrays
from stream.neighbours import spot_check
from stream.neighbours.budget import Budget
from stream.neighbours.cache import Block
from stream.neighbours.exact.join import CpuExact
from stream.neighbours.spot_check import SpotChecked, WrongNeighbours
from stream.views import stream_rows
from tests.streams import KINDS, features, labelled


@pytest.fixture(autouse=True)
def _short_stretches(monkeypatch):
    monkeypatch.setattr(spot_check, "_STRETCH", 64)


def checked(x, horizons, spoil, cosine=True):
    """`spoil` makes the GPU's 8 neighbours out of the true 9."""

    def search(values, horizons, k, advance):
        return Block(*spoil(*cpu(values, horizons, k + 1)))

    search.kernel_name = "spoiled"
    view = stream_rows(from_arrays(x, np.zeros(len(x)))).learned
    with ThreadPoolExecutor(1) as pool:
        cpu = CpuExact(view, cosine, Budget(pool, 1))
        return SpotChecked(search, cpu)(view.read(len(x) - len(horizons), len(x)), horizons, 8)


def unspoiled(rows, distances):
    return rows[:, :8], distances[:, :8]


@pytest.mark.parametrize("kind", KINDS)
def test_a_true_answer_passes(kind):
    x = features(kind, np.random.default_rng(0), 400, 9)
    for cosine in (True, False):
        for horizons in (np.arange(400), np.zeros(3, int), np.full(30, 400), np.array([0, 0, 5])):
            found = checked(x, horizons, unspoiled, cosine).rows
            assert ((found >= 0).sum(axis=1) == horizons.clip(max=8)).all()


def missed(rows, distances):
    return rows[:, 1:], distances[:, 1:]


def last_bit(rows, distances):
    return rows[:, :8], np.nextafter(distances[:, :8], np.float32(9))


def other_queries(rows, distances):
    return np.roll(rows[:, :8], 1, axis=0).clip(max=1499), distances[:, :8]


def one_leak(rows, distances):
    rows[7, 0] = 1507
    return unspoiled(rows, distances)


def one_short(rows, distances):
    rows[7, 7] = -1
    return unspoiled(rows, distances)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (missed, "differs from the CPU's"),
        (last_bit, "differs from the CPU's"),
        (other_queries, "differs from the CPU's"),
        (one_leak, "beyond a query's horizon"),
        (one_short, "wrong number of neighbours"),
    ],
)
def test_a_wrong_answer_is_caught(spoil, message):
    x = features("clusters", np.random.default_rng(0), 2000, 9)
    with pytest.raises(WrongNeighbours, match=f"spoiled.*{message}.*--engine cpu") as caught:
        checked(x, np.arange(1500, 2000), spoil)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)  # As from a worker.


@pytest.mark.usefixtures("small_blocks")
def test_a_card_that_goes_wrong_late_stops_the_replay(tmp_path, monkeypatch):
    from stream.neighbours.cuda.search import GpuSearch

    def wrong_late(search, values, horizons, advance):
        rows, distances = sound(search, values, horizons, advance)
        return rows, distances + np.float32(1e-3) * (horizons.min() >= 400)

    sound = GpuSearch.__call__
    monkeypatch.setenv("REPLAY_STREAM_DEVICES", "cpu")
    monkeypatch.setattr(GpuSearch, "__call__", wrong_late)
    monkeypatch.setattr("stream.neighbours.exact.join._LONGEST_PASS", 200)
    store = from_arrays(*labelled(0, 600))
    with pytest.raises(WrongNeighbours):
        replay(store, "knn", engine="cuda", cache=tmp_path)
    assert not list(tmp_path.glob("*.graph"))  # Not even the four blocks that passed.
