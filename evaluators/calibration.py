"""The expected calibration error: how far a head's confidence lies from its accuracy."""

import numpy as np
from numpy.typing import NDArray

_BINS, _ROWS_AT_ONCE = 15, 4096


def _is_chances(scores: NDArray[np.float32]) -> bool:
    chances = np.where(scores > -np.inf, scores, 0)
    return bool((chances >= 0).all() and np.allclose(chances.sum(axis=1), 1, atol=1e-3))


def _confidence(
    scores: NDArray[np.float32], said: NDArray[np.int32], *, chances: bool
) -> NDArray[np.float64]:
    """The probability of each row's prediction, and 0 where it has none."""
    table = np.nan_to_num(scores.astype(np.float64), nan=-np.inf, neginf=-1e300, posinf=1e300)
    if not chances:
        table = np.exp(table.clip(-1e300) - table.max(axis=1, keepdims=True, initial=-1e300))
        table /= table.sum(axis=1, keepdims=True)
    return np.asarray(table[np.arange(len(said)), said].clip(0, 1) * (said >= 0))


def calibration_error(
    scores: NDArray[np.float32], said: NDArray[np.int32], truth: NDArray[np.int32]
) -> float:
    """Of scores (n, C), which go through a softmax unless they are probabilities already."""
    spans = [slice(first, first + _ROWS_AT_ONCE) for first in range(0, len(said), _ROWS_AT_ONCE)]
    chances = all(_is_chances(scores[span]) for span in spans)
    sure = np.concatenate([_confidence(scores[s], said[s], chances=chances) for s in spans])
    bins = np.ceil(sure * _BINS).clip(1).astype(np.int64)
    return float(np.abs(np.bincount(bins, sure - (said == truth))).sum() / len(said))
