"""From what the user typed (FILE, FILE:NAME, NAME or a pattern) to the sources of a split."""

import glob
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from stream.errors import InputError
from stream.importers.arrays import open_hdf5, open_npy, open_npz
from stream.importers.matlab import open_matlab
from stream.importers.source import InputFile, Source, usual_name
from stream.importers.table import Table
from stream.progress import log
from stream.store.columns import COLUMNS


class _Address(NamedTuple):
    paths: list[Path]
    name: str | None


def in_number_order(path: str) -> list[tuple[int, str]]:
    """Sorts part2 before part10."""
    pieces = re.split(r"([0-9]+)", path)
    return [(int(piece) if i % 2 else 0, piece) for i, piece in enumerate(pieces)]


def _files(pattern: str) -> list[Path]:
    matches = [pattern] if Path(pattern).exists() else glob.glob(pattern)  # noqa: PTH207
    for path in map(Path, matches):
        if not path.is_file():
            raise InputError(
                f"{path} is a folder or a pipe, not a file. Name a file, or several with a quoted "
                "pattern such as 'folder/part*.npy'."
            )
    return [Path(match) for match in sorted(matches, key=in_number_order)]


def address(role: str, text: str, home: list[Path]) -> _Address:
    """`home` holds the features files, in which a bare name is sought."""
    is_folder_too = bool(home) and Path(text).is_dir() and "/" not in text
    if text and not is_folder_too and (paths := _files(text)):
        return _Address(paths, None)
    file, colon, name = text.rpartition(":")
    if file and (paths := _files(file)):
        return _Address(paths, name)
    if not home or (file and colon) or re.search(r"\.[A-Za-z]\w*$", text):
        raise InputError(f"{text} does not exist. Check the path given for the {role}.")
    return _Address(home, name)


def open_input(path: Path, header: bool | None, one_column: bool, wanted: set[str]) -> InputFile:
    with path.open("rb") as file:
        magic = file.read(10)
    if magic.startswith((b"MATLAB 5.0", b"MATLAB 7.3")) or path.suffix.lower() == ".mat":
        return open_matlab(path)
    if magic.startswith(b"\x93NUMPY") or path.suffix.lower() == ".npy":
        return open_npy(path)
    if magic.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return open_npz(path)
    if h5py.is_hdf5(path):
        return open_hdf5(path)
    return Table(path, header, one_column, wanted)


def _check_same_ids(features: InputFile, labels: InputFile) -> None:
    """Rows are paired by position, so where both files have ids, those must agree."""
    names = [usual_name("ids", file.names) for file in (features, labels)]
    if features is labels or None in names:
        return
    ours, theirs = (
        np.concatenate(list(file.column("ids", name).chunks()))
        for file, name in zip((features, labels), names, strict=True)
    )
    if ours.dtype != theirs.dtype:
        ours, theirs = ours.astype(str), theirs.astype(str)
    if len(ours) == len(theirs) and len(different := np.flatnonzero(ours != theirs)):
        row = different[0]
        raise InputError(
            f"Row {row} has id {ours[row]} in {features.path}, but {theirs[row]} in {labels.path}. "
            "Put both files in the same order."
        )


def locate(
    given: Mapping[str, str], header: bool | None, labelled: bool = True
) -> dict[str, list[Source]]:
    """For "features" and each column, its sources in order."""
    home = address("features", given["features"], [])
    addresses = {r: address(r, text, home.paths) for r, text in given.items() if r != "features"}
    files: dict[Path, InputFile] = {}

    def opened(path: Path) -> InputFile:
        if (key := path.resolve()) not in files:
            names = [a.name for a in (*addresses.values(),) if path in a.paths and a.name]
            wanted = {name.lower() for name in names if not name.lstrip("-").isdigit()}
            files[key] = open_input(path, header, path not in home.paths and not names, wanted)
        return files[key]

    feature_files = [opened(path) for path in home.paths]
    for role in COLUMNS:
        if role not in addresses and (name := usual_name(role, feature_files[0].names)):
            addresses[role] = _Address(home.paths, name)
            log.info("Taking the %s from '%s' in %s.", role, name, home.paths[0])
    if labelled and "labels" not in addresses:
        if isinstance(feature_files[0], Table) or len(feature_files[0].names) < 2:
            raise InputError(
                f"No labels were given, and {home.paths[0]} has no part named 'label'. "
                "Pass --labels FILE, or --labels COLUMN for a column of that file."
            )
        addresses["labels"] = _Address(home.paths, None)
    columns = {
        role: [opened(path).column(role, addresses[role].name) for path in addresses[role].paths]
        for role in COLUMNS
        if role in addresses
    }
    if "labels" in addresses and len(addresses["labels"].paths) == len(home.paths):
        for file, path in zip(feature_files, addresses["labels"].paths, strict=True):
            _check_same_ids(file, opened(path))
    return {"features": [file.features(home.name) for file in feature_files]} | columns
