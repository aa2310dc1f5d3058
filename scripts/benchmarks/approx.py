"""The approximate join beside its peers at equal recall, and beside the exact join."""

import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import click
import numpy as np

from evaluators import replay
from scripts.benchmarks import approx_peers, datasets
from scripts.benchmarks.join_peers import Neighbours, Rows
from scripts.benchmarks.joining import K, neighbours
from scripts.benchmarks.measuring import machine, seconds
from stream import Store
from stream.neighbours.settings import USUAL_RECALL, Search

PARTS = ("exact", "faiss", "hnswlib")


def _recall(x: Rows, rows: Neighbours, found: Neighbours) -> str:
    """Of `found`, the neighbours of these rows, on at most about 1,000 of them."""
    step, shares = max(1, len(rows) // 1000), []
    rows, found = rows[K::step], found[K::step]
    for first in range(0, len(rows), 100):
        own = rows[first : first + 100]
        for row, scores, near in zip(own, x[own] @ x[: own[-1]].T, found[first:], strict=False):
            shares.append(np.isin(scores[:row].argpartition(-K)[-K:], near).mean())
    return f"recall {np.mean(shares):.4f}"


def _compare(store: Store, parts: list[str], factories: list[str], quick: bool) -> None:
    """Ours runs before and after each peer, so that a machine's changing speed affects both."""
    x = store["train"].features[:].astype(np.float32)
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    ours = partial(neighbours, store, len(x), Search("approx"))
    neighbours(store, 40_000, Search("approx"))
    every = np.arange(len(x))
    started = time.perf_counter()
    found = ours()
    times = [time.perf_counter() - started]
    click.echo(f"  ours: {times[0]:.1f} s, {_recall(x, every, found.astype(np.int64))}")
    peers = {}
    if "exact" in parts:
        run = partial(
            replay, store, "acm", delays=[0, 1000], engine="cpu", cache=False, audit=False
        )
        exact_run, near = run(search="exact"), run(search="approx")
        click.echo(
            f"  two delays: exact {exact_run.search['seconds']:.1f} s, approximate "
            f"{near.search['seconds']:.1f} s with its audit (recall {near.search['recall']:.4f})"
        )
        for a, b in zip(near.results, exact_run.results, strict=True):
            click.echo(f"  acm's a_T at delay {a.delay}: {a.a_T:.5f}, exactly {b.a_T:.5f}")
    if "faiss" in parts:
        paces = []
        for factory in factories:
            pace = approx_peers.tuned(x, K, factory, USUAL_RECALL)
            paces += [pace] if pace else []
            text = f"{pace[0]}: {pace[1]:.0f} s" if pace else f"{factory}: short of the recall"
            click.echo(f"  at its pace halfway, {text}")
        best, taken = min(paces, key=lambda pace: pace[1])
        if quick:
            peers[f"faiss {best}"] = taken, "at its pace halfway"
        else:
            started = time.perf_counter()
            rows = approx_peers.whole_stream(x, K, best)
            peers[f"faiss {best}"] = time.perf_counter() - started, _recall(x, every, rows)
            times.append(seconds(ours))
    if "hnswlib" in parts:
        # A cost that grows as the logarithm has its mean at 1 / e of the stream.
        starts = [int(len(x) / np.e)] if quick else range(len(x) // 20, len(x), len(x) // 10)
        stretch = len(x) // (100 if quick else 400)
        taken, timed, rows = approx_peers.hnswlib_in_stretches(x, K, starts, stretch)
        peers["hnswlib row by row"] = taken, _recall(x, timed, rows)
        times.append(seconds(ours))
    click.echo(f"  ours: {median(times):.1f} s ({min(times):.1f} to {max(times):.1f})")
    for name, (taken, recall) in peers.items():
        click.echo(f"  {name}: {taken:.0f} s, {taken / median(times):.1f}x ours, {recall}")


@click.command(help=__doc__)
@click.option("--data", type=click.Choice(["fashion", "synthetic"]), multiple=True)
@click.option("--against", type=click.Choice(PARTS), multiple=True, default=PARTS)
@click.option("--rows", type=click.IntRange(100_000, 1_080_000), default=1_000_000)
@click.option("--fashion-mnist", type=click.Path(path_type=Path), default=datasets.FASHION_MNIST)
@click.option(
    "--factory", multiple=True, default=approx_peers.FACTORIES, help="A faiss index to try."
)
@click.option("--quick", is_flag=True, help="Time each peer at one place in the stream only.")
def main(
    data: list[str],
    against: list[str],
    rows: int,
    fashion_mnist: Path,
    factory: list[str],
    quick: bool,
) -> None:
    click.echo(machine("faiss-cpu", "hnswlib"))
    for name in data or ("fashion", "synthetic"):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "store")
            if name == "fashion":
                store = datasets.fashion(path, rows, fashion_mnist)
            else:
                store = datasets.synthetic(path, rows)
            click.echo(f"{name}, {rows:,} rows, k = {K}")
            _compare(store, against, factory, quick)


if __name__ == "__main__":
    main()
