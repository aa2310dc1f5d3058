"""Every command that writes, under every fault, at points all through its work.

Finished work survives, half-written work is never read as whole, and a rerun gives the clean run's
result and files. FAULT_POINTS=1000 tries every point.
"""

import errno
import fcntl
import os
import re
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import numpy as np
import pytest

from evaluators.report.figures import Drawn
from stream import InputError
from tests.faults.disk import restore, state_of, watched
from tests.faults.writers import WRITERS, W

pytestmark = pytest.mark.slow

# The cache's leftovers go after a day. A learner whose result is kept never meets its checkpoint.
_MAY_DIFFER = re.compile(r".*/graphs/(\..*\.partial|digests\.json)|.*\.checkpoint$")


def files_of(state):
    return {p for p, data in state.items() if data is not None and not _MAY_DIFFER.match(str(p))}


def outline(state):
    return tuple((re.sub(r"\w{12}\.partial", "", str(p)), data) for p, data in state.items())


class Case:
    """A writer with its clean run."""

    def __init__(self, writer):
        self.writer, self.start, self.old = writer, state_of(W), writer.found()
        self.kinds, self.states, self._mended = [], [], set()
        clean = self.run(lambda kind, _: (self.kinds.append(kind), self.states.append(state_of(W))))
        assert clean.exit_code == 0, clean.output
        self.files, self.new = files_of(state_of(W)), writer.read()
        assert self.new

    def run(self, before):
        restore(W, self.start)
        with watched(W, before):
            return self.writer.run()

    def some(self, points):
        points = list(points)
        most = min(len(points), int(os.environ.get("FAULT_POINTS", self.writer.points)))
        # Closer together towards the end, where the files take their places.
        places = np.sqrt(np.linspace(0, 1, most)) * (len(points) - 1)
        return points if most == len(points) else [points[round(at)] for at in places]

    def assert_recovers(self, fault):
        if (state := outline(state_of(W))) in self._mended:
            return
        found, writer = self.writer.found(), self.writer
        if writer.grows:
            assert all(self.new[name] == piece for name, piece in found.items())
        else:
            assert found in (self.old, self.new) or (not found and fault in writer.gaps)
        with watched(W, lambda *_: None):  # Nothing is really synced, which saves time.
            if not (writer.once and found == self.new):
                again = writer.run()
                assert again.exit_code == 0, again.output
        assert files_of(state_of(W)) == self.files
        assert writer.read() == self.new
        self._mended.add(state)


@pytest.fixture(params=WRITERS)
def case(request, tmp_path, monkeypatch, small_blocks, interruptible):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("evaluators.report.page.draw", lambda _: Drawn("", b"pdf", b"png"))
    monkeypatch.setattr("evaluators.core.loop.STEP_ROWS", 130)
    monkeypatch.setattr("stream.neighbours.digests.SETTLED_NANOSECONDS", 0)
    monkeypatch.setattr("stream.neighbours.digests.ALWAYS_HASHED_BYTES", 0)
    monkeypatch.setattr("stream.runtime.signals._PATIENT_SECONDS", 600)
    if request.param == "train-continual":
        monkeypatch.setattr("extract.continual.trainer.CHECKPOINT_SECONDS", 0)
    W.mkdir()
    return Case(WRITERS[request.param]())


def partials():
    return list(W.rglob("*.partial"))


def test_a_kill(case):
    for state in case.some({outline(state): state for state in case.states}.values()):
        restore(W, state)
        case.assert_recovers("kill")


def test_ctrl_c_and_sigterm(case):
    for turn, point in enumerate(case.some(range(len(case.kinds)))):
        number, seen = (signal.SIGINT, signal.SIGTERM)[turn % 2], count()
        result = case.run(lambda *_: next(seen) == point and signal.raise_signal(number))  # noqa: B023
        assert result.exit_code == 128 + number
        assert "Error" not in result.stderr
        assert not partials() or case.kinds[point] == "remove"  # It was already cleaning up.
        case.assert_recovers("signal")


def failing(number, kinds, first):
    seen = count()

    def before(kind, path):
        if next(seen) >= first and kind in kinds:
            raise OSError(number, os.strerror(number), path)

    return before


def assert_done_or_explained(case, result, cause):
    if result.exit_code:
        assert len(re.findall(rf"^Error: w\b.*{cause}", result.stderr, re.M)) == 1, result.stderr
        assert "partial" not in result.stderr
    else:
        assert case.writer.read() == case.new


def test_a_full_disk_and_a_read_only_one(case):
    needs_room = "create", "write", "sync"
    for point in case.some(at for at, kind in enumerate(case.kinds) if kind in needs_room):
        result = case.run(failing(errno.ENOSPC, needs_room, point))
        assert_done_or_explained(case, result, "No space left")
        assert not partials()
        case.assert_recovers("full")
    result = case.run(failing(errno.EROFS, (*needs_room, "rename", "remove"), 0))
    assert result.exit_code
    assert_done_or_explained(case, result, "Read-only")
    assert state_of(W) == case.start


def test_a_second_writer(case, monkeypatch):
    """It starts at a point of the first one's work, and runs until it ends or would wait."""
    lock, turned_away = fcntl.flock, 0

    def never_waiting(descriptor, kind):
        if not kind & fcntl.LOCK_NB:
            raise InputError("Another process holds the lock.")
        lock(descriptor, kind)

    monkeypatch.setattr(fcntl, "flock", never_waiting)
    for point in case.some(range(len(case.kinds)))[::2]:
        seen, both = count(), []
        first = case.run(lambda *_: next(seen) == point and both.append(case.writer.run()))  # noqa: B023
        failures = [result.stderr for result in (first, *both) if result.exit_code]
        assert len(failures) < len(both) + 1 == 2
        assert all(re.search("Another process|pass --replace", f, re.I) for f in failures)
        assert case.writer.read() == case.new
        assert not partials()
        turned_away += len(failures)
    assert turned_away or "clear-cache" in case.writer.line


KILLED = """
import itertools, os, pathlib, signal, sys
from stream.cli import main
from tests.faults.disk import watched

point, seen = int(sys.argv.pop(1)), itertools.count()
with watched(pathlib.Path("w"), lambda *_: next(seen) == point and os.kill(os.getpid(), 9)):
    main()
"""


@pytest.mark.parametrize("case", ["import-replace"], indirect=True)
def test_a_real_kill_leaves_what_the_simulated_one_does_and_frees_the_lock(case):
    restore(W, case.start)
    point, root = case.kinds.index("rename") + 1, str(Path(__file__).parents[2])
    command = [sys.executable, "-c", KILLED, str(point), *case.writer.line.split()]
    assert subprocess.run(command, env=os.environ | {"PYTHONPATH": root}).returncode == -9
    assert outline(state_of(W)) == outline(case.states[point])
    case.assert_recovers("kill")
