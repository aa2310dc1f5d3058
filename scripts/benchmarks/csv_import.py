"""The time and memory of importing a clean, synthetic CSV file, beside the libraries' bare reads.

Each job runs in a new process. Its clocks start once its library is loaded, and the best of a few
runs counts. Memory is measured with shards of a fixed size, since a shard is built in memory.
"""

import json
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import click
import numpy as np
import pyarrow.csv

from scripts.benchmarks.measuring import machine
from stream import open_store
from stream.runtime.terminal import print_table

_BLOCK_ROWS = 10_000
_TIMED = """
import json, re, sys, time
import pyarrow.csv
{setup}
file, store = sys.argv[1:]
wall, cpu = time.perf_counter(), time.process_time()
{job}
wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(json.dumps([wall, cpu, int(peak) / 1000]))
"""
_JOBS = {
    "pyarrow.csv.read_csv": ("", "pyarrow.csv.read_csv(file)"),
    "pandas.read_csv": ("import pandas", "pandas.read_csv(file)"),
    "import_split": ("import stream", "stream.import_split(store, file, mode='replace')"),
}


def _block(first: int, rows: int, dim: int) -> np.ndarray:
    return np.random.default_rng(first).standard_normal((rows, dim), np.float32)


def _write(path: Path, rows: int, dim: int) -> None:
    """Gaussian float32 values in full, and a label, under a header."""
    with path.open("wb") as file:
        for first in range(0, rows, _BLOCK_ROWS):
            values = _block(first, min(_BLOCK_ROWS, rows - first), dim)
            columns = {f"f{n}": column for n, column in enumerate(values.T)}
            table = pyarrow.table(columns | {"label": np.arange(len(values)) % 100})
            pyarrow.csv.write_csv(table, file, pyarrow.csv.WriteOptions(include_header=not first))


def _measure(setup: str, job: str, file: Path) -> list[float]:
    """Seconds by the clock, seconds of CPU, and the peak resident megabytes."""
    program = _TIMED.format(setup=setup, job=job)
    command = [sys.executable, "-c", program, str(file), str(file.with_suffix(""))]
    return list(json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout))


@click.command(help=__doc__)
@click.option("--rows", type=click.IntRange(4), default=100_000, show_default=True)
@click.option("--dim", type=click.IntRange(2), default=256, show_default=True)
@click.option("--repeats", type=click.IntRange(1), default=3, show_default=True)
def main(rows: int, dim: int, repeats: int) -> None:
    jobs = {name: job for name, job in _JOBS.items() if "pandas" not in name or find_spec("pandas")}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "rows.csv")
        _write(file, rows, dim)
        click.echo(f"{rows:,} x {dim}, {file.stat().st_size / 1e6:,.0f} MB. {machine('pyarrow')}")
        runs = [[_measure(*job, file) for job in jobs.values()] for _ in range(repeats)]
        best, checked = np.min(runs, axis=0), min(rows, _BLOCK_ROWS)
        stored = open_store(file.with_suffix(""))["train"].features[:checked]
        np.testing.assert_array_equal(stored, _block(0, checked, dim))
        table = [
            [
                name,
                f"{wall:.2f}",
                f"{wall / best[0, 0]:.2f}",
                f"{cpu:.2f}",
                f"{cpu / best[0, 1]:.2f}",
            ]
            for name, (wall, cpu, _) in zip(jobs, best, strict=True)
        ]
        print_table(["job", "seconds", "x pyarrow", "CPU seconds", "x pyarrow"], table, left=(0,))

        job = f"stream.import_split(store, file, mode='replace', shard_rows={_BLOCK_ROWS})"
        peaks = []
        for length in (rows // 2, rows, 2 * rows):
            _write(file, length, dim)
            peaks.append([f"{length:,}", f"{_measure('import stream', job, file)[2]:,.0f}"])
        click.echo()
        print_table(["rows", f"peak MB, in shards of {_BLOCK_ROWS:,} rows"], peaks, left=())


if __name__ == "__main__":
    main()
