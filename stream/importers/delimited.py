"""Delimited text, read a chunk of lines at a time."""

import csv
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream.errors import InputError, suggest
from stream.importers.decimals import is_ambiguous, is_number, plain
from stream.importers.interface import (
    CHUNK_VALUES,
    INDEX_NAME,
    NO_HINTS,
    Hints,
    InputArray,
    column_source,
    spare_names,
    usual_name,
)
from stream.importers.layout import IsData, find_layout
from stream.importers.text import records, text_lines
from stream.runtime.progress import log
from stream.store.checks import check_feature_shape, checked_features
from stream.store.columns import Place, as_integer

_SAMPLED_LINES, _FEWEST_INDEXED = 60, 8
_GAPS = ("nan", "na", "n/a", "null", "none", "inf", "-inf", "infinity", "<na>")
_SHEET_ERRORS = ("#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!")
TOTALS = ("total", "totals", "grand total", "sum")
_SETTLE_MARKS = (
    "Save the numbers with a decimal point and no other marks, or import the file with "
    "feature-store and --decimal point or --decimal comma."
)


class DelimitedFile:
    def __init__(
        self,
        path: Path,
        hints: Hints = NO_HINTS,
        one_column: bool = False,
        wanted: Collection[str] = (),
        is_data: IsData = lambda field: False,
    ) -> None:
        self.path, self._hints = path, hints
        try:
            lines = list(islice(text_lines(path), _SAMPLED_LINES))
            layout = find_layout(lines, hints, one_column, set(wanted), is_data)
        except csv.Error:
            raise self._unclosed_quote(1) from None
        if layout is None:
            raise InputError(f"{path} is empty: it has no rows. Check that it was saved whole.")
        self._layout, self.names = layout, layout.names
        indexes = self._indexes()
        self.index = str(-layout.width) if indexes else None  # "0" may be a name.
        self.free_columns = list(range(indexes, layout.width))

    def _indexes(self) -> int:
        """How many of the first columns only number the rows."""
        if self.names:
            return next((c for c, n in enumerate(self.names) if not INDEX_NAME.fullmatch(n)), 0)
        start = rows = 0
        for rows, (_, fields) in enumerate(self._records() if self._layout.width > 1 else (), 1):
            number = as_integer(fields[0].strip()) if fields[0].strip().isdigit() else None
            start = number if rows == 1 and number else start
            if number != start + rows - 1:
                return 0
        return int(rows >= _FEWEST_INDEXED)

    def _unclosed_quote(self, line: int) -> InputError:
        return InputError(f"{self.path}: a quote opens at or after line {line} and never closes.")

    def _records(self, verbatim: bool = False) -> Iterator[tuple[int, list[str]]]:
        width, number = self._layout.width, self._layout.first_line
        lines = (
            line for line in text_lines(self.path, verbatim) if line[0] >= self._layout.first_line
        )
        try:
            for row, (number, fields) in enumerate(records(lines, self._layout.separator, True)):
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
        totals: list[tuple[int, int]] = []
        rows = 0
        for rows, (number, fields) in enumerate(self._records(), 1):
            if fields[0].strip(" :").lower() in TOTALS and len(totals) < 2:
                totals.append((rows, number))
        if totals and totals[0][0] == rows > 2:  # Elsewhere too, it is the name of a class.
            raise InputError(
                f"{self.path}, row {rows - 1} (line {totals[0][1]}) is a row of totals. Remove it."
            )
        return rows

    def _chunks(self, verbatim: bool = False) -> Iterator[tuple[list[list[str]], Place]]:
        remaining, first = self._records(verbatim), 0
        while chunk := list(islice(remaining, max(1, CHUNK_VALUES // 8 // self._layout.width))):

            def place(row: int, first: int = first, chunk: Any = chunk) -> str:
                return f"{self.path}, row {first + row} (line {chunk[row][0]})"

            yield [fields for _, fields in chunk], place
            first += len(chunk)

    def _plain(self, field: str) -> str:
        return plain(field, self._layout.decimal)

    def _check_marks(self, fields: list[str], width: int, place: Place) -> None:
        """Refuses a number that the first lines have not told how to read."""
        # Only where semicolons hint at decimal commas is 1.234 in doubt too.
        marks = re.compile("[,.]" if self._layout.separator == ";" else ",")
        if self._layout.decimal or not marks.search("".join(fields)):
            return
        for at, field in enumerate(fields):
            if marks.search(field) and is_ambiguous(field):
                raise InputError(
                    f"{place(at // width)}: '{field.strip()}' may be a fraction or thousands. "
                    + _SETTLE_MARKS
                )

    def _floats(
        self, rows: list[list[str]], columns: list[int], place: Place, remedy: str
    ) -> NDArray[np.float64]:
        fields = [fields[column] for fields in rows for column in columns]
        self._check_marks(fields, len(columns), place)
        with suppress(ValueError):  # The quick way, for a file with no marks between thousands.
            if self._layout.decimal != "comma":
                return np.fromiter(map(float, fields), np.float64)
            if not any("." in field for field in fields):
                return np.fromiter((float(f.replace(",", ".")) for f in fields), np.float64)
        values = np.empty(len(fields))
        for at, field in enumerate(fields):
            try:
                values[at] = float(self._plain(field))
            except ValueError:
                row, column = at // len(columns), columns[at % len(columns)]
                name = self.names[column] if self.names else column
                advice = _SETTLE_MARKS if is_number(field) else remedy.format(name)
                raise InputError(
                    f"{place(row)}: '{field.strip()[:80]}' in column {name} is not a plain "
                    f"number. {advice}"
                ) from None
        return values

    def _unnamed(self) -> list[int]:
        """The free columns, less those whose names give them a role."""
        spare = spare_names(self.names) if self._layout.width > 1 else set()
        return [c for c in self.free_columns if not self.names or self.names[c] not in spare]

    def features(self, name: str | None) -> InputArray:
        if name is not None:
            raise InputError(
                f"{self.path} is a text table, whose features are all the columns not used for "
                f"something else. Leave out ':{name}'."
            )
        if self.index and not self.names:
            log.info("Column 0 of %s counts the rows, so it is no feature.", self.path)
        columns = self._unnamed()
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

    def numbers(self, columns: list[int], remedy: str = "Correct it.") -> InputArray:
        """`remedy` is for a field that is no number, and may name its column as {0}."""

        def chunks() -> Iterator[NDArray[Any]]:
            for rows, place in self._chunks():
                values = self._floats(rows, columns, place, remedy)
                yield checked_features(values.reshape(len(rows), -1), place)

        names = [self.names[column] for column in columns] if self.names else []
        return InputArray(str(self.path), (self._rows, len(columns)), chunks, tuple(names))

    def _index(self, role: str, name: str | None) -> int:
        name = name if name is not None else usual_name(role, self.names)
        width = self._layout.width
        if name is None:
            if len(unnamed := self._unnamed()) == 1:
                return unnamed[0]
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

    def column(self, role: str, name: str | None) -> InputArray:
        index = self._index(role, name)
        self.free_columns = [column for column in self.free_columns if column != index]
        return self.column_at(role, index, f"{self.path}:{name}" if name else str(self.path))

    def column_at(self, role: str, index: int, label: str) -> InputArray:
        """The role "paths" takes every character as it is written."""

        def texts() -> Iterator[tuple[list[str], Place]]:
            for rows, place in self._chunks(verbatim=role == "paths"):
                yield [fields[index].strip() for fields in rows], place

        def integers(chunk: list[str], place: Place) -> dict[str, int | None]:
            found = {text: as_integer(self._plain(text)) for text in set(chunk)}
            gaps = [text for text in found if text.lower() in _GAPS or text in _SHEET_ERRORS]
            if gaps and any(number is not None for number in found.values()):
                row = min(map(chunk.index, gaps))
                raise InputError(
                    f"{place(row)}: '{chunk[row]}' is a missing value among whole-number {role}. "
                    "Fill it in, or remove that row."
                )
            return found

        def raw() -> Iterator[tuple[NDArray[Any], Place]]:
            numeric = role in ("times", "norms")
            whole = not numeric and all(None not in integers(*chunk).values() for chunk in texts())
            for chunk, place in texts():
                if whole:
                    yield np.array(list(map(integers(chunk, place).get, chunk)), np.int64), place
                elif numeric:
                    self._check_marks(chunk, 1, place)
                    yield np.array(list(map(self._plain, chunk)), object), place
                else:
                    yield np.array(chunk, object), place

        name = self.names[index] if self.names else ""
        return column_source(label, self._rows, role, raw, name, self._hints)
