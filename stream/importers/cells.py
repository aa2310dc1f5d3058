"""The cells of a delimited file, a block of lines at a time.

pyarrow reads each block whose lines are regular, on several threads. A block that it cannot take,
such as one with ragged lines, marks between thousands or a fault, goes through the csv module,
which knows each row's line.
"""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream.errors import InputError
from stream.importers.decimals import is_ambiguous, is_number, plain
from stream.importers.layout import Layout
from stream.importers.text import NO_SEPARATOR, WHITESPACE, Line, line_blocks, records, text_lines
from stream.runtime.machine import usable_threads
from stream.store.columns import Place

_MOST_THREADS = 8  # One thread splits the lines, and cannot feed more.
_SETTLE_MARKS = (
    "Save the numbers with a decimal point and no other marks, or import the file with "
    "feature-store and --decimal point or --decimal comma."
)


def _regular_text(block: list[Line], layout: Layout) -> str | None:
    """The block as one text, unless pyarrow would cut it otherwise than `records` does."""
    lines, separator = [line for _, line in block], layout.separator
    quoted = [line for line in lines if '"' in line]
    if quoted and separator == WHITESPACE:
        return None
    if any(line.count('"') % 2 or ' "' in line for line in quoted):
        return None
    if not all(map(re.compile(rf'[^\s"{separator}]').search, lines)):  # A row with no values.
        return None
    if separator == WHITESPACE:
        lines = [" ".join(line.split()) + "\n" for line in lines]
    elif not quoted and lines[0].count(separator) >= layout.width > 1:  # Empty fields at the end.
        lines = [line.rstrip(f"{separator} \n") + "\n" for line in lines]
    return "".join([*lines, "\n"])


def _arrow_table(block: list[Line], layout: Layout, columns: Sequence[int], kind: str) -> Any:
    """Those columns, all of the type `kind`; or None if pyarrow cannot read the block."""
    import pyarrow.csv

    if (text := _regular_text(block, layout)) is None:
        return None
    if kind == "double" and layout.separator == ";" and not layout.decimal and "." in text:
        return None  # 1.234 may be thousands.
    content, names = text.encode(), list(map(str, columns))
    try:
        table = pyarrow.csv.read_csv(
            pyarrow.py_buffer(content),
            pyarrow.csv.ReadOptions(
                column_names=list(map(str, range(layout.width))),
                block_size=len(content),
                use_threads=False,
            ),
            pyarrow.csv.ParseOptions(delimiter=layout.separator.replace(NO_SEPARATOR, "\x1f")),
            pyarrow.csv.ConvertOptions(
                include_columns=names,
                column_types=dict.fromkeys(names, pyarrow.type_for_alias(kind)),
                null_values=[],
                decimal_point="," if layout.decimal == "comma" else ".",
            ),
        )
    except pyarrow.ArrowInvalid:
        return None
    return table if table.num_rows == len(block) else None


