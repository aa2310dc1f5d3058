"""The join by itself, on arrays."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from stream import from_arrays
from stream.neighbours.approx import search
from stream.neighbours.approx.steering import Steering
from stream.neighbours.budget import Budget
from stream.neighbours.interface import joined_blocks
from stream.neighbours.join import Join
from stream.neighbours.passes import passes
from stream.neighbours.settings import Search
from stream.rows import RowOptions
from stream.runtime.progress import Task
from stream.views import stream_rows
from tests.streams import KINDS

# For a test that goes through every kind of stream: the quick tier takes two of them.
EVERY_KIND = [
    pytest.param(k, marks=() if k in ("ties", "zeros") else pytest.mark.slow) for k in KINDS
]


def graphs(x, k=8, *, metric="cosine", batch=1, delays=(0,), test=None, warm=None, **options):
    """A block for each delay, in the order given, and then one for the test rows."""
    splits = {"test": test, "pretrain": warm}
    splits = {name: (v, np.zeros(len(v), int)) for name, v in splits.items() if v is not None}
    store = from_arrays(x, np.zeros(len(x), int), **splits)
    inputs = stream_rows(
        store, RowOptions(warm_start=warm is not None, scale=options.pop("scale", False))
    )
    threads, memory = options.pop("threads", 1), options.pop("memory", 10**9)
    with ThreadPoolExecutor(threads) as pool:
        join = Join(inputs, metric, k, Search(**options), None, Budget(pool, threads, memory))
        found = {}
        for one in passes(join, len(x), [(batch, delay) for delay in delays]):
            blocks = [blocks for _, blocks in join.blocks(one, Task(1, lambda *_: None))]
            wholes = map(joined_blocks, zip(*blocks, strict=True))
            found |= zip(one.wanted.delays or [None], wholes, strict=True)
    return [found[delay] for delay in [*delays, *[None] * (test is not None)]]


def steer_to(recall, monkeypatch):
    """The approximate join then aims at this recall, whatever it is asked for."""
    monkeypatch.setattr(search, "Steering", lambda *given: Steering(*given[:-1], recall))


def assert_same(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(a.rows, b.rows)
        np.testing.assert_array_equal(a.distances, b.distances)


def manifold(rng, rows, dim, inner=5):
    """Rows near a few directions, as features are, so that lists and narrow sketches pay."""
    hidden = rng.normal(size=(rows, inner)) @ rng.normal(size=(inner, dim))
    return (hidden + 0.05 * rng.normal(size=(rows, dim))).astype(np.float32)
