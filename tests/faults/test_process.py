"""The installed commands as real processes: early signals, a failing stderr, and few open files."""

import errno
import io
import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import click
import numpy as np
import pytest

from evaluators import replay
from replay_stream_commands import MODULES
from stream import from_arrays
from stream.cli import main as store_main
from stream.runtime.progress import log, progress
from stream.runtime.terminal import reporting
from tests.streams import labelled, stored

ROOT = Path(__file__).parents[2]
X, Y = labelled(0, 600)


def python(code, *arguments, shell="", **options):
    """`shell` is what a user would type around the command, which stands in it as "$@"."""
    command = ["sh", "-c", shell or 'exec "$@"', "sh", sys.executable, "-c", code, *arguments]
    settings = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, **settings)


def script(command):
    return f"import sys; from replay_stream_commands import {command}; sys.exit({command}())"


SIGNAL_AT_AN_IMPORT = """
import os, sys

@sys.addaudithook
def _(event, details):
    if event == "import" and details[0] == {!r}:
        os.kill(os.getpid(), {})

"""


@pytest.mark.slow
@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize("command", MODULES)
def test_a_signal_during_start_up_ends_a_command_quietly(command):
    for module, number in ("stream", signal.SIGINT), ("numpy", signal.SIGINT), ("stream", 15):
        ended = python(SIGNAL_AT_AN_IMPORT.format(module, int(number)) + script(command), "--help")
        assert (ended.returncode, ended.stdout, ended.stderr) == (-number, b"", b"")


@pytest.mark.slow
@pytest.mark.usefixtures("interruptible")
def test_ctrl_c_while_a_command_loads_its_compiler_and_ctrl_c_that_is_ignored(tmp_path):
    stored(tmp_path / "s", train=(X, Y))
    code = SIGNAL_AT_AN_IMPORT.format("numba", 2) + script("replay_stream")
    ended = python(code, tmp_path / "s")
    assert (ended.returncode, ended.stderr) == (130, b"")
    code = SIGNAL_AT_AN_IMPORT.format("numpy", 2) + script("feature_store")
    assert b"Usage" in python(code, "--help", shell="trap '' INT; exec \"$@\"").stdout


NOISY_HEAD = """
import sys, warnings

class Head:
    def learn(self, x, y):
        print("learning", file=sys.stderr, flush=True)
        warnings.warn("careful")

    def predict(self, x):
        return [0] * len(x)
"""


@pytest.mark.slow
@pytest.mark.parametrize("stderr", ["2>&-", "2>/dev/full", "", ">/dev/full 2>&1"])
def test_a_run_is_saved_though_nothing_can_be_said(tmp_path, stderr):
    if "full" in stderr and not Path("/dev/full").exists():
        pytest.skip("there is no /dev/full")
    stored(tmp_path / "s", train=(X, Y))
    (tmp_path / "noisy.py").write_text(NOISY_HEAD)
    line = ["s", "--head=noisy.py:Head", "--batch=50", "--out=run", "--no-report", "--no-audit"]
    reader, broken_pipe = os.pipe()
    os.close(reader)
    options = {"shell": f'exec "$@" {stderr}', "stderr": broken_pipe, "cwd": tmp_path}
    ended = python(script("replay_stream"), *line, **options)
    os.close(broken_pipe)
    (result,) = json.loads((tmp_path / "run/summary.json").read_text())["results"]
    assert result["a_T"] > 0
    if stderr.startswith(">"):  # The table was lost, and the status says so.
        assert ended.returncode
    else:
        assert (ended.returncode, b"noisy.py" in ended.stdout) == (0, True)
        assert b"learning" not in ended.stdout


class Failing(io.StringIO):
    def __init__(self, error, terminal):
        super().__init__()
        self.error, self.terminal, self.tries = error, terminal, 0

    def write(self, _text):
        self.tries += 1
        raise self.error

    def isatty(self):
        return self.terminal


