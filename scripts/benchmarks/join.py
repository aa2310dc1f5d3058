"""The exact join beside its peers, and a head on a cached graph beside numpy."""

import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import click
import numpy as np
from numpy.typing import NDArray

from evaluators import replay
from scripts.benchmarks import datasets, join_peers
from scripts.benchmarks.joining import K, neighbours
from scripts.benchmarks.measuring import machine, seconds
from stream import Store
from stream.kernels.cpu import KERNEL_VARIABLE
from stream.neighbours.digests import SETTLED_NANOSECONDS
from stream.neighbours.exact.filters import available_kernels, choose_kernel

ROWS = {"deep": 100_000, "fashion": 60_000, "synthetic": 200_000, "isotropic": 60_000}


def _recall(found: NDArray[np.int64], exact: NDArray[np.int32]) -> float:
    return float((found[4 * K :, :, None] == exact[4 * K :, None, :]).any(axis=2).mean())


def _against_peers(store: Store, repeats: int, with_hnswlib: bool) -> None:
    """Each peer runs between runs of ours, so that a machine's changing speed affects both."""
    x = store["train"].features[:].astype(np.float32)
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    ours, exact = partial(neighbours, store, len(x)), neighbours(store, len(x))
    peers = dict([join_peers.tuned_exact_peer(x, K)])
    if with_hnswlib:
        peers["hnswlib row by row"] = partial(join_peers.hnswlib_row_by_row, x, K)
    times: dict[str, list[float]] = {name: [] for name in ("ours", "bare product", *peers)}
    recalls = {}
    for _ in range(repeats):
        times["bare product"].append(join_peers.bare_product_seconds(x))
        for name, peer in peers.items():
            times["ours"].append(seconds(ours))
            started = time.perf_counter()
            found = peer()
            times[name].append(time.perf_counter() - started)
            recalls[name] = f", recall {_recall(found, exact):.4f}"
        times["ours"].append(seconds(ours))
    for name, runs in times.items():
        ratio = median(runs) / median(times["ours"])
        spread = f"{median(runs):.2f} s ({min(runs):.2f} to {max(runs):.2f})"
        click.echo(f"  {name}: {spread}, {ratio:.1f}x ours{recalls.get(name, '')}")


def _other_kernels(store: Store) -> None:
    chosen = choose_kernel()[0]
    for name in [name for name in available_kernels() if name != chosen]:
        os.environ[KERNEL_VARIABLE] = name
        neighbours(store, min(1000, len(store["train"])))
        click.echo(
            f"  ours, {name}: {seconds(partial(neighbours, store, len(store['train']))):.2f} s"
        )
    os.environ[KERNEL_VARIABLE] = chosen


def _cached_heads(store: Store, cache: Path) -> None:
    """A whole `replay` call, against reading the same files and gathering their labels."""
    time.sleep(SETTLED_NANOSECONDS / 1e9)
    replay(store, "acm", cache=cache)
    labels = store["train"].column("labels").astype(np.int32)

    def read_and_gather() -> None:
        for path in cache.glob("*.graph"):
            labels.take(np.fromfile(path, np.int32, offset=32).reshape(2, -1)[0])

    jobs: dict[str, Callable[[], object]] = {"numpy": read_and_gather}
    for head in ("knn:k=1", "knn:k=16", "knn:k=16,weights=distance", "acm"):
        jobs[head] = partial(replay, store, head, cache=cache)
    medians = np.median([[seconds(job) for job in jobs.values()] for _ in range(15)], axis=0)
    for name, taken in zip(jobs, medians, strict=True):
        click.echo(f"  cached graph, {name}: {taken * 1e3:.1f} ms, {taken / medians[0]:.1f}x numpy")


@click.command(help=__doc__)
@click.option("--data", type=click.Choice(list(ROWS)), multiple=True, default=["deep"])
@click.option("--rows", type=click.IntRange(8192), help="In place of each stream's usual size.")
@click.option("--repeats", type=click.IntRange(0), default=1, help="Of the peers; 0 skips them.")
@datasets.CIFAR_OPTION
@datasets.FASHION_OPTION
def main(
    data: list[str], rows: int | None, repeats: int, cifar: Path | None, fashion_mnist: Path
) -> None:
    click.echo(f"{machine('faiss-cpu', 'hnswlib')}; kernel {choose_kernel()[0]}")
    for name in data:
        with tempfile.TemporaryDirectory() as folder:
            store = datasets.named(
                name, Path(folder, "s"), rows or ROWS[name], cifar, fashion_mnist
            )
            click.echo(f"{name}, {len(store['train']):,} rows, k = {K}")
            if repeats:
                _against_peers(store, repeats, with_hnswlib=name in ("deep", "fashion"))
                _other_kernels(store)
            _cached_heads(store, Path(folder, "cache"))


if __name__ == "__main__":
    main()
