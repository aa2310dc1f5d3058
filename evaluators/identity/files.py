"""Reading embeddings from a store, from array files and tables, or from MegaFace's files."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from evaluators.identity.embeddings import Column, Embeddings
from stream.errors import InputError
from stream.importers.arrays import ArrayFile
from stream.importers.formats import open_input
from stream.importers.identities import TRAINING_SPLITS, store_training
from stream.importers.ids import Ids, column_by_ids
from stream.importers.interface import InputArray, InputFile, whole_column
from stream.importers.locate import address, locate
from stream.importers.megaface import read_features, read_listing
from stream.runtime.progress import log
from stream.store.checks import (
    check_every_row,
    check_feature_shape,
    check_widths,
    checked_features,
    rows_of,
)
from stream.store.features import Features
from stream.store.folder import open_store
from stream.store.model import Split, where

_ONLY = "only"  # The name of a file's set when it has just one.
_SIDES = {"query": "query|probe|q", "gallery": "gallery|g"}
_NAMES = {
    "features": "f|feats?|features?|embeddings?",
    "labels": "labels?|pids?|identity|identities",
    "groups": "cams?|cam_?ids?|cameras?",
    "ids": "paths?|names?|files?|filenames?",
    "same": "(is_?)?same(_list)?",
}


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


@dataclass(frozen=True)
class Sides:
    """The queries and the gallery, with what their files say of the training."""

    query: Embeddings
    gallery: Embeddings | None  # One set alone has none.
    trained: Sequence[Column] = ()  # Lists of the labels that were trained on.
    fitted_elsewhere: bool = False  # A projector was trained on rows that these files lack.

    @property
    def sets(self) -> list[Embeddings]:
        return [self.query] if self.gallery is None else [self.query, self.gallery]


@dataclass(frozen=True)
class _Contents:
    """What one argument names. The last two fields are as in `Sides`."""

    sets: dict[str, Embeddings]  # By split.
    trained: Sequence[Column] = ()
    fitted_elsewhere: bool = False


def first_named(names: Iterable[str], pattern: str) -> str | None:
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
    wanted = {name} if name else {"same", "issame", "identity"}
    files = [open_input(path, one_column=not name, wanted=wanted) for path in paths]
    return whole_column(column_by_ids(files, role, name, ids))


def _given_columns(given: ColumnFiles, names: Column | None, holder: str) -> dict[str, Any]:
    """The columns by role, in the order of the images' `names` where their files have those."""
    ids = None if names is None else Ids("", holder, lambda: names)
    return {
        role: column_from(text, role, ids=None if role == "same" else ids)
        for role, text in given.by_role().items()
    }


def _with(embeddings: Embeddings, given: ColumnFiles) -> Embeddings:
    """The set with the `given` columns in place of its own."""
    return replace(embeddings, **_given_columns(given, embeddings.ids, embeddings.name))


def _main_split(names: Collection[str], side: str) -> str:
    """The split that serves as `side`, where a path stands for one set."""
    order = side, _ONLY, "test", "query", "gallery", "train", "pretrain"
    return next(name for name in order if name in names)


def _stored(split: Split) -> Embeddings:
    check_every_row(split.features, where(split))
    columns = {c: split.column(c) for c in ("labels", "groups", "ids") if c in split.columns}
    return Embeddings(where(split), split.features, **columns)


def _from_store(folder: Path, chosen: str | None, given: ColumnFiles, side: str) -> _Contents:
    """The splits that may be scored, or only the `chosen` one."""
    store, training = open_store(folder), store_training(folder)
    main = store[_main_split(store.splits, side) if chosen is None else chosen]
    if main.name in training.fitted:
        raise InputError(
            f"The store's projector was fitted on {where(main)}, so those identities were trained "
            "on. Score another split, or extract the images again with --projector none."
        )
    trained = list(training.fitted)
    if chosen is None:
        sets = {main.name: _with(_stored(main), given)}
        others = [name for name in store.splits if name != main.name]
        sets |= {name: _stored(store[name]) for name in others if name not in TRAINING_SPLITS}
        trained += [name for name in others if name in training.presumed]
    else:
        sets = {_ONLY: _with(_stored(main), given)}
    labels = [store[name].column("labels") for name in trained]
    return _Contents(sets, labels, fitted_elsewhere=training.fitted_elsewhere)


def side_arrays(file: InputFile, side: str) -> dict[str, str]:
    """The names of the arrays such as query_f and query_label that the file has, by role."""
    patterns = _NAMES | {"labels": f"{_NAMES['labels']}|ids?"}
    names = {r: first_named(file.names, f"({_SIDES[side]})_?({p})") for r, p in patterns.items()}
    return {role: name for role, name in names.items() if name}


def _side_columns(file: InputFile, side: str) -> dict[str, Any]:
    names = side_arrays(file, side).items()
    return {role: whole_column([file.column(role, n)]) for role, n in names if role != "features"}


