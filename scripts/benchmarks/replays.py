"""Whole `replay` calls of this checkout and of another, in turn, on synthetic 256-d rows.

Each runs in a new process, once to load its code and then timed. Memory is the most that the
process and its children hold together, without mapped files. Linux only.
"""

import os
import re
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any

import click

from scripts.benchmarks.measuring import machine
from stream import synthesise
from stream.runtime.terminal import print_table

_OURS = Path(__file__).resolve().parents[2]
_OWN = """
import numpy as np

class Means:
    mergeable = True
    def __init__(self, rate=1.0):
        self.sums, self.met, self.rate = np.zeros((712, 256), "f"), 0, rate
    def learn(self, x, y):
        for row, label in zip(x, y):
            self.sums[label] += self.rate * row
            self.met = max(self.met, label + 1)
    def predict(self, x): return (x @ self.sums[: self.met].T).argmax(axis=1)

class Hybrid(Means):
    def predict(self, x, neighbours):
        return np.where(neighbours[1][:, 0] > 0.9, neighbours[0][:, 0], super().predict(x))

def rule(labels, similarities, ages):
    weights = np.exp(10 * similarities) * 0.5 ** (ages / 2000)
    totals = np.einsum("nij,nj->ni", labels[:, :, None] == labels[:, None, :], weights)
    return labels[np.arange(len(labels)), totals.argmax(axis=1)]
"""
_TIMED = """
import sys, time
from evaluators import replay
options = eval(sys.argv[1])
replay("store", **options | {"rows": None if options["cache"] else 5000})
started = time.perf_counter()
for _ in range(int(sys.argv[2])):
    assert not any(result.error for result in replay("store", **options).results)
print((time.perf_counter() - started) / int(sys.argv[2]))
"""
_CACHED = {"cache": "graphs"}
CASES: dict[str, dict[str, Any]] = {
    "knn, searched": {"heads": "knn:k=16", "rows": 100_000},
    "acm, cached": {"heads": "acm", **_CACHED},
    "ten of knn, cached": {"heads": [f"knn:k={k}" for k in range(1, 11)], **_CACHED},
    "blind": {"heads": "blind:window=25"},
    "ncm": {"heads": "ncm"},
    "ridge": {"heads": "ridge", "rows": 100_000},
    "sgd": {"heads": "sgd:lr=1"},
    "er": {"heads": "er:lr=1", "rows": 20_000},
    "er, batch 128": {"heads": "er:lr=1", "batch": 128},
    "four learners, batch 128": {"heads": ["ncm", "slda", "sgd:lr=1", "er:lr=1"], "batch": 128},
    "ncm, sampled": {"heads": "ncm", "sample": 100},
    "ncm, 100 test points": {"heads": "ncm", "test_every": "1%"},
    "knn, capacity 10,000": {"heads": "knn", "capacity": 10_000, "rows": 100_000},
    "a user's rule, cached": {"heads": "own.py:rule", **_CACHED},
    "a user's hybrid, batch 16": {"heads": "own.py:Hybrid", "batch": 16, **_CACHED},
    "a user's learner, batch 256": {"heads": "own.py:Means", "batch": 256},
    "a user's learner": {"heads": "own.py:Means", "rows": 100_000},
    "two users' learners": {"heads": ["own.py:Means", "own.py:Means:rate=2"], "rows": 100_000},
}


def _held(pid: int) -> int:
    """Bytes, with a page that several processes share counted once."""
    with suppress(OSError, TypeError):
        found: Any = re.search(r"Pss_Anon:\s+(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())
        lists = (path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children"))
        return 1024 * int(found[1]) + sum(_held(int(child)) for child in " ".join(lists).split())
    return 0


def _measure(checkout: Path, folder: str, case: dict[str, Any]) -> tuple[float, float]:
    """Seconds and megabytes. A call of milliseconds is repeated."""
    brief = "own.py" not in str(case) and ("cache" in case or "blind" in str(case))
    options = {"audit": False, "cache": False} | case
    command = [sys.executable, "-c", _TIMED, repr(options), "40" if brief else "1"]
    environment, peak = os.environ | {"PYTHONPATH": str(checkout)}, 0
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE) as process:
        while process.returncode is None:
            peak = max(peak, _held(process.pid))
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.2)
        return float(process.communicate()[0]), peak / 1e6


@click.command(help=__doc__)
@click.argument("checkout", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.option("--only", default="", help="Only the cases whose name matches this pattern.")
@click.option("--repeats", type=click.IntRange(1), default=3)
def main(checkout: Path, only: str, repeats: int) -> None:
    click.echo(machine())
    lines = []
    with tempfile.TemporaryDirectory() as folder:
        synthesise(Path(folder, "store"), rows=200_000, dim=256, classes=712)
        Path(folder, "own.py").write_text(_OWN)
        _measure(_OURS, folder, CASES["acm, cached"])  # Its search is no case's memory.
        for name in filter(re.compile(only).search, CASES):
            pairs = [
                [_measure(place, folder, CASES[name]) for place in (_OURS, checkout)]
                for _ in range(repeats)
            ]
            lines.append([name])
            for which in (0, 1):
                ratio = median(ours[which] / theirs[which] for ours, theirs in pairs)
                lines[-1] += [f"{median(ours[which] for ours, _ in pairs):.3g}", f"{ratio:.2f}"]
    print_table(["case", "seconds", "ratio", "MB", "ratio"], lines, left=[0])


if __name__ == "__main__":
    main()
