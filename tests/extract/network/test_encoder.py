"""The fast forms of the network, and the projector, against plain torch."""

import logging

import numpy as np
import pytest
import timm
import torch
from torch import nn

from extract.images import Preprocessing
from extract.network import encoder as encoder_module
from extract.network.devices import CpuRunner, fast_precision, memory_reported
from extract.network.encoder import Encoder
from stream import InputError
from tests.extract.pictures import cosines, picture

PREPROCESSING = Preprocessing((32, 32), None, "bilinear", (0.5, 0.4, 0.3), (0.2, 0.3, 0.4))
IMAGES = [torch.from_numpy(np.array(picture(n, (32, 32)))) for n in range(7)]
ON_X86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")


def settled(network):
    network(torch.randn(32, 3, 32, 32))
    return network.eval().requires_grad_(False)


def small(name="test_resnet", **options):
    torch.manual_seed(0)
    return settled(timm.create_model(name, num_classes=0, **options))


def plain(network):
    mean, std = torch.tensor([PREPROCESSING.mean, PREPROCESSING.std])
    return network(((torch.stack(IMAGES) / 255 - mean) / std).permute(0, 3, 1, 2).contiguous())


def encoder(network, precision="float32", batch=4):
    return Encoder(network, PREPROCESSING, "cpu", precision, batch, IMAGES[:4])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("test_resnet", {"zero_init_last": False}),
        ("test_efficientnet", {}),
        ("test_byobnet", {"zero_init_last": False}),
        ("test_convnext", {}),
        ("test_vit", {"img_size": 32}),
    ],
)
def test_the_chosen_form_gives_the_plain_features(name, options):
    network = small(name, **options)
    wanted = plain(network)
    fast = encoder(network)
    torch.testing.assert_close(fast(IMAGES), wanted, rtol=1e-3, atol=1e-4)
    assert fast.fused == ON_X86 or name != "test_resnet"


class Aliased(nn.Module):
    """The residual is a view of a tensor that is read later, which its graph does not show."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)

    def forward(self, x):
        x = self.first(x)
        return ((self.second(x) + x[:]) * x).mean((2, 3))


class Branching(Aliased):
    def forward(self, x):
        return self.first(x if x.sum() > -1e9 else -x).mean((2, 3))


@pytest.mark.parametrize("kind", [Aliased, Branching])
def test_a_network_that_cannot_be_fused_runs_unfused(kind):
    torch.manual_seed(0)
    network = settled(kind())
    fast = encoder(network)
    assert not fast.fused
    torch.testing.assert_close(fast(IMAGES), plain(network), rtol=1e-3, atol=1e-4)


class Pooling(nn.Module):
    """Adding and taking away an offset loses more of a narrow type the larger the offset is."""

    def __init__(self, offset=0.0, gain=1.0):
        super().__init__()
        self.offset, self.gain = offset, gain

    def forward(self, x):
        return ((x * self.gain + self.offset) - self.offset).float().mean((2, 3))


@pytest.mark.parametrize(("offset", "chosen"), [(0.0, "bfloat16"), (400.0, "float32")])
def test_auto_keeps_a_narrow_type_only_if_it_agrees(monkeypatch, caplog, offset, chosen):
    monkeypatch.setattr(encoder_module, "fast_precision", lambda device: "bfloat16")
    with caplog.at_level(logging.INFO, "replay_stream"):
        fast = encoder(Pooling(offset), "auto")
    assert fast.precision == chosen
    assert ("--precision bfloat16 accepts the loss" in caplog.text) == (chosen == "float32")
    assert cosines(fast(IMAGES), plain(Pooling())).min() >= 0.999


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_a_narrow_type_on_request(precision):
    network = small(zero_init_last=False)
    fast = encoder(network, precision)
    assert fast.precision == precision
    if ON_X86 and precision == fast_precision("cpu"):
        assert fast.fused
    assert not torch.equal(fast(IMAGES), encoder(network)(IMAGES))
    assert cosines(fast(IMAGES), plain(network)).min() > 0.995


def test_a_batch_that_overflows_float16_is_done_again_in_float32(monkeypatch):
    monkeypatch.setattr(encoder_module, "fast_precision", lambda device: "float16")
    grey, white = (torch.full((32, 32, 3), level, dtype=torch.uint8) for level in (128, 255))
    fast = Encoder(Pooling(gain=40_000), PREPROCESSING, "cpu", "auto", 4, [grey])
    assert fast.precision == "float16"
    torch.testing.assert_close(fast([white]), torch.tensor([[1e5, 8e4, 7e4]]))


@pytest.mark.parametrize("room", [0, 2])
def test_batches_shrink_after_running_out_of_memory(monkeypatch, room):
    network, run = small(), CpuRunner.run

    def cramped(self, forward, images):
        if len(images) > room:
            raise torch.OutOfMemoryError
        return run(self, forward, images)

    monkeypatch.setattr(CpuRunner, "run", cramped)
    fast = encoder(network, batch=8)
    if room:
        torch.testing.assert_close(fast(IMAGES), plain(network), rtol=1e-3, atol=1e-4)
        assert fast.batch <= room
    else:
        with pytest.raises(InputError, match="GPU is out of memory"), memory_reported():
            fast(IMAGES)
