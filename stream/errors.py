"""The one error type that carries a message to the user, and the checks of arguments."""

import difflib
import sys
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any


class InputError(ValueError):
    """A file, option or array cannot be used. The message says where, why and what to do."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known name nearest to `name`, and lists them all."""
    names = list(known)
    listed = ", ".join(names if len(names) <= 12 else [*names[:6], "...", *names[-5:]])
    lowered = {own.lower(): own for own in names}
    if nearest := difflib.get_close_matches(name.lower(), lowered, n=1, cutoff=0.5):
        return f"Did you mean '{lowered[nearest[0]]}'? The choices are: {listed}."
    return f"The choices are: {listed}."


def whole_number(name: str, value: object, least: int) -> int:
    """`value` as an int, if it is a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    if int(value) >= 2**62:
        raise InputError(f"{name} is too large: {value}. Keep it below 2^62.")
    return int(value)


def real_number(name: str, value: Any, least: float) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not is_number or not least <= value < sys.float_info.max:
        raise InputError(f"{name} must be a number of at least {least}, not {value!r}.")
    return float(value)


def one_of(name: str, value: object, known: Iterable[str]) -> str:
    names = list(known)
    if value not in names:
        raise InputError(f"Unknown {name} '{value}'. {suggest(str(value), names)}")
    return str(value)


def checked_part(part: object) -> tuple[int, int]:
    """(i, n) with i from 1 to n. Part 0 is part n, for arrays that count from 0."""
    if not isinstance(part, tuple | list) or len(part) != 2:
        raise InputError(f"part must be a pair, such as (2, 8) for the second of 8, not {part!r}.")
    number = whole_number("The part", part[0], 0)
    if number > (parts := whole_number("The number of parts", part[1], 1)):
        raise InputError(f"There is no part {number} of {parts}. Count from 1 to {parts}.")
    return number or parts, parts
