"""Pixels to a backbone's features, in the fastest form of the network that keeps the answer."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from extract.images import Preprocessing
from extract.network.devices import CpuRunner, CudaRunner, agreement, fast_precision, full_float32
from extract.network.fusion import fold_batch_norm, fuse_for_cpu
from stream.errors import InputError
from stream.runtime.progress import log

SAMPLE_IMAGES = 16
# Every row should reach a cosine of 0.999 with float32, so a sample must do twice as well.
_AGREEMENT, _AGREEMENT_IF_ASKED = 0.9995, 0.98
_CPU_BATCH, _GPU_BATCH = 4, 128


@dataclass(frozen=True)
class _Form:
    network: nn.Module
    precision: str
    fused: bool


def _forms(plain: nn.Module, device: str, precision: str) -> Iterator[_Form]:
    """The forms of the network that may work on this device, fastest first."""

    def placed(network: nn.Module) -> nn.Module:
        network = network.to(device, getattr(torch, precision))
        for parameter in network.parameters():
            if parameter.ndim == 4:
                parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
        return network

    folded = None
    with suppress(Exception):  # Not every network can be traced.
        folded = fold_batch_norm(plain)
        placed(folded)
    if folded and device == "cpu" and torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        yield _Form(fuse_for_cpu(copy.deepcopy(folded)), precision, fused=True)
    if folded:
        yield _Form(folded, precision, fused=False)
    yield _Form(placed(copy.deepcopy(plain)), precision, fused=False)


def usual_batch(device: str) -> int:
    return _CPU_BATCH if device == "cpu" else _GPU_BATCH


class Encoder:
    """A backbone on its device. Several threads may call it at once."""

    def __init__(
        self,
        plain: nn.Module,
        preprocessing: Preprocessing,
        device: str,
        precision: str,
        batch: int,
        sample: Sequence[Tensor],
    ) -> None:
        """Each form of the network is checked against `plain`, on the images `sample`."""
        self.batch = batch
        mean, std = torch.tensor([preprocessing.mean, preprocessing.std])
        colour = torch.stack([1 / (255 * std), -mean / std])
        self._colours = {"cpu": colour, torch.device(device).type: colour.to(device)}
        self._on_cpu = self._plain = _Form(plain, "float32", fused=False)
        with ExitStack() as held:
            if device != "cpu":
                held.enter_context(full_float32())
                self._plain = _Form(copy.deepcopy(plain).to(device), "float32", fused=False)
            self._form = self._fastest(device, precision, torch.stack(list(sample)).to(device))
            self._runner = CpuRunner() if device == "cpu" else CudaRunner(device)
            held.callback(self._runner.close)
            self._held = held.pop_all()
        self.precision, self.fused = self._form.precision, self._form.fused
        self._may_widen = precision == "auto" and self.precision != "float32"

    def _forward(self, form: _Form, pixels: Tensor) -> Tensor:
        """(n, height, width, 3) uint8, which is already channels-last -> (n, dim) float32."""
        with torch.inference_mode():
            scale, shift = self._colours[pixels.device.type]
            values = torch.addcmul(shift, pixels.float(), scale).permute(0, 3, 1, 2)
            if form in (self._plain, self._on_cpu):  # A network's code may need the usual layout.
                values = values.contiguous()
            features: Tensor = form.network(values.to(getattr(torch, form.precision)))
            return features.float()

    def on_cpu(self, images: Sequence[Tensor]) -> Tensor:
        """What the unchanged network gives on the CPU in float32, to check a GPU against."""
        return self._forward(self._on_cpu, torch.stack(list(images)))

    def _fastest(self, device: str, asked: str, sample: Tensor) -> _Form:
        first = fast_precision(device) if asked == "auto" else asked
        batches = sample.split(min(self.batch, _CPU_BATCH))[: 1 if first == "float32" else None]
        wanted = torch.cat([self._forward(self._plain, batch) for batch in batches])
        least = _AGREEMENT if asked in ("auto", "float32") else _AGREEMENT_IF_ASKED
        for precision in dict.fromkeys([first, "float32" if asked == "auto" else first]):
            for form in _forms(self._plain.network, device, precision):
                # A form may not work with this network, or on this build of torch.
                with suppress(RuntimeError, AttributeError, TypeError):
                    found = torch.cat([self._forward(form, batch) for batch in batches])
                    if agreement(found, wanted) >= least:
                        return form
            if asked == "auto" and precision != "float32":
                log.info(
                    "In %s, sample images fall below a cosine of %s with float32, so float32 is "
                    "used. --precision %s accepts the loss.",
                    *(precision, _AGREEMENT, precision),
                )
        if first == "float32" or asked == "auto":
            return self._plain
        raise InputError(f"This backbone does not work in {asked} here. Pass --precision auto.")

    def _run(self, form: _Form, images: Sequence[Tensor]) -> Tensor:
        done: list[Tensor] = []
        while images:
            batch = images[: self.batch]
            try:
                done.append(self._runner.run(lambda pixels: self._forward(form, pixels), batch))
                images = images[len(batch) :]
            except torch.OutOfMemoryError:
                if len(batch) == 1:
                    raise
                self.batch = min(self.batch, len(batch) // 2)
                log.warning("The GPU ran out of memory. Going on with batches of %d.", self.batch)
        return torch.cat(done)

    def __call__(self, images: Sequence[Tensor]) -> Tensor:
        """Images of (height, width, 3) uint8 -> (n, dim) float32 on the CPU."""
        features = self._run(self._form, images)
        if self._may_widen and not features.isfinite().all():  # float16 overflows at 65,504.
            return self._run(self._plain, images)
        return features

    def close(self) -> None:
        self._held.close()
