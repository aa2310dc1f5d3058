"""What only a card can show: every compiled shape, and long joins as the engine sets them up."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from stream.neighbours.cuda import engine
from stream.neighbours.cuda.devices import Room
from stream.neighbours.cuda.selection import KERNEL_VARIABLE
from tests.gpu import ON_A_GPU
from tests.stream.neighbours.cuda import cases
from tests.streams import features

pytestmark = ON_A_GPU
ROWS = 98_304


@pytest.mark.parametrize("shape", range(5))
@pytest.mark.parametrize(("dim", "k"), [(256, 16), (2048, 40)])
def test_every_shape_that_fits_the_card(shape, dim, k):
    from triton import OutOfResources

    try:
        cases.filter_case("triton", "cuda:0", dim, k, shape)
    except OutOfResources as error:
        pytest.skip(f"too large for this card: {error}")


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
    with ThreadPoolExecutor(4) as pool:
        search = engine.exact_search(cases.view_of(x), k, metric == "cosine", pool, 4)
        found = cases.in_blocks(search, x, range(ROWS), ROWS // 3 + 1)
    assert search.kernel_name == kernel
    cases.assert_is_the_cpus(found, x, range(ROWS), k, metric)
