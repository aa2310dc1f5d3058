"""The approximate join beside its peers at equal recall, and beside the exact join."""

import tempfile
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import click
import numpy as np

from evaluators import replay
from scripts.benchmarks import approx_peers, datasets
from scripts.benchmarks.approx_peers import PEERS, Delayed
from scripts.benchmarks.join_peers import Neighbours
from scripts.benchmarks.joining import K, neighbours
from scripts.benchmarks.measuring import machine, seconds
from stream import Store
from stream.neighbours.settings import USUAL_RECALL, Search

PARTS = ("exact", *PEERS, "hnswlib")


def _recall(stream: Delayed, rows: Neighbours, found: Neighbours) -> str:
    """Of `found`, the neighbours of these queries, on at most about 2,000 of them."""
    step, shares = len(rows) // 2000 | 1, []
    rows, found = rows[K::step], found[K::step]
    for first in range(0, len(rows), 100):
        own = rows[first : first + 100]
        products = stream.queries[own] @ stream.rows[: own[-1]].T
        for row, scores, near in zip(own, products, found[first:], strict=False):
            shares.append(np.isin(scores[:row].argpartition(-K)[-K:], near).mean())
    return f"recall {np.mean(shares):.4f}"


def _beside_exact(store: Store, delays: list[int]) -> None:
    run = partial(replay, store, "acm", delays=delays, engine="cpu", cache=False, audit=False)
    exact, near = run(search="exact"), run(search="approx")
    click.echo(
        f"  all delays: exact {exact.search['seconds']:.1f} s, approximate "
        f"{near.search['seconds']:.1f} s with its audit (recall {near.search['recall']:.4f})"
    )
    for a, b in zip(near.results, exact.results, strict=True):
        click.echo(f"  acm's a_T at delay {a.delay}: {a.a_T:.5f}, exactly {b.a_T:.5f}")


def _best_of_library(stream: Delayed, library: str, quick: bool) -> tuple[str, float, str]:
    """Its setting, its seconds, and how they were found."""
    paces = []
    for settings in PEERS[library]:
        pace = approx_peers.tuned(stream, K, library, settings, USUAL_RECALL)
        paces += [pace] if pace else []
        text = f"{pace[0]}: {pace[1]:.0f} s" if pace else f"{settings}: short of the recall"
        click.echo(f"    at its pace halfway, {text}")
    if not paces:
        return library, np.inf, "short of the recall"
    best, taken = min(paces, key=lambda pace: pace[1])
    if quick or not best.grows:
        return str(best), taken, "at its pace halfway" if best.grows else "a lower bound"
    started = time.perf_counter()
    rows = approx_peers.whole_stream(stream, K, best)
    return str(best), time.perf_counter() - started, _recall(stream, np.arange(len(rows)), rows)


def _row_by_row(stream: Delayed, quick: bool) -> tuple[str, float, str]:
    rows = len(stream.rows)
    # A cost that grows as the logarithm has its mean at 1 / e of the stream.
    starts = [int(rows / np.e)] if quick else range(rows // 20, rows, rows // 10)
    stretch = rows // (100 if quick else 400)
    taken, timed, found = approx_peers.hnswlib_in_stretches(stream, K, starts, stretch)
    return "hnswlib row by row", taken, _recall(stream, timed, found)


def _compare(store: Store, delay: int, libraries: list[str], quick: bool) -> None:
    """Ours runs before and after the peers, so that a machine's changing speed affects both."""
    x = store["train"].features[:].astype(np.float32)
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    stream, ours = Delayed.of(x, delay), partial(neighbours, store, delay=delay)
    ours(40_000, Search("approx"))
    started = time.perf_counter()
    found = ours(len(x), Search("approx"))[delay:].astype(np.int64)
    times = [time.perf_counter() - started]
    click.echo(f"  ours: {times[0]:.1f} s, {_recall(stream, np.arange(len(found)), found)}")
    peers = [
        _row_by_row(stream, quick) if name == "hnswlib" else _best_of_library(stream, name, quick)
        for name in libraries
    ]
    if peers:
        times.append(seconds(partial(ours, len(x), Search("approx"))))
        click.echo(f"  ours again: {times[1]:.1f} s")
    for name, taken, note in peers:
        click.echo(f"  {name}: {taken:.0f} s, {taken / median(times):.1f}x ours, {note}")


@click.command(help=__doc__)
@click.option("--data", type=click.Choice(datasets.NAMES), multiple=True, default=["deep"])
@click.option("--against", type=click.Choice(PARTS), multiple=True, default=PARTS)
@click.option("--rows", type=click.IntRange(100_000), default=1_000_000)
@click.option("--delay", "delays", type=click.IntRange(0, 10_000), multiple=True, default=(0, 16))
@click.option("--quick", is_flag=True, help="Time each peer at one place in the stream only.")
@datasets.CIFAR_OPTION
@datasets.FASHION_OPTION
def main(
    data: list[str],
    against: list[str],
    rows: int,
    delays: list[int],
    quick: bool,
    cifar: Path | None,
    fashion_mnist: Path,
) -> None:
    libraries = [name for name in against if name != "exact"]
    for name in [name for name in libraries if not find_spec(name)]:
        click.echo(f"{name} is not installed, and is left out.")
        libraries.remove(name)
    click.echo(machine(*("faiss-cpu" if name == "faiss" else name for name in libraries)))
    for name in data:
        with tempfile.TemporaryDirectory() as folder:
            store = datasets.named(name, Path(folder, "store"), rows, cifar, fashion_mnist)
            for delay in delays:
                click.echo(f"{name}, {len(store['train']):,} rows, k = {K}, delay {delay}")
                _compare(store, delay, libraries, quick)
            if "exact" in against:
                _beside_exact(store, list(delays))


if __name__ == "__main__":
    main()
