"""A machine's devices and precisions, a batch's way there and back, and the check of a GPU."""

import re
import socket
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from stream.errors import InputError

Forward = Callable[[Tensor], Tensor]
# The least agreement with float32 on the CPU that rounding explains, by --precision. "auto" is a
# narrow type that was chosen because it agreed on a sample.
LEAST_AGREEMENT = {"float32": 0.9999, "auto": 0.99, "float16": 0.95, "bfloat16": 0.95}
_MOST_LEVELS = 12  # Mean difference, of 255, between two decoders' pixels for one JPEG.


def devices_named(name: str) -> list[str]:
    """The devices that --device names. Each gets a worker."""
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]*))?", name):
        raise InputError(f"Unknown device '{name}'. The choices are: auto, cpu, cuda, cuda:N.")
    gpus = [] if name == "cpu" else [f"cuda:{n}" for n in range(torch.cuda.device_count())]
    if name in ("auto", "cpu"):
        return gpus if gpus and torch.cuda.is_available() else ["cpu"]
    if chosen := [gpu for gpu in gpus if name in ("cuda", gpu)]:
        return chosen
    raise InputError(
        f"--device {name} was asked for, but torch finds {len(gpus)} CUDA devices. Check the "
        "driver and CUDA_VISIBLE_DEVICES, or pass --device cpu."
    )


def fast_precision(device: str) -> str:
    """The narrowest type that the device multiplies natively."""
    if device != "cpu":
        return "float16"
    cpu = Path("/proc/cpuinfo")
    flags = set(cpu.read_text().split()) if cpu.exists() else set()
    native = flags & {"avx512_bf16", "amx_bf16", "bf16"} and torch.backends.mkldnn.is_available()
    return "bfloat16" if native and torch.ops.mkldnn._is_mkldnn_bf16_supported() else "float32"


def card_name(device: str) -> str | None:
    """Names a GPU so that no other shares the name, on any machine. None for the CPU."""
    if device == "cpu":
        return None
    return f"{socket.gethostname()} GPU-{torch.cuda.get_device_properties(device).uuid}"


@contextmanager
def full_float32() -> Iterator[None]:
    """Keeps CUDA from doing float32 products in TF32, as cuDNN otherwise does."""
    cudnn, products = torch.backends.cudnn, torch.backends.cuda.matmul
    before = cudnn.allow_tf32, products.allow_tf32
    cudnn.allow_tf32 = products.allow_tf32 = False
    try:
        yield
    finally:
        cudnn.allow_tf32, products.allow_tf32 = before


@contextmanager
def memory_reported() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise InputError("The GPU is out of memory. Free it, or pass --device cpu.") from None


class CpuRunner:
    """Each caller runs its own batch, which scales better than all cores on one batch."""

    def run(self, forward: Forward, images: Sequence[Tensor]) -> Tensor:
        return forward(torch.stack(list(images)))

    def close(self) -> None:
        """Nothing is held."""


class CudaRunner:
    """Callers copy pinned batches on a side stream, while one thread keeps the GPU's queue full.

    That thread never waits for a result, and cuDNN tunes its kernels for it alone.
    """

    def __init__(self, device: str) -> None:
        self._device = device
        self._copies = torch.cuda.Stream(device)
        self._launcher = ThreadPoolExecutor(1, "gpu", torch.cuda.set_device, (device,))
        self._tuning, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True

    def _launch(
        self, forward: Forward, pixels: Tensor, copied: torch.cuda.Event
    ) -> tuple[Tensor, torch.cuda.Event]:
        stream = torch.cuda.current_stream()
        stream.wait_event(copied)
        pixels.record_stream(stream)
        features = forward(pixels)
        result = torch.empty(features.shape, pin_memory=True).copy_(features, non_blocking=True)
        done = torch.cuda.Event(blocking=True)  # The caller sleeps, and leaves its core to others.
        done.record(stream)
        return result, done

    def run(self, forward: Forward, images: Sequence[Tensor]) -> Tensor:
        with torch.cuda.device(self._device):
            pinned = torch.empty(
                (len(images), *images[0].shape), dtype=torch.uint8, pin_memory=True
            )
            torch.stack(list(images), out=pinned)
            with torch.cuda.stream(self._copies):
                pixels = pinned.to(self._device, non_blocking=True)
                copied = self._copies.record_event()
            result, done = self._launcher.submit(self._launch, forward, pixels, copied).result()
            done.synchronize()
        return result.clone()

    def close(self) -> None:
        self._launcher.shutdown()
        torch.backends.cudnn.benchmark = self._tuning


class Mismatch(InputError):
    """A device's result is not the CPU's."""


def agreement(found: Tensor, wanted: Tensor) -> float:
    """(n, dim) twice -> the worst row's cosine if its length is kept, and otherwise less."""
    errors = (found - wanted).square().sum(1) / wanted.square().sum(1).clamp_min(1e-30)
    return 1 - float(errors.max()) / 2


def check_features(found: Tensor, wanted: Tensor, precision: str, what: str) -> None:
    """Raise unless a device's rows, made in `precision`, are the CPU's float32 rows `wanted`."""
    reached, least = agreement(found.float().cpu(), wanted), LEAST_AGREEMENT[precision]
    if wanted.isfinite().all() and not reached >= least:  # A NaN of the device's fails too.
        raise Mismatch(
            f"The GPU's features of {what} are not the CPU's: they agree to {reached:.4f}, and "
            f"--precision {precision} should reach {least}."
        )


def check_pixels(found: Tensor, wanted: Tensor, what: str) -> None:
    """Raise unless a device's decoder gave about the pixels that Pillow gives. Both are uint8."""
    levels = float(torch.sub(found.float(), wanted).abs().mean())
    if levels > _MOST_LEVELS:
        raise Mismatch(
            f"The GPU's pixels of {what} are not the CPU's: they differ by {levels:.0f} levels of "
            f"255 on average, and should by under {_MOST_LEVELS}."
        )
