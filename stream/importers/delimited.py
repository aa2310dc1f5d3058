"""A table in delimited text or a workbook: which columns are features, labels and so on."""

import csv
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice, starmap
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream.errors import InputError, suggest
from stream.importers.cells import Cells
from stream.importers.interface import (
    INDEX_NAME,
    NO_HINTS,
    Hints,
    InputArray,
    column_source,
    spare_names,
    usual_name,
)
from stream.importers.layout import SAMPLED_ROWS, VECTOR, IsData, find_layout, is_number, is_vector
from stream.importers.text import Line, is_workbook, next_lines, text_lines
from stream.store.checks import check_feature_shape, checked_features
from stream.store.columns import Place, as_integer

_FEWEST_INDEXED = 8
_WIDE, _MOST_KEPT = 32, 2**20  # A column of a wide table is kept, up to so many rows.
_GAPS = ("nan", "na", "n/a", "null", "none", "inf", "-inf", "infinity", "<na>")
_SHEET_ERRORS = ("#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!")
_Texts = tuple[list[str], Place]


def _first_lines(path: Path) -> list[Line]:
    """Those of the sampled rows, and more where a quoted field may run over several lines."""
    lines = text_lines(path)
    first = list(islice(lines, SAMPLED_ROWS))
    is_open = any(line.count('"') % 2 for _, line in first)
    return first + next_lines(lines, 2**21) if is_open else first


def _counts_up(texts: Iterator[str]) -> bool:
    start = rows = 0
    for rows, text in enumerate(texts, 1):
        number = as_integer(text) if text.isdigit() else None
        start = number if rows == 1 and number else start
        if number != start + rows - 1:
            return False
    return rows >= _FEWEST_INDEXED


