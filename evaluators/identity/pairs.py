"""Verification as LFW scores it: accuracy over folds, and the true accept rate at a FAR.

Which rows make each pair is told by pairs.txt, by flags, or by the groups that a pair source gave.
"""

import math
import re
import unicodedata
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from evaluators.identity.embeddings import Embeddings, Scores
from stream.errors import InputError
from stream.importers.pairs import PAIR_GROUP, USUAL_FOLDS, read_pairs, unshuffled_folds
from stream.store.features import RandomAccess

USUAL_FARS = (0.001, 0.01)
THRESHOLDS = np.arange(0, 4, 0.01)
_BLOCK_VALUES, _ROC_POINTS = 2**20, 200
Floats = NDArray[np.float64]


class Pairs(NamedTuple):
    rows: NDArray[np.int64]  # (pairs, 2)
    same: NDArray[np.bool_]
    folds: NDArray[np.int64]


def has_pairs(embeddings: Embeddings) -> bool:
    groups = embeddings.groups
    grouped = groups is not None and bool(PAIR_GROUP.fullmatch(str(groups[0])))
    return grouped or embeddings.same is not None


def _in_turn(embeddings: Embeddings, pairs: int, of: str) -> np.ndarray:
    if len(embeddings) != 2 * pairs:
        raise InputError(
            f"{embeddings.name} has {len(embeddings):,} rows for the {pairs:,} pairs of {of}. Give "
            "two rows for each pair in turn, or the images' names with --ids and --pairs."
        )
    return np.arange(2 * pairs).reshape(pairs, 2)


def _stem(path: object) -> str:
    name = re.split(r"[/\\]", unicodedata.normalize("NFC", str(path)).strip())[-1]
    return re.sub(r"(_[0-9]+)\.\D.*$", r"\1", name)


def _listed(embeddings: Embeddings, path: Path) -> Pairs:
    pairs = read_pairs(path)
    same = np.array([pair.first.name == pair.second.name for pair in pairs])
    folds = np.array([pair.fold for pair in pairs])
    if embeddings.ids is None:
        return Pairs(_in_turn(embeddings, len(pairs), str(path)), same, folds)
    index = {_stem(name): row for row, name in enumerate(embeddings.ids)}
    stems = [_stem(photo.stem) for pair in pairs for photo in (pair.first, pair.second)]
    if missing := [stem for stem in dict.fromkeys(stems) if stem not in index]:
        raise InputError(
            f"{len(missing):,} images of {path} are not in {embeddings.name}, such as "
            f"'{missing[0]}'; its ids look like '{embeddings.ids[0]}'. Embed every listed image."
        )
    return Pairs(np.array([index[stem] for stem in stems]).reshape(-1, 2), same, folds)


def _grouped(embeddings: Embeddings) -> Pairs:
    members: dict[tuple[int, int], list[int]] = {}
    assert embeddings.groups is not None
    for row, group in enumerate(embeddings.groups):
        if not (match := PAIR_GROUP.fullmatch(str(group))):
            raise InputError(f"{embeddings.name}, row {row}: '{group}' is not like fold0-pair0.")
        members.setdefault((int(match[2]), int(match[1])), []).append(row)
    keys = sorted(members)
    for expected, key in enumerate(keys):
        if key[0] != expected or len(members[key]) != 2:
            raise InputError(
                f"Pair {expected} of {embeddings.name} does not have two rows. If an image could "
                "not be read (see skipped.csv), restore it and extract again."
            )
    rows, labels = np.array([members[key] for key in keys]), embeddings.identities
    return Pairs(rows, labels[rows[:, 0]] == labels[rows[:, 1]], np.array(keys)[:, 1])


def pairs_of(embeddings: Embeddings, listing: Path | None) -> Pairs:
    if listing:
        return _listed(embeddings, listing)
    if not has_pairs(embeddings):
        raise InputError(
            f"Which rows of {embeddings.name} are pairs? Pass --pairs pairs.txt, or --same FILE "
            "with a flag for every two rows."
        )
    if (same := embeddings.same) is None:
        return _grouped(embeddings)
    words = {"1": True, "true": True, "0": False, "false": False}
    if odd := [flag for flag in same.tolist() if str(flag).lower() not in words]:
        raise InputError(f"'{odd[0]}' cannot say whether a pair is of one person. Write 1 or 0.")
    flags = np.array([words[str(flag).lower()] for flag in same.tolist()])
    folds = np.array(unshuffled_folds(len(flags), min(USUAL_FOLDS, len(flags))))
    return Pairs(_in_turn(embeddings, len(flags), "the flags"), flags, folds)


def _distances(embeddings: Embeddings, rows: NDArray[np.int64]) -> Floats:
    """Each pair's squared distance, between unit vectors. A zero row is at 2 from all."""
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
    """Accuracy over folds, and TAR over all pairs at once. `fars` are shares, as in papers."""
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
