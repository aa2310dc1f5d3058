""".npy headers, read without loading or unpickling anything."""

import math
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from stream.errors import InputError
from stream.store.features import MappedArray


class Header(NamedTuple):
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype[Any]


def read_header(file: IO[bytes], name: str, size: int) -> Header:
    """Leaves `file`, which has `size` bytes, at the start of the data."""
    try:
        first = npy_format.read_magic(file) == (1, 0)
        read = npy_format.read_array_header_1_0 if first else npy_format.read_array_header_2_0
        header = Header(*read(file))
    except (ValueError, SyntaxError, TypeError, TokenError):
        problem = "is not a .npy array" if size else "is empty"
        raise InputError(f"{name} {problem}. Save it again with numpy.save.") from None
    if header.dtype.hasobject:
        raise InputError(
            f"{name} holds pickled Python objects, which are never loaded. "
            "Save it again as numbers, or as text with array.astype(str)."
        )
    if not 0 <= math.prod(header.shape) * header.dtype.itemsize <= size - file.tell():
        raise InputError(f"{name} is too short for its shape {header.shape}. Copy it again.")
    return header


def mapped_npy(path: Path) -> MappedArray:
    with path.open("rb") as file:
        shape, fortran, dtype = read_header(file, str(path), path.stat().st_size)
        return MappedArray(path, file.tell(), shape, dtype, "F" if fortran else "C")
