"""Which rows make each pair: by pairs.txt, by flags, or by the groups that a pair source gave."""

import re
import unicodedata
from pathlib import Path

import numpy as np

from evaluators.identity.embeddings import Embeddings
from evaluators.identity.pairs import Pairs
from stream.errors import InputError
from stream.importers.pairs import PAIR_GROUP, USUAL_FOLDS, read_pairs, unshuffled_folds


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
    for row, group in enumerate(() if embeddings.groups is None else embeddings.groups):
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
