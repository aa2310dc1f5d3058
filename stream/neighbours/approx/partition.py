"""An epoch's choices: how rows are sketched, which list a row joins, and which a query probes."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream.neighbours.approx.centres import Centres
from stream.neighbours.approx.sketch import Sketcher, Sketches, sketched


class Estimator(NamedTuple):
    """How a scan estimates gaps, and how many rows it then shortlists."""

    scanned: Sketcher  # Lists hold its residuals.
    length: int
    fine: Sketcher | None = None  # With it, the residuals are only a screen, ...
    stretch: float = 1.0  # ... and their gaps are multiplied by this.

    @property
    def final(self) -> Sketcher:
        return self.fine or self.scanned

    def sketched(
        self, values: NDArray[np.float32], *others: Sketcher
    ) -> tuple[Sketches, Sketches | None, list[Sketches]]:
        """Rows (n, d) -> their scanned sketches, their fine ones, and those of the `others`."""
        scanned, *rest = sketched(values, [self.scanned, *others, *filter(None, [self.fine])])
        return scanned, rest.pop() if self.fine else None, rest


@dataclass(frozen=True, eq=False)
class Partition:
    """All that the tuner chose for an epoch."""

    estimator: Estimator
    placer: Sketcher  # A few leading columns suffice to tell lists apart.
    centres: Centres  # In the placer's columns.
    means: NDArray[np.float32]  # The same in the scanned columns: (lists, width).
    probes: int  # The most lists that a query probes, ...
    reach: float  # ... if they are within this reach.
    levels: int  # Of effort, that cost less than an exact search. Level 0 is as tuned.

    def probes_at(self, level: int) -> int:
        return min(self.probes << level, len(self.centres))

    @property
    def probe_type(self) -> np.dtype[np.signedinteger]:
        """Probes are most of what a batch holds, and larger batches read the stream less often."""
        return np.dtype(np.int16 if len(self.centres) <= 2**15 else np.int32)

    def length_at(self, level: int) -> int:
        return self.estimator.length * (1 + level)

    def stretch_at(self, level: int) -> np.float32:
        """Each level lets more pairs through the screen."""
        return np.float32(self.estimator.stretch * (0.9**level if self.estimator.fine else 1))

    @property
    def longest(self) -> int:
        """Of the shortlists at any level."""
        return self.length_at(self.levels - 1)

    def probed(self, places: NDArray[np.float32], level: int) -> NDArray[np.int32]:
        """The lists (n, probes) to probe, and then -1. A row joins the first."""
        return self.centres.probed(places, self.reach, self.probes, level)