@dataclass(frozen=True)
class Cells:
    """The rows of data of one file. Each reader below goes through the file once."""

    path: Path
    layout: Layout

    def _blocks(self, verbatim: bool, rows: int | None = None) -> Iterator[list[Line]]:
        lines = text_lines(self.path, verbatim)
        return line_blocks(dropwhile(lambda line: line[0] < self.layout.first_line, lines), rows)

    def _tables(
        self, columns: Sequence[int], kind: str, verbatim: bool
    ) -> Iterator[tuple[list[Line], Any]]:
        """Each block with its `_arrow_table`. A block for each thread is read ahead."""
        threads = min(usable_threads(), _MOST_THREADS)
        ahead: deque[tuple[list[Line], Future[Any]]] = deque()
        pool = ThreadPoolExecutor(threads)
        try:
            for block in self._blocks(verbatim):
                ahead.append((block, pool.submit(_arrow_table, block, self.layout, columns, kind)))
                if len(ahead) > threads:
                    oldest, table = ahead.popleft()
                    yield oldest, table.result()
            yield from ((block, table.result()) for block, table in ahead)
        finally:
            # After an error the garbage collector may run this, on any thread and under any lock.
            pool.shutdown(wait=False)

    def _records(self, block: list[Line], first: int) -> Iterator[tuple[int, list[str]]]:
        """The line and the fields of each row of a block that starts at row `first`."""
        width, number = self.layout.width, block[0][0]
        try:
            cut = records(block, self.layout.separator, strict=True)
            for row, (number, fields) in enumerate(cut, first):
                if len(fields) < width or any(map(str.strip, fields[width:])):
                    raise InputError(
                        f"{self.path}, row {row} (line {number}) has {len(fields)} fields, but the "
                        f"table has {width}. Correct it, or quote text that holds a separator."
                    )
                yield number, fields
        except csv.Error:
            raise InputError(
                f"{self.path}: a quote opens at or after line {number} and never closes."
            ) from None

    def place(self, first: int = 0) -> Place:
        """Places rows that are counted from `first`. It reads the file again to find the line."""

        def place(row: int) -> str:
            rows = records(text_lines(self.path), self.layout.separator)
            lines = (number for number, _ in rows if number >= self.layout.first_line)
            return f"{self.path}, row {first + row} (line {next(islice(lines, first + row, None))})"

        return place

    def first_rows(self, count: int, *, verbatim: bool) -> Iterator[list[str]]:
        rows = 0
        for block in self._blocks(verbatim, count):
            for _, fields in self._records(block, rows):
                yield [field.strip() for field in fields]
                rows += 1
                if rows == count:
                    return

    def texts(self, columns: Sequence[int], *, verbatim: bool) -> Iterator[list[list[str]]]:
        """For each block, each column's cells, less the spaces around them."""
        first, distinct = 0, sorted(set(columns))
        for block, table in self._tables(distinct, "string", verbatim):
            cells: list[Iterable[str]]
            if table is None:
                rows = [fields for _, fields in self._records(block, first)]
                cells = [[fields[column] for fields in rows] for column in columns]
            else:
                cells = [table[str(column)].to_pylist() for column in columns]
            stripped = [list(map(str.strip, column)) for column in cells]
            if stripped[0]:
                yield stripped
            first += len(stripped[0])

    def numbers(self, columns: Sequence[int], remedy: str) -> Iterator[NDArray[np.float64]]:
        """For each block, (rows, columns). `remedy` may name a faulty cell's column as {0}."""
        first = 0
        for block, table in self._tables(columns, "double", verbatim=False):
            if table is None:
                fields = [row[c] for _, row in self._records(block, first) for c in columns]
                values = self._written_numbers(fields, columns, self.place(first), remedy)
            else:
                values = np.asarray(
                    table.combine_chunks().to_batches()[0].to_tensor(row_major=False)
                )
            if len(values):
                yield values
            first += len(values)

    def check_marks(self, fields: list[str], width: int, place: Place) -> None:
        """Refuses a number that the first lines have not told how to read."""
        # Only where semicolons hint at decimal commas is 1.234 in doubt too.
        marks = re.compile("[,.]" if self.layout.separator == ";" else ",")
        if self.layout.decimal or not marks.search("".join(fields)):
            return
        for at, field in enumerate(fields):
            if marks.search(field) and is_ambiguous(field):
                raise InputError(
                    f"{place(at // width)}: '{field.strip()}' may be a fraction or thousands. "
                    + _SETTLE_MARKS
                )

    def _written_numbers(
        self, fields: list[str], columns: Sequence[int], place: Place, remedy: str
    ) -> NDArray[np.float64]:
        self.check_marks(fields, len(columns), place)
        values = np.empty(len(fields))
        for at, field in enumerate(fields):
            try:
                values[at] = float(plain(field, self.layout.decimal))
            except ValueError:
                row, column = at // len(columns), columns[at % len(columns)]
                name = self.layout.names[column] if self.layout.names else column
                advice = _SETTLE_MARKS if is_number(field) else remedy.format(name)
                raise InputError(
                    f"{place(row)}: '{field.strip()[:80]}' in column {name} is not a plain "
                    f"number. {advice}"
                ) from None
        return values.reshape(-1, len(columns))
