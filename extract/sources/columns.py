"""Which named column, or which key of a sample's JSON, plays each role; and rows made of them."""

import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from extract.sources.source import Location, Row, split_named
from stream.errors import InputError, suggest
from stream.importers.interface import USUAL_NAMES, Hints
from stream.store.checks import checked_column
from stream.store.columns import Place
from stream.store.model import SPLITS
from stream.store.times import settled_clock

ROLE_NAMES = {
    "path": (
        *("path", "paths", "filepath", "imagepath", "imgpath", "filename", "imagename", "fname"),
        *("file", "image", "img"),
    ),
    "label": (*USUAL_NAMES["labels"], "cls", "classid", "classname", "labelid", "identity"),
    "time": (*USUAL_NAMES["times"], "datetime", "datetaken", "timetaken"),
    "group": (*USUAL_NAMES["groups"], "user", "userid", "uid", "album", "camera"),
    "split": ("split", "subset", "partition"),
}


def column_for(role: str, names: Iterable[str], chosen: Mapping[str, str]) -> str | None:
    """The user's choice, or else the usual name. An empty choice means that there is none."""
    if role in chosen:
        return chosen[role] or None
    free = [name for name in names if name not in chosen.values()]
    spellings = {"".join(filter(str.isalnum, name.lower())): name for name in reversed(free)}
    return next((spellings[name] for name in ROLE_NAMES[role] if name in spellings), None)


def _value(role: str, fields: Mapping[str, Any], chosen: Mapping[str, str], place: str) -> Any:
    name = column_for(role, fields, chosen)
    if name is None:
        return None
    value = fields.get(name)
    if not isinstance(value, str | int | float):
        raise InputError(
            f"{place} has no {role}: '{name}' must be one number or text. Correct it, or choose "
            f"with --column {role}=NAME among: {', '.join(fields) or 'none'}."
        )
    if role == "time":
        return value  # `with_times` reads it together with the others.
    value = unicodedata.normalize("NFC", value.strip()) if isinstance(value, str) else value
    return checked_column(np.array([value], object), f"{role}s", lambda _: place).tolist()[0]


def row_of(
    name: str,
    fields: Mapping[str, Any],
    image: Location,
    split: str | None,
    chosen: Mapping[str, str],
    place: str,
) -> Row:
    """A sample's row. `split` is its file's, and `place` names the sample in messages."""
    label, time, group, named = (
        _value(role, fields, chosen, place) for role in ("label", "time", "group", "split")
    )
    if named is not None and not (split := split_named(str(named))):
        raise InputError(f"{place}: '{named}' is not a split. {suggest(str(named), SPLITS)}")
    return Row(name, str(label), image, split, time, None if group is None else str(group))


def with_times(
    root: Path, files: Sequence[str], listed: Callable[[str], list[Row]], hints: Hints
) -> Iterator[Row]:
    """The rows that `listed` gives for each file, with their times read in one format."""

    def times_of(rows: list[Row]) -> tuple[NDArray[Any], Place]:
        timed = [row for row in rows if row.time is not None]
        return np.array([row.time for row in timed], object), lambda n: f"{root / timed[n].id}"

    clock = None
    for at, file in enumerate(files):
        rows = listed(file)
        values, place = times_of(rows)
        if not len(values):
            yield from rows
            continue
        later = (times_of(listed(file)) for file in files[at + 1 :])
        clock = clock or settled_clock(chain([(values, place)], later), hints.time_format)
        times = iter(checked_column(clock.read(values, place), "times", place).tolist())
        yield from (row if row.time is None else row._replace(time=next(times)) for row in rows)
