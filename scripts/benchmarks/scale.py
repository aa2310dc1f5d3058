"""Whole replays at scale, on synthetic streams in the temporary folder (TMPDIR)."""

import json
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Any

import click
import numpy as np

from evaluators import replay
from scripts.benchmarks import datasets, hard_streams
from scripts.benchmarks.measuring import machine
from scripts.benchmarks.watching import COMMAND, watched
from stream import from_arrays
from stream.neighbours.settings import USUAL_RECALL

_CURVE = 100_000, 300_000, 1_000_000, 3_000_000
MODES = "exact", "approx"
ACM = "--head=acm", "--no-audit"


@click.group(help=__doc__)
def main() -> None:
    click.echo(machine())


@contextmanager
def _stream(rows: int, classes: int = 712) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        datasets.synthetic(path := Path(folder, "store"), rows, classes)
        yield path


def _long(store: Path, recall: float) -> None:
    approx = "--search=approx", f"--recall={recall}", "--no-audit"
    started = time.time()
    whole = watched(store, "--head=acm", "--delay=0", "--delay=1000", *approx)
    click.echo(f"whole: {whole}\n{json.dumps(whole.summary['search']['audit'])}")
    for result in whole.summary["results"]:
        click.echo(f"delay {result['delay']:,}: a_T {result['a_T']:.4f}, IR {result['IR']}")
    written = sorted(path.stat().st_mtime for path in store.glob("graphs/train*-delay0-*.graph"))
    for blocks in [2**power for power in range(len(written).bit_length())] + [len(written)]:
        if (seconds := written[blocks - 1] - started) > 0:  # Or else an earlier run cached it.
            click.echo(f"  {blocks:,} blocks cached after {seconds:,.0f} s")
    for head in ("knn:k=1", "knn:k=16", "acm"):
        again = watched(store, f"--head={head}", *approx)
        share = again.seconds / whole.summary["search"]["seconds"]
        click.echo(f"cached: {again}; {share:.2%} of the search")


@main.command()
@click.option("--rows", type=click.IntRange(1_000_000), default=39_000_000)
@click.option("--recall", default=USUAL_RECALL)
@click.option("--store", type=click.Path(path_type=Path), help="A ready store. Its run resumes.")
def cloc(rows: int, recall: float, store: Path | None) -> None:
    """CLOC's size at two delays under a 12 GB cap, then further heads. It needs 55 GB of disk."""
    if store:
        _long(store, recall)
        return
    with _stream(rows) as path:
        _long(path, recall)


@main.command()
@click.option("--rows", type=click.IntRange(1), multiple=True, default=_CURVE)
@click.option("--recall", default=USUAL_RECALL)
@click.option("--engine", default="cpu")
def curve(rows: list[int], recall: float, engine: str) -> None:
    """The approximate search as the stream grows."""
    for count in rows:
        with _stream(count) as store:
            options = "--search=approx", f"--recall={recall}", f"--engine={engine}"
            click.echo(f"{count:,} rows: {watched(store, *ACM, *options)}")


@main.command()
@click.option("--search", type=click.Choice(MODES), multiple=True, default=MODES)
@click.option("-k", "widths", type=click.IntRange(1), multiple=True, default=(16, 512))
def cglm(search: list[str], widths: list[int]) -> None:
    """CGLM's shape under its protocol, at 16 neighbours and at the paper's 512."""
    with _stream(580_000, 10_788) as store:
        for k, mode in product(widths, search):
            options = "--protocol=cglm", f"--head=acm:max_k={k}", f"--graph-k={k}", "--no-audit"
            for how in ("searched", "cached"):
                click.echo(f"k = {k}, {how}: {watched(store, *options, f'--search={mode}')}")


@main.command()
@click.option("--rows", type=click.IntRange(1), multiple=True, default=(200_000, 1_000_000))
@click.option("--engine", default="cpu")
def plan(rows: list[int], engine: str) -> None:
    """--plan beside the run that it describes."""
    for count in rows:
        with _stream(count) as store:
            for search in MODES:
                options = *ACM, f"--engine={engine}", f"--search={search}"
                started = time.perf_counter()
                planned = [*COMMAND, str(store), "--plan", "--memory=12G", *options]
                text = subprocess.check_output(planned, text=True)
                line = re.sub(" +", " ", text.strip().splitlines()[-1])
                click.echo(
                    f"{count:,} rows, planned in {time.perf_counter() - started:.1f} s: {line}"
                )
                click.echo(f"  run: {watched(store, *options)}")


