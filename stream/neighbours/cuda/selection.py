"""Which filter each device runs: the fastest that gives the CPU's graph on a self-test.

Cards differ in registers and shared memory, so the kernel's shapes are timed on the card itself.
"""

import os
import time
from concurrent.futures import Executor
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from stream.errors import InputError, one_of
from stream.kernels.canonical import NO_NEIGHBOUR, ranked
from stream.neighbours.cuda.codes import Asked, DeviceFilter, width_of
from stream.neighbours.cuda.devices import Device, Room
from stream.neighbours.cuda.distances import canonical_distances
from stream.neighbours.cuda.plain import Plain
from stream.neighbours.cuda.search import GpuSearch
from stream.rows import View, read_only
from stream.runtime.progress import log

KERNEL_VARIABLE = "REPLAY_STREAM_GPU_KERNEL"
_TEST_ROWS, _TEST_K = 300, 5


@dataclass(frozen=True)
class _Held:
    rows: NDArray[np.float32]

    def __len__(self) -> int:
        return len(self.rows)

    def read(self, start: int, stop: int) -> NDArray[np.float32]:
        return self.rows[start:stop]


class SelfTest:
    """A small synthetic join, and its graph by the canonical routine alone."""

    def __init__(self, dim: int, cosine: bool, pool: Executor) -> None:
        self._cosine, self._pool = cosine, pool
        rng = np.random.default_rng(0)
        self._rows = read_only(rng.standard_normal((_TEST_ROWS, dim), np.float32))
        self._queries = rng.standard_normal((20, dim), np.float32)
        self._horizons = np.linspace(0, _TEST_ROWS, len(self._queries)).astype(np.int64)
        keys = np.full((len(self._queries), _TEST_ROWS), NO_NEIGHBOUR)
        for query, stop, out in zip(self._queries, self._horizons, keys, strict=True):
            pairs = np.tile(query, (stop, 1)), self._rows[:stop].copy()
            bits = canonical_distances(*pairs, cosine).view(np.uint32).astype(np.uint64)
            out[:stop] = bits << np.uint64(32) | np.arange(stop, dtype=np.uint64)
        self._graph = [column[:, :_TEST_K] for column in ranked(keys)]

    def check(self, device: Device, kernel: DeviceFilter, room: Room) -> None:
        held = _Held(self._rows)
        search = GpuSearch(held, _TEST_K, self._cosine, [device], [kernel], room, self._pool, 1)
        found = search(self._queries, self._horizons, lambda pairs: None)
        if not all(map(np.array_equal, found, self._graph)):
            raise ArithmeticError("its graph differs from the CPU's")


def _seconds(device: Device, kernel: DeviceFilter, dim: int, room: Room) -> float:
    """For a tile of noise, in which about as many rows pass the threshold as in a long join."""
    if not device.is_gpu:
        return 0
    with device.searching():
        noise = torch.Generator(device.where).manual_seed(0)
        shape = min(room.tile_rows, 2**20), width_of(dim)
        codes = torch.randn(shape, generator=noise, dtype=torch.float16, device=device.where)
        queries = codes[: 256 * device.processors].flip(1)
        lows = torch.zeros(len(codes), dtype=torch.float32, device=device.where)
        horizons = torch.full_like(lows[: len(queries)], len(codes), dtype=torch.int32)
        asked = Asked(queries, horizons, torch.full_like(lows[: len(queries)], torch.inf))
    started = time.perf_counter()
    with device.searching():
        kernel(asked, codes, lows, 16)
    return time.perf_counter() - started


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()[-300:]}"


def fastest_fused(device: Device, dim: int, room: Room, self_test: SelfTest) -> DeviceFilter:
    from stream.neighbours.cuda.fused import SHAPES, Fused

    seconds, faults = {}, []
    for shape in SHAPES if device.is_gpu else SHAPES[:1]:
        try:  # In one part, as most searches run. This also compiles what is timed.
            self_test.check(device, Fused(shape, 1), room)
            seconds[shape] = _seconds(device, Fused(shape, 1), dim, room)
        except Exception as error:  # Mostly a shape too large for the card.
            faults.append(error)
    if not seconds:
        raise faults[-1]
    kernel = Fused(min(seconds, key=seconds.__getitem__), max(device.processors, 2))
    self_test.check(device, kernel, room)
    return kernel


def sound_plain(device: Device, room: Room, self_test: SelfTest) -> DeviceFilter:
    for kernel in (plain := Plain(room.slab_values)), replace(plain, widening=False):
        try:
            self_test.check(device, kernel, room)
            return kernel
        except (RuntimeError, ArithmeticError) as error:
            fault = _cause(error)
    raise InputError(f"The search fails on {device.where} ({fault}). Pass --engine cpu.")


def _chosen(device: Device, dim: int, room: Room, self_test: SelfTest) -> DeviceFilter:
    asked = os.environ.get(KERNEL_VARIABLE)
    usual = "triton" if device.is_gpu or os.environ.get("TRITON_INTERPRET") == "1" else "torch"
    if one_of(KERNEL_VARIABLE, asked or usual, ("triton", "torch")) == "triton":
        try:
            return fastest_fused(device, dim, room, self_test)
        except Exception as error:  # An old card, no C compiler for Triton's launcher, and others.
            fault = f"The Triton kernel fails on {device.where} ({_cause(error)})."
        if asked:
            raise InputError(f"{fault} Unset {KERNEL_VARIABLE}.")
        log.warning("%s The slower torch path runs instead.", fault)
    return sound_plain(device, room, self_test)


def devices_named(names: str) -> list[Device]:
    """torch's names, with commas between; or none, for all GPUs."""
    try:
        if names:
            return [Device(name) for name in names.split(",")]
        torch.cuda.init()
        return [Device(f"cuda:{n}") for n in range(torch.cuda.device_count())]
    except (RuntimeError, AssertionError) as error:  # The latter from a torch without CUDA.
        raise InputError(
            f"torch cannot use the GPU ({_cause(error)}). Pass --engine cpu."
        ) from None


def gpu_search(
    memory: View, k: int, cosine: bool, pool: Executor, threads: int, names: str
) -> GpuSearch:
    devices, dim = devices_named(names), memory.read(0, 1).shape[1]
    room, self_test = Room.fitting(devices, dim), SelfTest(dim, cosine, pool)
    kernels = [_chosen(device, dim, room, self_test) for device in devices]
    return GpuSearch(memory, k, cosine, devices, kernels, room, pool, threads)
