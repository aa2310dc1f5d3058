"""Lists of images: any table with named columns, order files, and CLOC's own CSV."""

import os
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from extract.sources.columns import ROLE_NAMES, column_for
from extract.sources.lists import below, listed_source, zips_at
from extract.sources.persons import camera_in
from extract.sources.source import (
    Asked,
    ImageSource,
    Row,
    digest_of_texts,
    is_image_name,
    split_in,
    split_named,
    split_of_folders,
)
from extract.sources.trees import Tree
from stream.errors import InputError, suggest
from stream.importers.cells import TOTALS
from stream.importers.delimited import DelimitedFile
from stream.importers.formats import open_input
from stream.importers.interface import InputArray as Column
from stream.importers.interface import check_comparable_times
from stream.store.checks import rows_of
from stream.store.model import SPLITS

_DELIMITED, _TYPED = (".csv", ".tsv", ".txt"), (".jsonl", ".parquet")
_FIRST_ROWS = 60
_MARKS_A_SPLIT = re.compile(r"(is|in)?[-_ ]?(train|training|test|val)([-_ ]?(img|image|set))?")
_FROM_PATH: dict[str, Callable[[str], str | None]] = {"split": split_of_folders, "group": camera_in}


@dataclass(frozen=True)
class _List:
    path: Path
    places: dict[str, str]  # By role, its column as a message names it.
    column: Callable[[str], Column]  # Of a role.
    first_paths: list[str]
    label_guessed: bool = False  # A header does not name the label, and no other column is left.

    @cached_property
    def columns(self) -> dict[str, Column]:
        return {role: self.column(role) for role in self.places}

    def paths_give(self, role: str, chosen: Mapping[str, str]) -> bool:
        """Whether every path names a split's folder or a camera, and not all the same split."""
        tell = _FROM_PATH[role]
        if role in {*self.places, *chosen} or not all(map(tell, self.first_paths)):
            return False
        found = {tell(str(path).replace("\\", "/")) for path in self.columns["path"].values()}
        return None not in found and (role == "group" or len(found) > 1)

    def rows(self, root: Path, split: str | None, from_path: Sequence[str]) -> Iterator[Row]:
        place = rows_of(str(self.path))
        for row, values in enumerate(zip(*map(Column.values, self.columns.values()), strict=True)):
            cells = dict(zip(self.places, values, strict=True))
            path = below(root, str(cells["path"]), place, row)
            cells |= {role: _FROM_PATH[role](path) for role in from_path}
            if "split" in cells and not (split := split_named(str(cells["split"]))):
                name = str(cells["split"])
                raise InputError(f"{place(row)}: '{name}' is not a split. {suggest(name, SPLITS)}")
            if path.lower() in TOTALS:
                raise InputError(f"{place(row)} is a row of totals, not an image. Remove it.")
            group = str(cells["group"]) if "group" in cells else None
            yield Row(path, str(cells["label"]), None, split, cells.get("time"), group)


def _check_roles(path: Path, roles: Sequence[str], names: Sequence[str], asked: Asked) -> None:
    marks = [name for name in names if _MARKS_A_SPLIT.fullmatch(name.lower())]
    if marks and "split" not in {*roles, *asked.columns}:
        raise InputError(
            f"The column '{marks[0]}' of {path} may mark the splits. Write train or test in a "
            "column named split, or pass --column split= if there are none."
        )
    for role in ("path", "label"):
        if role not in roles:
            held = f"Its columns are: {', '.join(names)}." if names else ""
            raise InputError(
                f"Which column of {path} holds each image's {role}? Pass --column {role}=NAME, "
                f"with a name or a position (0 is first, -1 last). {held}".strip()
            )


def _by_position(path: int, width: int) -> dict[str, int]:
    if path == 1 and width <= 3:  # An order file.
        return {"label": 0}
    if path == width - 1 and width >= 5:  # CLOC's CSV.
        return {"label": 0, "time": 2, "group": 3}
    return {}


