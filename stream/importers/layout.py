"""How a text file is laid out, judged from its first lines: separator, title, header, decimals."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

from stream.importers.source import USUAL_NAMES

WHITESPACE, NO_SEPARATOR = " ", "\n"
Line = tuple[int, str]  # Numbered from 1, as in an editor.
IsData = Callable[[str], bool]  # Knows a field that only a row of data has, such as a file name.
_COMMA_DECIMAL = re.compile(r"[+-]?\d+,\d+([eE][+-]?\d+)?")
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_POINT_DECIMAL = re.compile(r"[+-]?\d*\.\d+([eE][+-]?\d+)?")
_MISSING = {"", "na", "n/a", "null", "none", "?", "-"}
_COLUMN_NAMES = {name for names in USUAL_NAMES.values() for name in names}


@dataclass(frozen=True)
class Layout:
    separator: str
    first_line: int  # Of the data.
    width: int  # Less any empty columns at the right.
    names: list[str]  # Empty when there is no header.
    decimal_comma: bool


def records(lines: Iterable[Line], separator: str) -> Iterator[tuple[int, list[str]]]:
    """The fields of each line that has any. A quoted field may run over several lines."""
    remaining = iter(lines)
    for number, line in remaining:
        if '"' in line:
            text = line.replace("\t", " ").strip() + "\n" if separator == WHITESPACE else line
            source = chain([text], (more for _, more in remaining))
            delimiter = "\0" if separator == NO_SEPARATOR else separator
            fields = next(csv.reader(source, delimiter=delimiter, skipinitialspace=True))
        else:
            fields = line.split() if separator == WHITESPACE else line.rstrip("\n").split(separator)
        if any(map(str.strip, fields)):
            yield number, fields


def _is_number(field: str) -> bool:
    try:
        float(field.replace(",", ".") if _COMMA_DECIMAL.fullmatch(field) else field)
    except ValueError:
        return False
    return True


def _sample(lines: list[Line], separator: str) -> list[tuple[int, list[str]]]:
    return [(n, [field.strip() for field in fields]) for n, fields in records(lines, separator)]


def _separator(lines: list[Line], one_column: bool, is_data: IsData) -> str:
    """The first that cuts out known data, or the one that cuts evenly into the most numbers."""
    shares = {}
    for separator in ("\t", ";", ",", WHITESPACE):
        rows = [fields for _, fields in _sample(lines, separator)]
        body = rows[len(rows) // 3 :] or [[""]]
        if sum(len(row) > 1 and any(map(is_data, row)) for row in body) > len(body) / 2:
            return separator
        widths = Counter(map(len, body))
        width, count = widths.most_common(1)[0]
        share = sum(_is_number(f) for row in body for f in row) / sum(map(len, body))
        even = count == len(body) or (count >= len(body) / 2 and share > 0.5) or not one_column
        # A file of labels may well hold spaces: "golden retriever".
        named = rows and len(rows[0]) == width and _COLUMN_NAMES & {f.lower() for f in rows[0]}
        prose = separator == WHITESPACE and one_column and share < 1 and not named
        if width > 1 and even and not prose and 1 not in (widths if one_column else ()):
            shares[separator] = share
    return max(shares, key=shares.__getitem__, default=NO_SEPARATOR)


def _is_header(first: list[str], body: list[list[str]], wanted: set[str], is_data: IsData) -> bool:
    if any(map(is_data, first)):
        return False
    if body and all(any(map(is_data, row)) for row in body) and not any(map(_is_number, first)):
        return True
    columns = [[row[c] for row in body if c < len(row)] for c in range(len(first))]
    pairs = list(zip(first, columns, strict=True))
    if any(name.lower() in _COLUMN_NAMES | wanted and name not in rest for name, rest in pairs):
        return True
    numeric = [name for name, rest in pairs if sum(map(_is_number, rest)) > 0.9 * len(rest)]
    if not body and len(first) > 1:
        numeric = first
    if sum(not _is_number(n) and n.lower() not in _MISSING for n in numeric) > len(numeric) / 2:
        return True
    # pandas numbers columns that have no names, and leaves its index's name empty.
    numbers = [name for name in first if _is_number(name)]
    if not numbers or numbers != [str(n) for n in range(len(numbers))]:
        return False
    indexed = first[0] == "" and all(columns[0])
    fractions = any(_is_number(f) and not f.lstrip("+-").isdigit() for row in body for f in row)
    return indexed or len(numbers) >= 16 or (len(numbers) >= 3 and fractions)


def _is_title(fields: list[str], following: list[str], body: list[str]) -> bool:
    """Whether a line above the data is neither a row nor the header. `body` is a row of data."""
    filled = [field for field in fields if field]
    if sum(map(_is_number, filled)) > len(filled) / 2:
        return False
    if len(filled) == 1 and all(map(_is_number, body)) and len(body) > 2:
        return True
    if len(body) == 1:
        return following[0].lower() in _COLUMN_NAMES or (
            _is_number(body[0]) and not _is_number(following[0])
        )
    return (len(filled) <= sum(map(bool, body)) / 2 and len(fields) != len(body)) or (
        len(filled) < len([f for f in following if f]) and not any(map(_is_number, following))
    )


def _titles(above: list[list[str]], wanted: set[str]) -> int:
    """How many of the lines above known data are titles: all before a header that is wanted."""
    named = [n for n, fields in enumerate(above) if wanted & {field.lower() for field in fields}]
    filled = (n for n, fields in enumerate(above) if sum(map(bool, fields)) > 1)
    return named[0] if named else next(filled, len(above))


def _has_decimal_commas(rows: list[list[str]], separator: str) -> bool:
    fields = [field for row in rows for field in row]
    commas = [field for field in fields if _COMMA_DECIMAL.fullmatch(field)]
    if any(map(_POINT_DECIMAL.fullmatch, fields)):
        return False
    # 1,234 alone could be a thousand; only beside semicolons is it surely a decimal.
    return separator == ";" or not all(map(_MAYBE_THOUSANDS.fullmatch, commas))


def find_layout(
    lines: list[Line], header: bool | None, one_column: bool, wanted: set[str], is_data: IsData
) -> Layout | None:
    """None if there are no rows. `wanted` holds column names that the user gave, in lower case."""
    comments = []
    while lines and lines[0][1].startswith("# "):  # As numpy.savetxt writes its header.
        comments, lines = [(lines[0][0], lines[0][1][2:])], lines[1:]
    separator = _separator(lines, one_column, is_data)
    sample = _sample(lines, separator)
    if not sample:
        return None
    if known := [n for n, (_, fields) in enumerate(sample) if any(map(is_data, fields))]:
        sample = sample[_titles([fields for _, fields in sample[: known[0]]], wanted) :]
    else:
        while (
            header is not False
            and len(sample) > 2
            and _is_title(*(sample[i][1] for i in (0, 1, -1)))
        ):
            sample = sample[1:]
    rows, names = [fields for _, fields in sample], []
    if header or (header is None and _is_header(rows[0], rows[1:], wanted, is_data)):
        names, rows, sample = rows[0], rows[1:], sample[1:]
    if not rows:
        return None
    filled = Counter(max(c for c, field in enumerate(row) if field) + 1 for row in rows)
    width = max(
        filled.most_common(1)[0][0], max((c + 1 for c, n in enumerate(names) if n), default=0)
    )
    if not names and header is not False:
        names = next((f for _, f in _sample(comments, separator) if len(f) == width), [])
    if names and len(names) == width - 1:  # R leaves the column of row names out of the header.
        names = ["", *names]
    names = [*names, *[""] * width][:width] if names else []
    return Layout(separator, sample[0][0], width, names, _has_decimal_commas(rows, separator))
