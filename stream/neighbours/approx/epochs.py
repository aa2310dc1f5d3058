"""When the approximate join fits new lists. A decision at row t reads only rows before t.

Epochs about double in length. One ends early when the stream moves, as judged by the nearest of
some earlier rows to a sample of the new ones:

- crowded: the new rows gather in so few places that their lists would be several times too long;
- strange: many are further from all earlier rows than those were from each other. Lists fitted
  before then cannot be trusted with them, so they are searched exactly until there are enough to
  pay for a new fit.

Either way a fit serves at least about 64 sqrt(t) rows, so no stream makes the join quadratic.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import isqrt

import numpy as np
from numpy.typing import NDArray

from stream.neighbours.approx.centres import Centres
from stream.neighbours.approx.gap_tile import GapTile
from stream.neighbours.approx.shortlist import gaps_of, rows_of
from stream.neighbours.approx.sketch import Sketcher
from stream.neighbours.exact.frame import frame_around
from stream.neighbours.exact.operands import weights_of
from stream.rows import View, spread_rows, taken

_LANDMARKS, _SAMPLED = 1024, 64
_STRANGE_SHARE, _CROWDING = 0.25, 3.0
_LOOKS_AT_ONCE = 32


@dataclass(frozen=True)
class Lengths:
    """The lengths, in rows, that shape epochs and cuts. Tests shrink them."""

    exact: int = 32_768  # The first epoch, which is searched exactly.
    step: int = 512  # Lists end at a multiple of this, ...
    recent: int = 1024  # ... at least this far before the horizon. The rest is searched exactly.
    look: int = 4096  # Between looks at whether the stream has moved.
    patience: int = 64  # Times sqrt(t).
    long: int = 2**22  # From here an epoch ends at 9/4 of its start, and not at twice it.

    def end_of(self, start: int) -> int:
        """Of an epoch that runs its course. Doubling would fit anew just short of CLOC's 39M."""
        return 2 * start + (start // (4 * self.look) * self.look if start >= self.long else 0)


@dataclass(frozen=True)
class Epoch:
    """Rows `start`..`stop` use lists fitted on `fitted` rows, for the rows below `trusted`."""

    start: int
    stop: int
    fitted: int
    trusted: int


class _Watch:
    """Follows the rows after `fitted`, a look at a time."""

    def __init__(self, schedule: "EpochSchedule", fitted: int) -> None:
        self._memory, self._look = schedule.memory, schedule.lengths.look
        self._seed, self.looked = schedule.seed, fitted
        rng = np.random.default_rng([self._seed, fitted, 0])
        sample = taken(self._memory, spread_rows(rng, 0, fitted, 2 * _LANDMARKS))
        frame = frame_around(sample, weights_of(sample, schedule.cosine), schedule.cosine)
        self._sketcher = Sketcher(frame)
        short = self._sketcher(sample).values
        self._landmarks = Centres(short[::2].copy(), schedule.tile)
        keys = self._landmarks.nearest(short[1::2].copy(), 1)[:, 0]
        self._far = np.quantile(gaps_of(keys), 0.99)
        # Copies have equal keys and count once, since lists keep only a few of them.
        cells = np.bincount(rows_of(np.unique(keys)))
        self._usual_crowd = fitted * float((cells**2).sum()) / len(keys) / cells.sum()
        self._cells = np.zeros(len(self._landmarks))
        self._seen: set[int] = set()

    def _sample(self, start: int) -> NDArray[np.int64]:
        rng = np.random.default_rng([self._seed, start, 1])
        return spread_rows(rng, start, start + self._look, _SAMPLED)

    def looks(self, stop: int) -> Iterator[tuple[bool, bool]]:
        """(strange, crowded) after each look that ends by row `stop`."""
        while starts := range(self.looked, stop - self._look + 1, self._look)[:_LOOKS_AT_ONCE]:
            rows = taken(self._memory, np.concatenate(list(map(self._sample, starts))))
            nearest = self._landmarks.nearest(self._sketcher(rows).values, 1)
            for keys in nearest.reshape(len(starts), -1):
                fresh = set(keys.tolist()) - self._seen
                self._seen |= fresh
                np.add.at(self._cells, rows_of(np.fromiter(fresh, np.uint64)), 1)
                crowd = (self._cells**2).sum() / len(self._seen) * self._look / len(keys)
                self.looked += self._look
                strange = (gaps_of(keys) > self._far).mean() > _STRANGE_SHARE
                yield strange, crowd > _CROWDING * self._usual_crowd


class EpochSchedule:
    """Finds where epochs end, reading no further than it is asked about."""

    def __init__(
        self, memory: View, cosine: bool, seed: int, lengths: Lengths, tile: GapTile
    ) -> None:
        self.memory, self.cosine, self.seed = memory, cosine, seed
        self.lengths, self.tile = lengths, tile
        self._closed = [Epoch(0, lengths.exact, 0, 0)]
        self._watch: _Watch | None = None

    def _open(self) -> Epoch:
        start = self._closed[-1].stop
        return Epoch(start, self.lengths.end_of(start), start, self.lengths.end_of(start))

    def _extend(self, row: int) -> bool:
        """Close the open epoch, if it ends by `row`."""
        epoch, look = self._open(), self.lengths.look
        start = epoch.start
        patience = -(-self.lengths.patience * isqrt(start) // look) * look
        watch = self._watch = self._watch or _Watch(self, start)
        for strange, crowded in watch.looks(min(row, epoch.stop - look)):
            now = watch.looked
            if strange:
                waiting = Epoch(now, min(now + patience, epoch.stop), start, max(now - 2 * look, 0))
                self._closed += [replace(epoch, stop=now), waiting]
                break
            if crowded and now >= start + patience:
                self._closed.append(replace(epoch, stop=now))
                break
        else:
            if row < epoch.stop:
                return False
            self._closed.append(epoch)
        self._watch = None
        return True

    def epochs(self, start: int, stop: int) -> list[Epoch]:
        """The epochs of rows `start`..`stop`, cut to that range. Row `stop` - 1 need not exist."""
        while self._closed[-1].stop < stop and self._extend(stop - 1):
            pass
        return [
            replace(epoch, start=max(epoch.start, start), stop=min(epoch.stop, stop))
            for epoch in (*self._closed, self._open())
            if epoch.start < stop and start < epoch.stop
        ]
