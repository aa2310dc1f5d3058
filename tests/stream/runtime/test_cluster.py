import os
import shutil
import socket
import time
from pathlib import Path

import pytest

from stream import InputError
from stream.runtime.cluster import Cluster, connected, unit_threads
from stream.runtime.progress import log
from tests.cluster import LOOPBACK, ROOT, Processes, cluster, until  # noqa: F401

# ruff: noqa: F811

pytestmark = pytest.mark.slow


class Counting:
    calls = 0

    def __call__(self, unit):
        self.calls += 1
        log.warning("Said by every unit.")
        time.sleep(0.02)
        return unit * unit, os.getpid(), self.calls, unit_threads()


def test_units_are_shared_and_drawn_as_needed_and_workers_keep_state(cluster, tmp_path, caplog):
    drawn, found = [], {}
    with connected(cluster.address, [tmp_path]) as workers:
        assert workers.workers == 2
        for unit, result in workers.run(Counting(), (drawn.append(n) or n for n in range(20))):
            found[unit] = result
            assert len(drawn) <= len(found) + 3
    assert {unit: r[0] for unit, r in found.items()} == {n: n * n for n in range(20)}
    assert {r[1] for r in found.values()} == {p.pid for p in cluster.workers.values()}
    assert max(r[2] for r in found.values()) >= 10
    assert {r[3] for r in found.values()} == {1}
    assert caplog.messages == ["Said by every unit."]
    assert not list(tmp_path.iterdir())


def test_a_killed_worker_loses_nothing_and_a_new_one_is_used(cluster):
    def slow(unit):
        time.sleep(0.1)
        return unit_threads()

    found = []
    with connected(cluster.address, []) as workers:
        for pair in workers.run(slow, range(12)):
            found.append(pair)
            if len(found) == 2:
                cluster.kill_worker()
                cluster.add_workers(threads=3)
    assert sorted(unit for unit, _ in found) == list(range(12))
    assert {threads for _, threads in found} == {1, 3}


def test_a_worker_that_dask_pauses_is_named_once(cluster, tmp_path, caplog, monkeypatch):
    def look_twice(self):
        look(self)
        look(self)
        (tmp_path / "looked").touch()

    def wait(path):
        until(path.exists, "a look at the workers")

    look = Cluster._warn_of_pauses
    monkeypatch.setattr(Cluster, "_warn_of_pauses", look_twice)
    (cramped,) = cluster.add_workers(memory="10MB")
    with connected(cluster.address, []) as workers:

        def states():
            return {w["status"] for w in workers._client.scheduler_info(-1)["workers"].values()}

        until(lambda: "paused" in states(), "the scheduler to hear of the pause")
        assert len(list(workers.run(wait, [tmp_path / "looked", tmp_path]))) == 2
    (message,) = caplog.messages
    assert f"paused worker {cramped}" in message
    assert "--memory-limit 0" in message


def test_a_workers_fault_is_the_usual_error_with_its_name(cluster, tmp_path):
    def refuse(unit):
        raise InputError("Row 3 is bad.")

    with connected(cluster.address, []) as workers:
        with pytest.raises(InputError, match=r"On worker worker-\d+: Row 3 is bad\.$"):
            list(workers.run(refuse, range(5)))
        with pytest.raises(FileNotFoundError, match=r"On worker worker-\d+: .*absent"):
            list(workers.run(Path.read_bytes, [tmp_path / "absent"]))
        with pytest.raises(ZeroDivisionError):
            list(workers.run(lambda unit: 1 / unit, [0]))


def test_workers_that_see_other_files_are_named(cluster, tmp_path, monkeypatch):
    """This link leads each process to its own working folder, as a node's local disk would."""
    if not (local := Path("/proc/self/cwd")).exists():
        pytest.skip("there is no /proc")
    monkeypatch.chdir(tmp_path)
    for folder in (tmp_path, cluster.folder):
        (folder / "store").mkdir()
        (folder / "list").write_text(str(folder))
    Path("only-here").mkdir()
    for name, fault in ("only-here", "cannot see"), ("store", "sees a"), ("list", "sees a"):
        with (
            pytest.raises(InputError, match=f"{fault} .*{name}") as error,
            connected(cluster.address, [tmp_path, local / name]),
        ):
            pass
        assert all(worker in str(error.value) for worker in cluster.workers)


def test_a_worker_with_other_code_is_named_even_if_it_joins_late(cluster, tmp_path):
    shutil.copytree(ROOT / "stream", tmp_path / "stream", ignore=shutil.ignore_patterns("*.nb?"))
    with connected(cluster.address, []) as workers:
        (odd,) = cluster.add_workers(path=tmp_path)
        with pytest.raises(InputError, match=f"{odd}: It has another version"):
            list(workers.run(time.sleep, [0.1] * 6))
    (tmp_path / "stream/runtime/cluster_worker.py").unlink()
    (old,) = cluster.add_workers(path=tmp_path)
    with pytest.raises(InputError) as error, connected(cluster.address, []):
        pass
    faults = {s.split()[0]: s for s in str(error.value).split("Worker ")[1:]}
    assert set(faults) == {odd, old}
    assert "another version" in faults[odd]
    assert "cannot load" in faults[old]


def test_no_workers_and_a_lost_scheduler(tmp_path, monkeypatch):
    monkeypatch.setattr("stream.runtime.cluster.WORKER_SECONDS", 0.1)
    monkeypatch.setattr("stream.runtime.cluster.CONNECT_SECONDS", 120)
    own = Processes(tmp_path)
    try:
        with pytest.raises(InputError, match="no workers"), connected(own.address, []):
            pass
        own.add_workers()
        with connected(own.address, []) as workers:
            results = workers.run(time.sleep, [0, 600])
            next(results)
            workers._client._timeout = 0.5  # For reconnecting only: the first time can be slow.
            own.scheduler.kill()
            with pytest.raises(InputError, match="was lost"):
                next(results)
    finally:
        own.close()


def test_no_scheduler_and_no_dask(monkeypatch):
    monkeypatch.setattr("stream.runtime.cluster.CONNECT_SECONDS", 0.3)
    with socket.socket() as closed:
        closed.bind((LOOPBACK, 0))  # Ours, and not listening.
        port = closed.getsockname()[1]
        for address in (f"tcp://{LOOPBACK}:{port}", f"tpc://{LOOPBACK}:{port}", ""):
            with pytest.raises(InputError, match="No Dask scheduler"), connected(address, []):
                pass
    monkeypatch.setattr("stream.runtime.extras.find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"'replay-stream\[cluster\]'"), connected("", []):
        pass
