"""Reading embeddings from a store, from array files and tables, or from MegaFace's files."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from evaluators.identity.embeddings import Column, Embeddings
from stream.errors import InputError
from stream.importers.arrays import ArrayFile
from stream.importers.formats import open_input
from stream.importers.ids import Ids, column_by_ids
from stream.importers.interface import InputArray, whole_column
from stream.importers.locate import address, locate
from stream.importers.megaface import read_features, read_listing
from stream.runtime.progress import log
from stream.store.checks import check_feature_shape, check_widths, checked_features, rows_of
from stream.store.features import Features
from stream.store.folder import open_store
from stream.store.model import Split, where

ONLY = "only"  # The name of a file's set when it has just one.
TRAINED = ("pretrain", "train")
_SIDES = {"query": "query|probe|q", "gallery": "gallery|g"}
_NAMES = {
    "features": "f|feats?|features?|embeddings?",
    "labels": "labels?|pids?|identity|identities",
    "groups": "cams?|cam_?ids?|cameras?",
    "ids": "paths?|names?|files?|filenames?",
    "same": "(is_?)?same(_list)?",
}
_CHECKED_VALUES = 2**22


@dataclass(frozen=True, kw_only=True)
class ColumnFiles:
    """Where the user says that one set's columns are, each as FILE or FILE:NAME."""

    labels: str | None = None
    groups: str | None = None  # Cameras.
    ids: str | None = None
    same: str | None = None

    def by_role(self) -> dict[str, str]:
        return {role: text for role, text in asdict(self).items() if text}


NO_FILES = ColumnFiles()


def _named(names: Iterable[str], pattern: str) -> str | None:
    return next((name for name in names if re.fullmatch(pattern, name, re.IGNORECASE)), None)


def _matrix(sources: Sequence[InputArray]) -> Features:
    check_widths({source.name: source.shape[1] for source in sources})
    values, first = np.empty(0), 0
    for chunk in (chunk for source in sources for chunk in source.chunks()):
        if not first:
            values = np.empty((sum(s.shape[0] for s in sources), chunk.shape[1]), chunk.dtype)
        values = values.astype(np.result_type(values, chunk), copy=False)
        values[first : first + len(chunk)] = chunk
        first += len(chunk)
    return Features([values])


def column_from(text: str, role: str, home: Sequence[Path] = (), ids: Ids | None = None) -> Column:
    """The column that `text` names: FILE, FILE:NAME, or a NAME in the files `home`.

    It comes in the order of `ids`, if its file has those too.
    """
    paths, name = address(role, text, list(home))
    wanted = {name.lower()} if name else {"same", "issame", "identity"}
    files = [open_input(path, one_column=not name, wanted=wanted) for path in paths]
    return whole_column(column_by_ids(files, role, name, ids))


