"""From what the user typed (FILE, FILE:NAME, NAME or a pattern) to the sources of a split."""

import glob
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from stream.errors import InputError
from stream.importers.delimited import DelimitedFile
from stream.importers.formats import open_input
from stream.importers.ids import (
    Ids,
    check_same_index,
    id_names,
    ids_in,
    in_order,
    matched_rows,
)
from stream.importers.interface import (
    NO_HINTS,
    Hints,
    InputArray,
    InputFile,
    usual_name,
    whole_column,
)
from stream.runtime.progress import log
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


def _columns(
    home: list[InputFile],
    files: list[InputFile],
    parts: Mapping[str, str | None],
    ids: list[InputArray],
    id_part: str | None,
) -> dict[str, list[InputArray]]:
    """The `parts` of `files` by role, in the order of the features in `home`.

    `ids` are the features' own, if they are in a third file, and `id_part` is the name given them.
    """
    taken = {name.lower() for role, name in parts.items() if name and role != "ids"}
    names = [] if files == home else id_names(files[0], home[0].names, id_part)
    theirs = ids_in(files, [name for name in names if name.lower() not in taken])
    ours = ids_in(home, id_names(home[0], files[0].names, id_part)) if theirs else []
    if theirs and ids:
        ours.append(Ids("", ids[0].name, partial(whole_column, ids)))
    rows = matched_rows(ours, theirs)
    if rows is None and files != home:
        check_same_index(home, files)
    return {
        role: in_order([file.column(role, name) for file in files], rows, theirs)
        for role, name in parts.items()
    }


def locate(
    given: Mapping[str, str], hints: Hints = NO_HINTS, labelled: bool = True
) -> dict[str, list[InputArray]]:
    """For "features" and each column, its sources in order."""
    home = address("features", given["features"], [])
    addresses = {r: address(r, text, home.paths) for r, text in given.items() if r != "features"}
    files: dict[Path, InputFile] = {}

    def opened(path: Path) -> InputFile:
        if (key := path.resolve()) not in files:
            names = [a.name for a in (*addresses.values(),) if path in a.paths and a.name]
            wanted = {name.lower() for name in names if not name.lstrip("-").isdigit()}
            files[key] = open_input(path, hints, path not in home.paths and not names, wanted)
        return files[key]

    feature_files = [opened(path) for path in home.paths]
    for role in COLUMNS:
        if role not in addresses and (name := usual_name(role, feature_files[0].names)):
            addresses[role] = _Address(home.paths, name)
            log.info("Taking the %s from '%s' in %s.", role, name, home.paths[0])
    if labelled and "labels" not in addresses:
        if isinstance(feature_files[0], DelimitedFile) or len(feature_files[0].names) < 2:
            raise InputError(
                f"No labels were given, and {home.paths[0]} has no part named 'label'. "
                "Pass --labels FILE, or --labels COLUMN for a column of that file."
            )
        addresses["labels"] = _Address(home.paths, None)
    by_files: dict[tuple[Path, ...], dict[str, str | None]] = {}
    for role in sorted(addresses, key=lambda role: role != "ids"):  # The others may need them.
        by_files.setdefault(tuple(addresses[role].paths), {})[role] = addresses[role].name
    columns: dict[str, list[InputArray]] = {}
    id_part = addresses["ids"].name if "ids" in addresses else None
    for paths, parts in by_files.items():
        apart = (
            [] if "ids" not in columns or addresses["ids"].paths == home.paths else columns["ids"]
        )
        columns |= _columns(feature_files, list(map(opened, paths)), parts, apart, id_part)
    features = [file.features(home.name) for file in feature_files]
    return {"features": features} | {role: columns[role] for role in COLUMNS if role in columns}
