"""Majority votes over nearest neighbours, by whichever of two methods is quicker for k.

Both add up a class's weights nearest first, so they agree to the bit. Missing neighbours have
label -1 and an infinite distance.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluators.heads.interface import NONE, Neighbours
from stream.kernels.scalars import larger, smaller
from stream.runtime.compiler import compiled

_LARGEST_PAIRWISE_K = 32
_TILE = 128


@compiled
def _weight(distance: float, nearest: float) -> float:
    """1 / distance, but neighbours at distance 0 vote alone."""
    return 1 / np.float64(distance) if nearest > 0 else 1.0 * (distance == 0)


@compiled
def distance_weights(distances: NDArray[np.float32]) -> NDArray[np.float64]:
    """(n, k) -> (n, k)."""
    weights = np.empty(distances.shape)
    for r in range(len(distances)):
        for j in range(distances.shape[1]):
            weights[r, j] = _weight(distances[r, j], distances[r, 0])
    return weights


@compiled
def _pairwise(
    neighbours: Neighbours,
    ks: NDArray[np.int64],
    by_distance: bool,
    to_smallest: bool,
    weights: NDArray[Any],
) -> NDArray[np.int32]:
    """k^2 / 2 comparisons a row, but with a tile's rows in the vector lanes, and no branch.

    Neighbour j's total counts its class from j on, so a class's first member has the whole of it.
    weights: (k, _TILE) of ones, in the type that totals are to have.
    """
    all_labels, distances = neighbours
    winners = np.empty((len(all_labels), len(ks)), np.int32)
    labels, leaders = np.empty(weights.shape, all_labels.dtype), np.empty(_TILE, all_labels.dtype)
    totals, leads = np.empty(_TILE, weights.dtype), np.empty(_TILE, weights.dtype)
    for first in range(0, len(all_labels), _TILE):
        rows = smaller(_TILE, len(all_labels) - first)  # The lanes beyond these are never read out.
        for j in range(len(labels)):
            for r in range(rows):
                labels[j, r] = all_labels[np.uint64(first + r), j]
            for r in range(rows if by_distance else 0):
                row = np.uint64(first + r)
                weights[j, r] = _weight(distances[row, j], distances[row, 0])
        for column in range(len(ks)):
            for r in range(_TILE):
                leaders[r], leads[r] = NONE, 0
            for j in range(ks[column]):
                for r in range(_TILE):
                    totals[r] = weights[j, r]
                for i in range(j + 1, ks[column]):
                    for r in range(_TILE):
                        totals[r] += weights[i, r] * (labels[i, r] == labels[j, r])
                for r in range(_TILE):
                    label, total, leader = labels[j, r], totals[r], leaders[r]
                    wins_tie = to_smallest & (total == leads[r]) & (label < leader)
                    ahead = ((total > leads[r]) | wins_tie) & (label >= 0)
                    # Arithmetic, because a choice becomes a masked store, which AMD CPUs do slowly.
                    leaders[r] += ahead * (label - leader)
                    leads[r] = larger(leads[r], total)
            for r in range(rows):
                winners[first + r, column] = leaders[r]
    return winners


@compiled
def _tallied(
    neighbours: Neighbours, ks: NDArray[np.int64], by_distance: bool, to_smallest: bool
) -> NDArray[np.int32]:
    """k steps a row: totals only grow, so each step's leader is the old one or the new class."""
    labels, distances = neighbours
    winners = np.empty((len(labels), len(ks)), np.int32)
    totals = np.zeros(labels.max() + 1)
    precedence = np.arange(len(totals))  # In a tie, the lower wins.
    for r in range(len(labels)):
        leader, lead, used = NONE, 0.0, 0
        for column in range(len(ks)):
            while used < ks[column] and labels[r, used] >= 0:
                label = np.int64(labels[r, used])
                if not to_smallest and totals[label] == 0:
                    precedence[label] = used
                totals[label] += _weight(distances[r, used], distances[r, 0]) if by_distance else 1
                if totals[label] > lead or (
                    totals[label] == lead and precedence[label] < precedence[leader]
                ):
                    leader, lead = int(label), totals[label]
                used += 1
            winners[r, column] = leader
        for j in range(used):
            totals[labels[r, j]] = 0
    return winners


def votes(
    neighbours: Neighbours, ks: Sequence[int], *, by_distance: bool, to_smallest: bool
) -> NDArray[np.int32]:
    """(n, len(ks)): the winner among the k nearest, for each of the ascending `ks`."""
    counts = np.minimum(ks, neighbours.labels.shape[1])
    if counts[-1] > _LARGEST_PAIRWISE_K:
        return _tallied(neighbours, counts, by_distance, to_smallest)
    # Counts as short as the labels fill as many lanes.
    weights = np.ones((counts[-1], _TILE), np.float64 if by_distance else neighbours.labels.dtype)
    return _pairwise(neighbours, counts, by_distance, to_smallest, weights)


@compiled
def _ranked(
    neighbours: Neighbours,
    ks: NDArray[np.int64],
    by_distance: bool,
    to_smallest: bool,
    totals: NDArray[np.float64],
    best: NDArray[np.int32],
) -> None:
    """Sorts each row's classes into `best` (n, top), which holds NONE. `totals` (C,) holds 0."""
    labels, distances = neighbours
    for r in range(len(labels)):
        used = 0
        while used < ks[r] and labels[r, used] >= 0:
            weight = _weight(distances[r, used], distances[r, 0]) if by_distance else 1.0
            totals[labels[r, used]] += weight
            used += 1
        for place in range(best.shape[1]):
            leader, lead = NONE, 0.0
            for j in range(used):
                label, total = labels[r, j], totals[labels[r, j]]
                if total > lead or (to_smallest and total == lead and label < leader):
                    leader, lead = label, total
            if leader == NONE:
                break
            best[r, place], totals[leader] = leader, 0
        for j in range(used):
            totals[labels[r, j]] = 0


def ranking(
    neighbours: Neighbours, ks: NDArray[np.int64], top: int, *, by_distance: bool, to_smallest: bool
) -> NDArray[np.int32]:
    """(n, up to top): the classes with most votes among each row's ks[r] nearest, then NONE."""
    ks = np.minimum(ks, neighbours.labels.shape[1])
    best = np.full((len(ks), min(top, ks.max())), NONE, np.int32)
    _ranked(neighbours, ks, by_distance, to_smallest, np.zeros(neighbours.labels.max() + 1), best)
    return best
