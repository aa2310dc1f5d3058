"""Numbers as people write them: decimal points or commas, marks between thousands, and vectors."""

import re
from collections.abc import Iterable

DECIMALS = ("point", "comma")
_MARKS = {"point": ".", "comma": ","}
_GROUPED = {
    name: re.compile(rf"[+-]?[1-9]\d{{0,2}}([ '\u2019{other}])\d{{3}}(\1\d{{3}})*([{mark}]\d*)?")
    for name, mark, other in (("point", ".", ","), ("comma", ",", "."))
}
_UNGROUPED = {
    name: re.compile(rf"[+-]?\d*[{mark}]\d+([eE][+-]?\d+)?") for name, mark in _MARKS.items()
}
_PLAIN = re.compile(r"[-+\deE]*(\.[-+\deE]*)?")
# As Python, JSON, numpy and torch print a vector: [1.5, 2], [1.5 2.] or tensor([1.5, 2.]).
_VECTOR = re.compile(r"(?:array\(|tensor\()?\[{1,2}(\s*[-+.\d][^\[\]]*)\]{1,2}(?:(?:,[^()]*)?\))?")


def _read(field: str, decimal: str) -> str | None:
    if grouped := _GROUPED[decimal].fullmatch(field):
        return field.replace(grouped[1], "").replace(",", ".")
    return field.replace(",", ".") if _UNGROUPED[decimal].fullmatch(field) else None


def _readings(field: str) -> dict[str, str]:
    if field.isdigit():
        return {}
    return {decimal: text for decimal in DECIMALS if (text := _read(field.strip(), decimal))}


def is_ambiguous(field: str) -> bool:
    """Whether it spells two different numbers, as 1,234 does."""
    return len(set(_readings(field).values())) > 1


def is_number(field: str) -> bool:
    try:
        float(field)
    except ValueError:
        return bool(_readings(field))
    return True


def plain(field: str, decimal: str | None) -> str:
    """The field as `float` takes it. One that is no number, or is ambiguous, is left as it is."""
    if _PLAIN.fullmatch(field) and (decimal != "comma" or "." not in field):
        return field
    if decimal:
        return _read(field.strip(), decimal) or field
    readings = set(_readings(field).values())
    return readings.pop() if len(readings) == 1 else field


def find_decimal(fields: Iterable[str]) -> str | None:
    """The mark that some field must have. Where some need each, the point."""
    found = None
    for readings in map(_readings, fields):
        if len(readings) == 1 and (found := next(iter(readings))) == "point":
            break
    return found


def is_vector(field: str) -> bool:
    return bool(_VECTOR.fullmatch(field))


def vector(field: str) -> list[float]:
    """The numbers of a vector in a cell. Anything else raises ValueError."""
    if not (match := _VECTOR.fullmatch(field)):
        raise ValueError(field)
    return list(map(float, match[1].split("," if "," in match[1] else None)))
