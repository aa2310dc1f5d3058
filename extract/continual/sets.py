"""The sets that are trained on and scored, from images or stores, checked before any training."""

import random
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from extract.continual.alignment import read_landmarks
from extract.continual.options import UNSEEN, TrainingOptions
from extract.continual.readers import Decoder, FeatureReader, ImageReader, Numbers, RowReader
from extract.sources.catalogue import catalogued
from extract.sources.kinds import open_source
from extract.sources.source import (
    VALIDATION,
    ImageSource,
    Location,
    Row,
    digest_of_file,
    digest_of_texts,
    is_image_name,
    readable,
)
from extract.sources.trees import folder_tree, zip_tree
from stream.errors import InputError
from stream.importers.identities import JUNK, check_unseen, identity_key, store_training
from stream.runtime.progress import log
from stream.store.columns import as_integer, coded
from stream.store.features import RandomAccess
from stream.store.folder import open_store
from stream.store.manifest import MANIFEST

UNDIVIDED = "all"
_UNSEEN_SEED = 1993


@dataclass(frozen=True)
class SetSplit:
    """One split of a set."""

    reader: RowReader
    columns: dict[str, NDArray[Any]]  # "labels", and "ids" and "groups" where there are any.

    def __len__(self) -> int:
        return len(self.columns["labels"])

    def subset(self, rows: Numbers, *, lenient: bool) -> "SetSplit":
        columns = {name: column[rows] for name, column in self.columns.items()}
        return SetSplit(self.reader.subset(rows, lenient=lenient), columns)


@dataclass(frozen=True)
class IdentitySet:
    """SOURCE, or a set to embed."""

    path: Path
    splits: dict[str, SetSplit]
    fingerprint: str
    width: int | None = None  # Of stored features.
    fitted: Collection[object] = ()  # The labels that a store's own projector was fitted on.


def is_stored(path: Path) -> bool:
    return (path / MANIFEST).is_file() or any(path.glob("*_features.npy"))


def _stored(path: Path) -> IdentitySet:
    splits, texts, width = {}, [], 0
    for name, stored in open_store(path).splits.items():
        columns = {c: stored.column(c) for c in stored.columns if c not in ("times", "norms")}
        splits[name], width = (
            SetSplit(FeatureReader(RandomAccess(stored.features)), columns),
            stored.features.shape[1],
        )
        ends = np.concatenate([stored.features[:8], stored.features[-8:]])
        texts += [name, ends.tobytes().hex(), *map(str, columns["labels"])]
    fitted = (splits[name].columns["labels"].tolist() for name in store_training(path).fitted)
    return IdentitySet(path, splits, digest_of_texts(texts), width, set().union(*fitted))


def _column(texts: list[str]) -> NDArray[Any]:
    numbers = {text: as_integer(text) for text in set(texts)}
    if None in numbers.values():
        return np.array(texts, object)
    return np.array([numbers[text] for text in texts], np.int64)


def _unlabelled(path: Path) -> ImageSource:
    """Every image below a folder or in a zip, shuffled so that the first N are a fair sample."""
    files = (folder_tree(path) if path.is_dir() else zip_tree(path)).listing("")
    rows = [Row(readable(n), str(JUNK), place) for n, place in files if is_image_name(n)]
    random.Random(0).shuffle(rows)
    return ImageSource(
        "distractors", path, digest_of_texts(row.id for row in rows), lambda: iter(rows)
    )


def open_set(
    path: Path,
    decoder: Decoder,
    images: Path | None = None,
    landmarks: Path | None = None,
    layout: str | None = None,
    *,
    labelled: bool = True,
    trained: bool = False,
) -> IdentitySet:
    if is_stored(path):
        return _stored(path)
    unlisted = not labelled and (path.is_dir() or (path.is_file() and path.suffix == ".zip"))
    source = (
        _unlabelled(path) if unlisted else open_source(path, images, {"time": ""}, None, layout)
    )
    log.info("%s: %s.", path, source.kind)
    with catalogued(source, shuffle=False, seed=0) as catalogue:
        listed = {name or UNDIVIDED: rows for name, rows in catalogue.as_listed().items()}
    points = read_landmarks(landmarks) if landmarks else None
    splits = {}
    for name, rows in listed.items():
        columns = {"labels": _column([row.label for row in rows])}
        columns["ids"] = np.array([row.id for row in rows], object)
        if rows[0].group is not None:
            columns["groups"] = _column([str(row.group) for row in rows])
        lenient = trained and name in ("train", UNDIVIDED)
        splits[name] = SetSplit(
            ImageReader(source.root, rows, points, decoder, lenient=lenient), columns
        )
    texts = [source.fingerprint, *([digest_of_file(landmarks)] if landmarks else [])]
    return IdentitySet(path, splits, digest_of_texts(texts))


def training_split(found: IdentitySet) -> SetSplit:
    if split := found.splits.get("train") or found.splits.get(UNDIVIDED):
        return split
    raise InputError(
        f"{found.path} has no 'train' split, only: {', '.join(found.splits)}. Name the training "
        "identities as SOURCE, and this set with --eval."
    )


