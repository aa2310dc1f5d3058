"""How a text table is written, judged from its first lines: separator, title, header, decimals."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import islice, pairwise, takewhile
from operator import gt, lt

from stream.importers.interface import DECIMALS, USUAL_NAMES, Hints
from stream.importers.text import NO_SEPARATOR, WHITESPACE, Line, Record, records

IsData = Callable[[str], bool]  # Knows a field that only a row of data has, such as a file name.
SAMPLED_ROWS, _SHORTEST_AXIS = 60, 8
# As Python, JSON, numpy and torch print a vector: [1.5, 2], [1.5 2.] or tensor([1.5, 2.]).
VECTOR = re.compile(r"(?:array\(|tensor\()?\[{1,2}(\s*[-+.\d][^\[\]]*)\]{1,2}(?:(?:,[^()]*)?\))?")
_OPENS_VECTOR = re.compile(r'(^|[\t;,|"]) ?(array\(|tensor\()?\[')
# pandas' own `thousands` drops the mark wherever it stands, and so would read 1,5 as 15.
_NUMBERS = {
    decimal: re.compile(
        rf"[+-]?(?={mark}?\d)(?:\d*|[1-9]\d{{0,2}}([ '\u2019{other}])\d{{3}}(?:\1\d{{3}})*)"
        rf"(?:{mark}\d*)?(?:[eE][+-]?\d+)?"
    )
    for decimal, mark, other in zip(DECIMALS, (r"\.", ","), ",.", strict=True)
}
_MISSING = {"", "na", "n/a", "null", "none", "?", "-"}
_COLUMN_NAMES = {name for names in USUAL_NAMES.values() for name in names}


def readings(field: str) -> dict[str, str]:
    """By each decimal mark under which the field is a number, that number as `float` takes it."""
    return {
        decimal: field.replace(match[1] or " ", "").replace(",", ".")
        for decimal, pattern in _NUMBERS.items()
        if (match := pattern.fullmatch(field))
    }


def is_number(field: str) -> bool:
    try:
        float(field)
    except ValueError:
        return bool(readings(field))
    return True


def _decimal(fields: Iterable[str]) -> str | None:
    """The mark that some field must have. Where some need each, the point."""
    found = None
    for ways in (readings(field) for field in fields if not field.isdigit()):
        if len(ways) == 1 and (found := next(iter(ways))) == "point":
            break
    return found


@dataclass(frozen=True)
class Layout:
    separator: str
    first_line: int  # Of the data.
    width: int  # Less any empty columns at the right.
    names: list[str]  # Empty when there is no header.
    decimal: str | None  # None if the first lines do not tell.
    titles: tuple[int, ...]  # The lines above the data that are neither rows nor the header.
    header_line: int | None
    header_in_doubt: bool  # It was detected, and its only word may be a class.
    header_like_a_row: bool  # It is in doubt, and its numbers may be values too.
    numbered: bool  # The first row reads 0, 1, 2..., as pandas heads nameless columns.


def is_vector(field: str) -> bool:
    return bool(VECTOR.fullmatch(field))


def _is_vector_or(is_data: IsData, field: str) -> bool:
    return is_vector(field) or is_data(field)


def _sample(lines: list[Line], separator: str) -> list[Record]:
    return list(islice(records(lines, separator), SAMPLED_ROWS))


def _separator(lines: list[Line], one_column: bool, is_data: IsData) -> str:
    """The first that cuts out known data, or the one that cuts evenly into the most numbers."""
    shares = {}
    whole = [fields[0] for _, fields in _sample(lines, NO_SEPARATOR)]
    if not one_column and whole and is_vector(whole[-1]) and all(map(is_vector, whole[1:])):
        return NO_SEPARATOR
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


def _has_fractions(rows: list[list[str]]) -> bool:
    return any(is_number(f) and not f.lstrip("+-").isdigit() for row in rows for f in row)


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
    words = sum(not is_number(name) and name.lower() not in _MISSING for name in numeric)
    if words > len(numeric) / 2:
        return True
    # pandas numbers columns that have no names, and leaves its index's name empty.
    numbers = [name for name in first if is_number(name)]
    if not numbers or numbers != [str(n) for n in range(len(numbers))]:
        return False
    indexed = first[0] == "" and all(columns[0])
    return (
        indexed or words > 0 or len(numbers) >= 16 or (len(numbers) >= 3 and _has_fractions(body))
    )


def _could_be_a_row(first: list[str], body: list[list[str]], wanted: set[str]) -> bool:
    """Whether a header has numbers above all numbers, and one word, which may be a class."""
    words = [c for c, name in enumerate(first) if not is_number(name)]
    if len(words) != 1 or first[words[0]].lower() in {"", *wanted}:
        return False
    return not all(is_number(row[words[0]]) for row in body if words[0] < len(row))


def _values(fields: list[str]) -> list[float]:
    return [float(next(iter(readings(f).values()), f)) for f in fields if is_number(f)]


def _numbers_are_names(first: list[str], body: list[list[str]]) -> bool:
    """Whether a line's numbers are like positions or wavelengths, and so unlike a row's."""
    values = _values(first)
    rising, falling = (all(test(*pair) for pair in pairwise(values)) for test in (lt, gt))
    whole = all(name.isdigit() for name in first if is_number(name))
    if (rising or falling) and len(values) >= _SHORTEST_AXIS:
        return True
    if whole and (rising or _has_fractions(body)):
        return True
    largest = max((abs(value) for row in body for value in _values(row)), default=0)
    return all(abs(value) > 2 * largest for value in values)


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


def _below_titles(
    sample: list[Record], hints: Hints, wanted: set[str], is_data: IsData
) -> list[Record]:
    if known := [n for n, (_, fields) in enumerate(sample) if any(map(is_data, fields))]:
        return sample[_titles([fields for _, fields in sample[: known[0]]], wanted) :]
    while hints.header is not False and len(sample) > 2:
        if not _is_title(sample[0][1], sample[1][1], sample[-1][1]):
            break
        sample = sample[1:]
    return sample


def _width(rows: list[list[str]], names: list[str]) -> int:
    """Up to the last named column, or to where most rows have their last value."""
    filled = Counter(max(c for c, field in enumerate(row) if field) + 1 for row in rows)
    named = max((c + 1 for c, name in enumerate(names) if name), default=0)
    return max(filled.most_common(1)[0][0], named)


def find_layout(
    lines: list[Line],
    hints: Hints,
    wanted: set[str],
    is_data: IsData,
    *,
    one_column: bool,
    tabs: bool,
) -> Layout | None:
    """None if there are no rows. `wanted` holds column names that the user gave, in lower case.

    With `tabs` the separator is known.
    """
    comments = list(takewhile(lambda line: line[1].startswith("# "), lines))
    lines = lines[len(comments) :]
    if not one_column and any(_OPENS_VECTOR.search(line) for _, line in lines):
        is_data = partial(_is_vector_or, is_data)
    separator = "\t" if tabs else _separator(lines, one_column, is_data)
    if hints.decimal and one_column and all(is_number(line.strip()) for _, line in lines[1:]):
        separator = NO_SEPARATOR
    whole = _sample(lines, separator)
    if not whole:
        return None
    sample = _below_titles(whole, hints, wanted, is_data)
    above = [number for number, _ in (*comments, *whole[: len(whole) - len(sample)])]
    rows = [fields for _, fields in sample]
    header_line = None
    names: list[str] = []
    if hints.header or (hints.header is None and _is_header(rows[0], rows[1:], wanted, is_data)):
        (header_line, names), rows, sample = sample[0], rows[1:], sample[1:]
    if not rows:
        return None
    in_doubt = hints.header is None and _could_be_a_row(names, rows, wanted)
    numbered = hints.header is None and not names and rows[0] == [*map(str, range(len(rows[0])))]
    width = _width(rows, names)
    if not names and hints.header is not False and comments:  # numpy.savetxt's header is a comment.
        last = _sample([(comments[-1][0], comments[-1][1][2:])], separator)
        header_line, names = last[0] if last and len(last[0][1]) == width else (None, [])
    if names and len(names) == width - 1:  # R leaves the column of row names out of the header.
        names = ["", *names]
    return Layout(
        separator,
        first_line=sample[0][0],
        width=width,
        names=[*names, *[""] * width][:width] if names else [],
        decimal=hints.decimal or _decimal(field for row in rows for field in row),
        titles=tuple(number for number in above if number != header_line),
        header_line=header_line,
        header_in_doubt=in_doubt,
        header_like_a_row=in_doubt and not _numbers_are_names(names, rows),
        numbered=numbered,
    )
