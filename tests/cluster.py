"""A real `dask scheduler` and `dask worker` processes, on loopback only and without dashboards.

A test module imports the fixture: `from tests.cluster import cluster  # noqa: F401`. The processes
last for the module, and each test starts with two live one-thread workers.
"""

import json
import os
import subprocess
import sys
import time
from itertools import count
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
LOOPBACK = "127.0.0.1"


def until(condition, what):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)


class Processes:
    def __init__(self, folder):
        self.folder, self.workers, self._numbers = folder, {}, count()
        file = folder / "scheduler.json"
        options = "--port=0", f"--scheduler-file={file}"
        self.scheduler = self._start("scheduler", "scheduler", *options, path="")
        until(lambda: file.exists() and file.read_text().rstrip().endswith("}"), "the scheduler")
        self.address = json.loads(file.read_text())["address"]

    def _start(self, name, *arguments, path=ROOT, **variables):
        local = f"--host={LOOPBACK}", "--no-dashboard", f"--dashboard-address={LOOPBACK}:0"
        with (self.folder / f"{name}.log").open("w") as log:
            return subprocess.Popen(
                [sys.executable, "-m", "dask", *arguments, *local],
                cwd=self.folder,  # Not the test's, as on another node.
                env=os.environ | {"PYTHONPATH": str(path)} | variables,
                stdout=log,
                stderr=log,
            )

    def _settle(self):
        from distributed import Client

        with Client(self.address, set_as_default=False) as client:

            def names():
                return {w["name"] for w in client.scheduler_info(-1)["workers"].values()}

            until(lambda: names() == set(self.workers), "the workers")

    def add_workers(self, number=1, threads=1, memory="0", **settings):
        """`path` is their PYTHONPATH, and other settings are variables. Returns their names."""
        names = [f"worker-{next(self._numbers)}" for _ in range(number)]
        for name in names:
            options = f"--name={name}", f"--nthreads={threads}", "--no-nanny"
            room = f"--local-directory={self.folder}", f"--memory-limit={memory}"
            self.workers[name] = self._start(
                name, "worker", self.address, *options, *room, **settings
            )
        self._settle()
        return names

    def kill_worker(self, name=None):
        """With SIGKILL; the oldest, unless one is named."""
        process = self.workers.pop(name or next(iter(self.workers)))
        process.kill()
        process.wait()

    def restore(self):
        self.workers = {name: p for name, p in self.workers.items() if p.poll() is None}
        while len(self.workers) > 2:
            self.kill_worker(list(self.workers)[-1])
        self.add_workers(2 - len(self.workers))

    def close(self):
        for process in (*self.workers.values(), self.scheduler):
            process.kill()
            process.wait()


_running = {}


@pytest.fixture
def cluster(request, tmp_path_factory, monkeypatch):
    """Has `address`, `kill_worker()` and `add_workers()`."""
    pytest.importorskip("distributed", reason="the 'cluster' extra is not installed")
    monkeypatch.setattr("stream.runtime.cluster.CONNECT_SECONDS", 120)  # The machine may be loaded.
    module = request.node.getparent(pytest.Module)
    if module not in _running:
        _running[module] = Processes(tmp_path_factory.mktemp("dask"))
        module.addfinalizer(lambda: _running.pop(module).close())
    _running[module].restore()
    return _running[module]
