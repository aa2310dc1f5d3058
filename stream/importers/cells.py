"""The cells of a text table, which pyarrow reads a chunk of rows at a time.

pandas.read_csv is no substitute: it pads short rows unseen, and an import takes twice as long.
"""

import re
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream.errors import InputError
from stream.importers.layout import Layout, is_number, readings
from stream.importers.text import WHITESPACE, Line, fields_of, next_lines, text_lines, whole_row
from stream.runtime.machine import usable_threads
from stream.store.columns import Place

CHUNK_CHARACTERS, _MOST_CHUNK_ROWS = 2**22, 2**16
_MOST_THREADS = 8  # One thread cuts the lines, and cannot feed more.
TOTALS = ("total", "totals", "grand total", "sum")
_SETTLE_MARKS = (
    "Save the numbers with a decimal point and no other marks, or import the file with "
    "feature-store and --decimal point or --decimal comma."
)


@dataclass
class Cells:
    """The rows of data of one file. Each method goes through the file anew."""

    path: Path
    layout: Layout
    _count: int = 0  # Known once the file has been gone through.

    def rows(self, verbatim: bool = False) -> Iterator[Line]:
        """Each row that has any value. A quoted field may run over several lines."""
        first, separator = self.layout.first_line, self.layout.separator
        is_empty = re.compile(rf'(?:[\s{separator}]|"")*+').fullmatch
        is_total = re.compile(rf'(?i)[ "]*({"|".join(TOTALS)})[ :"]*([{separator}]|$)').match
        lines = dropwhile(lambda line: line[0] < first, text_lines(self.path, verbatim))
        count = total = 0
        for number, text in lines:
            if '"' in text and text.count('"') % 2:
                text = whole_row(self.path, (number, text), lines, separator)
            if not is_empty(text):
                count += 1
                total = total or (count if is_total(text) else 0)
                yield number, text
        if total == count > 2:  # Where it comes earlier too, it is the name of a class.
            raise InputError(f"{self.place(0, count - 1)} is a row of totals. Remove it.")
        self._count = count

    @property
    def count(self) -> int:
        return self._count or sum(1 for _ in self.rows())

    def place(self, first: int, row: int) -> str:
        number, _ = next(islice(self.rows(), first + row, None))
        return f"{self.path}, row {first + row} (line {number})"

    def fields(self, row: int, text: str) -> list[str]:
        fields, width = fields_of(text, self.layout.separator), self.layout.width
        if len(fields) < width or any(map(str.strip, fields[width:])):
            raise InputError(
                f"{self.place(0, row)} has {len(fields)} fields, but the table has {width}. "
                "Correct it, or quote text that holds a separator."
            )
        return fields[:width]

    def _tidied(self, row: int, text: str) -> str:
        """The row with just its fields, each in quotes, between single separators."""
        fields = self.fields(row, text)
        if '"' in text:
            fields = [field.replace('"', '""') for field in fields]
        return '"' + f'"{self.layout.separator}"'.join(fields) + '"\n'

    def _table(self, first: int, rows: list[str], columns: list[int], kind: str) -> Any:
        """Those columns as `kind`, or else as text. The rows are tidied if pyarrow needs that."""
        import pyarrow.csv

        def read(text: str, kind: str) -> Any:
            names, wanted = list(map(str, range(layout.width))), list(map(str, columns))
            return pyarrow.csv.read_csv(
                pyarrow.py_buffer(text.encode()),
                pyarrow.csv.ReadOptions(column_names=names, block_size=2**30, use_threads=False),
                pyarrow.csv.ParseOptions(delimiter=layout.separator),
                pyarrow.csv.ConvertOptions(
                    include_columns=wanted,
                    column_types=dict.fromkeys(wanted, pyarrow.type_for_alias(kind)),
                    null_values=[],
                    decimal_point="," if layout.decimal == "comma" else ".",
                ),
            )

        layout, text = self.layout, "".join(rows)
        if layout.separator == ";" and not layout.decimal and "." in text:
            kind = "string"  # 1.234 may be thousands.
        if layout.separator != WHITESPACE and not ('"' in text and ' "' in text):
            with suppress(pyarrow.ArrowInvalid):
                if len(table := read(text, kind)) == len(rows):
                    return table
        text = "".join(self._tidied(*row) for row in enumerate(rows, first))
        with suppress(pyarrow.ArrowInvalid):
            return read(text, kind)
        return read(text, "string")

    def _tables(self, columns: list[int], kind: str, verbatim: bool) -> Iterator[tuple[Any, Place]]:
        """A `_table` for each chunk. One for each thread is read ahead."""
        threads = min(usable_threads(), _MOST_THREADS)
        rows, first, pool = self.rows(verbatim), 0, ThreadPoolExecutor(threads)
        ahead: deque[tuple[Future[Any], Place]] = deque()
        try:
            while (chunk := next_lines(islice(rows, _MOST_CHUNK_ROWS), CHUNK_CHARACTERS)) or ahead:
                if texts := [text for _, text in chunk]:
                    table = pool.submit(self._table, first, texts, columns, kind)
                    ahead.append((table, partial(self.place, first)))
                    first += len(chunk)
                if len(ahead) > threads or not chunk:
                    table, place = ahead.popleft()
                    yield table.result(), place
        finally:
            # After an error the garbage collector may run this, on any thread and under any lock.
            pool.shutdown(wait=False)

    def texts(self, column: int, verbatim: bool = False) -> Iterator[tuple[list[str], Place]]:
        """A column's cells, less the spaces around them."""
        for table, place in self._tables([column], "string", verbatim):
            yield list(map(str.strip, table[0].to_pylist())), place

    def plain(self, text: str) -> str | None:
        """The text as `float` takes it, if it is a number. None if it may be two, as 1,234 may."""
        ways, decimal = readings(text), self.layout.decimal
        if not decimal and self.layout.separator != ";" and "," not in text:
            decimal = "point"  # Nothing hints at decimal commas.
        if decimal:
            return ways.get(decimal, text)
        return next(iter(ways.values()), text) if len(set(ways.values())) < 2 else None

    def plain_numbers(self, texts: list[str], place: Place) -> NDArray[Any]:
        plain = list(map(self.plain, texts))
        if None in plain:
            row = plain.index(None)
            raise InputError(
                f"{place(row)}: '{texts[row]}' may be a fraction or thousands. {_SETTLE_MARKS}"
            )
        return np.array(plain, object)

    def numbers(self, columns: list[int], remedy: str) -> Iterator[tuple[NDArray[Any], Place]]:
        """(rows, columns) of float64. `remedy` may name a faulty cell's column as {0}."""

        def spelled_out(column: int, cells: Any, place: Place) -> Iterator[float]:
            texts = list(map(str.strip, cells.to_pylist()))
            for row, text in enumerate(self.plain_numbers(texts, place)):
                try:
                    yield float(text)
                except ValueError:
                    name = self.layout.names[column] if self.layout.names else column
                    advice = _SETTLE_MARKS if is_number(text) else remedy.format(name)
                    raise InputError(
                        f"{place(row)}: '{text[:80]}' in column {name} is not a plain number. "
                        + advice
                    ) from None

        for table, place in self._tables(columns, "double", verbatim=False):
            if table[0].type == "double":
                yield np.asarray(table.to_batches()[0].to_tensor(row_major=False)), place
            else:  # It has marks between thousands, or a fault.
                named = zip(columns, table.columns, strict=True)
                yield np.array([list(spelled_out(*one, place)) for one in named]).T, place
