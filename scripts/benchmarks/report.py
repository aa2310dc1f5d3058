"""The time of the audit and the report on a long synthetic stream, beside cached `acm` heads.

The long stream has synthetic predictions in place of heads, so it needs no search. The `acm` head
runs on a shorter stream's cached graph, and its time is scaled by the rows. That favours it, since
its labels then fit the CPU's cache.
"""

import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import click
import numpy as np

from evaluators import replay
from evaluators.audit.duplicates import shared_rows
from scripts.benchmarks.measuring import machine, seconds
from stream import open_store, synthesise
from stream.runtime.machine import usable_threads
from stream.runtime.terminal import print_table

_CLASSES, _HEADS = 712, 5
_TIMED_REPORT = """
import sys, time
from pathlib import Path
import evaluators
started = time.perf_counter()
from evaluators.report.sections import build_report
build_report([Path(sys.argv[1])], Path(sys.argv[1]))
print(time.perf_counter() - started)
"""


def _make_long(folder: Path, rows: int, dim: int) -> list[str]:
    """Skewed classes in bursts of three, as .npy files. Returns the values for --predictions."""
    rng, shares = np.random.default_rng(0), 1 / np.arange(2, _CLASSES + 2)
    folder.mkdir()
    for split, count in ("train", rows), ("test", rows // 100):
        opens = rng.random(count, np.float32) < 1 / 3
        classes = rng.choice(_CLASSES, int(opens.sum()) + 1, p=shares / shares.sum())
        labels = classes.astype(np.int16)[opens.cumsum(dtype=np.int32)]
        np.save(folder / f"{split}_labels.npy", labels)
        path = folder / f"{split}_features.npy"
        features = np.lib.format.open_memmap(path, "w+", np.float16, (count, dim))
        for start in range(0, count, 2**18):
            part = features[start : start + 2**18].view(np.uint16)
            part[:] = rng.integers(0x2000, 0x3C00, part.shape, np.uint16)  # From 2^-7 to 1.
        features.flush()
        for head in range(_HEADS):
            right = rng.random(count, np.float32) < np.linspace(0.1, 0.3 + head / 10, count)
            np.save(folder / f"{head}-{split}.npy", np.where(right, labels, np.roll(labels, 99)))
    return [f"head {h}={folder}/{h}-train.npy,{folder}/{h}-test.npy" for h in range(_HEADS)]


def _acm_and_duplicates(store: Path, rows: int) -> tuple[float, float, float]:
    """Seconds a row: a cached `acm` run, one more head in it, and the first count of duplicates."""
    synthesise(store, rows)
    time.sleep(2)  # Hashes of files this fresh are not kept.
    run = partial(replay, store, audit=False)
    run("acm")
    one, six = (min(seconds(partial(run, ["acm"] * n)) for _ in range(3)) for n in (1, 6))
    train, test = (open_store(store)[split].features for split in ("train", "test"))
    with ThreadPoolExecutor(usable_threads()) as pool:
        count = min(seconds(lambda: shared_rows(test, train, rows, pool)) for _ in "12")
    return one / rows, (six - one) / 5 / rows, count / rows


@click.command()
@click.option("--rows", default=39_000_000, show_default=True)
@click.option("--dim", default=16, show_default=True, help="Of the long stream.")
@click.option("--acm-rows", default=200_000, show_default=True, help="Of 256 columns.")
def main(rows: int, dim: int, acm_rows: int) -> None:
    click.echo(machine("matplotlib"))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        predictions = _make_long(folder / "long", rows, dim)
        whole, further, counting = _acm_and_duplicates(folder / "short", acm_rows)
        run = partial(replay, folder / "long", [], ir="10%")
        run(predictions=predictions, out=folder / "run", report=False)
        audited, bare = (
            min(seconds(partial(run, predictions=predictions[0], audit=audit)) for _ in "12")
            for audit in (True, False)
        )
        command = sys.executable, "-c", _TIMED_REPORT, str(folder / "run")
        drawing = min(float(subprocess.check_output(command)) for _ in "12")
        size = (folder / "run/report.html").stat().st_size
    times = {
        "Audit": audited - bare,
        "Report, with its imports": drawing,
        "Audit and report": audited - bare + drawing,
        "Five cached acm runs of one head, scaled": 5 * whole * rows,
        "Five further acm heads in one run, scaled": 5 * further * rows,
        "First count of duplicates at 256 columns, scaled": counting * rows,
    }
    print_table([f"{rows:,} rows", "seconds"], [[k, f"{v:.2f}"] for k, v in times.items()], [0])
    click.echo(f"The page of {_HEADS} heads has {size:,} bytes.")


if __name__ == "__main__":
    main()
