"""95% intervals by a block bootstrap, since neighbouring rows are right or wrong together.

The rows are cut into 24 consecutive blocks, and those into 8 periods. A replicate redraws each
period from its own three blocks, so that a head's steady progress is not taken for noise. It draws
two and weighs them by 3/2, which makes the variance unbiased (Rao and Wu's rescaling).
"""

import math
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

_PERIODS, _PER_PERIOD, _REPLICATES = 8, 3, 4000
BLOCKS = _PERIODS * _PER_PERIOD
_NORMAL, _STUDENT = 1.959964, 2.119905  # At 97.5%; Student's for 8 * (3 - 1) degrees of freedom.
Blocks = NDArray[Any]  # (2, BLOCKS): the correct rows of each block, and its scored rows.


def in_blocks(totals: NDArray[Any], blocks: int = BLOCKS) -> Blocks:
    """From running totals (2, n) of correct and scored rows, at evenly spread rows."""
    ends = np.arange(blocks + 1) * totals.shape[1] // blocks
    return np.diff(np.pad(totals, ((0, 0), (1, 0)))[:, ends])


@cache
def _weights() -> NDArray[Any]:
    chances, shape = [1 / _PER_PERIOD] * _PER_PERIOD, (_REPLICATES, _PERIODS)
    draws = np.random.default_rng(0).multinomial(_PER_PERIOD - 1, chances, shape)
    return draws.reshape(_REPLICATES, BLOCKS) * (_PER_PERIOD / (_PER_PERIOD - 1))


def accuracy(blocks: Blocks) -> float:
    return float(blocks[0].sum() / blocks[1].sum())


def _pulls(blocks: Blocks) -> NDArray[np.float64]:
    """How far each block moves the accuracy."""
    return np.asarray((blocks[0] - accuracy(blocks) * blocks[1]) / blocks[1].sum())


def _reach(pulls: NDArray[np.float64]) -> float:
    return _STUDENT * float((_weights() @ pulls).std())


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
