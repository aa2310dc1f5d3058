"""Numbers as people write them: with a decimal point or comma, and marks between thousands."""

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


def _read(field: str, decimal: str) -> str | None:
    if grouped := _GROUPED[decimal].fullmatch(field):
        return field.replace(grouped[1], "").replace(",", ".")
    return field.replace(",", ".") if _UNGROUPED[decimal].fullmatch(field) else None


def _readings(field: str) -> dict[str, str]:
    if field.isdigit():
        return {}
    return {decimal: text for decimal in DECIMALS if (text := _read(field.strip(), decimal))}


def is_ambiguous(field: str) -> bool:
    """As 1,234 is."""
    return len(set(_readings(field).values())) > 1


def is_number(field: str) -> bool:
    try:
        float(field)
    except ValueError:
        return bool(_readings(field))
    return True


def plain(field: str, decimal: str | None) -> str:
    """As `float` reads it. What is no number, or is one of two, comes back as it was."""
    if field.isdigit():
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
