"""What every kind of input file provides, and the names by which its parts are recognised."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from stream.errors import InputError, one_of, suggest
from stream.store.checks import checked_column
from stream.store.columns import Place, coded, joined
from stream.store.times import TIME_FORMATS, settled_clock

CHUNK_VALUES = 2**20
DECIMALS = ("point", "comma")
USUAL_NAMES = {
    "features": ("features", "feature", "feats", "embeddings", "embedding"),
    "labels": ("labels", "label", "class", "target", "targets", "category"),
    "ids": ("ids", "id"),
    "times": ("times", "time", "timestamp", "timestamps", "date"),
    "groups": ("groups", "group"),
    "norms": ("norms",),
}
INDEX_NAME = re.compile(r"|unnamed: [0-9.]+|index|level_0|__index_level_[0-9]__", re.IGNORECASE)
RawChunks = Callable[[], Iterator[tuple[NDArray[Any], Place]]]


@dataclass(frozen=True)
class Hints:
    """What the user says of files that can be read in several ways. None is to find it out."""

    header: bool | None = None
    decimal: str | None = None
    time_format: str | None = None

    def __post_init__(self) -> None:
        if self.decimal is not None:
            one_of("decimal mark", self.decimal, DECIMALS)
        if self.time_format is not None:
            one_of("time format", self.time_format, TIME_FORMATS)


NO_HINTS = Hints()


def usual_name(role: str, names: Iterable[str]) -> str | None:
    """The first of `names` that usually means `role`, in any letter case."""
    by_spelling = {name.lower(): name for name in reversed(list(names))}
    usual = USUAL_NAMES.get(role, ())
    return next((by_spelling[name] for name in usual if name in by_spelling), None)


def spelled(name: str, names: Collection[str]) -> str | None:
    """`name` as `names` has it: as it is, or else in another letter case."""
    return name if name in names else {own.lower(): own for own in names}.get(name.lower())


def spare_names(names: Sequence[str]) -> set[str | None]:
    """Columns such as the labels, which must never become features even if they are not used."""
    return {usual_name(role, names) for role in USUAL_NAMES if role != "features"}


@dataclass(frozen=True)
class InputArray:
    """Features (rows, dim) or a column (rows,), checked as they are read."""

    name: str
    shape: tuple[int, ...]
    chunks: Callable[[], Iterator[NDArray[Any]]]
    header: tuple[str, ...] = ()  # The names of a table's feature columns.
    dated: bool = False  # Times that are seconds since 1970, and not plain numbers.
    positions: tuple[int, ...] = ()  # Of the feature columns in their file, where those differ.

    def values(self) -> Iterator[object]:
        """Each row of a column, as a Python value."""
        return chain.from_iterable(chunk.tolist() for chunk in self.chunks())

    def column_name(self, column: int) -> str:
        """A column of features, as its file knows it."""
        if self.header:
            return self.header[column]
        return str(self.positions[column] if self.positions else column)

    def column_named(self, name: str) -> int:
        """The column of features that `column_name` calls so, in any letter case."""
        names = [self.column_name(column) for column in range(self.shape[1])]
        if (own := spelled(name, names)) is None:
            raise InputError(f"{self.name} has no feature '{name}'. {suggest(name, names)}")
        return names.index(own)

    def without(self, names: Collection[str]) -> "InputArray":
        """The features, less the columns of these names."""
        dropped = set(map(self.column_named, names))
        if not (left := [column for column in range(self.shape[1]) if column not in dropped]):
            raise InputError(f"--drop leaves {self.name} with no features. Keep at least one.")
        return replace(
            self,
            shape=(self.shape[0], len(left)),
            chunks=lambda: (chunk[:, left] for chunk in self.chunks()),
            header=tuple(self.header[column] for column in left if self.header),
            positions=tuple(self.positions[c] if self.positions else c for c in left),
        )


def column_source(
    name: str, rows: int, role: str, raw: RawChunks, part: str, hints: Hints
) -> InputArray:
    """`part` is the name of the array or column in its file."""
    clock = settled_clock(raw(), hints.time_format, part) if role == "times" else None

    def chunks() -> Iterator[NDArray[Any]]:
        for values, place in raw():
            yield checked_column(clock.read(values, place) if clock else values, role, place)

    return InputArray(name, (rows,), chunks, dated=bool(clock and clock.dated))


def check_comparable_times(dated: Mapping[str, bool], hints: Hints) -> None:
    """`dated` is by the name of what holds the times."""
    holders = {is_dated: name for name, is_dated in dated.items()}
    if len(holders) > 1 and hints.time_format != "number":
        raise InputError(
            f"The times of {holders[True]} are dates, but those of {holders[False]} are plain "
            "numbers. Write them in one way, or give each --time-format excel for a spreadsheet's "
            "dates, or --time-format number to take numbers as they are."
        )


def joined_chunks(chunks: Sequence[NDArray[Any]]) -> NDArray[Any]:
    if len({chunk.dtype == object for chunk in chunks}) > 1:
        return joined(coded(chunk) for chunk in chunks if len(chunk)).decoded()
    return np.concatenate(chunks) if chunks else np.empty(0, np.int64)


def whole_column(sources: Iterable[InputArray]) -> NDArray[Any]:
    return joined_chunks([chunk for source in sources for chunk in source.chunks() if len(chunk)])


class InputFile(Protocol):
    """A file with named parts: arrays, datasets or columns."""

    @property
    def path(self) -> Path: ...

    @property
    def names(self) -> list[str]: ...

    @property
    def index(self) -> str | None:
        """The part that holds a pandas index, as `column` takes it."""

    def features(self, name: str | None) -> InputArray:
        """With no name: the only matrix, or a table's columns that `column` has not taken."""

    def column(self, role: str, name: str | None) -> InputArray: ...
