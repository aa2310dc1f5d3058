"""How hard each query searches, from checks on queries before it.

A few queries are also searched exactly. Each true neighbour then shows the least margin that finds
its list, and the least share that lets it through the screen. Both efforts rise after a check that
misses more than is aimed at, and fall after one that misses less. So over many checks the misses
come to the aim, however the stream moves.

That reckoning knows each query's final limit, whereas a search starts with a looser one, and it
leaves out the rounding of the fine codes. So the checks are searched in the lists as well, and the
margin is steered again, corrected by what they really missed. Queries are searched exactly while
the epoch's checks have missed more than is allowed, or lists cost as much as an exact search.

Efforts follow from the features of earlier rows alone, and not from what the join found for them.
So a part that starts in mid-stream comes to the same ones.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from stream.rows import spread_rows
from stream.runtime.compiler import compiled

_AIM = 0.85  # Of the misses allowed. The rest is left for chance.
_SCREENED = 0.25  # The screen's part of the aim.
_MISSES_SEEN, _FEWEST, _MOST = 300, 512, 4096  # By an epoch's checks, and their number.
_CLOSEST = 16  # Checks are at least so far apart, on average.
_GAIN = 0.05
_LARGEST_SHARE, _LARGEST_CORRECTION = 100.0, 0.25
_SCALED_BY, _COSTED_BY = 16, 64  # So many of the last checks.
Floats = NDArray[np.float64]


class Efforts(NamedTuple):
    """Of some queries. An infinite margin stands for an exact search."""

    margins: Floats
    shares: Floats

    def at(self, which: slice | NDArray[np.int64]) -> "Efforts":
        return Efforts(self.margins[which], self.shares[which])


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
def _steered(needs: Floats, aims: Floats, effort: float, scales: Floats, most: Floats) -> Floats:
    """The effort before each check, and after the last."""
    efforts = np.empty(len(needs) + 1)
    efforts[0] = effort
    for check in range(len(needs)):
        missed = 0
        for need in needs[check]:
            missed += need > effort
        effort += _GAIN * (missed / needs.shape[1] - aims[check]) * (scales[check] + abs(effort))
        efforts[check + 1] = effort = min(effort, most[check])
    return efforts


def _missed(needs: Floats, efforts: Floats) -> Floats:
    return np.asarray((needs > efforts[:-1, None]).mean(axis=1))


class Steering:
    """One delay's. The first `lead` checks come before every query that is steered."""

    def __init__(self, needs: Efforts, scales: Floats, lead: int, recall: float) -> None:
        """Needs are (checks, k), with -inf for none. `scales` is the size of each check's gaps."""
        self._needs, self._lead, self._allowed = needs.margins, lead, 1 - recall
        recent = sliding_window_view(np.pad(scales, (_SCALED_BY - 1, 0), "edge"), _SCALED_BY)
        self._scales = np.sort(recent, axis=1)[:, 3 * _SCALED_BY // 4]  # No outlier moves it.
        ones = np.ones(len(scales))

        def steered(needs: Floats, part: float, scales: Floats, most: float) -> Floats:
            aim = _AIM * self._allowed * part
            first = np.quantile(needs[:lead], max(1 - aim, 0), method="higher")
            effort = min(float(first if np.isfinite(first) else scales[0]), most)
            return _steered(needs, aim * ones, effort, scales, most * ones)

        self.reckoned = Efforts(
            steered(needs.margins, 1 - _SCREENED, self._scales, 1e30),
            steered(needs.shares, _SCREENED, ones, _LARGEST_SHARE).clip(0),
        )

    def corrected(self, misses: Floats, losses: Floats) -> Efforts:
        """The efforts before each check and after the last, from searches at the reckoned ones.

        `losses` is what each of those cost beyond an exact search.
        """
        reckoned, shares = self.reckoned
        aim, others = _AIM * self._allowed, misses - _missed(self._needs, reckoned)
        most = reckoned[1:] + _LARGEST_CORRECTION * self._scales
        margins = _steered(self._needs, aim - others, reckoned[0], self._scales, most)
        misses = others + _missed(self._needs, margins)
        lost = np.append(0, losses.cumsum())
        exact = lost > lost[(np.arange(len(lost)) - _COSTED_BY).clip(0)]
        exact[: self._lead] = True
        debt = (aim - self._allowed) * self._lead  # Some credit, or chance would set it off.
        for check, missed in enumerate(misses[self._lead :].tolist(), self._lead):
            debt += -self._allowed / 2 if exact[check] else missed - self._allowed
            exact[check + 1] |= debt > 0
        return Efforts(np.where(exact, np.inf, margins), shares)
