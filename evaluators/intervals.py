"""95% intervals by a block bootstrap, since neighbouring rows are right or wrong together.

The rows are cut into consecutive blocks, and the blocks into periods. A replicate redraws each
period from its own blocks, so that less of a head's steady progress is taken for noise. From m
blocks it draws m - 1 and weighs them by m / (m - 1), which makes the variance unbiased.

Short blocks give a steady estimate. Long ones hold long bursts, and the luck of what a head has
learned, which outlasts any burst. Both are tried, and the wider interval stands.
"""

import math
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

BLOCKS, _REPLICATES = 24, 4000
_NORMAL = 1.959964
# Periods, blocks in each, and Student's 97.5% point for periods * (blocks - 1) degrees of freedom.
_CUTS = (8, 3, 2.119905), (2, 4, 2.446912)
Blocks = NDArray[Any]  # (2, BLOCKS): the correct rows of each block, and its scored rows.


def in_blocks(totals: NDArray[Any], blocks: int = BLOCKS) -> Blocks:
    """From running totals (2, n) of correct and scored rows, at evenly spread rows."""
    ends = np.arange(blocks + 1) * totals.shape[1] // blocks
    return np.diff(np.pad(totals, ((0, 0), (1, 0)))[:, ends])


@cache
def _weights(periods: int, each: int) -> NDArray[Any]:
    """(replicates, BLOCKS)."""
    rng = np.random.default_rng(0)
    draws = rng.multinomial(each - 1, [1 / each] * each, (_REPLICATES, periods))
    return draws.reshape(_REPLICATES, -1).repeat(BLOCKS // (periods * each), 1) * each / (each - 1)


def accuracy(blocks: Blocks) -> float:
    return float(blocks[0].sum() / blocks[1].sum())


def _pulls(blocks: Blocks) -> NDArray[np.float64]:
    """How far each block moves the accuracy."""
    return np.asarray((blocks[0] - accuracy(blocks) * blocks[1]) / blocks[1].sum())


def _reach(pulls: NDArray[np.float64]) -> float:
    return max(student * float((_weights(*cut) @ pulls).std()) for *cut, student in _CUTS)


def interval(blocks: Blocks) -> list[float]:
    """Wilson's, for as many independent rows as would vary as much. So it stays within [0, 1]."""
    p, rows = accuracy(blocks), float(blocks[1].sum())
    if reach := _reach(_pulls(blocks)):
        rows = min(rows, p * (1 - p) * (_NORMAL / reach) ** 2)
    prior = _NORMAL**2 / rows
    centre, half = p + prior / 2, math.sqrt(prior * (p * (1 - p) + prior / 4))
    low, high = (centre - half) / (1 + prior), (centre + half) / (1 + prior)
    return [min(max(low, 0.0), p), max(min(high, 1.0), p)]


def difference(ours: Blocks, theirs: Blocks) -> tuple[float, list[float]]:
    """Our accuracy minus theirs, and its interval. Each replicate draws the same blocks of both."""
    change, reach = accuracy(ours) - accuracy(theirs), _reach(_pulls(ours) - _pulls(theirs))
    return change, [max(change - reach, -1.0), min(change + reach, 1.0)]
