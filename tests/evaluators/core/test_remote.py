"""Replays on a real Dask scheduler with two workers, against local ones."""

import threading
from pathlib import Path

import numpy as np
import pytest

from evaluators import replay
from stream import InputError, from_arrays
from stream.neighbours.exact.join import ExactJoin
from stream.runtime.cluster import Cluster
from tests.cluster import cluster  # noqa: F401
from tests.evaluators.core.test_graphs import assert_same_predictions
from tests.stream.neighbours.joining import manifold
from tests.streams import labelled, stored

pytestmark = pytest.mark.slow
OWN = """
import os, pathlib
import numpy as np

class Last:
    def learn(self, x, y):
        self.label = y[-1]
        (pathlib.Path(__file__).parent / f"pid-{os.getppid()}").touch()

    def predict(self, x):
        return np.full(len(x), self.label)

class Broken(Last):
    def predict(self, x):
        raise KeyError("its own fault")
"""


def long_store(folder, rows):
    x = manifold(np.random.default_rng(0), rows + 500, 16)
    y = x[:, :3].argmax(axis=1)
    return stored(folder, train=(x[:rows], y[:rows]), test=(x[rows:], y[rows:]))


@pytest.mark.parametrize("search", ["exact", "approx"])
def test_workers_search_and_one_may_die(cluster, tmp_path, monkeypatch, search):  # noqa: F811
    store = long_store(tmp_path / "s", 200_000)
    options = {"delays": [0, 50], "search": search, "recall": 0.9, "audit": False}
    local = replay(store, "acm", cache=False, **options)
    share = Cluster.run

    def killing_one_midway(*arguments):
        for result in share(*arguments):
            if len(cluster.workers) == 2:
                cluster.kill_worker()
            yield result

    monkeypatch.setattr(Cluster, "run", killing_one_midway)
    monkeypatch.delattr(ExactJoin, "__init__")  # Nothing is searched here.
    run = replay(store, "acm", scheduler=cluster.address, **options)
    assert len(cluster.workers) == 1
    assert_same_predictions(run, local)
    assert not run.search["cached"]
    assert run.search.get("audit") == local.search.get("audit")


def test_workers_run_learners(cluster, tmp_path, replay_stream, caplog):  # noqa: F811
    stored(tmp_path / "s", train=labelled(0, 400), test=labelled(1, 50), pretrain=labelled(2, 99))
    Path("own.py").write_text(OWN)
    heads = ["ncm", "sgd", "ridge:penalty=0.1|10", "own.py:Last", "own.py:Broken", "blind"]
    options = {"delays": [0, 9], "batch": 4, "warm_start": True}
    run = replay("s", heads, scheduler=cluster.address, **options)
    pids = {int(path.name[4:]) for path in tmp_path.glob("pid-*")}
    assert pids
    assert pids <= {worker.pid for worker in cluster.workers.values()}
    local = replay("s", heads, cache=False, **options)
    assert_same_predictions(run, local)
    for ours, theirs in zip(run.results, local.results, strict=True):
        assert (ours.correct, ours.updates, ours.tuned) == (
            theirs.correct,
            theirs.updates,
            theirs.tuned,
        )
        assert ("its own fault" in (ours.error or "")) == ("Broken" in ours.head)
    assert "runs here" not in caplog.text
    assert not list(tmp_path.rglob("*.partial"))
    assert replay("s", "ncm", **options).results[0].reused


def test_a_head_that_cannot_travel_runs_here(cluster, tmp_path, caplog):  # noqa: F811
    lock = threading.Lock()

    class Locking:
        def learn(self, x, y):
            with lock:
                self.label = y[-1]

        def predict(self, x):
            return np.full(len(x), self.label)

    store = stored(tmp_path / "s", train=labelled(0, 100))
    ours, blind = replay(store, [Locking, "blind"], scheduler=cluster.address).results
    np.testing.assert_array_equal(ours.online, blind.online)
    assert "so it runs here" in caplog.text


def test_a_worker_that_cannot_see_the_store_is_named(cluster, tmp_path, monkeypatch):  # noqa: F811
    stored(tmp_path / "s", train=labelled(0, 100))
    monkeypatch.chdir(tmp_path)  # Each process finds its own folder under /proc/self/cwd.
    if not Path("/proc/self/cwd").exists():
        pytest.skip("there is no /proc")
    with pytest.raises(InputError, match=r"Worker worker-\d+ .*cannot see"):
        replay("/proc/self/cwd/s", scheduler=cluster.address)
    with pytest.raises(InputError, match="Save the arrays as a store"):
        replay(from_arrays(*labelled(0, 100)), scheduler=cluster.address)


def test_workers_import_a_heads_modules_as_they_are_now(cluster, tmp_path):  # noqa: F811
    store = stored(tmp_path / "s", train=labelled(0, 100))
    head = (
        "import numpy as np\nimport helper\n"
        "class Fixed:\n    def learn(self, x, y): pass\n"
        "    def predict(self, x): return np.full(len(x), helper.answer())\n"
    )
    for folder, answer in ("a", 0), ("a", 1), ("b", 2):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "helper.py").write_text(f"def answer(): return {answer}\n")
        (tmp_path / folder / "own.py").write_text(head)
        spec = f"{tmp_path / folder}/own.py:Fixed"
        run = replay(store, spec, delays=[0, 1], scheduler=cluster.address)
        expected = list(dict.fromkeys(labelled(0, 100)[1]))[answer]
        assert [run.classes[result.online[-1]] for result in run.results] == [expected] * 2


def test_workers_follow_orders_capacities_and_test_points(cluster, tmp_path):  # noqa: F811
    store = stored(tmp_path / "s", train=labelled(0, 400), test=labelled(1, 50))
    options = {"order": "classes:tasks=2", "orders": 2, "test_every": 150, "capacity": [30, "all"]}
    heads = ["acm", "ncm", "er"]
    run = replay(store, heads, scheduler=cluster.address, **options)
    local = replay(store, heads, cache=False, **options)
    assert_same_predictions(run, local)
    assert [r.retention for r in run.results] == [r.retention for r in local.results]


def test_workers_leave_out_the_same_unlabelled_rows(cluster, tmp_path):  # noqa: F811
    x, y = labelled(0, 400)
    store = stored(tmp_path / "s", train=(x, np.where(np.arange(400) % 3, y, -1)))
    local = replay(store, ["knn", "ncm"], cache=False)
    assert_same_predictions(local, replay(store, ["knn", "ncm"], scheduler=cluster.address))