def _trained_in(file: InputFile) -> list[Column]:
    name = first_named(file.names, f"train_?({_NAMES['labels']})")
    return [whole_column([file.column("labels", name)])] if name else []


def _side(file: ArrayFile, side: str) -> Embeddings | None:
    """The queries or the gallery, if the file has their embeddings."""
    name = side_arrays(file, side).get("features")
    if name is None:
        return None
    label, array = f"{file.path}:{name}", file.array(name)
    if 0 in array.shape:
        missing = "no queries" if side == "query" else "no gallery rows"
        raise InputError(f"{label} is empty, so there are {missing}. Check how it was saved.")
    columns = _side_columns(file, side)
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


def _from_files(text: str, given: ColumnFiles, main: str) -> _Contents:
    paths, name = address("embeddings", text, [])
    file = open_input(paths[0])
    if isinstance(file, ArrayFile) and name is None and len(paths) == 1:
        sides = {side: held for side in _SIDES if (held := _side(file, side))}
        if sides:
            if main in sides:
                sides[main] = _with(sides[main], given)
            return _Contents(sides, _trained_in(file))
    found = {
        role: first_named(file.names, _NAMES[role]) for role in ("labels", "groups", "ids", "same")
    }
    roles = {role: f":{own}" for role, own in found.items() if own} | given.by_role()
    same = roles.pop("same", None)
    sources = locate({"features": text} | roles, labelled=False)
    columns = {r: whole_column(sources[r]) for r in ("labels", "groups", "ids") if r in sources}
    flags = column_from(same, "flags", paths) if same else None
    return _Contents({_ONLY: Embeddings(text, _matrix(sources["features"]), same=flags, **columns)})


def _contents(text: str, given: ColumnFiles, side: str) -> _Contents:
    """What `text` names. The `given` columns belong to the set that serves as `side`."""
    folder, _, split = text.rpartition(":")
    if Path(text).is_dir():
        return _from_store(Path(text), None, given, side)
    if folder and Path(folder).is_dir() and not Path(text).exists():
        return _from_store(Path(folder), split, given, side)
    if listing := re.fullmatch(r"(.+?\.json(?:_[0-9_]+)?)(?::([^:]*)(?::(.*))?)?", text, re.I):
        return _Contents({_ONLY: _with(_megaface(Path(listing[1]), listing[2], listing[3]), given)})
    return _from_files(text, given, side)


def open_sides(
    first: str,
    second: str | None = None,
    columns: ColumnFiles = NO_FILES,
    gallery_columns: ColumnFiles = NO_FILES,
) -> Sides:
    """The embeddings that a command names: both sides in `first`, or the gallery in `second`."""
    ours = _contents(first, columns, "query")
    query = ours.sets[_main_split(ours.sets, "query")]
    if second is not None:
        theirs = _contents(second, gallery_columns, "gallery")
        gallery = theirs.sets[_main_split(theirs.sets, "gallery")]
        elsewhere = ours.fitted_elsewhere or theirs.fitted_elsewhere
        return Sides(query, gallery, [*ours.trained, *theirs.trained], fitted_elsewhere=elsewhere)
    if gallery_columns.by_role():
        raise InputError(
            "--gallery-labels and --gallery-cameras go with a second file, GALLERY. For a matrix "
            "of distances, write: score-identities retrieval --distances FILE."
        )
    if ("query" in ours.sets) != ("gallery" in ours.sets) and "test" not in ours.sets:
        missing = "no gallery" if "query" in ours.sets else "no queries"
        raise InputError(
            f"There is {query.name}, but {missing}. Save both query_f and gallery_f, or name the "
            "queries and then the gallery. To score one set against itself, name it as PATH:NAME."
        )
    gallery_split = "gallery" if "gallery" in ours.sets else "test"
    own = ours.sets[gallery_split] if "query" in ours.sets else None
    return Sides(query, own, ours.trained, fitted_elsewhere=ours.fitted_elsewhere)


def open_labels(file: InputFile, columns: ColumnFiles, gallery_columns: ColumnFiles) -> Sides:
    """Both sides with no features, for a matrix of distances: from `file`, or as given."""
    sets = []
    for side, given in (("query", columns), ("gallery", gallery_columns)):
        found = _side_columns(file, side)
        found |= _given_columns(given, found.get("ids"), str(file.path))
        if not len(found.get("labels", ())):
            flag = "--labels" if side == "query" else "--gallery-labels"
            raise InputError(
                f"There are no {side} labels for the distances. Name their file with {flag}, or "
                f"save them as {side}_label in a .mat or .npz file."
            )
        sets.append(
            Embeddings(f"the {side}", Features([np.empty((len(found["labels"]), 0))]), **found)
        )
    return Sides(sets[0], sets[1], _trained_in(file))
