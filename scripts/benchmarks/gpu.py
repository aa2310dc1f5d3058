"""The exact join on GPUs, beside the card's half-precision product, the torch path and faiss.

A pair of rows counts as 2 d flops. Compiling and choosing the kernel's shape are not timed. Reading
the store, copying to the device and confirming candidates are, except in "the kernel alone".
"""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scripts.benchmarks import datasets
from scripts.benchmarks.measuring import machine, seconds
from stream import open_store
from stream.neighbours.cuda import engine
from stream.neighbours.cuda.codes import Asked, DeviceFilter, Proposal
from stream.neighbours.cuda.devices import Device, Room
from stream.neighbours.cuda.search import GpuSearch
from stream.neighbours.cuda.selection import SelfTest, devices_named, fastest_fused, sound_plain
from stream.neighbours.graph import BLOCK_ROWS
from stream.rows import View
from stream.runtime.machine import usable_threads
from stream.runtime.terminal import print_table, reporting
from stream.store.views import stream_rows

K = 16
_SHARE, _GAIN = 0.5, 3  # The targets.
PRODUCT, FLAT = "float16 products, at their best rate", "faiss flat, at its best rate"
FUSED, ALONE, PLAIN = "join, fused kernel", "  the kernel alone", "join, torch path"


@dataclass
class _Clocked:
    """A filter that adds up the time it takes."""

    kernel: DeviceFilter
    device: Device
    seconds: float = 0

    @property
    def name(self) -> str:
        return self.kernel.name

    def candidates(self, k: int) -> int:
        return self.kernel.candidates(k)

    def __call__(self, asked: Asked, codes: Tensor, lows: Tensor, k: int) -> Proposal:
        with self.device.searching():  # Which waits for what came before.
            pass
        started = time.perf_counter()
        with self.device.searching():
            proposal = self.kernel(asked, codes, lows, k)
        self.seconds += time.perf_counter() - started
        return proposal


class _Joined(NamedTuple):
    seconds: float
    graph: NDArray[np.int32]  # (2, rows, K): the neighbours, and the bits of their distances


