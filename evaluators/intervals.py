"""95% intervals by a block bootstrap, since neighbouring rows are right or wrong together.

The rows are cut into consecutive blocks. A trend is fitted to the blocks' scores, so that a head's
steady progress is not taken for noise, and each replicate redraws the blocks' residuals.

Short blocks give a steady estimate. Long ones hold long bursts, and the luck of what a head has
learned, which outlasts any burst. Both are tried, and the wider interval stands.

Rows that no head could get right, as those before the first label is released, are wrong in every
stream. They lower a score and add nothing to its noise, so blocks may count the open rows apart.

Under --sample the question is how far the sampled rows' score may lie from the whole run's. Slow
changes are the same in both, so there the blocks are shorter still, and only those are tried.
"""

import math
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

BLOCKS, SAMPLED_BLOCKS, _REPLICATES = 24, 96, 4000
_NORMAL = 1.959964
_MIDDLES = (np.arange(8) + 0.5) / 8
# The terms of the trend (blocks, terms), and Student's 97.5% point for blocks - terms degrees.
_CUTS = {
    # A level for each three blocks, and for each of the first three, in which heads learn fastest.
    "short": (np.c_[np.eye(8).repeat(3, axis=0), np.eye(24)[:, :2]], 2.144787),
    "long": (np.stack([np.ones(8), _MIDDLES, np.log(_MIDDLES)], axis=1), 2.570582),
    "sampled": (np.eye(32).repeat(3, axis=0), 1.997730),
}
# (2 or 3, blocks): each block's correct rows, its scored rows, and its open rows if they are fewer.
Blocks = NDArray[Any]


def in_blocks(totals: NDArray[Any], blocks: int = BLOCKS) -> Blocks:
    """From running totals (2 or 3, n) of those counts, at evenly spread rows."""
    ends = np.arange(blocks + 1) * totals.shape[1] // blocks
    return np.diff(np.pad(totals, ((0, 0), (1, 0)))[:, ends])


@cache
def _covariance(cut: str, given: int) -> NDArray[np.float64]:
    """Of the given blocks' weights over the replicates, scaled to give the reach."""
    trend, student = _CUTS[cut]
    blocks, terms = trend.shape
    draws = np.random.default_rng(0).multinomial(blocks, [1 / blocks] * blocks, _REPLICATES)
    of_residuals = draws - draws @ trend @ np.linalg.pinv(trend)
    scale = student * math.sqrt(blocks / (blocks - terms))  # Fitting shrinks the residuals.
    return np.cov(scale * of_residuals.repeat(given // blocks, axis=1), rowvar=False, ddof=0)


def accuracy(blocks: Blocks) -> float:
    return float(blocks[0].sum() / blocks[1].sum())


def _open_accuracy(blocks: Blocks) -> float:
    return float(blocks[0].sum() / blocks[-1].sum())


def _pulls(blocks: Blocks) -> NDArray[np.float64]:
    """How far each block moves the accuracy."""
    return np.asarray((blocks[0] - _open_accuracy(blocks) * blocks[-1]) / blocks[1].sum())


def _reach(pulls: NDArray[np.float64]) -> float:
    cuts = ["sampled"] if len(pulls) == SAMPLED_BLOCKS else ["short", "long"]
    return math.sqrt(
        max(0.0, *(float(pulls @ _covariance(cut, len(pulls)) @ pulls) for cut in cuts))
    )


def interval(blocks: Blocks) -> list[float]:
    """Wilson's, for as many independent rows as would vary as much. So it stays within [0, 1]."""
    p, rows = _open_accuracy(blocks), float(blocks[-1].sum())
    share = rows / float(blocks[1].sum())
    if reach := _reach(_pulls(blocks)) / share:
        rows = min(rows, p * (1 - p) * (_NORMAL / reach) ** 2)
    prior = _NORMAL**2 / rows
    centre, half = p + prior / 2, math.sqrt(prior * (p * (1 - p) + prior / 4))
    low, high = (centre - half) / (1 + prior), (centre + half) / (1 + prior)
    return [
        min(share * max(low, 0.0), accuracy(blocks)),
        max(share * min(high, 1.0), accuracy(blocks)),
    ]


def difference(ours: Blocks, theirs: Blocks) -> tuple[float, list[float]]:
    """Our accuracy minus theirs, and its interval. Each replicate draws the same blocks of both.

    Two heads may differ on so few rows that a sample has none. So one is added on each side.
    """
    unseen = _NORMAL * math.sqrt(2) / float(ours[1].sum())
    reach = math.hypot(_reach(_pulls(ours) - _pulls(theirs)), unseen)
    change = accuracy(ours) - accuracy(theirs)
    return change, [max(change - reach, -1.0), min(change + reach, 1.0)]
