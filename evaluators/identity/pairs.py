"""Verification as LFW scores it: accuracy over folds, and the true accept rate at a FAR."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from evaluators.identity.embeddings import Embeddings, Scores
from stream.errors import InputError
from stream.store.features import RandomAccess

USUAL_FARS = (0.001, 0.01)
THRESHOLDS = np.arange(0, 4, 0.01)
_BLOCK_VALUES, _ROC_POINTS = 2**20, 200
Floats = NDArray[np.float64]


class Pairs(NamedTuple):
    rows: NDArray[np.int64]  # (pairs, 2)
    same: NDArray[np.bool_]
    folds: NDArray[np.int64]


def _distances(embeddings: Embeddings, rows: NDArray[np.int64]) -> Floats:
    """Squared, between unit vectors. A zero row is at 2 from all."""
    features, found = RandomAccess(embeddings.features), []
    step = max(1, _BLOCK_VALUES // embeddings.features.shape[1])
    for first in range(0, len(rows), step):
        sides = np.array([features[own] for own in rows[first : first + step].T], np.float64)
        lengths = np.linalg.norm(sides, axis=2, keepdims=True)
        left, right = sides / np.where(lengths > 0, lengths, 1)
        found.append(np.where(lengths.all(0)[:, 0], np.square(left - right).sum(1), 2))
    return np.concatenate(found)


def _right(distances: Floats, same: NDArray[np.bool_]) -> NDArray[np.int64]:
    """How many pairs each threshold judges rightly."""
    accepted = [np.searchsorted(np.sort(distances[kind]), THRESHOLDS) for kind in (same, ~same)]
    return np.asarray(accepted[0] + np.count_nonzero(~same) - accepted[1])


def _accuracy(distances: Floats, pairs: Pairs, warnings: list[str]) -> Scores:
    masks = {int(fold): pairs.folds == fold for fold in np.unique(pairs.folds)}
    if len(masks) == 1:
        warnings.append("There is one fold, so none to choose its threshold on, and no accuracy.")
        return {"accuracy": None, "deviation": None, "folds": []}
    if plain := [str(fold) for fold, own in masks.items() if len(set(pairs.same[own])) == 1]:
        warnings.append(
            f"Only one class of pair, same or different, is in fold {', '.join(plain)} (counting "
            "from 0). Its accuracy and the others' thresholds are not comparable with LFW's."
        )
    right = np.array([_right(distances[own], pairs.same[own]) for own in masks.values()])
    chosen = (right.sum(0) - right).argmax(1)
    sizes = [np.count_nonzero(own) for own in masks.values()]
    shares = 100 * right[np.arange(len(right)), chosen] / sizes
    folds = zip(shares.tolist(), THRESHOLDS[chosen].round(2).tolist(), strict=True)
    return {
        "accuracy": float(shares.mean()),
        "deviation": float(shares.std()),
        "folds": [{"accuracy": share, "threshold": threshold} for share, threshold in folds],
    }


def _accepted(same: Floats, different: Floats, allowed: int) -> tuple[float, float]:
    """FAR and TAR at the widest threshold that accepts at most `allowed` different pairs."""
    threshold = different[allowed] if allowed < len(different) else np.inf
    far, tar = (100 * int(np.searchsorted(own, threshold)) / len(own) for own in (different, same))
    return far, tar


def verification(
    embeddings: Embeddings, pairs: Pairs, fars: Sequence[float] = USUAL_FARS
) -> Scores:
    """`fars` are shares, as papers give them. TAR is over all pairs at once."""
    if len(set(pairs.same)) == 1:
        kind = "one person" if pairs.same[0] else "two people"
        raise InputError(
            f"All {len(pairs.same):,} pairs are of {kind}, and verification needs both classes. "
            "Check the list of pairs."
        )
    if odd := [far for far in fars if not 0 <= far <= 1]:
        raise InputError(f"A FAR is a share from 0 to 1, such as 0.001, not {odd[0]}.")
    distances, warnings = _distances(embeddings, pairs.rows), list[str]()
    scores = _accuracy(distances, pairs, warnings)
    same, different = np.sort(distances[pairs.same]), np.sort(distances[~pairs.same])
    rates = {}
    for far in sorted(set(fars)):
        allowed = math.floor(Fraction(repr(far)) * len(different))
        reached, tar = _accepted(same, different, allowed)
        rates[f"{far:g}"] = {"TAR": tar, "FAR": reached}
        if far and not allowed:
            warnings.append(
                f"{len(different):,} pairs of two people are too few to measure a FAR of {far:g}. "
                "That TAR is the one with no false accept."
            )
        if allowed and reached < 100 * allowed / len(different):
            warnings.append(
                f"Pairs tie at the threshold for a FAR of {far:g}, and all are refused."
            )
    spread = np.unique(np.geomspace(1, len(different), _ROC_POINTS).round().astype(int))
    roc = np.array([_accepted(same, different, allowed) for allowed in (0, *spread)])
    return scores | {
        "at_far": rates,
        "pairs": len(distances),
        "same": len(same),
        "roc": {"FAR": roc[:, 0].tolist(), "TAR": roc[:, 1].tolist()},
        "warnings": warnings,
    }
