"""Lists in delimited text: any table with named columns, order files, and CLOC's own CSV."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path

from extract.sources.columns import ROLE_NAMES, column_for
from extract.sources.lists import below, listed_source, zips_at
from extract.sources.source import ImageSource, Row, is_image_name, split_in, split_named
from stream.errors import InputError, suggest
from stream.importers.delimited import TOTALS, DelimitedFile
from stream.importers.interface import Hints, check_comparable_times
from stream.importers.interface import InputArray as Column
from stream.store.checks import rows_of
from stream.store.model import SPLITS

_SUFFIXES = (".csv", ".tsv", ".txt")


@dataclass(frozen=True)
class _List:
    table: DelimitedFile
    columns: dict[str, int]  # By role.

    def described(self) -> str:
        names = self.table.names
        places = (
            f"{role} in '{names[c]}'" if names else f"{role} in column {c}"
            for role, c in self.columns.items()
        )
        return f"{self.table.path.name}: {', '.join(places)}"

    @cached_property
    def sources(self) -> dict[str, Column]:
        name = str(self.table.path)
        return {role: self.table.column_at(f"{role}s", c, name) for role, c in self.columns.items()}

    def rows(self, root: Path, split: str | None) -> Iterator[Row]:
        place = rows_of(str(self.table.path))
        chunked = (source.chunks() for source in self.sources.values())
        columns = [chain.from_iterable(chunk.tolist() for chunk in chunks) for chunks in chunked]
        for row, values in enumerate(zip(*columns, strict=True)):
            cells = dict(zip(self.columns, values, strict=True))
            if "split" in cells and not (split := split_named(str(cells["split"]))):
                name = str(cells["split"])
                raise InputError(f"{place(row)}: '{name}' is not a split. {suggest(name, SPLITS)}")
            path = below(root, str(cells["path"]), place, row)
            if path.lower() in TOTALS:
                raise InputError(f"{place(row)} is a row of totals, not an image. Remove it.")
            group = str(cells["group"]) if "group" in cells else None
            yield Row(path, str(cells["label"]), None, split, cells.get("time"), group)


def _by_position(path: int, width: int) -> dict[str, int]:
    if path == 1 and width <= 3:  # An order file.
        return {"label": 0}
    if path == width - 1 and width >= 5:  # CLOC's CSV.
        return {"label": 0, "time": 2, "group": 3}
    return {}


def _open_list(path: Path, chosen: Mapping[str, str], hints: Hints) -> _List:
    wanted = [*chosen.values(), *chain.from_iterable(ROLE_NAMES.values())]
    table = DelimitedFile(path, hints, False, wanted, is_data=is_image_name)
    names = {role: column_for(role, table.names, chosen) for role in ROLE_NAMES}
    columns = {role: table.position(name) for role, name in names.items() if name}
    cells = list(zip(*table.first_rows(), strict=False))
    pictures = [
        c for c, texts in enumerate(cells) if sum(map(is_image_name, texts)) > len(texts) / 2
    ]
    if "path" not in columns and len(pictures) == 1:
        columns["path"] = pictures[0]
    # With no header, a column that counts the rows could be an index or the labels.
    if "path" in columns and "label" not in columns and (table.names or not table.index):
        others = [c for c in table.free_columns if c not in columns.values()]
        guess = {} if table.names else _by_position(columns["path"], len(others) + len(columns))
        guess = guess or ({"label": others[0]} if len(others) == len(columns) == 1 else {})
        columns |= {role: c for role, c in guess.items() if role not in chosen}
    for role in ("path", "label"):
        if role not in columns:
            held = f"Its columns are: {', '.join(table.names)}." if table.names else ""
            raise InputError(
                f"Which column of {path} holds each image's {role}? Pass --column {role}=NAME, "
                f"with a name or a position (0 is first, -1 last). {held}".strip()
            )
    return _List(table, {role: columns[role] for role in ROLE_NAMES if role in columns})


def _root(first: _List) -> Path:
    """The list's own folder, unless its first paths are found in a usual place near it."""
    home = Path(os.path.abspath(first.table.path)).parent  # noqa: PTH100
    paths = [row[first.columns["path"]].replace("\\", "/") for row in first.table.first_rows()]
    for root in (home, home / "images", home / "data", home.parent / "data"):
        if any(os.path.isfile(root / path) for path in paths):  # noqa: PTH113
            return root
    return home


def _source(
    lists: Sequence[tuple[_List, str | None]], images: Path | None, hints: Hints
) -> ImageSource:
    root = images or _root(lists[0][0])

    def rows() -> Iterator[Row]:
        times = [one.sources["time"] for one, _ in lists if "time" in one.columns]
        check_comparable_times({column.name: column.dated for column in times}, hints)
        for one, split in lists:
            yield from one.rows(root, split)

    kind = f"a list of images below {root} ({'; '.join(one.described() for one, _ in lists)})"
    files = [one.table.path for one, _ in lists]
    source = listed_source(kind, files, rows, root, zips_at(root) if images else [])
    return replace(source, has_columns=True)


def open_table(
    path: Path, images: Path | None, chosen: Mapping[str, str], hints: Hints
) -> ImageSource:
    return _source([(_open_list(path, chosen, hints), None)], images, hints)


def open_tables(
    folder: Path, images: Path | None, chosen: Mapping[str, str], hints: Hints
) -> ImageSource | None:
    """A folder with one list, or with a list for each split. Other text files are passed over."""
    files = sorted([*folder.glob("[!.]*"), *folder.glob("order_files/[!.]*")])
    lists, faults = [], []
    for path in files:
        if path.suffix.lower() in _SUFFIXES and path.is_file():
            try:
                lists.append((_open_list(path, chosen, hints), split_in(path.stem)))
            except InputError as fault:
                if split_in(path.stem):
                    faults.append(fault)
    if not lists:
        return None
    if faults:  # A split must not go missing unseen.
        raise faults[0]
    splits = [split for _, split in lists]
    if len(lists) > 1 and (None in splits or len(set(splits)) < len(splits)):
        names = ", ".join(one.table.path.name for one, _ in lists)
        raise InputError(
            f"{folder} holds several lists of images ({names}). Name the one to use, or keep one "
            "for each split, with pretrain, train or test in its name."
        )
    return _source(lists if len(lists) > 1 else [(lists[0][0], None)], images, hints)