@pytest.mark.parametrize("terminal", [True, False])
@pytest.mark.parametrize(
    "error", [OSError(errno.EIO, "hung up"), BrokenPipeError(), ValueError("closed file")]
)
def test_bars_lines_and_warnings_that_fail_are_dropped(error, terminal, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stderr := Failing(error, terminal))
    monkeypatch.setattr(log, "propagate", False)
    monkeypatch.setenv("TERM", "xterm")
    with reporting(), progress("Working", 2) as task:
        task.advance(1)
        log.warning("Careful.")
        task.advance(1)
    assert stderr.tries >= 2


@pytest.mark.parametrize(
    "line", ["synth s --rows 100 --dim 4", "import s --features x.npy --labels y.npy"]
)
def test_a_bar_ends_before_a_failed_write_is_reported(line, tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    np.save("y.npy", Y)
    monkeypatch.setattr("stream.store.writer.write_shard", full_disk)
    monkeypatch.setattr(sys, "stderr", stderr := io.StringIO())
    monkeypatch.setattr(stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    with pytest.raises(click.ClickException, match="No space") as kept:
        store_main(line.split(), standalone_mode=False)
    hide_cursor, show_cursor = "\x1b[?25l", "\x1b[?25h"
    shown = stderr.getvalue()
    assert shown.count(hide_cursor) == shown.count(show_cursor) == 1, kept


MANY_SHARDS = """
import json
from pathlib import Path
import numpy as np
from evaluators import replay
from stream import open_store
from stream.cli import main
from stream.store.features import RandomAccess

for line in "verify s", "export s out", "info s":
    main(line.split(), standalone_mode=False)
features, rows = open_store("s")["train"].features, np.arange(600)[::-1]
readers = [RandomAccess(features) for _ in range(3)]
for found in [features[:][rows], *(reader[rows] for reader in readers * 2)]:
    np.testing.assert_array_equal(found, np.load("out/train_features.npy")[rows])
run = replay("s", ["knn:k=3", "er"], batch=50, audit=False)
print(json.dumps([result.online.tolist() for result in run.results]))
"""


@pytest.mark.slow
def test_more_shards_than_open_files(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    stored(tmp_path / "s", 2, train=(X, Y))
    expected = replay(from_arrays(X, Y), ["knn:k=3", "er"], batch=50, audit=False).results
    ended = python(MANY_SHARDS, shell='ulimit -n 256; exec "$@"', cwd=tmp_path)
    assert ended.returncode == 0, ended.stderr.decode()
    assert json.loads(ended.stdout.splitlines()[-1]) == [one.online.tolist() for one in expected]
    np.testing.assert_array_equal(np.load(tmp_path / "out/train_features.npy"), X)


def test_running_out_of_open_files_is_not_blamed_on_the_store(tmp_path):
    split, limits = stored(tmp_path / "s", train=(X, Y))["train"], resource.RLIMIT_NOFILE
    before = resource.getrlimit(limits)

    def with_no_files(read):
        resource.setrlimit(limits, (0, before[1]))
        try:
            read()
        finally:
            resource.setrlimit(limits, before)

    for read in lambda: split.features[:5], lambda: split.column("labels"):
        message = r"\.h5: Too many open files\. Raise the limit, as with `ulimit -n"
        with pytest.raises(click.ClickException, match=message), reporting():
            with_no_files(read)


@pytest.mark.slow
def test_a_hybrid_holds_no_open_file_for_each_test_point(tmp_path):
    stored(tmp_path / "s", train=(X[:500], Y[:500]), test=(X[500:], Y[500:]))
    (tmp_path / "own.py").write_text(
        "class Nearest:\n"
        "    def learn(self, x, y): pass\n"
        "    def predict(self, x, neighbours): return neighbours[0][:, 0]\n"
    )
    options = "--head=own.py:Nearest", "--head=knn:k=1", "--test-every=2"
    arguments = "s", *options, "--no-cache", "--no-report", "--out=run"
    code = (  # As when memory is used up, every working array is a file.
        "from stream.runtime.scratch import Scratch\n"
        "Scratch._allowance = property(lambda _: 0, lambda *_: None)\n"
        "from evaluators.cli import main; main()"
    )
    done = python(code, *arguments, shell='ulimit -n 64; exec "$@"', cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    hybrid, knn = json.loads((tmp_path / "run/summary.json").read_text())["results"]
    assert len(hybrid["retention"]["rows"]) == 250
    assert hybrid["retention"] == knn["retention"]
