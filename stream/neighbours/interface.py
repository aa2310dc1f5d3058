"""What the join asks of a search. The engines provide these, and `engines` chooses among them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from stream.neighbours.cache import Block
from stream.rows import View

CPU_PACE = 2**46 / 90  # Pairs times columns that two cores search exactly in a second, roughly.
Advance = Callable[[float], None]  # Is told of progress.
Horizons = Callable[[int, int], NDArray[np.int64]]  # Those of queries `start`..`stop`.


@dataclass(frozen=True)
class HeldRows:
    """A `View` of a read-only array (n, d)."""

    rows: NDArray[np.float32]

    def __len__(self) -> int:
        return len(self.rows)

    def read(self, start: int, stop: int) -> NDArray[np.float32]:
        return self.rows[start:stop]


@dataclass(frozen=True)
class Queries:
    """The rows whose neighbours are sought: query i is row `first` + i of the view.

    There is one set of horizons for each graph, and each reaches at least as far as the one before.
    """

    view: View
    first: int
    horizons: list[Horizons]
    held_out: bool  # Whether these are test rows, which are never learned.


class Exact(Protocol):
    """An exact search of the learned rows, for any queries. Every engine gives the same bits."""

    @property
    def kernel_name(self) -> str: ...

    def __call__(
        self,
        values: NDArray[np.float32],
        horizons: NDArray[np.int64],
        k: int,
        advance: Callable[[int], None] = ...,
    ) -> Block:
        """Queries (n, d) -> the k nearest among the rows before each one's horizon (n,).

        `advance` is told how many pairs have been searched since it was last called.
        """


class Searcher(Protocol):
    """An exact or approximate search that goes through a stream's queries in order."""

    @property
    def kernel_name(self) -> str: ...

    def batch_rows(self, learned: int, graphs: int) -> int:
        """About how many queries are searched at once, when `learned` rows have been learned."""

    def bytes_held(self, learned: int, graphs: int) -> int:
        """About the most that a search of `learned` rows allocates."""

    def pieces(
        self, queries: Queries, start: int, stop: int, advance: Advance
    ) -> Iterator[list[Block]]:
        """Queries `start`..`stop` in order, some at a time: a block for each set of horizons.

        `advance` is told of progress in the units of `Search.cost`.
        """


def joined_blocks(blocks: Sequence[Block]) -> Block:
    """Blocks of consecutive queries, as one."""
    return blocks[0] if len(blocks) == 1 else Block(*map(np.concatenate, zip(*blocks, strict=True)))


def horizons_at(limits: Horizons, queries: NDArray[np.int64]) -> NDArray[np.int64]:
    """Those of some ascending queries."""
    runs = np.split(queries, np.flatnonzero(np.diff(queries) > 1) + 1)
    return np.concatenate([limits(int(run[0]), int(run[-1]) + 1) for run in runs])


def recalls(found: Block, exact: Block) -> NDArray[np.float64]:
    """(n,): the share of true neighbours found, or NaN where there are none.

    A row as near as the k-th counts as true, since ties among copies are arbitrary.
    """
    hits = (found.rows >= 0) & (found.distances <= exact.distances[:, -1:])
    true = (exact.rows >= 0).sum(axis=1)
    return np.where(true > 0, hits.sum(axis=1) / true.clip(1), np.nan)
