"""Which share of the work a job of an array does."""

from stream.errors import InputError, whole_number


def checked_part(part: object) -> tuple[int, int]:
    """(i, n) with i from 1 to n. Part 0 is part n, for arrays that count from 0."""
    if not isinstance(part, tuple | list) or len(part) != 2:
        raise InputError(f"part must be a pair, such as (2, 8) for the second of 8, not {part!r}.")
    number = whole_number("The part", part[0], 0)
    if number > (parts := whole_number("The number of parts", part[1], 1)):
        raise InputError(f"There is no part {number} of {parts}. Count from 1 to {parts}.")
    return number or parts, parts
