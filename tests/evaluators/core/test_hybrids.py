"""Learners that are also given neighbours, against a plain loop."""

import numpy as np
import pytest

from evaluators import Head, replay
from evaluators.core.schedule import Storage
from stream import InputError, from_arrays
from tests import reference
from tests.evaluators.core.test_storage import memory_of
from tests.evaluators.heads import examples as e
from tests.streams import labelled, named, stored

pytestmark = pytest.mark.usefixtures("small_blocks")


def plain_mixed(query, now, x, y, learned, held, k):
    """`examples.Mixed` under the Euclidean metric, once the rows `learned` are learned."""
    scores = {y[row]: 0 for row in learned}
    for row in learned:
        scores[y[row]] += x[row].astype(float) @ query
    scores = {label: np.tanh(total / 50) for label, total in scores.items()}
    for at, apart in zip(*reference.nearest(query, x[held], k, "euclidean"), strict=True):
        scores[y[held[at]]] += np.exp(-float(apart)) / np.sqrt(now - held[at])
    return max(scores, key=scores.get, default=None)


@pytest.mark.parametrize(
    ("batch", "delay", "warm", "bound"),
    [
        (1, 0, 0, {}),
        (7, 3, 20, {}),
        (64, 130, 0, {"capacity": 25, "keep": "reservoir"}),
        (3, 0, 20, {"labelled": 0.3}),
    ],
)
def test_a_hybrid_equals_a_plain_loop(tmp_path, monkeypatch, batch, delay, warm, bound):
    x, y = labelled(batch, warm + 360)
    y, end = 9 - y, warm + 250
    splits = {"train": (x[warm:end], y[warm:end]), "test": (x[end:], y[end:])}
    splits |= {"pretrain": (x[:warm], y[:warm])} if warm else {}
    settings = {"batch": batch, "delays": delay, "warm_start": bool(warm), "test_every": 80}
    heads = [e.Mixed, Head(e.Mixed, k=9), "knn"]
    run = replay(stored(tmp_path / "s", **splits), heads, metric="euclidean", **settings, **bound)
    memory = memory_of(Storage(**bound), y[:end], warm)

    def plain(query, now, passed, k):
        learned = np.flatnonzero(memory["labelled"][:passed])
        return plain_mixed(query, now, x, y, learned, memory["held"][passed], k)

    for result, k in zip(run.results, (4, 9), strict=False):
        assert result.kind == "hybrid"
        horizons = {warm + i: warm + reference.horizon(i, batch, delay) for i in range(250)}
        assert named(run, result.online) == [plain(x[i], i, h, k) for i, h in horizons.items()]
        assert named(run, result.test) == [plain(query, end, end, k) for query in x[end:]]
        for t, accuracy in zip(
            result.retention["rows"][:-1], result.retention["all"], strict=False
        ):
            at = warm + t // batch * batch
            assert accuracy == np.mean([plain(query, at, at, k) for query in x[end:]] == y[end:])


def test_it_reads_the_graph_that_a_vote_cached(tmp_path):
    store = stored(tmp_path / "s", train=labelled(0, 300))
    searched = replay(store, "knn").results[0].search_seconds
    run = replay(store, e.Mixed)
    assert run.search["cached"]
    assert run.results[0].search_seconds == pytest.approx(searched)


def test_its_neighbours_are_its_own_and_hold_no_later_row():
    class Vandal(e.Mixed):
        def predict(self, x, neighbours):
            assert all(array.base is None and len(array) == len(x) for array in neighbours)
            found = super().predict(x, neighbours)
            for array in neighbours:
                array[:] = 0
            return found

    vandal, honest = replay(from_arrays(*labelled(0, 200)), [Vandal, e.Mixed], top=2).results
    assert (vandal.error, vandal.top) == (None, honest.top)
    assert vandal.online.tolist() == honest.online.tolist()


def test_it_cannot_skip_batches():
    with pytest.raises(InputError, match="as neighbours, so it has no cost"):
        replay(from_arrays(*labelled(0, 20)), Head(e.Mixed, cost=2))
