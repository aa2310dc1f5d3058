"""What a row has besides features. Labels, ids and groups are int64, or text in object arrays."""

import re
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

COLUMNS = ("labels", "ids", "times", "groups", "norms")
Place = Callable[[int], str]  # Says where a row is, for a message.
_WHOLE = re.compile(r"[+-]?(0|[1-9][0-9]*)(\.0*|(\.[0-9]*)?[eE][+-]?[0-9]{1,2})?")


def as_integer(text: str) -> int | None:
    """The int64 that `text` spells, as in 3, +3, 3.0 or 3e0. Zero-padded numbers are names."""
    if not _WHOLE.fullmatch(text):
        return None
    number = Decimal(text)
    return int(number) if number == int(number) and -(2**63) <= number < 2**63 else None


class Coded(NamedTuple):
    """A column as its sorted distinct values, and each row's index into them."""

    values: NDArray[Any]
    codes: NDArray[np.int32]

    def decoded(self) -> NDArray[Any]:
        return self.values[self.codes]


def coded(column: NDArray[Any]) -> Coded:
    """The column as codes. Integers sort by value, and text by code point."""
    if column.dtype == object:
        values = sorted(set(column))
        index = {value: code for code, value in enumerate(values)}
        codes = np.fromiter(map(index.__getitem__, column), np.int32, len(column))
        return Coded(np.array(values, object), codes)
    least, most = int(column.min()), int(column.max())
    if most - least <= 4 * len(column):  # A table is far quicker than a sort.
        offsets = column - least
        present = np.bincount(offsets) > 0
        return Coded(np.flatnonzero(present) + least, (present.cumsum(dtype=np.int32) - 1)[offsets])
    distinct, inverse = np.unique(column, return_inverse=True)
    return Coded(distinct, inverse.astype(np.int32))


def joined(parts: Iterable[Coded]) -> Coded:
    """One column from several. Beside text, an integer becomes the text that spells it."""
    parts = list(parts)
    if len(parts) == 1:
        return parts[0]
    values = [part.values for part in parts]
    if len({v.dtype for v in values}) > 1:
        texts = sorted({text for v in values if v.dtype == object for text in v})
        spelling = {as_integer(text): text for text in texts}
        values = [
            v
            if v.dtype == object
            else np.array([spelling.get(n, str(n)) for n in v.tolist()], object)
            for v in values
        ]
    merged = coded(np.concatenate(values))
    tables = np.split(merged.codes, np.cumsum([len(v) for v in values])[:-1])
    codes = [table[part.codes] for table, part in zip(tables, parts, strict=True)]
    return Coded(merged.values, np.concatenate(codes))