@main.command()
@click.option("--rows", type=click.IntRange(1), default=300_000)
def delays(rows: int) -> None:
    """Eight delays in one run beside one."""
    many = [f"--delay={delay}" for delay in (0, 1, 10, 100, 256, 1000, 4096, 16_384)]
    with _stream(rows) as store:
        for search in MODES:
            for own in (many[:1], many):
                run = watched(store, *ACM, "--no-cache", f"--search={search}", *own)
                click.echo(f"{len(own)} delays: {run}")


@main.command()
@click.option("--rows", type=click.IntRange(1), multiple=True, default=(250_000, 1_000_000))
@datasets.FASHION_OPTION
def hostile(rows: list[int], fashion_mnist: Path) -> None:
    """Fashion-MNIST, changed in ways that break partitions."""
    with tempfile.TemporaryDirectory() as folder:
        split = datasets.fashion(Path(folder, "store"), max(rows), fashion_mnist)["train"]
        x, y = np.array(split.features), split.column("labels")
    rng = np.random.default_rng(0)
    shift = 3 * x[0, rng.permutation(x.shape[1])]
    for count in rows:
        own, order = x[:count], y[:count].argsort(kind="stable")
        streams = {
            "unchanged": own,
            "half the rows identical": np.where(rng.random((count, 1)) < 0.5, x[0], own),
            "class after class": own[order],
            "a sudden shift": own + (np.arange(count) > 0.55 * count)[:, None] * shift,
        }
        for name, features in streams.items():
            store = from_arrays(features, y[:count])
            search = replay(store, "knn", search="approx", engine="cpu", audit=False).search
            worst = min(span["recall"] for span in search["audit"]["over_time"])
            click.echo(
                f"{count:,} rows, {name}: {search['seconds']:.1f} s, recall "
                f"{search['recall']:.4f}, and {worst:.4f} in the worst tenth"
            )


@main.command()
@click.option("--rows", type=click.IntRange(1), multiple=True, default=(100_000, 400_000))
def moving(rows: list[int]) -> None:
    """Streams that differ from the rows on which their lists were tuned."""
    streams: dict[str, tuple[Callable[[np.random.Generator, int], hard_streams.Rows], int]] = {
        "one-hot columns": (hard_streams.one_hot, 0),
        "class after class": (hard_streams.class_after_class, 2000),
        "clusters, then noise": (hard_streams.clusters_then_noise, 0),
        "a random walk": (hard_streams.random_walk, 5000),
    }
    options: dict[str, Any] = {"engine": "cpu", "audit": False}
    for mode in MODES:  # Compiles.
        x = hard_streams.one_hot(np.random.default_rng(0), 40_000)
        replay(from_arrays(x, np.arange(len(x)) % 2), "knn", search=mode, **options)
    for (name, (make, delay)), count in product(streams.items(), rows):
        store = from_arrays(make(np.random.default_rng(0), count), np.arange(count) % 2)
        exact, near = (
            replay(store, "knn", delays=delay, search=m, **options).search for m in MODES
        )
        click.echo(
            f"{count:,} rows, {name}: recall {near['recall']:.4f} in {near['seconds']:.1f} s with "
            f"its audit, exactly {exact['seconds']:.1f} s"
        )


@main.command()
@click.option("--rows", type=click.IntRange(1), default=524_288)
def cluster(rows: int) -> None:
    """Two one-thread Dask workers on this machine beside two local threads."""
    from distributed import LocalCluster

    settings = {"host": "127.0.0.1", "dashboard_address": None, "memory_limit": 0}
    with (
        _stream(rows) as store,
        LocalCluster(n_workers=2, threads_per_worker=1, **settings) as dask,
    ):
        options = *ACM, "--search=exact", "--threads=2"
        local = watched(store, *options, "--no-cache")
        spread = watched(store, *options, f"--scheduler={dask.scheduler_address}")
        click.echo(f"local: {local}\nworkers: {spread}\n{local.seconds / spread.seconds:.0%}")


if __name__ == "__main__":
    main()
