"""Which neighbour graphs a replay needs, and the keys of their blocks in the cache."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream.horizon import Lifetimes, horizons
from stream.neighbours.cache import FORMAT
from stream.neighbours.digests import Digests
from stream.neighbours.interface import Horizons, Queries
from stream.neighbours.settings import APPROX_METHOD, Search
from stream.rows import StreamRows
from stream.runtime.hashing import digest_of

BLOCK_ROWS = 65_536


class Wanted(NamedTuple):
    """The stream's first `rows` rows at some delays, longest first; with none, the test split."""

    rows: int
    batch: int = 1
    delays: tuple[int, ...] = ()
    point: int | None = None  # For the test split in mid-stream: the rows learned by then.

    @property
    def learned(self) -> int:
        """The stream's rows that the test split sees."""
        return self.rows if self.point is None else self.point


@dataclass(frozen=True, eq=False)
class Graph:
    """The neighbours of one split's rows at one delay, and each block's keys in the cache.

    A block is saved under its first key. Where the graph stops short of the split's end, its last
    block has a second one: that of the whole block, which a longer run may have cached.
    """

    name: str  # As `feature-store info` lists it.
    horizons: Horizons
    keys: list[tuple[str, ...]]
    earlier: bool = False  # Whether an earlier approximate method made it. It cannot be searched.


@dataclass(frozen=True)
class Graphs:
    """Graphs of the same queries, which one search serves."""

    wanted: Wanted
    inputs: StreamRows
    each: list[Graph]

    @property
    def held_out(self) -> bool:
        return not self.wanted.delays

    @property
    def rows(self) -> int:
        return self.inputs.test_rows if self.held_out else self.wanted.rows

    def queries(self, which: tuple[int, ...]) -> Queries:
        """The queries, with the horizons of the graphs at these indexes."""
        limits = [self.each[index].horizons for index in which]
        if self.held_out:
            return Queries(self.inputs.test(self.wanted.learned), 0, limits, held_out=True)
        return Queries(self.inputs.learned, self.inputs.warm_rows, limits, held_out=False)

    def spans(self) -> Iterator[tuple[int, int]]:
        """The first query of each block, and the one after its last."""
        for start in range(0, self.rows, BLOCK_ROWS):
            yield start, min(start + BLOCK_ROWS, self.rows)


@dataclass(frozen=True)
class GraphKeys:
    """Gives graphs their names, and their blocks keys. Without digests there are no keys."""

    inputs: StreamRows
    metric: str
    k: int
    search: Search
    digests: Digests | None
    lifetimes: Lifetimes | None = None
    version: int = APPROX_METHOD
    maker: str = ""  # An earlier version's graphs from faiss's lists have a suffix.

    @property
    def _method(self) -> str:
        return self.search.method + self.maker

    def of_other_methods(self) -> Iterator["GraphKeys"]:
        """Those under which the same approximate graphs may have been cached, the latest first."""
        for version in range(self.version - 1, 0, -1) if self.search.mode == "approx" else ():
            yield from (replace(self, version=version, maker=maker) for maker in ("", "-faiss"))

    def _chain(self, split: str, rows: int | None = None) -> list[str]:
        """For each block of the split's first `rows` rows, a hash of all rows up to its end."""
        if self.digests is None:
            return []
        segment = self.inputs.segments[split]
        return self.digests.chain(segment, min(rows or len(segment), len(segment)), BLOCK_ROWS)

    @cached_property
    def _settings(self) -> tuple[object, ...]:
        """What every key depends on. An exact graph is the same from any engine, and holds every
        narrower one, so neither the engine nor k is among them."""
        warm = self._chain("pretrain")[-1:] if self.inputs.warm_rows else []
        approx = self.search.mode == "approx"
        mode = (self._method, self.version, self.k) if approx else self._method
        settings = FORMAT, mode, self.metric, self.inputs.options.scale, warm
        if self.lifetimes is None:
            return settings
        return *settings, hashlib.sha256(self.lifetimes.ends.data).hexdigest()

    def _name(self, which: str) -> str:
        options = self.inputs.options
        used = {"warm": options.warm_start, "norms": options.restore_norms, "scaled": options.scale}
        words = [which, self._method, self.metric, *(word for word in used if used[word])]
        return "-".join([*words, self.lifetimes.name] if self.lifetimes else words)

    def _of_stream(self, rows: int, batch: int, delays: tuple[int, ...]) -> Iterator[Graph]:
        whole = -(-rows // BLOCK_ROWS) * BLOCK_ROWS
        chains = self._chain("train", rows), self._chain("train", whole)
        links = [dict.fromkeys(pair) for pair in zip(*chains, strict=True)]

        def limits(delay: int, start: int, stop: int) -> NDArray[np.int64]:
            return self.inputs.warm_rows + horizons(start, stop, batch, delay)

        for delay in delays:
            key = partial(digest_of, self._settings, "train", batch, delay)
            name = self._name(f"train-batch{batch}-delay{delay}")
            yield Graph(name, partial(limits, delay), [tuple(map(key, own)) for own in links])

    def _of_test(self, wanted: Wanted) -> Graph:
        learned = self.inputs.warm_rows + wanted.learned
        which = "test" if wanted.point is None else f"test at {wanted.point}"
        key = partial(digest_of, self._settings, which, self._chain("train", wanted.rows)[-1:])
        keys: list[tuple[str, ...]] = [(key(link),) for link in self._chain("test")]
        name = self._name("test" if wanted.point is None else "test-points")
        return Graph(name, lambda start, stop: np.full(stop - start, learned), keys)

    def graphs(self, wanted: Wanted) -> Graphs:
        if not wanted.delays:
            return Graphs(wanted, self.inputs, [self._of_test(wanted)])
        each = self._of_stream(wanted.rows, wanted.batch, wanted.delays)
        return Graphs(wanted, self.inputs, list(each))
