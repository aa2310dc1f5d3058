"""Learners beside their peers, on synthetic 256-d streams."""

import logging
import tempfile
import tracemalloc
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
from numpy.typing import NDArray
from sklearn.linear_model import SGDClassifier

from evaluators import Head, replay
from scripts.benchmarks import datasets, head_peers
from scripts.benchmarks.datasets import DIM
from scripts.benchmarks.measuring import machine, seconds
from stream import Store, import_split, open_store
from stream.runtime.progress import log

Timer = Callable[[], float]  # Runs a job, and returns its seconds a row.


def _per_row(rows: int, job: Callable[..., object], /, *arguments: Any, **options: Any) -> Timer:
    return lambda: seconds(partial(job, *arguments, **options)) / rows


def _products(dtype: type[np.floating], *widths: int) -> Timer:
    """Products of rows with (256, width) matrices, at numpy's best rate for each."""
    x = np.ones((2048, DIM), dtype)

    def best(width: int) -> float:
        weights, out = np.ones((DIM, width), dtype), np.empty((len(x), width), dtype)
        return min(seconds(partial(np.matmul, x, weights, out=out)) for _ in range(5)) / len(x)

    return lambda: sum(map(best, widths))


def _scikit_learn(x: NDArray[np.float32], y: NDArray[np.int64], classes: int) -> Timer:
    model = SGDClassifier(loss="log_loss").partial_fit(x[:1], y[:1], classes=np.arange(classes))
    rows = max(2, 4000 // classes)

    def loop() -> None:
        for row in range(1, 1 + rows):
            model.predict(x[row : row + 1])
            model.partial_fit(x[row : row + 1], y[row : row + 1])

    return _per_row(rows, loop)


def _stream(folder: Path, classes: int, rows: int) -> tuple[Store, Any, Any]:
    """It opens with one row of each class, so that all are in play for nearly every row."""
    x = datasets.synthetic(folder / "synthetic", rows, classes)["train"].features[:]
    y = open_store(folder / "synthetic")["train"].column("labels")
    y[:classes] = np.arange(classes)
    np.savez(folder / "rows.npz", features=x, labels=y)
    import_split(folder / "store", folder / "rows.npz")
    return open_store(folder / "store"), x.astype(np.float32), y


def _contests(folder: Path, classes: int) -> dict[str, tuple[Timer, Timer]]:
    rows = 100_000 if classes < 5000 else 60_000
    store, x, y = _stream(folder, classes, rows)

    def ours(head: object, batch: int = 1, count: int = rows) -> Timer:
        return _per_row(count, replay, store, head, batch=batch, rows=count, cache=False)

    def loop(job: Callable[..., None], batch: int, count: int) -> Timer:
        return _per_row(count, job, x[:count], y[:count], classes, batch)

    def by_user(kind: type[head_peers.ProductHead]) -> tuple[Timer, Timer]:
        bare = _per_row(rows, lambda: head_peers.bare_loop(kind(classes, DIM), x, y, 256))
        return ours(Head(kind, classes=classes, dim=DIM), 256), bare

    few, half = min(rows, classes + 3000), rows // 2
    return {
        "ncm, batch 1 / its product": (ours("ncm"), _products(np.float32, classes)),
        "ridge, batch 1 / its products": (
            ours("ridge"),
            _products(np.float64, classes, *[DIM] * 3),
        ),
        "sgd, batch 1 / scikit-learn": (ours("sgd:lr=1", 1, few), _scikit_learn(x, y, classes)),
        "slda, batch 1 / numpy loop": (ours("slda", 1, few), loop(head_peers.slda_loop, 1, few)),
        "slda, batch 128 / numpy loop": (
            ours("slda", 128, half),
            loop(head_peers.slda_loop, 128, half),
        ),
        "er, batch 1 / numpy loop": (ours("er:lr=1", 1, few), loop(head_peers.er_loop, 1, few)),
        "er, batch 8 / numpy loop": (ours("er:lr=1", 8, few), loop(head_peers.er_loop, 8, few)),
        "er, batch 128 / numpy loop": (
            ours("er:lr=1", 128, half),
            loop(head_peers.er_loop, 128, half),
        ),
        "gradient head, batch 256 / the head alone": by_user(head_peers.ProductHead),
        "class-sum head, batch 256 / the head alone": by_user(head_peers.SumHead),
    }


def _memory(folder: Path) -> None:
    heads = ["ncm", "slda", "sgd", "er"]
    peaks = []
    for rows in (100_000, 400_000):
        store = datasets.synthetic(folder / str(rows), rows)
        replay(store, heads, batch=128, rows=1000, cache=False)
        tracemalloc.start()
        replay(store, heads, batch=128, cache=False)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    growth = (peaks[1] - peaks[0]) / 300_000
    click.echo(
        f"Peak allocation of {len(heads)} learners: {peaks[0] / 1e6:.0f} MB at 100,000 rows, "
        f"{peaks[1] / 1e6:.0f} MB at 400,000: {growth:.0f} bytes a row"
    )


@click.command(help=__doc__)
@click.option("--classes", type=click.IntRange(2, 50_000), multiple=True, default=(712, 10_788))
@click.option("--only", default="", help="Only contests whose name contains this, or 'memory'.")
@click.option("--repeats", type=click.IntRange(1), default=3)
def main(classes: list[int], only: str, repeats: int) -> None:
    log.setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    click.echo(machine("scikit-learn"))
    for count in classes if only != "memory" else ():
        click.echo(f"{count:,} classes: microseconds a row, ours / the peer's")
        with tempfile.TemporaryDirectory() as folder:
            contests = _contests(Path(folder), count)
            for batch in (1, 8, 128):  # Compiles, or loads what was compiled.
                replay(Path(folder, "store"), ["ncm", "ridge", "slda", "er"], batch=batch, rows=300)
            for name, timers in contests.items():
                if only in name:
                    times = np.array([[timer() for timer in timers] for _ in range(repeats)])
                    (a, b), ratio = np.median(times, axis=0), np.median(times[:, 0] / times[:, 1])
                    click.echo(f"  {name}: {a * 1e6:,.1f} / {b * 1e6:,.1f}, ratio {ratio:.3g}")
    if only in "memory":
        with tempfile.TemporaryDirectory() as folder:
            _memory(Path(folder))


if __name__ == "__main__":
    main()
