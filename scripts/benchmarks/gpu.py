"""The exact join on GPUs, beside the card's half-precision product, the torch path and faiss.

A pair of rows counts as 2 d flops. Compiling and choosing the kernel's shape are not timed. Reading
the store, copying to the device, confirming candidates and the CPU's spot checks are, except in
"the kernel alone". Each figure is printed as soon as it is known.
"""

import multiprocessing
import tempfile
import time
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import click
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scripts.benchmarks import datasets
from scripts.benchmarks.measuring import machine, seconds
from stream import open_store
from stream.kernels.canonical import keys_of
from stream.neighbours.budget import Budget, thread_pool
from stream.neighbours.cache import Block
from stream.neighbours.cuda.codes import Asked, DeviceFilter, Proposal
from stream.neighbours.cuda.devices import Device, Room, working_devices
from stream.neighbours.cuda.engine import device_names
from stream.neighbours.cuda.probe import CardFault
from stream.neighbours.cuda.search import GpuSearch
from stream.neighbours.cuda.selection import SelfTest, fastest_fused, sound_plain
from stream.neighbours.exact.join import CpuExact
from stream.neighbours.graph import BLOCK_ROWS
from stream.neighbours.spot_check import SpotChecked
from stream.rows import View, read_only
from stream.runtime.machine import usable_threads
from stream.runtime.terminal import reporting
from stream.views import stream_rows

K = 16
_SHARE, _GAIN, _MINUTES = 0.5, 3, 20  # The targets.
_SAMPLED_BLOCKS = 4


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


@dataclass(frozen=True)
class _Rotated:
    """A long stream that needs no disk: a short one again and again, with its columns rotated."""

    short: View
    rows: int

    def __len__(self) -> int:
        return self.rows

    def read(self, start: int, stop: int) -> NDArray[np.float32]:
        pieces = []
        while start < stop:
            turn, first = divmod(start, len(self.short))
            piece = self.short.read(first, min(first + stop - start, len(self.short)))
            pieces.append(np.roll(piece, turn, axis=1))
            start += len(piece)
        return read_only(np.concatenate(pieces))


@dataclass
class _Joiner:
    """Times blocks of the causal join on some devices. As an `Exact`, it is spot-checked."""

    cpu: CpuExact
    search: GpuSearch
    kernel_name = "benchmark"

    @classmethod
    def on(
        cls, cpu: CpuExact, devices: Sequence[Device], kernels: Sequence[DeviceFilter], room: Room
    ) -> "_Joiner":
        pool, threads = cpu.place.pool, cpu.place.threads
        return cls(cpu, GpuSearch(cpu.memory, K, cpu.cosine, devices, kernels, room, pool, threads))

    def __call__(
        self,
        values: NDArray[np.float32],
        horizons: NDArray[np.int64],
        k: int,
        advance: Callable[[int], None] = lambda _: None,
    ) -> Block:
        return Block(*self.search(values, horizons, advance))

    def timed(self, starts: range) -> tuple[float, dict[int, int]]:
        """The whole join's seconds at the pace of the blocks at `starts`, and their checksums."""
        view, checked = self.cpu.memory, SpotChecked(self, self.cpu)
        took, pairs, checksums = 0.0, 0, {}
        for start in starts:
            horizons = np.arange(start, min(start + BLOCK_ROWS, len(view)))
            started = time.perf_counter()
            block = checked(view.read(start, start + len(horizons)), horizons, K)
            took += time.perf_counter() - started
            pairs += int(horizons.sum())
            checksums[start] = zlib.crc32(keys_of(*block).tobytes())
        return took * _pairs(view) / pairs, checksums


def _pairs(view: View) -> int:
    return len(view) * (len(view) - 1) // 2


