"""Opening the sets that are trained on and scored, from image sources or from stores."""

import random
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from extract.continual.alignment import read_landmarks
from extract.continual.inputs import Decoding, Images, Inputs, StoredFeatures
from extract.sources.folders import walk, zip_files
from extract.sources.recognising import open_source
from extract.sources.source import (
    VALIDATION,
    Row,
    Source,
    digest_of_file,
    digest_of_texts,
    is_image_name,
    readable,
)
from stream.errors import InputError
from stream.importers.identities import JUNK
from stream.runtime.progress import log
from stream.store.columns import as_integer
from stream.store.folder import open_store
from stream.store.manifest import MANIFEST

UNDIVIDED = "all"


@dataclass(frozen=True)
class Part:
    """One split of a set."""

    inputs: Inputs
    columns: dict[str, NDArray[Any]]  # "labels", and "ids" and "groups" where there are any.

    def __len__(self) -> int:
        return len(self.columns["labels"])


@dataclass(frozen=True)
class Set:
    path: Path
    parts: dict[str, Part]
    fingerprint: str
    width: int | None = None  # Of stored features.


def is_stored(path: Path) -> bool:
    return (path / MANIFEST).is_file() or any(path.glob("*_features.npy"))


def _stored(path: Path) -> Set:
    parts, texts, width = {}, [], 0
    for name, split in open_store(path).splits.items():
        columns = {c: split.column(c) for c in split.columns if c not in ("times", "norms")}
        parts[name], width = Part(StoredFeatures(split), columns), split.features.shape[1]
        ends = np.concatenate([split.features[:8], split.features[-8:]])
        texts += [name, ends.tobytes().hex(), *map(str, columns["labels"])]
    return Set(path, parts, digest_of_texts(texts), width)


def _column(texts: list[str]) -> NDArray[Any]:
    numbers = {text: as_integer(text) for text in set(texts)}
    if None in numbers.values():
        return np.array(texts, object)
    return np.array([numbers[text] for text in texts], np.int64)


def _unlabelled(path: Path) -> Source:
    """Every image below a folder or in a zip, shuffled so that the first N are a fair sample."""
    files = walk(path) if path.is_dir() else zip_files(path, "")
    rows = [Row(readable(n), str(JUNK), place) for n, place in files if is_image_name(n)]
    random.Random(0).shuffle(rows)
    return Source("distractors", path, digest_of_texts(row.id for row in rows), lambda: iter(rows))


def open_set(
    path: Path,
    decoding: Decoding,
    images: Path | None = None,
    landmarks: Path | None = None,
    *,
    labelled: bool = True,
    trained: bool = False,
) -> Set:
    if is_stored(path):
        return _stored(path)
    unlisted = not labelled and (path.is_dir() or (path.is_file() and path.suffix == ".zip"))
    source = _unlabelled(path) if unlisted else open_source(path, images, {"time": ""})
    log.info("%s: %s.", path, source.kind)
    members = {unicodedata.normalize("NFC", name): place for name, place in source.members()}
    splits: dict[str, list[Row]] = {}
    for row in source.rows():
        location = row.location or members.get(unicodedata.normalize("NFC", row.id))
        splits.setdefault(row.split or UNDIVIDED, []).append(row._replace(location=location))
    if not splits:
        raise InputError(f"{path} lists no images. Check that it was fetched whole.")
    points = read_landmarks(landmarks) if landmarks else None
    parts = {}
    for name, rows in splits.items():
        columns = {"labels": _column([row.label for row in rows])}
        columns["ids"] = np.array([row.id for row in rows], object)
        if rows[0].group is not None:
            columns["groups"] = _column([str(row.group) for row in rows])
        lenient = trained and name in ("train", UNDIVIDED)
        parts[name] = Part(Images(source.root, rows, points, decoding, lenient), columns)
    texts = [source.fingerprint, *([digest_of_file(landmarks)] if landmarks else [])]
    return Set(path, parts, digest_of_texts(texts))


def training_part(found: Set) -> Part:
    if part := found.parts.get("train") or found.parts.get(UNDIVIDED):
        return part
    raise InputError(
        f"{found.path} has no 'train' split, only: {', '.join(found.parts)}. Name the training "
        "identities as SOURCE, and this set with --eval."
    )


def scored_parts(found: Set, held_out: bool) -> dict[str, Part]:
    """By the split that each is stored as. With `held_out`, never those that are trained on."""
    if "query" in found.parts and "gallery" in found.parts:
        return {name: found.parts[name] for name in ("query", "gallery")}
    names = ["test", VALIDATION, "query", "gallery", *([] if held_out else [UNDIVIDED, "train"])]
    return next(({"test": found.parts[name]} for name in names if name in found.parts), {})


def with_distractors(probes: dict[str, Part], distractors: Set) -> dict[str, Part]:
    """Probes as `query`, and distractors as a `gallery` whose labels are all -1."""
    if len(distractors.parts) != 1 or len(probes) != 1:
        raise InputError(f"{distractors.path} and its probes must each be one split, or have none.")
    (part,) = distractors.parts.values()
    gallery = Part(part.inputs, {"labels": np.full(len(part), JUNK)})
    return {"query": probes["test"], "gallery": gallery}