def _product_flops(device: Device) -> float:
    """The best rate of square float16 products. Each size runs long enough to warm the card."""

    def rate(side: int, repeats: int) -> float:
        with device.searching():
            a, b, out = torch.randn((3, side, side), device=device.where).half()
            torch.mm(a, b.T, out=out)
        started = time.perf_counter()
        with device.searching():
            for _ in range(repeats):
                torch.mm(a, b.T, out=out)
        return 2 * side**3 * repeats / (time.perf_counter() - started)

    if not device.is_gpu:
        return rate(64, 1)
    return max(rate(side, 2**48 // side**3) for side in (4096, 8192, 16384))


def _join(
    view: View, devices: Sequence[Device], kernels: Sequence[DeviceFilter], room: Room
) -> _Joined:
    graph = np.empty((2, len(view), K), np.int32)
    with ThreadPoolExecutor(usable_threads()) as pool:
        search = GpuSearch(view, K, True, devices, kernels, room, pool, usable_threads())
        started = time.perf_counter()
        for start in range(0, len(view), BLOCK_ROWS):
            stop = min(start + BLOCK_ROWS, len(view))
            rows, distances = search(view.read(start, stop), np.arange(start, stop), lambda _: None)
            graph[0, start:stop], graph[1, start:stop] = rows, distances.view(np.int32)
        return _Joined(time.perf_counter() - started, graph)


def _faiss_pairs_a_second(store: Path, gpu: int | None) -> float:
    """The best rate of a flat search from mid-stream, over stored types and block sizes.

    This favours faiss: it is charged nothing for adding rows, or for masking within a block.
    """
    import faiss

    view = stream_rows(open_store(store)).learned
    middle, rates = len(view) // 2, []
    queries = view.read(middle, min(middle + BLOCK_ROWS, len(view)))
    resources = None if gpu is None else faiss.StandardGpuResources()
    for half in (False, True):
        index: faiss.Index = faiss.IndexFlatIP(datasets.DIM)
        index.add(view.read(0, middle))
        if resources and gpu is not None:
            options = faiss.GpuClonerOptions()
            options.useFloat16 = half
            index = faiss.index_cpu_to_gpu(resources, gpu, index, options)
        for some in (queries[:4096], queries[:16384], queries):
            took = min(seconds(partial(index.search, some, K)) for _ in range(2))
            rates.append(len(some) * middle / took)
    return max(rates)


def _faiss_seconds(store: Path, device: Device, pairs: int) -> dict[str, float]:
    """In a process of its own: faiss brings its own CUDA libraries, and aborts on some faults."""
    torch.cuda.empty_cache()
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:
            rate = apart.submit(_faiss_pairs_a_second, store, device.where.index).result()
    except (ImportError, AttributeError, RuntimeError) as error:
        click.echo(f"faiss is left out, as it cannot search on {device.where}: {error}")
        return {}
    return {FLAT: pairs / rate}


def _measured(view: View, devices: Sequence[Device]) -> dict[str, float]:
    """Seconds, on the first device unless the name says otherwise."""
    first, room = devices[0], Room.fitting(devices, datasets.DIM)
    with ThreadPoolExecutor(usable_threads()) as pool:
        self_test = SelfTest(datasets.DIM, True, pool)
        fused = [fastest_fused(device, datasets.DIM, room, self_test) for device in devices]
        plain = sound_plain(first, room, self_test)
    click.echo(f"Chosen: {fused[0]}, {plain}")
    clocked = _Clocked(fused[0], first)
    runs: dict[str, tuple[Sequence[Device], Sequence[DeviceFilter]]] = {FUSED: ([first], fused[:1])}
    runs[ALONE] = [first], [clocked]
    if len(devices) > 1:
        runs[f"{FUSED}, {len(devices)} devices"] = devices, fused
    runs[PLAIN] = [first], [plain]
    graph, times = _join(view, [first], fused[:1], room).graph, {}  # It also fills the file cache.
    for name, (some, kernels) in runs.items():
        times[name], found = _join(view, some, kernels, room)
        if not np.array_equal(found, graph):
            raise click.ClickException(f"'{name.strip()}' gives another graph than '{FUSED}'.")
    return times | {ALONE: clocked.seconds}


def _verdict(what: str, found: float, target: float) -> None:
    click.echo(f"{what}: {found:.2f}, target {target:g}: {'met' if found >= target else 'MISSED'}")


@click.command(help=__doc__)
@click.option("--rows", type=click.IntRange(100), default=4_000_000, show_default=True)
def main(rows: int) -> None:
    with reporting(), tempfile.TemporaryDirectory() as folder:
        engine.CudaEngine().require()
        devices = devices_named(os.environ.get(engine.DEVICES_VARIABLE, ""))
        first = devices[0]
        card = torch.cuda.get_device_name(first.where) if first.is_gpu else "No GPU, a dry run"
        click.echo(f"{card}; {machine('torch', 'triton')}")
        view = stream_rows(datasets.synthetic(store := Path(folder, "store"), rows)).learned
        pairs = len(view) * (len(view) - 1) // 2
        flops = 2 * datasets.DIM * pairs
        times = {PRODUCT: flops / _product_flops(first)} | _measured(view, devices)
        times |= _faiss_seconds(store, first, pairs)
    click.echo(f"{len(view):,} synthetic rows of {datasets.DIM}, k = {K}. The graphs are equal.")
    table = ([name, f"{took:,.2f}", f"{flops / took / 1e12:,.1f}"] for name, took in times.items())
    print_table(["", "seconds", "TFLOP/s"], table, left=(0,))
    _verdict("The kernel's share of the product's rate", times[PRODUCT] / times[ALONE], _SHARE)
    peer = min(times[PLAIN], times.get(FLAT, np.inf))
    _verdict("The fused join's speed over the best peer's", peer / times[FUSED], _GAIN)


if __name__ == "__main__":
    main()
