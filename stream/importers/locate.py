"""From what the user typed (FILE, FILE:NAME, NAME or a pattern) to the sources of a split."""

import glob
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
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
    spelled,
    usual_name,
    whole_column,
)
from stream.runtime.progress import log
from stream.store.columns import COLUMNS

_SUFFIXES = ".arrow", ".parquet"
_SHARD_NUMBER = re.compile(r"(-?[0-9]+-of-[0-9]+.*|(?<=^part)-[0-9].*|[-_]?[0-9]+)?\.\w+$")


class _Address(NamedTuple):
    paths: list[Path]
    name: str | None


def in_number_order(path: str) -> list[tuple[int, str]]:
    """Sorts part2 before part10."""
    pieces = re.split(r"([0-9]+)", path)
    return [(int(piece) if i % 2 else 0, piece) for i, piece in enumerate(pieces)]


def _dataset_files(folder: Path, split: str | None) -> list[Path]:
    """The files of a Hugging Face data set's only split, or of `split`. Empty if it has none."""
    splits: dict[Path, list[Path]] = {}
    for pattern in ("*", "*/*", "*/*/*"):
        for path in folder.glob(pattern):
            inside = path.relative_to(folder)
            # Dataset.map leaves its results in cache files beside the data.
            is_stray = any(part.startswith((".", "cache-")) for part in inside.parts)
            if path.suffix in _SUFFIXES and not is_stray:
                shards = _SHARD_NUMBER.sub("*", path.name, 1) + path.suffix
                splits.setdefault(inside.with_name(shards), []).append(path)
    named = [name for name in splits if split in re.split(r"[\W_]", str(name))]
    if len(splits) > 1 and len(named) != 1:
        choices = ", ".join(sorted(f"'{folder / name}'" for name in splits)[:8])
        raise InputError(f"{folder} holds several sets of rows. Name one of them: {choices}.")
    return splits[named[0]] if named else next(iter(splits.values()), [])


def _files(pattern: str, split: str | None) -> list[Path]:
    files = []
    for match in [pattern] if Path(pattern).exists() else glob.glob(pattern):  # noqa: PTH207
        path = Path(match)
        if not (found := [path] if path.is_file() else _dataset_files(path, split)):
            raise InputError(
                f"{path} is a folder or a pipe, not a file. Name a file, several with a quoted "
                "pattern such as 'folder/part*.npy', or a folder of Arrow or Parquet files."
            )
        files += found
    return sorted(files, key=lambda path: in_number_order(str(path)))


def address(role: str, text: str, home: list[Path], split: str | None = None) -> _Address:
    """The files that `text` means, and the name of a part of them.

    `home` holds the features files, in which a bare name is sought. `split` chooses among the
    splits of a data set's folder.
    """
    is_folder_too = bool(home) and Path(text).is_dir() and "/" not in text
    if text and not is_folder_too and (paths := _files(text, split)):
        return _Address(paths, None)
    file, colon, name = text.rpartition(":")
    if file and (paths := _files(file, split)):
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


def say_how_read(files: Iterable[InputFile]) -> None:
    """Tells which lines of text files were not taken as rows. Like files share a note."""
    notes: dict[str, list[Path]] = {}
    numbered = []
    for file in files:
        if isinstance(file, DelimitedFile):
            if file.layout.numbered and file.layout.width > 1:
                numbered.append(file.path)
            layout, said = file.layout, []
            if layout.titles:
                lines = ", ".join(map(str, layout.titles))
                said.append(f"skipped as a title or comment: line {lines}")
            if layout.header_line:
                said.append(f"line {layout.header_line} is the header")
            if file.index:
                said.append("column 0 is an index, so it is no feature")
            notes.setdefault("; ".join(said), []).append(file.path)
    for note, paths in notes.items():
        if note:
            more = f" and {len(paths) - 1:,} more" if len(paths) > 1 else ""
            log.info("%s%s: %s.", paths[0], more, note)
    if numbered:
        log.warning(
            "%s starts with 0, 1..., which is taken as a row. If pandas wrote that as the names of "
            "the columns, pass --header.",
            numbered[0],
        )


def _below_pandas_header(
    file: InputFile, role: str, source: InputArray, rows: int, hints: Hints
) -> InputArray:
    """pandas heads a nameless series with 0, which only the number of rows tells from a value."""
    is_series = isinstance(file, DelimitedFile) and file.layout.numbered and file.layout.width == 1
    if not is_series or source.shape[0] != rows + 1:
        return source
    log.warning(
        "%s has one line too many, and starts with the header 0 that pandas writes, so that line "
        "is skipped. If it is a row, the files do not match.",
        file.path,
    )
    return DelimitedFile(file.path, replace(hints, header=True), one_column=True).column(role, None)


def _unasked(
    first: InputFile, home: list[Path], given: Collection[str], *, labelled: bool
) -> dict[str, _Address]:
    """The columns that the features files hold under their usual names, and labels if need be."""
    found = {}
    for role in COLUMNS:
        if role not in given and (name := usual_name(role, first.names)):
            found[role] = _Address(home, name)
            log.info("Taking the %s from '%s' in %s.", role, name, first.path)
    if labelled and "labels" not in {*given, *found}:
        if isinstance(first, DelimitedFile) or len(first.names) < 2:
            raise InputError(
                f"No labels were given, and {first.path} has no part named 'label'. "
                "Pass --labels FILE, or --labels COLUMN for a column of that file."
            )
        found["labels"] = _Address(home, None)
    return found


def _features(file: InputFile, name: str | None, drop: Collection[str]) -> InputArray:
    """A table's columns are taken out by their names before they are read, as they may be text."""
    named = {own: part for own in drop if (part := spelled(own, file.names))}
    for part in named.values():
        file.column("ids", part)
    features, others = file.features(name), [own for own in drop if own not in named]
    return features.without(others) if others else features


def locate(
    given: Mapping[str, str],
    hints: Hints = NO_HINTS,
    labelled: bool = True,
    split: str | None = None,
    drop: Collection[str] = (),
) -> dict[str, list[InputArray]]:
    """For "features" and each column, its sources in order. `drop` names columns of the former."""
    home = address("features", given["features"], [], split)
    addresses = {
        role: home._replace(name=None)
        if text == given["features"] and home.name is None
        else address(role, text, home.paths, split)
        for role, text in given.items()
        if role != "features"
    }
    files: dict[Path, InputFile] = {}

    def opened(path: Path) -> InputFile:
        if (key := path.resolve()) not in files:
            names = [a.name for a in (home, *addresses.values()) if a.name and path in a.paths]
            one_column = path not in home.paths and not names
            files[key] = open_input(path, hints, one_column=one_column, wanted=names)
        return files[key]

    feature_files = [opened(path) for path in home.paths]
    addresses |= _unasked(feature_files[0], home.paths, addresses, labelled=labelled)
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
    features = [_features(file, home.name, drop) for file in feature_files]
    counts = [source.shape[0] for source in features]
    for role, sources in columns.items():
        own = list(map(opened, addresses[role].paths))
        expected = [sum(counts)] if len(own) == 1 else counts
        if len(sources) == len(own) == len(expected):
            columns[role] = [
                _below_pandas_header(file, role, source, rows, hints)
                for file, source, rows in zip(own, sources, expected, strict=True)
            ]
    say_how_read(files.values())
    return {"features": features} | {role: columns[role] for role in COLUMNS if role in columns}
