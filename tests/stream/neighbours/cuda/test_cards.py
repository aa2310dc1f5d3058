"""What only a card can show: every compiled shape, and long joins as the engine sets them up."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

from stream.neighbours.cuda import engine, probe
from stream.neighbours.cuda.devices import Device, Room
from stream.neighbours.cuda.selection import KERNEL_VARIABLE
from stream.neighbours.settings import Search
from tests.gpu import ON_A_GPU
from tests.stream.neighbours.cuda import cases
from tests.streams import features

pytestmark = ON_A_GPU
ROWS = 98_304


@pytest.mark.parametrize(("dim", "k"), [(256, 16), (2048, 40)])
def test_every_shape_that_fits_the_card(dim, k):
    from triton import OutOfResources

    from stream.neighbours.cuda.fused import SHAPES, shapes_for

    fitting = 0
    for shape in shapes_for(Device("cuda:0").capability, dim):
        with suppress(OutOfResources):
            cases.filter_case("triton", "cuda:0", dim, k, SHAPES.index(shape), count=300)
            fitting += 1
    assert fitting


@pytest.mark.parametrize("kernel", ["triton", "torch"])
@pytest.mark.parametrize(
    ("kind", "metric", "k", "devices", "streamed"),
    [
        ("clusters", "cosine", 16, "", False),
        ("isotropic", "euclidean", 16, "", True),
        ("cone", "cosine", 512, "cuda:0,cuda:0", True),
    ],
)
def test_a_long_join_is_the_cpus(kernel, kind, metric, k, devices, streamed, monkeypatch):
    """Copies here take long enough for a missing wait between streams to show."""

    def cramped(*arguments):
        return replace(fitting(*arguments), tile_rows=ROWS // 6, kept_bytes=ROWS * 400)

    fitting = Room.fitting
    if streamed:
        monkeypatch.setattr(Room, "fitting", cramped)
    monkeypatch.setenv(KERNEL_VARIABLE, kernel)
    monkeypatch.setenv(engine.DEVICES_VARIABLE, devices)
    x = features(kind, np.random.default_rng(0), ROWS, 256)
    with cases.on_the_cpu(x, metric, 4) as cpu:
        exact = engine.CudaEngine().exact(cpu, k, Search(engine="cuda"))
        rows, block = cpu.memory.read(0, ROWS), ROWS // 3 + 1
        found = cases.in_blocks(lambda x, h, told: exact(x, h, k, told), rows, range(ROWS), block)
    assert exact.kernel_name == kernel
    cases.assert_is_the_cpus(found, x, range(ROWS), k, metric)


def test_the_probe_sees_the_cards_as_torch_does(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for card in probe.driver().cards:
        device = Device(f"cuda:{card.number}")
        assert (card.capability, card.processors) == (device.capability, device.processors)
        assert card.name in str(device)
    assert engine.CudaEngine().fault() == ""
