"""Streams that are used where they lie: arrays in memory, and folders of .npy files."""

import re
import zlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stream.errors import InputError, one_of
from stream.runtime.hashing import digest_of
from stream.store.checks import (
    check_every_row,
    check_feature_shape,
    check_row_counts,
    check_widths,
    checked_column,
    column_rows,
    rows_of,
)
from stream.store.columns import COLUMNS, coded
from stream.store.features import Features, InputChanged, MappedArray, RandomAccess
from stream.store.giveaways import giveaways, sampled_rows
from stream.store.model import SPLITS, Pieces, Split, Store, where
from stream.store.npy import mapped_npy

_FEATURE_FILE = re.compile(rf"(|.*_)({'|'.join(SPLITS)})_features\.npy")
SplitArrays = tuple[ArrayLike, ArrayLike] | Mapping[str, ArrayLike | None]


def _split(name: str, arrays: Mapping[str, tuple[str, MappedArray | NDArray[Any]]]) -> Split:
    """A split of `arrays`: for "features" and each column, a name for messages and the values."""
    columns = dict(arrays)
    source, features = columns.pop("features")
    check_feature_shape(source, features.shape, features.dtype)
    for role, (other, column) in columns.items():
        count = column_rows(other, role, column.shape)
        check_row_counts(source, features.shape[0], other, role, count)

    checksums: dict[str, int] = {}  # A write through a memory map may show in nothing else.

    def pieces(role: str) -> Pieces:
        other, column = columns[role]
        if isinstance(column, MappedArray):
            column = column.read(slice(None)).reshape(-1)
            checksum = zlib.crc32(column.view(np.uint8).data)
            if checksums.setdefault(role, checksum) != checksum:
                raise InputChanged.at(other)
        yield checked_column(column.reshape(-1), role, rows_of(other))

    files = [part.version for _, part in arrays.values() if isinstance(part, MappedArray)]
    version = digest_of([(file.size, file.modified) for file in files])
    return Split(name, Features([features]), tuple(columns), source, pieces, version)


def _store(splits: Mapping[str, Split], path: Path | None) -> Store:
    check_widths({where(split): split.features.shape[1] for split in splits.values()})
    return Store({name: splits[name] for name in SPLITS if name in splits}, path)


def _array(values: ArrayLike, name: str) -> tuple[str, NDArray[Any]]:
    try:
        return name, np.asarray(values)
    except (ValueError, TypeError) as error:
        raise InputError(f"{name} cannot be made a numpy array: {error}") from None


def split_over(name: str, given: SplitArrays) -> Split:
    """A split over arrays in memory, whose features are checked now."""
    if isinstance(given, tuple | list) and len(given) == 2:
        given = {"features": given[0], "labels": given[1]}
    if not isinstance(given, Mapping) or any(given.get(r) is None for r in ("features", "labels")):
        raise InputError(f"{name} needs features and labels, as a pair or in a dict.")
    arrays = {
        one_of("column", role, ("features", *COLUMNS)): _array(values, f"the {name} {role} array")
        for role, values in given.items()
        if values is not None
    }
    split, (source, matrix) = _split(name, arrays), arrays["features"]
    check_every_row(matrix, source)
    return split


def _refuse_giveaways(split: Split, names: Sequence[object], keep: Collection[object]) -> None:
    rows = sampled_rows(*split.features.shape)
    codes = coded(split.column("labels")[rows]).codes
    for column, fault in giveaways(RandomAccess(split.features)[rows], codes, rows).items():
        name = names[column] if len(names) == split.features.shape[1] else column
        if name not in keep and column not in keep:
            raise InputError(
                f"Column {name!r} of {where(split)} {fault}. Remove it, or if it is a feature, "
                f"pass keep=[{name!r}]."
            )


def from_arrays(
    features: ArrayLike,
    labels: ArrayLike,
    *,
    times: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    test: SplitArrays | None = None,
    pretrain: SplitArrays | None = None,
    keep: Collection[int | str] | int | str = (),
) -> Store:
    """A stream over arrays: `features` (rows, dim) and one label a row. Nothing is copied.

    `test` and `pretrain` are each (features, labels), or a dict of "features", "labels" and any of
    "times", "groups", "ids" and "norms". A column that gives the label away or counts the rows is
    refused, unless `keep` has its position, or its name in a data frame.

    >>> len(from_arrays([[0.0, 1.0], [1.0, 0.0]], ["cat", "dog"])["train"])
    2
    """
    train = {"features": features, "labels": labels, "times": times, "groups": groups}
    given = {"pretrain": pretrain, "train": train, "test": test}
    splits = {name: split_over(name, own) for name, own in given.items() if own is not None}
    store, names = _store(splits, None), list(getattr(features, "columns", ()))
    for split in splits.values():
        _refuse_giveaways(split, names, [keep] if isinstance(keep, int | str) else keep)
    return store


def _npy_split(name: str, features: Path, prefix: str) -> Split:
    paths = {role: features.with_name(f"{prefix}{role}.npy") for role in COLUMNS}
    if not paths["labels"].exists():
        raise InputError(f"{paths['labels']} is missing. Put the labels of {features.name} there.")
    found = {role: path for role, path in paths.items() if path.exists()} | {"features": features}
    return _split(name, {role: (str(path), mapped_npy(path)) for role, path in found.items()})


def open_npy_folder(path: Path) -> Store | None:
    """The .npy files in the folder `path`, or those whose names start as `path` does, if any."""
    folder = path if path.is_dir() else path.parent
    matches = [m for f in sorted(folder.glob("*.npy")) if (m := _FEATURE_FILE.fullmatch(f.name))]
    if folder != path:
        matches = [match for match in matches if match[1] in (path.name, f"{path.name}_")]
    prefixes = sorted({match[1] for match in matches})
    if len(prefixes) > 1:
        choices = ", ".join(str(folder / prefix.removesuffix("_")) for prefix in prefixes if prefix)
        raise InputError(f"{folder} holds several sets of features. Name one of: {choices}.")
    splits = {m[2]: _npy_split(m[2], folder / m[0], f"{m[1]}{m[2]}_") for m in matches}
    if not splits and (path / "full_features.npy").exists():
        splits = {"train": _npy_split("train", path / "full_features.npy", "")}
    return _store(splits, folder) if splits else None
