"""Delimited text, read a chunk of lines at a time."""

import codecs
import csv
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream.errors import InputError, suggest
from stream.importers.layout import IsData, Line, find_layout, records
from stream.importers.source import CHUNK_VALUES, USUAL_NAMES, Source, usual_name
from stream.store.checks import Place, check_feature_shape, checked_column, checked_features
from stream.store.columns import as_integer

_SAMPLED_LINES = 60
# No-break spaces, the minus sign and full-width digits: they look the same, so they mean the same.
_LOOK_ALIKES = {0xA0: " ", 0x202F: " ", 0x2212: "-"} | {0xFF10 + n: str(n) for n in range(10)}
_INDEX_NAMES = ("", "unnamed: 0", "index")


def text_lines(path: Path, verbatim: bool = False) -> Iterator[Line]:
    """The lines that are not blank, each after its number."""
    with path.open("rb") as file:
        wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    encoding = "utf-16" if wide else "utf-8-sig"
    with path.open(encoding=encoding, errors="replace") as text:
        for number, line in enumerate(text, 1):
            if "\ufffd" in line or "\0" in line:
                raise InputError(
                    f"{path}, line {number}: this is not UTF-8 text. "
                    "Save the file as UTF-8 text, .npy, .npz or HDF5."
                )
            if not line.isspace():
                yield (number, line if verbatim or line.isascii() else line.translate(_LOOK_ALIKES))


