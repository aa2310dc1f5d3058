"""Which filter each device runs: the fastest of those that give the CPU's graph in a self-test.

Cards differ in tensor cores, registers and shared memory, so the kernel's shapes and the torch path
are timed on the card itself.
"""

import math
import os
import time
from dataclasses import replace
from statistics import NormalDist

import numpy as np
import torch

from stream.errors import one_of
from stream.neighbours.cuda.codes import Asked, DeviceFilter, width_of
from stream.neighbours.cuda.devices import Device, Room, cause_of, faults_reported, working_devices
from stream.neighbours.cuda.plain import Plain
from stream.neighbours.cuda.probe import CardFault
from stream.neighbours.cuda.search import GpuSearch
from stream.neighbours.exact.join import CpuExact
from stream.neighbours.interface import HeldRows
from stream.rows import read_only
from stream.runtime.progress import log

KERNEL_VARIABLE = "REPLAY_STREAM_GPU_KERNEL"
_TEST_ROWS, _TEST_COPIES, _TEST_K = 300, 60, 5
_TIMED_ROWS, _TIMED_K = 2**17, 16
_PASSING_SHARE = _TIMED_K / 2**22  # Of the rows, once a query has met a few million.


class SelfTest:
    """A small synthetic join, and its graph by the CPU. The last query has many near copies."""

    def __init__(self, cpu: CpuExact) -> None:
        rng = np.random.default_rng(0)
        rows = rng.standard_normal((_TEST_ROWS, cpu.dim), np.float32)
        self._queries = read_only(rng.standard_normal((20, cpu.dim), np.float32))
        rows[-_TEST_COPIES:] = self._queries[-1] + 1e-5 * rows[-_TEST_COPIES:]
        self._cpu = replace(cpu, memory=HeldRows(read_only(rows)))
        self._horizons = np.linspace(0, _TEST_ROWS, len(self._queries)).astype(np.int64)
        self._graph = self._cpu(self._queries, self._horizons, _TEST_K)

    def check(self, device: Device, kernel: DeviceFilter, room: Room) -> None:
        cpu = self._cpu
        search = GpuSearch(
            cpu.memory, _TEST_K, cpu.cosine, [device], [kernel], room, cpu.place.pool, 1
        )
        found = search(self._queries, self._horizons, lambda pairs: None)
        if not all(map(np.array_equal, found, self._graph)):
            raise ArithmeticError("its graph differs from the CPU's")


def timed_work(device: Device, dim: int, room: Room) -> tuple[Asked, torch.Tensor, torch.Tensor]:
    """Queries, codes and lows of noise, where as few rows pass the ceilings as in a long join."""
    noise, where = torch.Generator(device.where).manual_seed(0), device.where
    queries, codes = (
        torch.randn((count, width_of(dim)), generator=noise, dtype=torch.float16, device=where)
        for count in (256 * device.processors, min(room.tile_rows, _TIMED_ROWS))
    )
    # A query's scores are normal, with its length as their deviation.
    lengths = torch.linalg.vector_norm(queries, dim=1, dtype=torch.float32)
    ceilings = NormalDist().inv_cdf(_PASSING_SHARE) * lengths
    horizons = torch.full_like(ceilings, len(codes), dtype=torch.int32)
    return Asked(queries, horizons, ceilings), codes, lengths.new_zeros(len(codes))


def _seconds(device: Device, kernel: DeviceFilter, dim: int, room: Room) -> float:
    """The least of a few timings, as the first may compile or wake the card."""
    if not device.is_gpu:
        return 0
    with device.searching():
        work = timed_work(device, dim, room)
    least = math.inf
    for _ in range(3):
        started = time.perf_counter()
        with device.searching():
            kernel(*work, _TIMED_K)
        least = min(least, time.perf_counter() - started)
    return least


def fastest_fused(device: Device, dim: int, room: Room, self_test: SelfTest) -> DeviceFilter:
    """The Triton kernel in its best shape. If none passes, this raises what the last one did."""
    from stream.neighbours.cuda.fused import Fused, shapes_for

    shapes = shapes_for(device.capability, width_of(dim))
    seconds, faults = {}, []
    for shape in shapes if device.is_gpu else shapes[:1]:
        try:  # In one part, as most searches run.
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
    """The torch path, with float16 products if those pass the self-test."""
    for widening in (True, False):
        kernel = Plain(room.slab_values, widening=widening)
        try:
            self_test.check(device, kernel, room)
            return kernel
        except (CardFault, ArithmeticError) as error:
            cause = cause_of(error)
    raise CardFault(f"the torch path fails on {device} ({cause}). Run scripts/gpu on the card")


def _chosen(device: Device, dim: int, room: Room, self_test: SelfTest) -> DeviceFilter:
    asked = os.environ.get(KERNEL_VARIABLE)
    usual = "triton" if device.is_gpu or os.environ.get("TRITON_INTERPRET") == "1" else "torch"
    if one_of(KERNEL_VARIABLE, asked or usual, ("triton", "torch")) == "torch":
        return sound_plain(device, room, self_test)
    try:
        fused = fastest_fused(device, dim, room, self_test)
    except Exception as error:  # An old card, no C compiler for Triton's launcher, and others.
        fault = f"the Triton kernel fails on {device} ({cause_of(error)})"
        if asked:
            raise CardFault(f"{fault}. Unset {KERNEL_VARIABLE}") from None
        log.warning("The torch path runs, since %s.", fault)
        return sound_plain(device, room, self_test)
    if asked:
        return fused
    kernels = fused, sound_plain(device, room, self_test)
    return min(kernels, key=lambda kernel: _seconds(device, kernel, dim, room))


def gpu_search(cpu: CpuExact, k: int, names: list[str]) -> GpuSearch:
    """A search of the rows that `cpu` searches, on the devices that torch calls `names`."""
    devices, self_test, budget = working_devices(names), SelfTest(cpu), cpu.place
    with faults_reported():
        room = Room.fitting(devices, cpu.dim)
        kernels = [_chosen(device, cpu.dim, room, self_test) for device in devices]
    return GpuSearch(cpu.memory, k, cpu.cosine, devices, kernels, room, budget.pool, budget.threads)