def _blocks(view: View, most: int | None = None) -> range:
    """The first rows of all blocks, or of at most so many that are evenly spread."""
    every = range(0, len(view), BLOCK_ROWS)
    step = -(-len(every) // (most or len(every)))
    return every[step // 2 :: step]


def _report(name: str, took: float, view: View) -> float:
    rate = 2 * datasets.DIM * _pairs(view) / took / 1e12
    click.echo(f"{name:<48}{took:>10,.2f} s{rate:>9,.1f} TFLOP/s")
    return took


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


def _faiss_rate(store: Path, device: Device) -> float | None:
    """In a process of its own: faiss brings its own CUDA libraries, and aborts on some faults."""
    torch.cuda.empty_cache()
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:
            return apart.submit(_faiss_pairs_a_second, store, device.where.index).result()
    except (ImportError, AttributeError, RuntimeError) as error:
        click.echo(f"faiss is left out, as it cannot search on {device.where}: {error}")
        return None


def _verdict(what: str, found: float, target: float, *, met: bool) -> None:
    click.echo(f"{what}: {found:.2f}, target {target:g}: {'met' if met else 'MISSED'}")


def _beside_peers(
    cpu: CpuExact, devices: list[Device], fused: list[DeviceFilter], room: Room, store: Path
) -> None:
    """On the first device, unless a line says otherwise."""
    view, first = cpu.memory, devices[0]
    # An untimed join fills the file cache, and compiles the kernel for every size of block.
    _, graph = _Joiner.on(cpu, [first], fused[:1], room).timed(_blocks(view))

    def join(some: list[Device], kernels: list[DeviceFilter], starts: range) -> float:
        took, found = _Joiner.on(cpu, some, kernels, room).timed(starts)
        if not found.items() <= graph.items():
            raise click.ClickException(f"{kernels[0]} on {len(some)} devices gives another graph.")
        return took

    flops = 2 * datasets.DIM * _pairs(view)
    product = _report("float16 products, at their best rate", flops / _product_flops(first), view)
    ours = _report("join, fused kernel", join([first], fused[:1], _blocks(view)), view)
    clocked = _Clocked(fused[0], first)
    join([first], [clocked], _blocks(view))
    share = product / _report("  the kernel alone", clocked.seconds, view)
    if len(devices) > 1:
        join(devices, fused, _blocks(view, _SAMPLED_BLOCKS))  # To compile.
        name = f"join, fused kernel, {len(devices)} devices"
        _report(name, join(devices, fused, _blocks(view)), view)
    some, plain = _blocks(view, _SAMPLED_BLOCKS), sound_plain(first, room, SelfTest(cpu))
    name = f"join, torch path, from {len(some)} of {len(_blocks(view))} blocks"
    peer = _report(name, join([first], [plain], some), view)
    if rate := _faiss_rate(store, first):
        peer = min(peer, _report("faiss flat, at its best rate", _pairs(view) / rate, view))
    click.echo("The graphs are equal.")
    _verdict("The kernel's share of the product's rate", share, _SHARE, met=share >= _SHARE)
    gain = peer / ours
    _verdict("The fused join's speed over the best peer's", gain, _GAIN, met=gain >= _GAIN)


def _long(cpu: CpuExact, devices: list[Device], fused: list[DeviceFilter], room: Room) -> None:
    """On all devices. The last block loads the rows, which a whole join does as it goes."""
    view, joiner = cpu.memory, _Joiner.on(cpu, devices, fused, room)
    every, some = _blocks(view), _blocks(view, 4 * _SAMPLED_BLOCKS)
    loading = seconds(lambda: joiner.timed(every[-1:]))
    click.echo(f"Loading the rows and searching the last block took {loading:,.2f} s.")
    name = f"that and the join, from {len(some)} of {len(every)} blocks"
    minutes = _report(name, loading + joiner.timed(some)[0], view) / 60
    _verdict("The estimated minutes", minutes, _MINUTES, met=minutes <= _MINUTES)


@click.command(help=__doc__)
@click.option(
    "--rows", type=click.IntRange(100), help="[default: 4,000,000, or 39,000,000 if long]"
)
@click.option("--long", is_flag=True, help="Estimate a long join from a part of it, with no peers.")
def main(rows: int | None, long: bool) -> None:
    rows, threads = rows or (39_000_000 if long else 4_000_000), usable_threads()
    with reporting(), tempfile.TemporaryDirectory() as folder, thread_pool(threads) as pool:
        try:
            devices = working_devices(device_names())
        except CardFault as fault:
            raise click.ClickException(f"The GPU cannot be used: {fault}.") from None
        cards = ", ".join(map(str, devices)) if devices[0].is_gpu else "No GPU, a dry run"
        click.echo(f"{cards}; {machine('torch', 'triton')}")
        store, stored = Path(folder, "store"), max(100, rows // 16) if long else rows
        view = stream_rows(datasets.synthetic(store, stored)).learned
        if long:
            click.echo(f"The stream repeats {len(view):,} rows, rotating their columns each time.")
            view = _Rotated(view, rows)
        cpu = CpuExact(view, cosine=True, place=Budget(pool, threads))
        room, self_test = Room.fitting(devices, datasets.DIM), SelfTest(cpu)
        fused = [fastest_fused(device, datasets.DIM, room, self_test) for device in devices]
        click.echo(f"{len(view):,} synthetic rows of {datasets.DIM}, k = {K}. Chosen: {fused[0]}")
        if long:
            _long(cpu, devices, fused, room)
        else:
            _beside_peers(cpu, devices, fused, room, store)


if __name__ == "__main__":
    main()
