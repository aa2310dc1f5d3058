"""The join's property cases for a GPU search. They are plain functions of a device's name, so that
they also run in a process that has Triton's interpreter switched on.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from stream import from_arrays
from stream.neighbours.budget import Budget
from stream.neighbours.cuda.devices import Device, Room
from stream.neighbours.cuda.plain import Plain
from stream.neighbours.cuda.search import GpuSearch
from stream.neighbours.exact.filters import choose_kernel
from stream.neighbours.exact.join import CpuExact
from stream.neighbours.exact.search import Tiling
from stream.neighbours.settings import Search
from stream.views import stream_rows
from tests import reference
from tests.stream.neighbours.exact.test_search import search as cpu_search
from tests.streams import KINDS, features

ROOMY = Room(tile_rows=4096, piece_rows=100, kept_bytes=2**30, slab_values=2**20)
DIMS = [1, 2, 7, 21, 64, 130, 256, 300, 777]


def view_of(x):
    return stream_rows(from_arrays(x, np.zeros(len(x)))).learned


@contextmanager
def on_the_cpu(x, metric="cosine", threads=2):
    with ThreadPoolExecutor(threads) as pool:
        yield CpuExact(view_of(x), metric == "cosine", Budget(pool, threads))


def filter_named(name, device, room, shape=0):
    if name == "torch":
        return Plain(room.slab_values)
    from stream.neighbours.cuda.fused import SHAPES, Fused

    return Fused(SHAPES[shape], device.processors)


@contextmanager
def searching(view, k, metric, name, device, room=ROOMY, copies=1):
    devices = [Device(device) for _ in range(copies)]
    shape = 2 if device == "cpu" else -1  # Quickest to interpret; small enough for every card.
    kernels = [filter_named(name, d, room, shape) for d in devices]
    with ThreadPoolExecutor(2) as pool:
        yield GpuSearch(view, k, metric == "cosine", devices, kernels, room, pool, 2)


def in_blocks(search, x, horizons, block):
    horizons, pairs = np.asarray(horizons), []
    spans = [slice(first, first + block) for first in range(0, len(x), block)]
    found = [search(x[span], horizons[span], pairs.append) for span in spans]
    assert sum(pairs) == horizons.sum()
    return [np.concatenate(column) for column in zip(*found, strict=True)]


def assert_is_the_cpus(found, x, horizons, k, metric, note=""):
    expected = cpu_search(x, horizons, k, metric, choose_kernel()[1], Tiling(999, 1, 600))
    np.testing.assert_array_equal(found[0], expected[0], note)
    np.testing.assert_array_equal(found[1].view(np.uint32), expected[1].view(np.uint32), note)


def property_cases(name, device, kind, metric, count=None, most_rows=600):
    rng = np.random.default_rng([list(KINDS).index(kind), len(metric)])
    for dim in rng.permutation(DIMS)[:count].tolist():
        rows, k = int(rng.integers(1, most_rows)), int(rng.choice([1, 2, 5, 16, 40]))
        batch, delay = int(rng.choice([1, 1, 7, 64])), int(rng.choice([0, 0, 1, 90]))
        x = features(kind, rng, rows, dim)
        horizons = [reference.horizon(i, batch, delay) for i in range(rows)]
        choices = [130, 999, 999], [33, 999], [0, 2**18, 2**30], [2**16, 2**20]
        room = Room(*(int(rng.choice(c)) for c in choices))
        with searching(view_of(x), k, metric, name, device, room, rng.integers(1, 3)) as search:
            found = in_blocks(search, x, horizons, int(rng.choice([150, 999])))
        assert_is_the_cpus(found, x, horizons, k, metric, f"dim {dim}")
        if (kind, metric) != ("far", "cosine"):  # There, float64 rounding orders the angles.
            np.testing.assert_array_equal(found[0], reference.graph(x, x, horizons, k, metric)[0])


def filter_case(name, device, dim, k, shape=0, processors=1, count=70):
    """A filter alone, against every score. Small whole numbers make each of them exact."""
    import torch

    from stream.neighbours.cuda.codes import Asked, width_of

    rng, place = np.random.default_rng([dim, k]), Device(device)
    queries, codes = (rng.integers(-9, 10, (n, width_of(dim))).astype("e") for n in (count, 333))
    lows = np.where(rng.random(333) < 0.1, np.inf, rng.integers(99, size=333)).astype("f")
    horizons = np.r_[0, 333, rng.integers(334, size=count - 2)].astype(np.int32)
    scores = lows - queries.astype("f") @ codes.T.astype("f")
    scores[np.arange(333) >= horizons[:, None]] = np.inf
    ceilings = np.where(rng.random(count) < 0.5, np.inf, np.sort(scores)[:, 9]).astype("f")
    kernel = filter_named(name, place, replace(ROOMY, slab_values=2**15), shape)
    if name == "triton":
        kernel = replace(kernel, processors=processors)
    tensors = [torch.tensor(a, device=device) for a in (queries, horizons, ceilings, codes, lows)]
    with place.searching():
        proposal = [t.cpu().numpy() for t in kernel(Asked(*tensors[:3]), *tensors[3:], k)]
    for every, ceiling, found, rows, floor in zip(scores, ceilings, *proposal, strict=True):
        rows, found = rows[found < ceiling], found[found < ceiling]
        assert len(set(rows)) == len(rows)
        np.testing.assert_array_equal(found, every[rows])
        assert np.delete(every, rows).min() >= floor
        assert floor >= min(ceiling, np.sort(every)[31 if name == "triton" else k + 15])


def unresolved_cloud(name, device, rows):
    """Rounding merges the rows of a cloud, so the candidates cannot be the nearest."""
    rng = np.random.default_rng(1)
    x = (rng.choice([-1e3, 1e3], (rows, 1)) + 1e-3 * rng.normal(size=(rows, 8))).astype("f")
    room = replace(ROOMY, slab_values=2**15)
    with searching(view_of(x), 3, "euclidean", name, device, room) as search:
        assert_is_the_cpus(in_blocks(search, x, range(rows), rows), x, range(rows), 3, "euclidean")
        assert search.swept > rows / 2


def chosen_by_the_engine(optional=False):
    from stream.neighbours.cuda.engine import CudaEngine

    x = features("clusters", np.random.default_rng(0), 150, 24)
    with on_the_cpu(x) as cpu:
        exact = CudaEngine().exact(cpu, 4, Search(engine="cuda", engine_optional=optional))
        assert_is_the_cpus(
            exact(cpu.memory.read(0, 150), np.arange(150), 4), x, range(150), 4, "cosine"
        )
    return exact.kernel_name
