"""The cost of test points and of bounded storage, on a synthetic 256-d stream."""

import logging
import tempfile
import tracemalloc
from collections.abc import Callable
from functools import partial
from math import isqrt
from pathlib import Path
from statistics import median
from typing import Any

import click
import numpy as np
from numpy.typing import NDArray

from evaluators import Run, replay
from evaluators.heads.catalogue import BUILT_IN
from scripts.benchmarks import datasets
from scripts.benchmarks.measuring import machine, seconds
from stream import Store, import_split, open_store
from stream.runtime.progress import log
from stream.runtime.terminal import print_table
from stream.store.codes import by_first_appearance

_K, _POINTS = 16, 100
Timer = Callable[[], float]  # Runs a job, and returns its seconds.
Rows = NDArray[np.float32]


def _stream(folder: Path, rows: int, test_rows: int) -> Store:
    """Every so many rows of one synthetic stream are held out."""
    whole = datasets.synthetic(folder / "whole", rows + test_rows)["train"]
    x, y = whole.features[:], whole.column("labels")
    held_out = np.zeros(len(x), bool)
    held_out[np.linspace(0, len(x) - 1, test_rows).astype(int)] = True
    for split, which in ("train", ~held_out), ("test", held_out):
        np.savez(folder / "rows.npz", features=x[which], labels=y[which])
        import_split(folder / "store", folder / "rows.npz", split=split)
    return open_store(folder / "store")


def _replay(store: Store, head: str, **options: Any) -> Run:
    options.setdefault("cache", False)
    return replay(store, head, audit=False, search="exact", **options)


def _timer(store: Store, head: str, **options: Any) -> Timer:
    return lambda: seconds(partial(_replay, store, head, **options))


def _tests_alone(store: Store, cache: Path, **options: Any) -> Timer:
    """A whole `knn` replay whose stream's graph is cached, and whose test graphs are not."""

    def timed() -> float:
        for block in cache.glob("test*.graph"):
            block.unlink()
        return seconds(partial(_replay, store, f"knn:k={_K}", cache=cache, **options))

    return timed


def _pass_and_predictions(store: Store, name: str, batch: int) -> Timer:
    """One replay, and the bare `predict` of the test rows at each of the points in mid-stream."""
    x, y = store["train"].features[:].astype(np.float32), store["train"].column("labels")
    test, codes = store["test"].features[:].astype(np.float32), by_first_appearance(y)[1]

    def timed() -> float:
        head, total = BUILT_IN[name](), _timer(store, name, batch=batch)()
        for rows in np.array_split(np.arange(len(x)), _POINTS)[:-1]:
            head.learn(x[rows], codes[rows])
            total += seconds(getattr(head, "settle", list))
            total += seconds(lambda: [head.predict(part) for part in np.array_split(test, 5)])
        return total

    return timed


def _numpy_window(x: Rows, capacity: int, step: int) -> None:
    """For each block of queries: one product with the rows that any of them holds, masked."""
    after = np.triu(np.full((step, step), -np.inf, np.float32))
    for start in range(capacity, len(x) - step + 1, step):
        scores = x[start : start + step] @ x[start - capacity : start + step].T
        scores[:, -step:] += after
        scores[:, :step] += np.tril(after.T, -1)
        np.argpartition(scores, -_K, axis=1)


def _faiss_window(x: Rows, capacity: int, step: int) -> None:
    """faiss searches the rows that all of a block's queries hold, and numpy the two edges."""
    import faiss

    after = np.triu(np.full((step, step), -np.inf, np.float32))
    for start in range(capacity, len(x) - step + 1, step):
        queries, first = x[start : start + step], start - capacity
        middle, _ = faiss.knn(queries, x[first + step : start], _K, faiss.METRIC_INNER_PRODUCT)
        oldest = queries @ x[first : first + step].T + np.tril(after.T, -1)
        np.argpartition(np.hstack([oldest, middle, queries @ queries.T + after]), -_K, axis=1)


def _tuned_peer(loop: Callable[[Rows, int, int], None], x: Rows, capacity: int) -> Timer:
    """At its best block size, timed on 16,384 queries and scaled to the stream's pairs."""
    sample = x[: capacity + 16_384]
    steps = [step for step in (128, 256, 512, 1024, 2048) if 2 * step < capacity]
    best = min(steps, key=lambda step: seconds(partial(loop, sample, capacity, step)))
    scale = (len(x) - capacity / 2) / (len(sample) - capacity)
    return lambda: seconds(partial(loop, sample, capacity, best)) * scale