def _stored(split: Split) -> Embeddings:
    if split.name not in TRAINED:  # Those are long, and seldom scored.
        step = max(1, _CHECKED_VALUES // split.features.shape[1])
        for first in range(0, len(split), step):
            checked_features(split.features[first : first + step], rows_of(where(split), first))
    columns = {c: split.column(c) for c in ("labels", "groups", "ids") if c in split.columns}
    return Embeddings(where(split), split.features, **columns)


def _side(file: ArrayFile, side: str) -> Embeddings | None:
    """The arrays such as query_f and query_label, if the file has that side."""
    patterns = _NAMES | {"labels": f"{_NAMES['labels']}|ids?"}
    names = {r: _named(file.names, f"({_SIDES[side]})_?({p})") for r, p in patterns.items()}
    if not (name := names.pop("features")):
        return None
    label, array = f"{file.path}:{name}", file.array(name)
    if 0 in array.shape:
        missing = "no queries" if side == "query" else "no gallery rows"
        raise InputError(f"{label} is empty, so there are {missing}. Check how it was saved.")
    columns = {role: whole_column([file.column(role, own)]) for role, own in names.items() if own}
    opened = ArrayFile(file.path, {name: lambda: array})  # A .mat variable is read only once.
    rows = len(columns.get("labels", ()))
    if array.shape[1:] == (rows,) and array.shape[0] != rows:
        check_feature_shape(label, array.shape[::-1], array.dtype)
        log.info("%s has a column for each label, so it is transposed.", label)
        values = np.concatenate(list(array.chunks())).T
        return Embeddings(label, Features([checked_features(values, rows_of(label))]), **columns)
    return Embeddings(label, _matrix([opened.features(name)]), **columns)


def _megaface(listing: Path, folder: str | None, ending: str | None) -> Embeddings:
    paths, identities = read_listing(listing)
    features = read_features(paths, Path(folder) if folder else listing.parent, ending)
    labels = None if identities is None else np.array(identities, object)
    return Embeddings(str(listing), Features([features]), labels, ids=np.array(paths, object))


def _from_files(text: str, given: ColumnFiles, main: str) -> dict[str, Embeddings]:
    paths, name = address("embeddings", text, [])
    file = open_input(paths[0])
    if isinstance(file, ArrayFile) and name is None and len(paths) == 1:
        sides = {side: held for side in _SIDES if (held := _side(file, side))}
        if sides and (trained := _named(file.names, f"train_?({_NAMES['labels']})")):
            labels = whole_column([file.column("labels", trained)])
            sides["train"] = Embeddings(trained, Features([np.empty((len(labels), 0))]), labels)
        if sides:
            return {
                side: _with(own, given if side == main else NO_FILES) for side, own in sides.items()
            }
    found = {role: _named(file.names, _NAMES[role]) for role in ("labels", "groups", "ids", "same")}
    roles = {role: f":{own}" for role, own in found.items() if own} | given.by_role()
    same = roles.pop("same", None)
    sources = locate({"features": text} | roles, labelled=False)
    columns = {r: whole_column(sources[r]) for r in ("labels", "groups", "ids") if r in sources}
    flags = column_from(same, "flags", paths) if same else None
    return {ONLY: Embeddings(text, _matrix(sources["features"]), same=flags, **columns)}


def _with(embeddings: Embeddings, given: ColumnFiles) -> Embeddings:
    """The set with the `given` columns in place of its own."""
    names = embeddings.ids
    ids = None if names is None else Ids("", embeddings.name, lambda: names)
    columns: dict[str, Any] = {
        role: column_from(text, role, ids=None if role == "same" else ids)
        for role, text in given.by_role().items()
    }
    return replace(embeddings, **columns)


def open_sets(
    text: str, given: ColumnFiles = NO_FILES, side: str = "query"
) -> dict[str, Embeddings]:
    """The sets that `text` names, by split. The `given` columns belong to the set for `side`."""
    folder, _, split = text.rpartition(":")
    if Path(text).is_dir():
        sets = {name: _stored(split) for name, split in open_store(text).splits.items()}
    elif folder and Path(folder).is_dir() and not Path(text).exists():
        sets = {ONLY: _stored(open_store(folder)[split])}
    elif listing := re.fullmatch(r"(.+?\.json(?:_[0-9_]+)?)(?::([^:]*)(?::(.*))?)?", text, re.I):
        sets = {ONLY: _megaface(Path(listing[1]), listing[2], listing[3])}
    else:
        return _from_files(text, given, side)
    first = main_split(sets, side)
    return sets | {first: _with(sets[first], given)}


def main_split(sets: Mapping[str, Embeddings], side: str) -> str:
    """The split that serves as `side`, where a path stands for one set."""
    return next(n for n in (side, ONLY, "test", "query", "gallery", *TRAINED[::-1]) if n in sets)


def query_and_gallery(sets: Mapping[str, Embeddings]) -> tuple[Embeddings, Embeddings | None]:
    """The two sides of one file or store. One set alone has no gallery."""
    query = sets[main_split(sets, "query")]
    if ("query" in sets) != ("gallery" in sets) and "test" not in sets:
        missing = "no gallery" if "query" in sets else "no queries"
        raise InputError(
            f"There is {query.name}, but {missing}. Save both query_f and gallery_f, or name the "
            "queries and then the gallery. To score one set against itself, name it as PATH:NAME."
        )
    return query, sets.get("gallery") if "query" in sets else None
