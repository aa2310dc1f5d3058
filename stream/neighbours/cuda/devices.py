"""A torch device, its stream for loading, and how its memory is divided."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from stream.neighbours.cuda.codes import width_of
from stream.neighbours.cuda.probe import CardFault

_STAND_IN_BYTES = 2**30  # For the CPU device.


class Device:
    """A card, or the CPU standing in for one.

    Tiles are made on one stream and searched on another. Each block below waits for its own stream
    before it ends, so a tensor is never read or freed while the other is still at it.
    """

    def __init__(self, name: str) -> None:
        self.where = torch.device(name)
        self.is_gpu = self.where.type == "cuda"
        self._loads = torch.cuda.Stream(self.where) if self.is_gpu else None

    def __str__(self) -> str:
        return f"{self.where} ({torch.cuda.get_device_name(self.where)})" if self.is_gpu else "cpu"

    @property
    def capability(self) -> tuple[int, int]:
        """The CPU stands in for the class of card that has the most shapes of the kernel."""
        return torch.cuda.get_device_capability(self.where) if self.is_gpu else (9, 0)

    @property
    def processors(self) -> int:
        if not self.is_gpu:
            return 1
        return int(torch.cuda.get_device_properties(self.where).multi_processor_count)

    def free_bytes(self) -> int:
        if not self.is_gpu:
            return _STAND_IN_BYTES
        unused = torch.cuda.memory_reserved(self.where) - torch.cuda.memory_allocated(self.where)
        return torch.cuda.mem_get_info(self.where)[0] + unused

    @contextmanager
    def _on(self, stream: torch.cuda.Stream | None, wait: bool) -> Iterator[None]:
        if stream is None:
            yield
            return
        with torch.cuda.device(self.where), torch.cuda.stream(stream):
            try:
                yield
            finally:
                if wait:
                    stream.synchronize()

    @contextmanager
    def loading(self, wait: bool = True) -> Iterator[None]:
        with self._on(self._loads, wait):
            yield

    @contextmanager
    def searching(self) -> Iterator[None]:
        with self._on(torch.cuda.default_stream(self.where) if self.is_gpu else None, True):
            yield


def cause_of(error: Exception) -> str:
    """An error in a line. torch states the cause first, and Triton last, after the source."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return (lines[0] if isinstance(error, RuntimeError) else lines[-1])[:300]


def working_devices(names: list[str]) -> list[Device]:
    """The devices that torch calls `names`, once each has run one of torch's kernels."""
    devices = []
    for name in names:
        try:
            devices.append(Device(name))
            torch.ones(2, device=name).sum().item()
        except (RuntimeError, AssertionError) as error:  # The latter from a torch without CUDA.
            cause, remedy = cause_of(error), "Check nvidia-smi and CUDA_VISIBLE_DEVICES"
            if "no kernel image" in cause:
                built = ", ".join(torch.cuda.get_arch_list())
                remedy = f"This torch has code for {built} only. Install a build for the card"
            raise CardFault(f"torch cannot use {name} ({cause}). {remedy}") from None
    return devices


@contextmanager
def faults_reported() -> Iterator[None]:
    """Turns what torch and Triton raise when a card fails into a `CardFault`."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise CardFault(
            "the GPU ran out of memory, perhaps as another job took some. Free it"
        ) from None
    except RuntimeError as error:
        raise CardFault(f"the GPU failed ({cause_of(error)}). Check nvidia-smi") from error


@dataclass(frozen=True)
class Room:
    """How work is cut up. No choice here changes a result."""

    tile_rows: int  # A tile holds at most 2^28 codes, so the kernel's offsets fit in int32.
    piece_rows: int  # Read by one thread, and copied at once.
    kept_bytes: int  # Of tiles that stay on a device between calls.
    slab_values: int  # In a temporary array.

    @classmethod
    def fitting(cls, devices: Sequence[Device], dim: int) -> "Room":
        """A value takes 6 bytes with its code, and up to four tiles are under way at a time."""
        free = min(device.free_bytes() for device in devices)
        tile_rows = max(1, min(2**28, free // 160) // width_of(dim))
        tile_rows = 1 << tile_rows.bit_length() - 1
        return cls(tile_rows, max(1, 2**21 // dim), free * 7 // 10, min(2**26, free // 512))