class DelimitedFile:
    """An `InputFile` of text. `one_column`, `wanted` and `is_data` help to find its layout."""

    def __init__(
        self,
        path: Path,
        hints: Hints = NO_HINTS,
        one_column: bool = False,
        wanted: Collection[str] = (),
        is_data: IsData = lambda field: False,
    ) -> None:
        self.path, self._hints = path, hints
        lines, tabs = _first_lines(path), is_workbook(path)
        try:
            names = {name.lower() for name in wanted if name and not name.lstrip("-").isdigit()}
            layout = find_layout(lines, hints, names, is_data, one_column=one_column, tabs=tabs)
        except csv.Error:
            raise InputError(
                f"{path}: a quote opens in its first lines and never closes."
            ) from None
        if layout is None:
            raise InputError(f"{path} is empty: it has no rows. Check that it was saved whole.")
        self.layout, self.names = layout, layout.names
        if layout.header_like_a_row:
            raise self._header_or_row()
        self._cells = Cells(path, layout)
        indexes = self._indexes()
        self.index = str(-layout.width) if indexes else None  # "0" may be a name.
        self.free_columns = list(range(indexes, layout.width))

    def _header_or_row(self) -> InputError:
        word = next(name for name in self.names if name and not is_number(name))
        return InputError(
            f"{self.path}, line {self.layout.header_line} may be a header or a row: '{word}' could "
            "name a column or a class. Import it with --no-header if it is a row, or --header."
        )

    def _indexes(self) -> int:
        """How many of the first columns only number the rows."""
        if self.names:
            return next((c for c, n in enumerate(self.names) if not INDEX_NAME.fullmatch(n)), 0)
        if self.layout.width == 1:
            return 0
        start = (row[0] for row in self.first_rows(_FEWEST_INDEXED, verbatim=False))
        whole = chain.from_iterable(texts for texts, _ in self._texts(0))
        return int(_counts_up(start) and _counts_up(whole))

    def first_rows(self, count: int = SAMPLED_ROWS, *, verbatim: bool = True) -> list[list[str]]:
        rows = enumerate(islice(self._cells.rows(verbatim), count))
        return [list(map(str.strip, self._cells.fields(row, text))) for row, (_, text) in rows]

    def _texts(self, column: int, *, verbatim: bool = False) -> Iterator[_Texts]:
        doubted = self.names[column] if self.layout.header_in_doubt else None
        for texts, place in self._cells.texts(column, verbatim):
            if doubted and doubted in texts and not is_number(doubted):
                raise self._header_or_row()
            yield texts, place

    def _unnamed(self) -> list[int]:
        """The free columns, less those whose names give them a role."""
        spare = spare_names(self.names) if self.layout.width > 1 else set()
        return [c for c in self.free_columns if not self.names or self.names[c] not in spare]

    def features(self, name: str | None) -> InputArray:
        """A column with a vector in each cell, or else all the columns left over."""
        columns = self._unnamed()
        row = self.first_rows(1, verbatim=False)[0]
        vectors = [c for c in columns if is_vector(row[c])]
        if name is not None and not is_vector(row[self.position(name)]):
            raise InputError(
                f"Column {name} of {self.path} holds no vectors. Leave out ':{name}', and the "
                "features are all the columns not used for something else."
            )
        name = name or usual_name("features", (self.names[c] for c in vectors if self.names))
        if name or len(vectors) == 1:
            return self._vectors(self.position(name) if name else vectors[0])
        if vectors:
            raise InputError(
                f"{self.path} has {len(vectors)} columns of vectors. Which holds the features? "
                f"Write --features {self.path}:COLUMN."
            )
        if self.layout.width == 1 and not self.names:
            raise InputError(
                f"{self.path} is 1-D, one value a line, but features must be 2-D. Check that it is "
                "the features file; if so, give its one column a header line."
            )
        check_feature_shape(str(self.path), (self._cells.count, len(columns)), np.dtype(float))
        remedy = (
            "Correct it; or, if that column is no feature, name it as in --labels {0} or --ids {0}."
        )
        return self.numbers(columns, remedy)

    def _vectors(self, column: int) -> InputArray:
        def read(text: str, place: Place, row: int) -> list[float]:
            if match := VECTOR.fullmatch(text):
                with suppress(ValueError):
                    return list(map(float, match[1].split("," if "," in match[1] else None)))
            remedy = "Correct it."
            if "..." in text:
                remedy = "It was cut short when it was printed: save it with tolist()."
            raise InputError(f"{place(row)}: '{text[:60]}' is not a list of numbers. {remedy}")

        def chunks() -> Iterator[NDArray[Any]]:
            for texts, place in self._texts(column):
                values = np.empty((len(texts), shape[1]))
                for row, text in enumerate(texts):
                    if len(numbers := read(text, place, row)) != shape[1]:
                        raise InputError(
                            f"{place(row)} has {len(numbers)} values, but row 0 has {shape[1]}. "
                            "Give every row the same number."
                        )
                    values[row] = numbers
                yield checked_features(values, place)

        first = self.first_rows(1, verbatim=False)[0][column]
        shape = self._cells.count, len(read(first, partial(self._cells.place, 0), 0))
        label = f"{self.path}:{self.names[column] if self.names else column}"
        check_feature_shape(label, shape, np.dtype(float))
        return InputArray(label, shape, chunks)

    def numbers(self, columns: list[int], remedy: str = "Correct it.") -> InputArray:
        """`remedy` is for a field that is no number, and may name its column as {0}."""

        def chunks() -> Iterator[NDArray[Any]]:
            return starmap(checked_features, self._cells.numbers(columns, remedy))

        header = tuple(self.names[column] for column in columns) if self.names else ()
        shape = self._cells.count, len(columns)
        return InputArray(str(self.path), shape, chunks, header, positions=tuple(columns))

    def _index(self, role: str, name: str | None) -> int:
        name = name if name is not None else usual_name(role, self.names)
        width = self.layout.width
        if name is None:
            if len(unnamed := self._unnamed()) == 1:
                return unnamed[0]
            raise InputError(
                f"Which of the {width} columns of {self.path} holds the {role}? Write "
                f"--{role} {self.path}:COLUMN, with a name or a position (0 is first, -1 last)."
            )
        return self.position(name)

    def position(self, name: str) -> int:
        """The position of the column with that name, or with that number."""
        width = self.layout.width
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

    def _integers(self, texts: list[str]) -> dict[str, int | None]:
        return {text: as_integer(self._cells.plain(text) or "") for text in set(texts)}

    def _is_whole(self, chunks: Iterable[_Texts]) -> bool:
        """Whether a column holds only whole numbers. A gap among them is refused."""
        for texts, place in chunks:
            found = self._integers(texts)
            gaps = [text for text in found if text.lower() in _GAPS or text in _SHEET_ERRORS]
            if gaps and any(number is not None for number in found.values()):
                row = min(map(texts.index, gaps))
                raise InputError(
                    f"{place(row)}: '{texts[row]}' is a missing value among whole numbers. "
                    "Fill it in, or remove that row."
                )
            if None in found.values():
                return False
        return True

    def column_at(self, role: str, index: int, label: str) -> InputArray:
        """The role "paths" takes every character as it is written."""
        numeric = role in ("times", "norms")
        read = partial(self._texts, index, verbatim=role == "paths")
        kept, rows = [], 0
        for chunk in read() if self.layout.width >= _WIDE else ():
            if (rows := rows + len(chunk[0])) <= _MOST_KEPT:
                kept.append(chunk)

        def chunks() -> Iterable[_Texts]:
            return kept if 0 < rows <= _MOST_KEPT else read()

        def raw() -> Iterator[tuple[NDArray[Any], Place]]:
            whole = not numeric and self._is_whole(chunks())
            for texts, place in chunks():
                if whole:
                    yield np.array(list(map(self._integers(texts).get, texts)), np.int64), place
                elif numeric:
                    yield self._cells.plain_numbers(texts, place), place
                else:
                    yield np.array(texts, object), place

        name = self.names[index] if self.names else ""
        return column_source(label, self._cells.count, role, raw, name, self._hints)
