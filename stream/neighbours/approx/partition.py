"""An epoch's lists: which one a row joins, and which ones a query probes."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stream.neighbours.approx.centres import Centres
from stream.neighbours.approx.shortlist import gaps_of, rows_of
from stream.neighbours.approx.sketch import Sketcher, Sketches

_NEAREST = 8


def reaches(keys: NDArray[np.uint64]) -> NDArray[np.float32]:
    """How far beyond a query's nearest few centres each of its centres (n, m) lies.

    A boundary's distance from the query is the excess gap over the distance between centres, and
    that grows as the root of the nearest gaps. The nearest centre is always in reach.
    """
    gaps = gaps_of(keys).clip(1e-30)
    usual = gaps[:, :_NEAREST].cumsum(axis=1)[:, -1:] / np.float32(min(_NEAREST, gaps.shape[1]))
    beyond: NDArray[np.float32] = (gaps - usual) / np.sqrt(usual)
    beyond[:, 0] = -np.inf
    return beyond


@dataclass(frozen=True, eq=False)
class Partition:
    sketcher: Sketcher
    placer: Sketcher  # A few leading columns suffice to tell lists apart.
    centres: Centres  # In the placer's columns.
    means: NDArray[np.float32]  # The same in the sketcher's: (lists, width).
    probes: int  # The most lists that a query probes, ...
    reach: float  # ... if they are within this reach.
    length: int  # Of a shortlist.
    evened: bool  # Whether the placer's columns are rescaled.

    def sketched(self, values: NDArray[np.float32]) -> tuple[Sketches, NDArray[np.float32]]:
        """Rows (n, d) -> their sketches, and the columns that place them."""
        sketches, width = self.sketcher(values), self.placer.width
        if self.sketcher.basis is None:
            whole = sketches.values
            narrow = self.placer.basis is not None
            return sketches, self.placer.projected(whole.copy())[0] if narrow else whole
        if self.evened or self.sketcher.width < width:
            return sketches, self.placer(values).values
        return sketches, np.ascontiguousarray(sketches.values[:, :width])

    def probed(self, places: NDArray[np.float32]) -> NDArray[np.int32]:
        """-> lists (n, probes), nearest first, then -1. A row joins its nearest."""
        keys = self.centres.nearest(places, self.probes)
        return np.where(reaches(keys) <= self.reach, rows_of(keys), np.int32(-1))