def _delimited(path: Path, asked: Asked) -> _List:
    chosen = asked.columns
    wanted = [*chosen.values(), *chain.from_iterable(ROLE_NAMES.values())]
    table = DelimitedFile(path, asked.hints, False, wanted, is_data=is_image_name)
    names = {role: column_for(role, table.names, chosen) for role in ROLE_NAMES}
    columns = {role: table.position(name) for role, name in names.items() if name}
    cells = list(zip(*table.first_rows(), strict=False))
    pictures = [
        c for c, texts in enumerate(cells) if sum(map(is_image_name, texts)) > len(texts) / 2
    ]
    if "path" not in columns and len(pictures) == 1:
        columns["path"] = pictures[0]
    for c, texts in enumerate(cells):
        if c not in columns.values() and "split" not in chosen and all(map(split_named, texts)):
            columns.setdefault("split", c)
    named = "label" in columns
    # With no header, a column that counts the rows could be an index or the labels. In a file such
    # as train_test_split.txt, the one other column marks the splits.
    divides = all(word in path.stem.lower() for word in ("train", "test"))
    if "path" in columns and not named and not divides and (table.names or not table.index):
        others = [c for c in table.free_columns if c not in columns.values()]
        guess = {} if table.names else _by_position(columns["path"], len(others) + len(columns))
        guess = {role: c for role, c in guess.items() if c in others}
        only = len(others) == 1 and not columns.keys() - {"path", "split"}
        guess = guess or ({"label": others[0]} if only else {})
        columns |= {role: c for role, c in guess.items() if role not in chosen}
    _check_roles(path, list(columns), table.names, asked)
    return _List(
        path,
        {r: f"'{table.names[c]}'" if table.names else f"column {c}" for r, c in columns.items()},
        lambda role: table.column_at(f"{role}s", columns[role], str(path)),
        [text.replace("\\", "/") for text in cells[columns["path"]]],
        label_guessed=bool(table.names) and not named,
    )


def _typed(path: Path, asked: Asked) -> _List:
    table = open_input(path, asked.hints)
    names = {
        role: name for role in ROLE_NAMES if (name := column_for(role, table.names, asked.columns))
    }
    _check_roles(path, list(names), table.names, asked)
    first = islice(table.column("paths", names["path"]).values(), _FIRST_ROWS)
    return _List(
        path,
        {role: f"'{name}'" for role, name in names.items()},
        lambda role: table.column(f"{role}s", names[role]),
        [str(text).replace("\\", "/") for text in first],
    )


def _open_list(path: Path, asked: Asked) -> _List:
    return (_typed if path.suffix.lower() in _TYPED else _delimited)(path, asked)


def _root(one: _List, top: Path | None) -> Path | None:
    """The usual place near the list, or near the `top` of its source, that has its first images."""
    home = Path(os.path.abspath(one.path)).parent  # noqa: PTH100
    roots = [home, home / "images", home / "data", home.parent / "data", home / one.path.stem]
    if top:
        roots += [Path(os.path.abspath(top / inner)) for inner in ("", "images", one.path.stem)]  # noqa: PTH100
    for root in roots:
        if any(os.path.isfile(root / path) for path in one.first_paths):  # noqa: PTH113
            return root
    return None


