"""One device's share of the queries, and their k best as tile after tile is searched.

A filter proposes a few more candidates than k, and says how low a score it may have left out. Once
the candidates are confirmed, that floor is nearly always at or above the query's new ceiling, so
no neighbour was left out. For the other queries the tile is swept for every score below it.

float16 cannot tell near copies apart, such as those that online scaling makes of one repeated
image. Where a sweep finds a crowd of them, a float64 product rules out all but the nearest few.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stream.kernels.canonical import NO_NEIGHBOUR
from stream.neighbours.cuda.codes import Asked, DeviceFilter, ceilings, encoded, weights_of
from stream.neighbours.cuda.distances import DeviceRows, bounds, distances
from stream.neighbours.cuda.plain import QUERIES_AT_ONCE, slabs
from stream.neighbours.cuda.tiles import DeviceTile
from stream.neighbours.exact.frame import Frame

_NONE = int(NO_NEIGHBOUR)


def _keys(distances: Tensor, rows: Tensor) -> Tensor:
    """float32 distances and row numbers, as the canonical routine's keys."""
    return distances.view(torch.int32).long() << 32 | rows


class Share:
    def __init__(
        self,
        values: Tensor,
        horizons: Tensor,
        k: int,
        frame: Frame,
        kernel: DeviceFilter,
        most: int,
    ) -> None:
        """values: (n, d) float32 and horizons: (n,), on the device. `most` bounds temporaries."""
        self._k, self._frame, self._kernel, self._most = k, frame, kernel, most
        weights = weights_of(values, frame.cosine)
        self._rows, self._codes = DeviceRows(values, weights), encoded(values, weights, frame)
        # Under cosine a zero row is equally near to all: the earliest rows win.
        self._horizons = torch.where(weights > 0, horizons, horizons.clamp(max=k))
        self._best = torch.full((len(values), k), _NONE, device=values.device)  # Ascending keys.
        self.swept = 0

    def _ceilings(self, which: Tensor) -> Tensor:
        kth = (self._best[which, -1] >> 32).int().view(torch.float32)
        return ceilings(kth, self._codes.lows[which], self._codes.lengths[which], self._frame)

    def _asked(self, which: Tensor, tile: DeviceTile) -> Asked:
        horizons = (self._horizons[which] - tile.first).clamp(0, len(tile)).int()
        return Asked(self._codes.codes[which], horizons, self._ceilings(which))

    def _confirm(self, which: Tensor, tile: DeviceTile, rows: Tensor, wanted: Tensor) -> None:
        """Merge into the best of queries `which` (n,) those `rows` (n, c) that are `wanted`."""
        query, place = wanted.nonzero(as_tuple=True)
        if not len(query):
            return
        row, cosine = rows[query, place], self._frame.cosine
        apart = distances(self._rows, tile.rows, which[query], row, cosine, self._most // 2)
        keys = torch.full_like(rows, _NONE)
        keys[query, place] = _keys(apart, row + tile.first)
        merged = torch.cat([self._best[which], keys], 1)
        self._best[which] = merged.topk(self._k, largest=False).values

    def _thin(self, which: Tensor, tile: DeviceTile, first: int, wanted: Tensor) -> None:
        """Where a query wants a crowd of the rows from `first` on, clear those in `wanted` (n, c)
        that are surely further than k others."""
        crowded = (wanted.sum(1) > 2 * self._k + 32).nonzero()[:, 0]
        if not len(crowded):
            return
        own, queries = wanted[crowded], which[crowded]
        columns = own.any(0).nonzero()[:, 0]
        rows, some = columns + first, own[:, columns]
        lows, highs = bounds(self._rows, tile.rows, queries, rows, self._frame.cosine)
        highs = _keys(highs, rows + tile.first).masked_fill_(~some, _NONE)
        least = torch.cat([self._best[queries], highs], 1).topk(self._k, largest=False).values
        own[:, columns] = some & (_keys(lows, rows + tile.first) <= least[:, -1:])
        wanted[crowded] = own

    def _sweep(self, which: Tensor, tile: DeviceTile, limits: Tensor) -> None:
        most = self._most // 2  # Thinning holds several float64 values for each score.
        for first, scores in slabs(self._asked(which, tile), tile.codes, tile.lows, most):
            limits = torch.minimum(limits, self._ceilings(which))
            wanted = scores < limits[:, None]
            self._thin(which, tile, first, wanted)
            if longest := int(wanted.sum(1).max()):
                flags, at = wanted.float().topk(longest, sorted=False)
                self._confirm(which, tile, at + first, flags > 0)

    def _search(self, which: Tensor, tile: DeviceTile) -> None:
        before, asked = self._best[which], self._asked(which, tile)
        scores, rows, floors = self._kernel(asked, tile.codes, tile.lows, self._k)
        scores, order = scores.sort(1)
        rows, limits = rows.gather(1, order), asked.ceilings
        # The likeliest k first, since they rule out most of the others.
        for some in (slice(self._k), slice(self._k, None)):
            self._confirm(which, tile, rows[:, some], scores[:, some] < limits[:, None])
            limits = torch.minimum(limits, self._ceilings(which))
        unsure = (floors < limits).nonzero()[:, 0]
        self.swept += len(unsure)
        for first in range(0, len(unsure), QUERIES_AT_ONCE):
            again = unsure[first : first + QUERIES_AT_ONCE]
            self._best[which[again]] = before[again]  # The sweep finds the candidates again.
            self._sweep(which[again], tile, limits[again])

    def search(self, tile: DeviceTile) -> None:
        seeing = (self._horizons > tile.first).nonzero()[:, 0]
        step = max(1, self._most // max(4 * self._kernel.candidates(self._k), tile.codes.shape[1]))
        for first in range(0, len(seeing), step):
            self._search(seeing[first : first + step], tile)

    def keys(self) -> NDArray[np.uint64]:
        """(n, k), as the canonical routine makes them."""
        return self._best.cpu().numpy().view(np.uint64)
