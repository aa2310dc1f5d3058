"""--sample, hybrids, sweeps and wide heads, on a synthetic stream."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from math import isqrt
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import click
import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from evaluators import Run, replay
from evaluators.core.queries import drawn_places
from evaluators.options import USUAL_SAMPLE
from scripts.benchmarks import datasets
from scripts.benchmarks.measuring import machine, seconds
from scripts.benchmarks.report_coverage import Case, bursty_stream
from scripts.benchmarks.watching import watched
from stream import Store, open_store
from stream.runtime.terminal import print_table

_CHUNK = 2048
_STORE = click.option("--store", type=click.Path(path_type=Path), help="A ready store.")
Array = NDArray[Any]


class ClassMeans:
    """A mergeable learner, as a user would write it."""

    mergeable, sums = True, np.zeros((0, datasets.DIM))

    def learn(self, x: Array, y: Array) -> None:
        if y.max() >= len(self.sums):
            self.sums = np.pad(self.sums, ((0, y.max() + 1 - len(self.sums)), (0, 0)))
        self.add(x, y)

    def add(self, x: Array, y: Array) -> None:
        for row, label in zip(x, y, strict=True):
            self.sums[label] += row

    def means(self, x: Array) -> Array:
        return np.asarray(x @ self.sums.T / np.sqrt(np.einsum("cd,cd->c", self.sums, self.sums)))

    def predict(self, x: Array) -> Array:
        return np.asarray(self.means(x).argmax(axis=1))


class SparseMeans(ClassMeans):
    def add(self, x: Array, y: Array) -> None:
        ones = np.ones(len(y), np.float32), y, np.arange(len(y) + 1)
        self.sums += sparse.csc_array(ones, shape=(len(self.sums), len(y))) @ x


class VoteAndMeans(ClassMeans):
    def predict(self, x: Array, neighbours: tuple[Array, ...]) -> Array:  # type: ignore[override]
        labels, similarities, _ = neighbours
        scores = self.means(x)
        np.add.at(scores, (np.arange(len(x))[:, None], labels), np.exp(10 * (similarities - 1)))
        return np.asarray(scores.argmax(axis=1))


@click.group(help=__doc__)
def main() -> None:
    click.echo(machine())


@contextmanager
def _stream(rows: int, store: Path | None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        if store is None:
            datasets.synthetic(store := Path(folder, "store"), rows)
        yield store


def _replayed(store: Path | Store, heads: object, **options: Any) -> Run:
    usual: dict[str, Any] = {"memory": "12G", "test": False, "audit": False, "cache": False}
    run = replay(store, heads, **usual | options)
    if error := run.results[0].error:
        raise click.ClickException(error)
    return run


def _plain_pass(store: Path) -> None:
    features = open_store(store)["train"].features
    for start in range(0, len(features), _CHUNK):
        features[start : start + _CHUNK].astype(np.float32)


def _bare_products(store: Path, dtype: type) -> float:
    """The seconds of X'X for as many rows as the stream has, which are in the CPU's cache."""
    features = open_store(store)["train"].features
    x: Array = features[:_CHUNK].astype(dtype)
    return seconds(lambda: [(x.T @ x)[0, 0] for _ in range(len(features) // _CHUNK)])


@main.command()
@click.option("--rows", type=click.IntRange(100_000), default=39_000_000)
@click.option("--sample", "count", type=click.IntRange(1), default=USUAL_SAMPLE)
@_STORE
def learners(rows: int, count: int, store: Path | None) -> None:
    """Mergeable learners beside a plain pass, and then one whole command under a 12 GB cap."""
    heads = {"ncm": "ncm", "means, a loop": ClassMeans, "means, sparse": SparseMeans}
    heads |= {"slda": "slda", "ridge": "ridge"}
    with _stream(rows, store) as path:
        _replayed(path, list(heads.values()), rows=20_000, sample=10)  # Compiles.
        _plain_pass(path)  # Fills the page cache, as far as it goes.
        plain = seconds(lambda: _plain_pass(path))
        single, double = (_bare_products(path, dtype) for dtype in (np.float32, np.float64))
        click.echo(f"plain pass {plain:.1f} s; X'X {single:.1f} s, or {double:.1f} s in float64")
        for name, head in heads.items():
            ours = seconds(lambda: _replayed(path, head, sample=count))  # noqa: B023
            ratio = f"{ours / plain:.2f} passes"
            if name in ("slda", "ridge"):
                ratio = f"{ours / (plain + single):.2f}, or {ours / (plain + double):.2f}, of both"
            click.echo(f"{name}: {ours:.1f} s, {ratio}")
        click.echo(f"plain pass again: {seconds(lambda: _plain_pass(path)):.1f} s")
        click.echo(f"as a command: {watched(path, '--head=ncm', f'--sample={count}')}")


@main.command()
@click.option("--rows", type=click.IntRange(100_000), default=39_000_000)
@click.option("--sample", "count", type=click.IntRange(1), default=USUAL_SAMPLE)
@_STORE
def knn(rows: int, count: int, store: Path | None) -> None:
    """An exact search of the sampled rows, beside the exact join of as many pairs."""
    with _stream(rows, store) as path:
        _replayed(path, "knn:k=16", rows=100_000, sample=1000)  # Compiles.
        sampled = watched(path, "--head=knn:k=16", f"--sample={count}", "--no-test", "--no-audit")
        pairs = int(drawn_places(0, len(open_store(path)["train"]), count).sum())
        whole = _replayed(path, "knn:k=16", rows=isqrt(2 * pairs), search="exact").search["seconds"]
        click.echo(f"{pairs:.3g} pairs: {sampled}")
        click.echo(f"the join: {whole:.1f} s; the command ÷ that {sampled.seconds / whole:.2f}")


@main.command()
@click.option("--rows", type=click.IntRange(1000), default=30_000)
def hybrid(rows: int) -> None:
    """A hybrid on a cached graph beside its learner alone. Medians of three pairs."""
    with _stream(rows, None) as path:
        for batch in (1, 256):

            def timed(head: object) -> float:
                return seconds(lambda: _replayed(path, head, batch=batch, cache=True))  # noqa: B023

            timed(VoteAndMeans)
            pairs = [(timed(VoteAndMeans), timed(ClassMeans)) for _ in range(3)]
            each, ratio = median(own for own, _ in pairs) / rows, median(a / b for a, b in pairs)
            click.echo(f"batch {batch}: {1e6 * each:.1f} µs a row, {ratio:.2f} times its learner")


@main.command()
@click.option("--rows", type=click.IntRange(1000), default=30_000)
def sweep(rows: int) -> None:
    """Four values of an option in one run, beside a run for each. Medians of three pairs."""
    specs = ["slda:shrinkage={}", "ridge:penalty={}", "sgd:lr={}", "sgd:batch=128,lr={}"]
    with _stream(rows, None) as path:

        def timed(heads: list[str]) -> float:
            return seconds(lambda: _replayed(path, heads))

        for spec in [*specs, "er:lr={}", "er:batch=128,lr={}"]:
            heads = [spec.format(value) for value in (0.001, 0.01, 0.1, 1)]
            _replayed(path, heads, rows=1000)
            gains = [sum(timed([head]) for head in heads) / timed(heads) for _ in range(3)]
            click.echo(f"{spec.format('…')}: {median(gains):.2f} times as quick together")


@main.command()
@click.option("--width", type=click.IntRange(1), default=10_000)
def wide(width: int) -> None:
    """Random features as wide as their papers', as whole commands: every row, and a sample."""
    with _stream(20_000, None) as path:
        for head, rows in (("ranpac", 2000), ("randumb", 6000)):
            options = f"--head={head}:width={width}", "--no-audit", "--no-cache"
            click.echo(f"{rows:,} rows: {watched(path, *options, f'--rows={rows}')}")
            click.echo(f"20,000 rows, one sampled: {watched(path, *options, '--sample=1')}")


@main.command()
@click.option("--draws", default=400, show_default=True)
def coverage(draws: int) -> None:
    """How often a sample's interval holds the whole run's a_T, over draws of the sample."""
    lines, rows = [], 200_000
    for burst, tasks, count in (
        (1, 1, 200),
        (1, 1, 2000),
        (30, 1, 2000),
        (1, 5, 2000),
        (1, 1, 20_000),
    ):
        store, held, reach = bursty_stream(0, Case(burst, rows, {}, tasks)), 0, 0.0
        settings = {"delays": 3 * burst, "threads": 1}
        whole = _replayed(store, "blind:window=5", **settings).results[0].a_T
        for seed in range(draws):
            with patch.object(drawn_places, "__defaults__", (seed,)):
                result = _replayed(store, "blind:window=5", sample=count, **settings).results[0]
            assert result.intervals
            low, high = result.intervals["a_T"]
            held, reach = held + (low <= whole <= high), reach + (high - low) / 2
        lines.append(
            [*map(str, (burst, tasks, count)), f"{held / draws:.1%}", f"{reach / draws:.4f}"]
        )
    print_table(["mean burst", "tasks", "sample", "coverage", "half-width"], lines, left=[])


if __name__ == "__main__":
    main()
