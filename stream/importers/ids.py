"""Pairing the rows of two files by their ids, where both have any."""

import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream.errors import InputError
from stream.importers.identities import identity_key
from stream.importers.interface import InputArray, InputFile, usual_name, whole_column
from stream.runtime.progress import log
from stream.store.columns import coded, joined

RowNumbers = NDArray[np.intp]
_ALWAYS = re.compile(r"((image|img|file)[_ ]?)?(path|file|image)s?|(image|img|file)[_ ]?names?")
_IF_SHARED = re.compile(r"(.*[_ ]|image|img|sample|uu?)ids?|keys?|name")  # May be features too.


@dataclass(frozen=True)
class Ids:
    """A part of a file that may name its rows."""

    name: str  # Of the part, in lower case.
    holder: str  # As messages name it.
    _read: Callable[[], NDArray[Any]]  # Only if the other side has ids too.

    @cached_property
    def values(self) -> NDArray[Any]:
        return self._read()


def _ids(files: Sequence[InputFile], name: str) -> Ids:
    sources = [file.column("ids", name) for file in files]
    return Ids(name.lower(), str(files[0].path), partial(whole_column, sources))


def id_names(file: InputFile, others: Collection[str], named: str | None = None) -> list[str]:
    """The parts that may be ids, likeliest first. `others` are the other file's parts."""
    shared = {name.lower() for name in others if _IF_SHARED.fullmatch(name.lower())}
    names = [name for name in file.names if name.lower() == (named or "/").lower()]
    names += filter(None, [usual_name("ids", file.names)])
    names += [n for n in file.names if _ALWAYS.fullmatch(n.lower()) or n.lower() in shared]
    return list(dict.fromkeys(names)) if len(file.names) > 1 else []


def ids_in(files: Sequence[InputFile], names: Sequence[str]) -> list[Ids]:
    found = []
    for name in names:
        try:
            found.append(_ids(files, name))
        except InputError:  # A part named 'images' need not be a list of them.
            if usual_name("ids", [name]):
                raise
    return found


def _codes(ours: NDArray[Any], theirs: NDArray[Any]) -> list[NDArray[np.int32]]:
    return np.split(joined([coded(ours), coded(theirs)]).codes, [len(ours)])


def _stems(ids: NDArray[Any]) -> NDArray[Any]:
    """Ids without folders, endings and leading zeros: the same for 7, 0007.jpg and train/7.png."""
    stems = (re.sub(r"^.*[/\\]|\.[A-Za-z]\w{1,4}$", "", str(one)) for one in ids.tolist())
    return np.fromiter(map(identity_key, stems), object, len(ids))


def _rows(ours: Ids, theirs: Ids) -> RowNumbers | None:
    """For each of our rows, theirs with the same id. None if the ids say nothing of the order."""
    if not (len(ours.values) and len(theirs.values)):
        return None
    wanted, held = _codes(ours.values, theirs.values)
    if not np.isin(wanted, held).any():
        wanted, held = _codes(_stems(ours.values), _stems(theirs.values))
    count = max(wanted.max(), held.max()) + 1
    times_held = np.bincount(held, minlength=count)
    if np.array_equal(wanted, held):
        return np.arange(len(held)) if times_held.max() == 1 else None
    found = times_held[wanted]
    if ours.name != theirs.name and not found.any():
        return None
    if (found != 1).any():
        row = int(np.argmax(found != 1))
        problem = "has it more than once" if found[row] else f"has none such in '{theirs.name}'"
        raise InputError(
            f"Row {row} of {ours.holder} has the id '{ours.values[row]}', but {theirs.holder} "
            f"{problem}. Give each id one row there; or, to pair the rows by position, remove the "
            "ids from one file."
        )
    if len(np.unique(wanted)) < len(coded(ours.values).values):
        raise InputError(
            f"The ids of {ours.holder} differ only in what {theirs.holder} leaves out, such as "
            "their folders. Write them in the same way in both."
        )
    rows = np.empty(count, np.intp)
    rows[held] = np.arange(len(held))
    log.info("Rows of %s are matched to %s by '%s'.", theirs.holder, ours.holder, theirs.name)
    return rows[wanted]


def matched_rows(ours: Sequence[Ids], theirs: Sequence[Ids]) -> RowNumbers | None:
    """For each of our rows, theirs with the same id. None leaves them paired by position."""
    faults = []
    for pair in sorted(product(ours, theirs), key=lambda pair: pair[0].name != pair[1].name):
        try:
            if (rows := _rows(*pair)) is not None:
                return rows
        except InputError as fault:  # Another column, such as the paths, may still settle it.
            faults.append(fault)
    if faults:
        raise faults[0]
    if ours and theirs:
        log.warning(
            "The ids in %s and %s do not say which row is which, so rows are paired by position.",
            ours[0].holder,
            theirs[0].holder,
        )
    return None


def check_same_index(ours: Sequence[InputFile], theirs: Sequence[InputFile]) -> None:
    """A pandas index in two orders may be ids, or be left over from a shuffle."""
    indexes = []
    for files in (ours, theirs):
        with suppress(InputError):
            if files[0].index:
                indexes.append(_ids(files, files[0].index))
    if len(indexes) == 2 and all(len(index.values) for index in indexes):
        a, b = _codes(*(index.values for index in indexes))
        if not np.array_equal(a, b) and np.array_equal(np.sort(a), np.sort(b)):
            raise InputError(
                f"{ours[0].path} and {theirs[0].path} have the same index in different orders. To "
                "match rows by it, name it 'id' in both; to pair them by position, remove it."
            )


def in_order(
    sources: list[InputArray], rows: RowNumbers | None, theirs: Sequence[Ids]
) -> list[InputArray]:
    """`sources` are of the files that hold `theirs`, and `rows` is from `matched_rows`."""
    if rows is None:
        return sources
    if (count := sum(s.shape[0] for s in sources)) not in (len(ids.values) for ids in theirs):
        raise InputError(
            f"{sources[0].name} has {count:,} rows, but the ids beside it have "
            f"{len(theirs[0].values):,}. Give one id for each row."
        )
    if np.array_equal(rows, np.arange(count)):
        return sources
    values = whole_column(sources)[rows]
    return [replace(sources[0], shape=values.shape, chunks=lambda: iter([values]))]


def column_by_ids(
    files: Sequence[InputFile], role: str, name: str | None, ids: Ids | None
) -> list[InputArray]:
    """A column of `files`, in the order of `ids` if the files have those too."""
    names = [n for n in id_names(files[0], ["image_id"]) if n.lower() != (name or "").lower()]
    theirs = ids_in(files, names)
    sources = [file.column(role, name) for file in files]
    return in_order(sources, matched_rows([ids] if ids else [], theirs), theirs)
