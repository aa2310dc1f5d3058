""".npy headers, read without loading or unpickling anything."""

import io
import math
import warnings
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from stream.errors import InputError
from stream.store.features import FileVersion, MappedArray

_LONGEST_HEADER = 10_000  # numpy's own limit, which it applies only after reading.


class Header(NamedTuple):
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype[Any]


def read_header(file: IO[bytes], name: str, size: int) -> Header:
    """Read the header of `file`, which has `size` bytes, and leave it at the start of the data."""
    try:
        first = npy_format.read_magic(file) == (1, 0)
        read = npy_format.read_array_header_1_0 if first else npy_format.read_array_header_2_0
        start = file.read(2 if first else 4)
        start += file.read(min(int.from_bytes(start, "little"), _LONGEST_HEADER))
        with warnings.catch_warnings(action="ignore"):  # Of headers that Python 2 wrote.
            header = Header(*read(io.BytesIO(start)))
    except (ValueError, SyntaxError, TypeError, LookupError, RecursionError, TokenError):
        problem = "is not a .npy array" if size else "is empty"
        raise InputError(f"{name} {problem}. Save it again with numpy.save.") from None
    if header.dtype.hasobject:
        raise InputError(
            f"{name} holds pickled Python objects, which are never loaded. "
            "Save it again as numbers, or as text with array.astype(str)."
        )
    if min(header.shape, default=0) < 0 or header.dtype.shape or not header.dtype.itemsize:
        raise InputError(f"{name} has a damaged header. Save it again with numpy.save.")
    spare = size - file.tell() - math.prod(header.shape) * header.dtype.itemsize
    if spare < 0 or max(header.shape, default=0) >= 2**48:
        raise InputError(f"{name} is too short for its shape {header.shape}. Copy it again.")
    if spare:
        raise InputError(
            f"{name} is too long for its shape {header.shape}. If several arrays were saved to "
            "it in turn, join them and save once."
        )
    return header


def mapped_npy(path: Path) -> MappedArray:
    with path.open("rb") as file:
        version = FileVersion.of(file.fileno())
        shape, fortran, dtype = read_header(file, str(path), version.size)
        return MappedArray(path, version, file.tell(), shape, dtype, "F" if fortran else "C")
