"""How a text file is laid out, judged from its first lines: separator, title, header, decimals."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from stream.importers.decimals import find_decimal, is_number
from stream.importers.interface import USUAL_NAMES, Hints
from stream.importers.text import NO_SEPARATOR, WHITESPACE, Line, records

IsData = Callable[[str], bool]  # Knows a field that only a row of data has, such as a file name.
_MISSING = {"", "na", "n/a", "null", "none", "?", "-"}
_COLUMN_NAMES = {name for names in USUAL_NAMES.values() for name in names}


@dataclass(frozen=True)
class Layout:
    separator: str
    first_line: int  # Of the data.
    width: int  # Less any empty columns at the right.
    names: list[str]  # Empty when there is no header.
    decimal: str | None  # None if the first lines do not tell.


def _sample(lines: list[Line], separator: str) -> list[tuple[int, list[str]]]:
    return [(n, [field.strip() for field in fields]) for n, fields in records(lines, separator)]


def _separator(lines: list[Line], one_column: bool, is_data: IsData) -> str:
    """The first that cuts out known data, or the one that cuts evenly into the most numbers."""
    shares = {}
    for separator in ("\t", ";", ",", "|", WHITESPACE):
        rows = [fields for _, fields in _sample(lines, separator)]
        body = rows[len(rows) // 3 :] or [[""]]
        if sum(len(row) > 1 and any(map(is_data, row)) for row in body) > len(body) / 2:
            return separator
        widths = Counter(map(len, body))
        width, count = widths.most_common(1)[0]
        share = sum(is_number(f) for row in body for f in row) / sum(map(len, body))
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
    if body and all(any(map(is_data, row)) for row in body) and not any(map(is_number, first)):
        return True
    columns = [[row[c] for row in body if c < len(row)] for c in range(len(first))]
    pairs = list(zip(first, columns, strict=True))
    if any(name.lower() in _COLUMN_NAMES | wanted and name not in rest for name, rest in pairs):
        return True
    numeric = [name for name, rest in pairs if sum(map(is_number, rest)) > 0.9 * len(rest)]
    if not body and len(first) > 1:
        numeric = first
    if sum(not is_number(n) and n.lower() not in _MISSING for n in numeric) > len(numeric) / 2:
        return True
    # pandas numbers columns that have no names, and leaves its index's name empty.
    numbers = [name for name in first if is_number(name)]
    if not numbers or numbers != [str(n) for n in range(len(numbers))]:
        return False
    indexed = first[0] == "" and all(columns[0])
    fractions = any(is_number(f) and not f.lstrip("+-").isdigit() for row in body for f in row)
    return indexed or len(numbers) >= 16 or (len(numbers) >= 3 and fractions)


def _is_title(fields: list[str], following: list[str], body: list[str]) -> bool:
    """Whether a line above the data is neither a row nor the header. `body` is a row of data."""
    filled = [field for field in fields if field]
    if sum(map(is_number, filled)) > len(filled) / 2:
        return False
    if len(filled) == 1 and all(map(is_number, body)) and len(body) > 2:
        return True
    if len(body) == 1:
        return following[0].lower() in _COLUMN_NAMES or (
            is_number(body[0]) and not is_number(following[0])
        )
    return (len(filled) <= sum(map(bool, body)) / 2 and len(fields) != len(body)) or (
        len(filled) < len([f for f in following if f]) and not any(map(is_number, following))
    )


def _titles(above: list[list[str]], wanted: set[str]) -> int:
    """How many of the lines above known data are titles: all before a header that is wanted."""
    named = [n for n, fields in enumerate(above) if wanted & {field.lower() for field in fields}]
    filled = (n for n, fields in enumerate(above) if sum(map(bool, fields)) > 1)
    return named[0] if named else next(filled, len(above))


def find_layout(
    lines: list[Line], hints: Hints, one_column: bool, wanted: set[str], is_data: IsData
) -> Layout | None:
    """None if there are no rows. `wanted` holds column names that the user gave, in lower case."""
    comments, header = [], hints.header
    while lines and lines[0][1].startswith("# "):  # As numpy.savetxt writes its header.
        comments, lines = [(lines[0][0], lines[0][1][2:])], lines[1:]
    separator = _separator(lines, one_column, is_data)
    if hints.decimal and one_column and all(is_number(line) for _, line in lines[1:]):
        separator = NO_SEPARATOR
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
    decimal = hints.decimal or find_decimal(field for row in rows for field in row)
    return Layout(separator, sample[0][0], width, names, decimal)
