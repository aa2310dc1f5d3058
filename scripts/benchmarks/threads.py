"""How much of each join cannot be shared among threads, and its speed-up where there are cores.

The shares of CPU time hold for --threads whatever the number of cores. The speed-up that follows
from them is a projection, which leaves out memory bandwidth and the cost of passing the GIL on.
"""

import tempfile
import time
from functools import partial
from pathlib import Path

import click

from scripts.benchmarks import datasets
from scripts.benchmarks.joining import K, neighbours
from scripts.benchmarks.measuring import machine, seconds
from scripts.benchmarks.sampling import sampled
from stream import Store, open_store
from stream.neighbours.settings import Search
from stream.runtime.machine import usable_threads

ROWS = {"exact": 200_000, "approx": 1_000_000}
_ROWS_TO_COMPILE = 50_000  # The approximate join searches its first rows exactly.


def _shares(store: Store, rows: int, search: Search, threads: int, places: int) -> None:
    started = time.process_time()
    samples = sampled(partial(neighbours, store, rows, search, threads))
    cpu = time.process_time() - started
    click.echo(
        f"  {threads} threads, {cpu:.1f} s of CPU in {samples.ticks.sum():,} samples: "
        f"one thread alone {samples.alone:.2%}, GIL held {samples.under_gil:.2%}, "
        f"either {samples.either:.2%}\n"
        f"  projection for {threads} cores: {samples.projected_speed_up:.1f}x one core"
    )
    for place, ticks in samples.places.most_common(places):
        click.echo(f"    {samples.share(ticks):.2%} {place}")


def _speed_ups(store: Store, rows: int, search: Search) -> None:
    cores = usable_threads()
    counts = sorted({cores, *(2**power for power in range(cores.bit_length()))})
    times: list[float] = []
    for threads in counts:
        times.append(seconds(partial(neighbours, store, rows, search, threads)))
        click.echo(f"  measured on {threads}: {times[-1]:.1f} s, {times[0] / times[-1]:.2f}x")


@click.command(help=__doc__)
@click.option("--search", "modes", type=click.Choice(list(ROWS)), multiple=True, default=list(ROWS))
@click.option("--store", "folder", type=click.Path(path_type=Path), help="In place of synthetic.")
@click.option("--rows", type=click.IntRange(1), help="In place of each join's usual number.")
@click.option("--threads", type=click.IntRange(2, 1024), default=32, help="For the shares.")
@click.option("--places", type=click.IntRange(0), default=8, help="List the lines most to blame.")
@click.option("--speed-up/--no-speed-up", default=True, help="Time 1, 2, 4... of the cores.")
def main(
    modes: list[str],
    folder: Path | None,
    rows: int | None,
    threads: int,
    places: int,
    speed_up: bool,
) -> None:
    click.echo(machine())
    with tempfile.TemporaryDirectory() as scratch:
        most = rows or max(ROWS[mode] for mode in modes)
        store = open_store(folder) if folder else datasets.synthetic(Path(scratch, "store"), most)
        for mode in modes:
            search, count = Search(mode), min(rows or ROWS[mode], len(store["train"]))
            click.echo(f"{mode}, {count:,} rows, k = {K}")
            neighbours(store, min(count, _ROWS_TO_COMPILE), search)
            _shares(store, count, search, threads, places)
            if speed_up:
                _speed_ups(store, count, search)


if __name__ == "__main__":
    main()
