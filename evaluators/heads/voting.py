"""Majority votes over nearest neighbours, for several k in one pass."""

import numpy as np
from numpy.typing import NDArray

from stream.compiled import compiled


@compiled
def votes(
    labels: NDArray[np.int32],
    distances: NDArray[np.float32],
    ks: NDArray[np.int64],
    by_distance: bool,
    to_smallest: bool,
) -> NDArray[np.int32]:
    """labels and distances (n, K), ascending ks (c,) -> the winners among the k nearest (n, c).

    A class's total only grows, so after each neighbour the leader is the old one or that
    neighbour's class. Missing neighbours have label -1.
    """
    winners = np.empty((len(labels), len(ks)), np.int32)
    largest = np.int32(0)
    for r in range(len(labels)):
        for j in range(ks[-1]):
            largest = max(largest, labels[r, j])
    totals = np.zeros(largest + 1)
    precedence = np.arange(largest + 1)  # In a tie, the lower wins.
    for r in range(len(labels)):
        leader, lead, leader_precedence, used = -1, 0.0, 0, 0
        for column in range(len(ks)):
            while used < ks[column] and labels[r, used] >= 0:
                weight = 1.0
                if by_distance and distances[r, used] > 0:
                    if distances[r, 0] == 0:  # Neighbours at distance 0 vote alone.
                        break
                    weight /= distances[r, used]
                label = np.uint32(labels[r, used])
                if not to_smallest:
                    precedence[label] = used if totals[label] == 0 else precedence[label]
                total = totals[label] = totals[label] + weight
                ahead = (total > lead) | ((total == lead) & (precedence[label] < leader_precedence))
                leader = labels[r, used] if ahead else leader
                leader_precedence = precedence[label] if ahead else leader_precedence
                lead = max(lead, total)
                used += 1
            winners[r, column] = leader
        for j in range(used):
            totals[np.uint32(labels[r, j])] = 0
    return winners
