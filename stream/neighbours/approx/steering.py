"""How hard each query searches, from checks on queries before it.

A few queries are also searched exactly. Each true neighbour then shows the least reach that finds
its list, and the least share that lets it through the screen. Both efforts rise after a check that
misses more than is aimed at, and fall after one that misses less. So over many checks the misses
come to the aim, however the stream moves.

That reckoning knows each query's final limit, whereas a search starts with a looser one, and it
leaves out the rounding of the fine codes. So the checks are searched in the lists as well, and the
reach is steered again, corrected by what they really missed. Where that needs far more reach, or
the lists cost as much as an exact search, queries are searched exactly.

Efforts follow from the features of earlier rows alone, and not from what the join found for them.
So a part that starts in mid-stream comes to the same ones.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream.rows import spread_rows
from stream.runtime.compiler import compiled

import os
E = lambda n, v: type(v)(os.environ.get(n, v))
_AIM = 0.85  # Of the misses allowed. The rest is a margin for chance.
_SCREENED = E("SCREENED", 0.25)  # The screen's part of the aim.
_MISSES_SEEN, _FEWEST, _MOST = 300, 512, 4096  # By an epoch's checks, and their number.
_CLOSEST = 32  # Checks are at least so far apart, on average.
_GAIN, _LEAST, _GREATEST = E("GAIN", 0.2), 0.05, 100.0
_HOPELESS = 1.5  # Times the reckoned reach.
_RECENT = 64  # The checks by which cost is judged.
Floats = NDArray[np.float64]


class Efforts(NamedTuple):
    """Of some queries. A reach of 0 stands for an exact search."""

    reaches: Floats
    shares: Floats

    def at(self, which: slice | NDArray[np.int64]) -> "Efforts":
        return Efforts(self.reaches[which], self.shares[which])


def checks_wanted(k: int, recall: float) -> int:
    return int(np.clip(_MISSES_SEEN / (k * (1 - recall)), _FEWEST, _MOST))


def checked_queries(
    seed: list[int], count: int, lead: range, first: int, stop: int
) -> NDArray[np.int64]:
    """Half of `count` in `lead`, and then `count` each time that `first` + the query doubles."""
    rng, start = np.random.default_rng(seed), lead.stop
    found = [spread_rows(rng, lead.start, start, count // 2)]
    found[0][-1] = start - 1  # So that a query is past `lead` when it is past these.
    while start < stop:
        rows = first + start
        found.append(spread_rows(rng, start, start + rows, min(count, -(-rows // _CLOSEST))))
        start += rows
    return np.concatenate([found[0], *(own[own < stop] for own in found[1:])])


@compiled
def _steered(needs: Floats, aims: Floats, effort: float, ceilings: Floats) -> Floats:
    """The effort before each check, and after the last. `needs` is (checks, k)."""
    efforts = np.empty(len(needs) + 1)
    efforts[0] = effort
    for check in range(len(needs)):
        missed = 0
        for need in needs[check]:
            missed += need >= effort
        step = _GAIN * (missed / needs.shape[1] - aims[check]) * (effort + 4 * _LEAST)
        efforts[check + 1] = effort = max(min(effort + step, ceilings[check]), _LEAST)
    return efforts


class Steering:
    """One delay's. Each array of needs is (checks, k), with 0 where there is no neighbour."""

    def __init__(self, reaches: Floats, shares: Floats, lead: int, recall: float) -> None:
        """The first `lead` checks come before every query that is steered."""
        self._needs, aim = Efforts(reaches, shares), _AIM * (1 - recall)
        self._aim = aim * (1 - _SCREENED)

        def steered(needs: Floats, aim: float) -> Floats:
            first = np.quantile(needs[:lead], 1 - aim, method="higher").clip(_LEAST, _GREATEST)
            return _steered(needs, np.full(len(needs), aim), first, np.full(len(needs), _GREATEST))

        self.reckoned = Efforts(steered(reaches, self._aim), steered(shares, aim * _SCREENED))

    def corrected(self, misses: Floats, costs: Floats, exact_costs: Floats) -> Efforts:
        """The efforts before each check and after the last, from searches at the reckoned ones."""
        reaches, shares = self.reckoned
        expected = (self._needs.reaches >= reaches[:-1, None]).mean(axis=1)
        aims = self._aim / (1 - _SCREENED) - (misses - expected)
        ceilings = 2 * _HOPELESS * reaches[1:]
        final = _steered(self._needs.reaches, aims, reaches[0], ceilings)
        lost = np.append(0, (costs - exact_costs).cumsum())
        lost -= lost[(np.arange(len(lost)) - _RECENT).clip(0)]
        return Efforts(np.where((lost > 0) | (final > _HOPELESS * reaches), 0, final), shares)
