"""WebDataset tars: the members that share a name up to its first dot are one sample."""

import json
import unicodedata
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from extract.sources.archives import Unreadable, read_bytes, tar_members
from extract.sources.columns import ROLE_NAMES, column_for
from extract.sources.source import (
    ImageSource,
    Location,
    Row,
    digest_of_texts,
    is_hidden,
    is_image_name,
    readable,
    split_in,
    split_named,
)
from stream.errors import InputError, suggest
from stream.importers.interface import Hints
from stream.importers.locate import in_number_order
from stream.store.checks import checked_column
from stream.store.columns import Place
from stream.store.model import SPLITS
from stream.store.times import settled_clock

_TEXT_MEMBERS = ("txt", *ROLE_NAMES["label"])


def _fields(root: Path, members: dict[str, Location], place: str) -> dict[str, Any]:
    """The sample's JSON, and its short text members by their extensions."""
    try:
        fields = json.loads(read_bytes(root, members["json"])) if "json" in members else {}
        for name in _TEXT_MEMBERS:
            if name in members:
                fields[name] = read_bytes(root, members[name]).decode("utf-8-sig").strip()
        return {**fields}
    except (ValueError, TypeError, RecursionError, Unreadable) as error:
        raise InputError(f"{place}: its label or JSON is damaged ({error}). Correct it.") from None


def _value(role: str, fields: dict[str, Any], chosen: Mapping[str, str], place: str) -> Any:
    name = column_for(role, fields, chosen) or ("txt" if role == "label" else None)
    if name is None:
        return None
    value = fields.get(name)
    if not isinstance(value, str | int | float):
        raise InputError(
            f"{place} has no {role}. Give each sample a .cls member or a .json with one, and pass "
            f"--column {role}=KEY for a key of another name. It has: {', '.join(fields) or 'none'}."
        )
    if role == "time":
        return value  # It is read together with the others.
    value = unicodedata.normalize("NFC", value.strip()) if isinstance(value, str) else value
    return checked_column(np.array([value], object), f"{role}s", lambda _: place).tolist()[0]


def _rows(root: Path, file: str, tar_split: str | None, chosen: Mapping[str, str]) -> list[Row]:
    samples: dict[str, dict[str, Location]] = {}
    for name, location in tar_members(root / file, file):
        folder, slash, base = name.rpartition("/")
        stem, dot, extension = base.partition(".")
        if dot and not is_hidden(name):
            members = samples.setdefault(readable(folder + slash + stem), {})
            if members.setdefault(extension.lower(), location) != location:
                raise InputError(f"{root / file} holds {name} twice. Give each sample its own key.")
    rows, downloaded = [], True
    for key, members in samples.items():
        place = f"{root / file}, sample '{key}'"
        fields = _fields(root, members, place)
        downloaded = downloaded and key.isdigit() and fields.get("key") == key
        label, time, group, named = (
            _value(role, fields, chosen, place) for role in ("label", "time", "group", "split")
        )
        split = tar_split if named is None else split_named(str(named))
        if named is not None and split is None:
            raise InputError(f"{place}: '{named}' is not a split. {suggest(str(named), SPLITS)}")
        # A sample with no image points at the root, which is no file, and so is listed as missing.
        image = next((m for name, m in members.items() if is_image_name(f".{name}")), Location(""))
        group = None if group is None else str(group)
        rows.append(Row(f"{readable(file)}/{key}", str(label), image, split, time, group))
    # img2dataset writes samples as their downloads end. Its zero-padded keys keep the order.
    return sorted(rows, key=lambda row: row.id) if downloaded else rows


def _times(root: Path, rows: list[Row]) -> tuple[NDArray[Any], Place]:
    timed = [row for row in rows if row.time is not None]
    return np.array([row.time for row in timed], object), lambda n: f"{root / timed[n].id}"


def open_webdataset(path: Path, chosen: Mapping[str, str], hints: Hints) -> ImageSource | None:
    """One tar, a folder of them, or a folder of such folders."""
    root = path.parent if path.is_file() else path
    tars = [path] if path.is_file() else [*root.glob("*.tar"), *root.glob("*/*.tar")]
    names = (tar.relative_to(root).as_posix() for tar in tars)
    files = sorted((name for name in names if not is_hidden(name)), key=in_number_order)
    if not files:
        return None
    divided = len(set(map(split_in, files))) > 1  # Tars that all say "train" divide nothing.

    def listed(file: str) -> list[Row]:
        return _rows(root, file, split_in(file) if divided else None, chosen)

    def rows() -> Iterator[Row]:
        clock = None
        for at, file in enumerate(files):
            values, place = _times(root, found := listed(file))
            if not len(values):
                yield from found
                continue
            later = (_times(root, listed(file)) for file in files[at + 1 :])
            clock = clock or settled_clock(chain([(values, place)], later), hints.time_format)
            times = iter(checked_column(clock.read(values, place), "times", place).tolist())
            yield from (r if r.time is None else r._replace(time=next(times)) for r in found)

    fingerprint = digest_of_texts(f"{file} {(root / file).stat().st_size}" for file in files)
    return ImageSource(
        f"WebDataset, in {len(files):,} tars", root, fingerprint, rows, has_columns=True
    )