def _river(x: Rows, y: NDArray[np.int64], capacity: int) -> Timer:
    """Its exact windowed kNN, timed on 20 queries with a full window and scaled likewise."""
    from river import neighbors

    model = neighbors.KNNClassifier(_K, neighbors.LazySearch(window_size=capacity))
    rows: list[Any] = [dict(enumerate(row)) for row in x[: capacity + 20].tolist()]
    for row, label in zip(rows[:capacity], y.tolist(), strict=False):
        model.learn_one(row, label)
    scale = (len(x) - capacity / 2) / 20
    return lambda: seconds(lambda: [model.predict_one(row) for row in rows[capacity:]]) * scale


def _contests(store: Store, folder: Path, capacity: int) -> dict[str, tuple[Timer, Timer]]:
    train, knn = Store({"train": store["train"]}), f"knn:k={_K}"
    x, y = train["train"].features[:].astype(np.float32), train["train"].column("labels")
    points, bounded = {"test_every": f"{100 / _POINTS}%"}, _timer(train, knn, capacity=capacity)
    _replay(store, knn, cache=folder / "cache")
    as_many = _timer(train, knn, rows=isqrt(2 * capacity * len(x) - capacity**2))
    contests = {
        f"knn: {_POINTS} test points / one": (
            _tests_alone(store, folder / "cache", **points),
            _tests_alone(store, folder / "cache"),
        )
    }
    for name, batch in ("ncm", 1), ("slda", 1), ("ridge", 1), ("sgd", 128):
        contests[f"{name}: {_POINTS} test points / a pass and the bare predictions"] = (
            _timer(store, name, batch=batch, **points),
            _pass_and_predictions(store, name, batch),
        )
    for keep in ("recent", "reservoir", "balanced"):
        ours = _timer(train, knn, capacity=capacity, keep=keep)
        contests[f"capacity, {keep} / the exact join of as many pairs"] = ours, as_many
    half = _timer(train, knn, capacity=capacity, rows=len(x) // 2)
    return contests | {
        "capacity / the same on half the stream": (bounded, half),
        "capacity / numpy": (bounded, _tuned_peer(_numpy_window, x, capacity)),
        "capacity / faiss": (bounded, _tuned_peer(_faiss_window, x, capacity)),
        "capacity / river": (bounded, _river(x, y, capacity)),
    }


def _peak_megabytes(store: Store, cache: Path, every: str) -> float:
    for kept in [*cache.glob("test*.graph"), *cache.glob("*.result")]:
        kept.unlink()
    tracemalloc.start()
    replay(store, [f"knn:k={_K}", "ncm"], test_every=every, cache=cache, audit=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


@click.command(help=__doc__)
@click.option("--rows", default=200_000, show_default=True)
@click.option("--test-rows", default=10_000, show_default=True)
@click.option("--capacity", default=10_000, show_default=True)
@click.option("--only", default="", help="Only contests whose name contains this.")
@click.option("--repeats", type=click.IntRange(1), default=3)
def main(rows: int, test_rows: int, capacity: int, only: str, repeats: int) -> None:
    log.setLevel(logging.ERROR)
    click.echo(machine("faiss-cpu", "river"))
    with tempfile.TemporaryDirectory() as name:
        folder, lines = Path(name), []
        store = _stream(folder, rows, test_rows)
        small: dict[str, Any] = {
            "rows": 3000,
            "capacity": [500, "all"],
            "keep": "balanced",
            "test_every": 1000,
        }
        replay(store, ["knn", "ncm", "slda", "ridge", "sgd:batch=128"], cache=False, **small)
        for contest, timers in _contests(store, folder, capacity).items():
            if only in contest:
                pairs = [[timer() for timer in timers] for _ in range(repeats)]
                times = (f"{median(column):,.2f}" for column in zip(*pairs, strict=True))
                lines.append([contest, *times, f"{median(a / b for a, b in pairs):.3g}"])
        print_table(["", "seconds", "against", "ratio"], lines, [0])
        if not only:
            few, many = (_peak_megabytes(store, folder / "cache", every) for every in ("10%", "1%"))
            click.echo(
                f"Peak allocation: {few:.0f} MB with 10 test points, {many:.0f} MB with 100."
            )


if __name__ == "__main__":
    main()