def hold_out(source: IdentitySet, share: float) -> tuple[IdentitySet, SetSplit]:
    """The source less a `share` of its training identities, and those identities' rows.

    The draw has a seed of its own, so that every run is scored on the same set.
    """
    training = training_split(source)
    labels, codes = coded(training.columns["labels"])
    keys = [identity_key(label) for label in labels]  # Two spellings of one name go together.
    people = sorted(set(keys) - {str(JUNK)})
    count = round(share * len(people))
    if not 2 <= count <= len(people) - 2:
        raise InputError(
            f"--unseen-share {share:g} holds out {count:,} of the {len(people):,} identities in "
            f"{source.path}, but scoring and training each need two or more. Change the share."
        )
    order = np.random.RandomState(_UNSEEN_SEED).permutation(
        len(people)
    )  # Its stream never changes.
    drawn = {people[at] for at in order[:count]}
    is_unseen = np.array([key in drawn for key in keys])[codes]
    if np.bincount(codes[is_unseen]).max() < 2:
        raise InputError(
            f"No held-out identity of {source.path} has two images, so nothing could match. Check "
            "that it has a folder or label for each identity, or raise --unseen-share."
        )
    log.info("Holding out %s of %s identities as '%s'.", f"{count:,}", f"{len(people):,}", UNSEEN)
    rest = training.subset(np.flatnonzero(~is_unseen), lenient=True)
    splits = {name: rest if own is training else own for name, own in source.splits.items()}
    return replace(source, splits=splits), training.subset(np.flatnonzero(is_unseen), lenient=False)


def scored_splits(found: IdentitySet, *, held_out: bool) -> dict[str, SetSplit]:
    """The splits to embed, by the name to store. With `held_out`, never one that is trained on."""
    gallery = found.splits.get("gallery") or found.splits.get("test")
    if gallery and "query" in found.splits:
        return {"query": found.splits["query"], "gallery": gallery}
    names = ["test", VALIDATION, "query", "gallery"]
    if not held_out:
        names += [UNDIVIDED, "train"]
    return next(({"test": found.splits[name]} for name in names if name in found.splits), {})


def with_distractors(probes: dict[str, SetSplit], distractors: IdentitySet) -> dict[str, SetSplit]:
    """Probes as `query`, and distractors as a `gallery` whose labels are all -1."""
    if len(distractors.splits) != 1 or len(probes) != 1:
        raise InputError(f"{distractors.path} and its probes must each be one split, or have none.")
    (split,) = distractors.splits.values()
    gallery = SetSplit(split.reader, {"labels": np.full(len(split), JUNK)})
    return {"query": probes["test"], "gallery": gallery}


def _files(split: SetSplit) -> dict[tuple[Path, int], str]:
    """Each image's name, by the file and the offset where it lies."""
    images = split.reader
    if not isinstance(images, ImageReader):
        return {}
    root = images.root.resolve()
    places = ((row.location or Location(row.id), row.id) for row in images.rows)
    return {(root / place.file, place.offset): name for place, name in places}


def _check_unseen(
    name: str, splits: dict[str, SetSplit], source: IdentitySet, *, separate: bool
) -> None:
    trained = training_split(source)
    labels = [label for split in splits.values() for label in set(split.columns["labels"].tolist())]
    if not separate:
        known = [*trained.columns["labels"].tolist(), *source.fitted]
        check_unseen(known, labels, f"'{name}'", f"--separate-ids {name}")
        return
    files = _files(trained)
    for split in splits.values():
        if shared := [image for place, image in _files(split).items() if place in files]:
            raise InputError(
                f"{len(shared):,} images of '{name}' are trained on, such as '{shared[0]}', so "
                "its identities are not separate. Score another set."
            )


def open_evals(
    options: TrainingOptions, source: IdentitySet, unseen: SetSplit | None, decoder: Decoder
) -> tuple[dict[str, dict[str, SetSplit]], dict[str, str]]:
    """Each set's splits, and its fingerprint. `unseen` is what was held out of `source`.

    With no --eval, the source's own test splits are a set.
    """

    def opened(name: str, path: Path, *, labelled: bool = True) -> IdentitySet:
        places = options.images.get(name), options.landmarks.get(name), options.layouts.get(name)
        same = path == source.path and not any(places)
        found = source if same else open_set(path, decoder, *places, labelled=labelled)
        if found.width != source.width:
            kinds = [f"{s.width}-d features" if s.width else "images" for s in (found, source)]
            raise InputError(
                f"{path} holds {kinds[0]}, but {source.path} holds {kinds[1]}. Give both as "
                "images, or extract both with the same backbone."
            )
        return found

    evals, fingerprints = {}, {}
    for name, path in options.evals.items():
        found = opened(name, path)
        evals[name], fingerprints[name] = scored_splits(found, held_out=False), found.fingerprint
        if not evals[name]:
            raise InputError(
                f"{path} has no split to score. Give it 'test', or 'query' and 'gallery'."
            )
        if name in options.distractors:
            others = opened(f"{name}.distractors", options.distractors[name], labelled=False)
            evals[name] = with_distractors(evals[name], others)
            fingerprints[name] += f" {others.fingerprint}"
    if not evals and (own := scored_splits(source, held_out=True)):
        log.info("No --eval was given, so the source's own %s become 'test'.", " and ".join(own))
        evals["test"], fingerprints["test"] = own, source.fingerprint
    if unseen is not None:
        evals[UNSEEN], fingerprints[UNSEEN] = {"test": unseen}, f"held out of {source.fingerprint}"
    if not evals:
        log.warning(
            "Only weights are saved. To score them, run again with --eval NAME=SOURCE, or train "
            "into another folder with --unseen-share 0.2."
        )
    for name, splits in evals.items():
        _check_unseen(name, splits, source, separate=name in options.separate_ids)
    return evals, fingerprints
