"""A GPU's exact search, with a sample of every answer checked by the CPU.

To search all learned rows for even a few queries, the CPU would have to read them all, which takes
longer than the cards need for a whole block. So it searches a few stretches of rows, for many of
the queries, while the cards work. Putting what it finds in the place of the cards' neighbours from
those stretches must change nothing. That shows a missed row, a wrong row and a wrong distance.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from stream.errors import InputError
from stream.kernels.canonical import NO_NEIGHBOUR, keys_of
from stream.neighbours.cache import Block
from stream.neighbours.exact.join import CpuExact
from stream.neighbours.interface import Exact, HeldRows
from stream.rows import CHECKPOINT_ROWS, read_only, spread_rows

_QUERIES = 256
_STRETCH = CHECKPOINT_ROWS  # A scaled stream is read most cheaply from a multiple of this.
_ONE_STRETCH_IN = 256


class WrongNeighbours(InputError):
    """A GPU's output is not the CPU's, so nothing that it has found in this run can be trusted."""

    def __init__(self, kernel_name: str, fault: str) -> None:
        super().__init__(kernel_name, fault)

    def __str__(self) -> str:
        kernel_name, fault = self.args
        return (
            f"The GPU's search ({kernel_name}) {fault}, so the run has stopped. The card, its "
            "driver or our kernel is at fault. Pass --engine cpu, and run scripts/gpu on the card."
        )


@dataclass(frozen=True)
class SpotChecked:
    """An `Exact` that gives the answers of `search`, or raises a `WrongNeighbours`."""

    search: Exact
    cpu: CpuExact

    @property
    def kernel_name(self) -> str:
        return self.search.kernel_name

    def _in_stretch(
        self, first: int, values: NDArray[np.float32], horizons: NDArray[np.int64], k: int
    ) -> NDArray[np.uint64]:
        """The keys (n, k) of each query's nearest in the stretch from row `first`."""
        rows = HeldRows(self.cpu.memory.read(first, min(first + _STRETCH, int(horizons.max()))))
        found = replace(self.cpu, memory=rows)(values, (horizons - first).clip(0, len(rows)), k)
        return keys_of(np.where(found.rows < 0, -1, found.rows + first), found.distances)

    def __call__(
        self,
        values: NDArray[np.float32],
        horizons: NDArray[np.int64],
        k: int,
        advance: Callable[[int], None] = lambda _: None,
    ) -> Block:
        rng = np.random.default_rng([len(values), int(horizons.sum())])
        chosen = spread_rows(rng, 0, len(values), _QUERIES)
        sample, limits = read_only(values[chosen]), horizons[chosen]
        firsts = _stretches(rng, limits)
        with ThreadPoolExecutor(1, "check") as beside:
            searches = [beside.submit(self._in_stretch, at, sample, limits, k) for at in firsts]
            block = self.search(values, horizons, k, advance)
            by_the_cpu = [search.result() for search in searches]
        if fault := _unsound(block, horizons):
            raise WrongNeighbours(self.kernel_name, fault)
        rows, keys = block.rows[chosen], keys_of(*block.at(chosen))
        elsewhere = np.where(np.isin(rows - rows % _STRETCH, firsts), NO_NEIGHBOUR, keys)
        expected = np.sort(np.hstack([elsewhere, *by_the_cpu]), axis=1)[:, :k]
        if wrong := int((expected != keys).any(axis=1).sum()):
            fault = f"differs from the CPU's for {wrong} of {len(chosen)} sampled rows"
            raise WrongNeighbours(self.kernel_name, fault)
        return block


def _stretches(rng: np.random.Generator, horizons: NDArray[np.int64]) -> list[int]:
    """The first rows of some stretches from all over the past, and of one that a horizon cuts."""
    seeing = horizons[horizons > 0]
    if not len(seeing):
        return []
    count = -(-int(seeing.max()) // _STRETCH)
    anywhere = spread_rows(rng, 0, count, 1 + count // _ONE_STRETCH_IN).tolist()
    recent = (int(rng.choice(seeing)) - 1) // _STRETCH
    return [number * _STRETCH for number in sorted({*anywhere, recent})]


def _unsound(block: Block, horizons: NDArray[np.int64]) -> str:
    """What is wrong with any query's neighbours that shows without a search, if anything."""
    if (block.rows >= horizons[:, None]).any():
        return "gave a row from beyond a query's horizon"
    if ((block.rows >= 0) != (np.arange(block.rows.shape[1]) < horizons[:, None])).any():
        return "gave a query the wrong number of neighbours"
    return ""