class Table:
    def __init__(
        self,
        path: Path,
        header: bool | None,
        one_column: bool,
        wanted: set[str],
        is_data: IsData = lambda field: False,
    ) -> None:
        self.path = path
        try:
            layout = find_layout(
                list(islice(text_lines(path), _SAMPLED_LINES)), header, one_column, wanted, is_data
            )
        except csv.Error:
            raise self._unclosed_quote(1) from None
        if layout is None:
            raise InputError(f"{path} is empty: it has no rows. Check that it was saved whole.")
        self._layout, self.names = layout, layout.names
        has_index = layout.width > 1 and self.names and self.names[0].lower() in _INDEX_NAMES
        self.free_columns = list(range(1 if has_index else 0, layout.width))

    def _unclosed_quote(self, line: int) -> InputError:
        return InputError(f"{self.path}: a quote opens at or after line {line} and never closes.")

    def _records(self, verbatim: bool = False) -> Iterator[tuple[int, list[str]]]:
        width, number = self._layout.width, self._layout.first_line
        lines = (
            line for line in text_lines(self.path, verbatim) if line[0] >= self._layout.first_line
        )
        try:
            for row, (number, fields) in enumerate(records(lines, self._layout.separator)):
                if len(fields) < width or any(map(str.strip, fields[width:])):
                    raise InputError(
                        f"{self.path}, row {row} (line {number}) has {len(fields)} fields, but the "
                        f"table has {width}. Correct it, or quote text that holds a separator."
                    )
                yield number, fields
        except csv.Error:
            raise self._unclosed_quote(number) from None

    def first_rows(self) -> list[list[str]]:
        first = islice(self._records(verbatim=True), _SAMPLED_LINES)
        return [[field.strip() for field in fields] for _, fields in first]

    @cached_property
    def _rows(self) -> int:
        return sum(1 for _ in self._records())

    def _chunks(self, verbatim: bool = False) -> Iterator[tuple[list[list[str]], Place]]:
        remaining, first = self._records(verbatim), 0
        while chunk := list(islice(remaining, max(1, CHUNK_VALUES // 8 // self._layout.width))):

            def place(row: int, first: int = first, chunk: Any = chunk) -> str:
                return f"{self.path}, row {first + row} (line {chunk[row][0]})"

            yield [fields for _, fields in chunk], place
            first += len(chunk)

    def _pointed(self, field: str) -> str:
        return field.replace(",", ".") if self._layout.decimal_comma else field

    def _not_a_number(
        self, rows: list[list[str]], columns: list[int], place: Place, remedy: str
    ) -> InputError:
        for row, fields in enumerate(rows):
            for column in columns:
                try:
                    float(self._pointed(fields[column]))
                except ValueError:
                    name = self.names[column] if self.names else column
                    return InputError(
                        f"{place(row)}: '{fields[column].strip()}' in column {name} is not a plain "
                        f"number. {remedy.format(name)}"
                    )
        raise AssertionError("numpy refused what float() accepts")

    def features(self, name: str | None) -> Source:
        if name is not None:
            raise InputError(
                f"{self.path} is a text table, whose features are all the columns not used for "
                f"something else. Leave out ':{name}'."
            )
        # A column of labels that is not used as such must still never become a feature.
        spare = {usual_name(role, self.names) for role in USUAL_NAMES if role != "features"}
        columns = [c for c in self.free_columns if not self.names or self.names[c] not in spare]
        shape = (self._rows, len(columns))
        if self._layout.width == 1 and not self.names:
            raise InputError(
                f"{self.path} is 1-D, one value a line, but features must be 2-D. Check that it is "
                "the features file; if so, give its one column a header line."
            )
        check_feature_shape(str(self.path), shape, np.dtype(float))
        remedy = (
            "Correct it; or, if that column is no feature, name it as in --labels {0} or --ids {0}."
        )
        return self.numbers(columns, remedy)

    def numbers(self, columns: list[int], remedy: str = "Correct it.") -> Source:
        """`remedy` is for a field that is no number, and may name its column as {0}."""

        def chunks() -> Iterator[NDArray[Any]]:
            for rows, place in self._chunks():
                fields = (fields[column] for fields in rows for column in columns)
                texts = map(self._pointed, fields) if self._layout.decimal_comma else fields
                try:
                    values = np.fromiter(map(float, texts), np.float64, len(rows) * len(columns))
                except ValueError:
                    raise self._not_a_number(rows, columns, place, remedy) from None
                yield checked_features(values.reshape(len(rows), -1), place)

        names = [self.names[column] for column in columns] if self.names else []
        return Source(str(self.path), (self._rows, len(columns)), chunks, tuple(names))

    def _index(self, role: str, name: str | None) -> int:
        name = name if name is not None else usual_name(role, self.names)
        width = self._layout.width
        if name is None:
            if len(self.free_columns) == 1:
                return self.free_columns[0]
            raise InputError(
                f"Which of the {width} columns of {self.path} holds the {role}? Write "
                f"--{role} {self.path}:COLUMN, with a name or a position (0 is first, -1 last)."
            )
        return self.position(name)

    def position(self, name: str) -> int:
        """Of the column with that name, or with that number."""
        width = self._layout.width
        for names, wanted in ((self.names, name), ([n.lower() for n in self.names], name.lower())):
            if names.count(wanted) > 1:
                raise InputError(f"{self.path} has several columns '{name}'. Give a position.")
            if wanted in names:
                return names.index(wanted)
        if (position := as_integer(name)) is not None and -width <= position < width:
            return position % width
        choices = f"It has no header, and {width} columns: give a position (0 is first, -1 last)."
        choices = suggest(name, self.names) if self.names else choices
        raise InputError(f"{self.path} has no column '{name}'. {choices}")

    def column(self, role: str, name: str | None) -> Source:
        index = self._index(role, name)
        self.free_columns = [column for column in self.free_columns if column != index]
        label = f"{self.path}:{name}" if name else str(self.path)
        return Source(label, (self._rows,), lambda: self.values(role, index))

    def values(self, role: str, index: int) -> Iterator[NDArray[Any]]:
        """A column in chunks. The role "paths" takes every character as it is written."""

        def texts() -> Iterator[tuple[list[str], Place]]:
            for rows, place in self._chunks(verbatim=role == "paths"):
                yield [fields[index].strip() for fields in rows], place

        def integers(chunk: list[str], place: Place) -> dict[str, int | None]:
            found = {text: as_integer(self._pointed(text)) for text in set(chunk)}
            gaps = [t for t in found if t.lower() in ("nan", "na", "n/a", "null", "inf", "-inf")]
            if gaps and any(number is not None for number in found.values()):
                row = min(map(chunk.index, gaps))
                raise InputError(
                    f"{place(row)}: '{chunk[row]}' is a missing value among whole-number {role}. "
                    "Fill it in, or remove that row."
                )
            return found

        numeric = role in ("times", "norms")
        whole = not numeric and all(None not in integers(*chunk).values() for chunk in texts())
        for chunk, place in texts():
            if whole:
                values = np.array(list(map(integers(chunk, place).get, chunk)), np.int64)
            else:
                values = np.array(list(map(self._pointed, chunk)) if numeric else chunk, object)
            yield checked_column(values, role, place)