def _source(
    lists: Sequence[tuple[_List, str | None]],
    top: Path | None,
    asked: Asked,
    *,
    zipped: bool = False,
) -> ImageSource:
    """Each list's paths may start in a folder of their own. Ids start in the one that holds all."""
    found = [asked.images or _root(one, top) for one, _ in lists]
    usual = next(filter(None, found), Path(os.path.abspath(lists[0][0].path)).parent)  # noqa: PTH100
    roots = [own or usual for own in found]
    root = asked.images or Path(os.path.commonpath(roots))
    roles = ["group"] if lists[0][1] else list(_FROM_PATH)
    from_path = [r for r in roles if all(one.paths_give(r, asked.columns) for one, _ in lists)]

    def rows() -> Iterator[Row]:
        times = [one.columns["time"] for one, _ in lists if "time" in one.places]
        check_comparable_times({column.name: column.dated for column in times}, asked.hints)
        for (one, split), own in zip(lists, roots, strict=True):
            prefix = "".join(f"{part}/" for part in own.relative_to(root).parts)
            for row in one.rows(own, split, from_path):
                yield row._replace(id=prefix + row.id) if prefix else row

    def described(one: _List) -> str:
        places = one.places | dict.fromkeys(from_path, "the path")
        return f"{one.path.name}: {', '.join(f'{role} in {at}' for role, at in places.items())}"

    kind = f"a list of images below {root} ({'; '.join(described(one) for one, _ in lists)})"
    files = [one.path for one, _ in lists]
    source = listed_source(kind, files, rows, root, zips_at(root) if asked.images or zipped else [])
    if from_path:
        source = replace(source, fingerprint=digest_of_texts([source.fingerprint, *from_path]))
    return replace(source, has_columns=True)


def open_table(path: Path, asked: Asked) -> ImageSource:
    return _source([(_open_list(path, asked), None)], None, asked)


def open_tables(tree: Tree, splits: Mapping[str, str | None], asked: Asked) -> ImageSource:
    """The lists with these names, each of which holds that split. X.zip may stand for X/."""
    if not tree.on_disk:
        raise InputError(f"Lists are not read from within an archive. Unpack {tree.path}.")
    lists = [(_open_list(tree.path / name, asked), split) for name, split in splits.items()]
    return _source(lists, tree.path, asked, zipped=True)


class Lists(NamedTuple):
    """What a folder's lists come to: a source, or why they are none, or nothing at all."""

    source: ImageSource | None = None
    doubt: str = ""
    usable: Sequence[Path] = ()  # Those that could each be a source alone.


def _split_of_list(name: str) -> str | None:
    return split_in(posixpath.splitext(name)[0])


def lists_in(tree: Tree, asked: Asked) -> Lists:
    """A folder is read by its lists if it has one, or one for each split, and no other."""
    if not tree.on_disk:
        return Lists()
    naming, lists, faults, others = tree.telling.lists, {}, [], []
    for name in tree.survey.others:
        at_top = name.removeprefix("order_files/").count("/") == 0 and name.lower().endswith(
            _DELIMITED
        )
        is_typed = name.lower().endswith(_TYPED) and (name in naming or "metadata" in name)
        if at_top or is_typed or (name in naming and name.lower().endswith(_DELIMITED)):
            try:
                lists[name] = _open_list(tree.path / name, asked)
            except InputError as fault:
                if name in naming:
                    faults.append(str(fault))
                elif _split_of_list(name):  # A split must not go missing unseen.
                    others.append(str(fault))
        elif name in naming:
            others.append(f"{tree.path / name} names images too, and is not read as a list.")
    splits = [_split_of_list(name) for name in lists]
    classes = {posixpath.basename(folder) for folder in tree.survey.folders}
    guessed = [one for one in lists.values() if one.label_guessed]
    if faults or (lists and others):
        doubt = [*faults, *others][0]
    elif not lists:
        return Lists()
    elif len(lists) > 1 and (None in splits or len(set(splits)) < len(splits)):
        doubt = (
            f"{tree.path} holds several lists of images ({', '.join(lists)}), and not one for each "
            "split with pretrain, train or test in its name."
        )
    elif len(lists) == 1 and splits[0] not in (None, "train"):
        doubt = f"{tree.path} has a list for '{splits[0]}' alone, and none for its other images."
    elif guessed and len([name for name in classes if not split_named(name)]) > 1:
        doubt = (
            f"The labels may be the folders, or {guessed[0].places['label']} in {guessed[0].path}. "
            "For that column, pass --column label=NAME."
        )
    else:
        paired = list(zip(lists.values(), splits if len(lists) > 1 else [None], strict=True))
        return Lists(_source(paired, tree.path, asked))
    return Lists(None, doubt, [one.path for one in lists.values()])
