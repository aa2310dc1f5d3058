"""Columns among the features that are really the label, or the row's number."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MOST_SAMPLED, _FEWEST_SAMPLED, _SAMPLED_VALUES = 2048, 64, 2**20
_FEWEST_ALIKE = 8  # Rows that must fit a pattern for it to be more than chance, in a narrow table.
_FEWEST_RARER = 3  # Rows outside the commonest class. A sparse column may mark fewer by chance.


def sampled_rows(rows: int, dim: int) -> NDArray[np.int64]:
    """The rows to look at, ascending. They are not evenly spaced, as classes may come in turn."""
    count = min(rows, _MOST_SAMPLED, max(_FEWEST_SAMPLED, _SAMPLED_VALUES // dim))
    return np.sort(np.random.default_rng(0).choice(rows, count, replace=False))


def giveaways(
    features: NDArray[Any], codes: NDArray[np.int32], rows: NDArray[np.int64]
) -> dict[int, str]:
    """What is wrong with each such column, from a sample's features (n, d) and label codes (n,).

    `rows` numbers the first of them. Where every column is so, as in a toy, none is left over.
    """
    needed = max(_FEWEST_ALIKE, 2 * math.log2(features.shape[1]))
    found = {}
    if len(rows) >= needed:
        counts = (features[: len(rows)] == features[0] + (rows - rows[0])[:, None]).all(axis=0)
        if not counts.all():
            found = dict.fromkeys(np.flatnonzero(counts).tolist(), "counts the rows")
    _, firsts, classes = np.unique(codes, return_index=True, return_inverse=True)
    constant = (features == features[firsts][classes]).all(axis=0)
    rarer = len(codes) - np.bincount(classes).max()
    if rarer >= _FEWEST_RARER and len(codes) - len(firsts) >= needed and not constant.all():
        for column in np.flatnonzero(constant).tolist():
            if len(np.unique(features[firsts, column])) == len(firsts):
                found[column] = "gives the label away, with one value for each class"
    return found
