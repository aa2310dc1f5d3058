"""Checking a variable of a version 5 .mat file, since scipy trusts its types and sizes.

A file is a 128-byte header and then elements: a type, a size, and that many bytes. A matrix is
itself elements: flags, dimensions, a name, and then its values or its cells.
"""

import math
import struct
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from stream.importers.arrays import check_expansion

_MATRIX, _COMPRESSED = 14, 15
_START = 4096  # Bytes that hold a matrix's flags, dimensions and name.
_VALUE_TYPES = {*range(1, 8), 9, 12, 13, 16, 17, 18}
_CELL, _SPARSE, _PLAIN_CLASSES, _COMPLEX = 1, 5, {4, *range(6, 16)}, 0x800


def _elements(content: memoryview, order: str) -> Iterator[tuple[int, memoryview]]:
    at = 0
    while at < len(content):
        kind, size = struct.unpack_from(f"{order}II", content, at)
        if kind >> 16:  # Up to four bytes share the tag.
            yield kind & 0xFFFF, content[at + 4 : at + 8][: kind >> 16]
            at += 8
            continue
        if at + 8 + size > len(content):
            raise ValueError("it is cut short")
        yield kind, content[at + 8 : at + 8 + size]
        at += 8 + size + (0 if kind == _COMPRESSED else -size % 8)


def _check_matrix(content: memoryview, order: str) -> None:
    if not len(content):
        return
    (_, flags), (_, dimensions), _, *parts = _elements(content, order)
    bits, _ = struct.unpack(f"{order}II", flags)
    shape = np.frombuffer(dimensions, f"{order}i4").tolist()
    kinds = {kind for kind, _ in parts}
    size, value_parts = math.prod(shape), 2 if bits & _COMPLEX else 1
    if bits & 0xFF == _CELL:
        fits = kinds <= {_MATRIX} and len(parts) == size
    elif bits & 0xFF == _SPARSE:  # Its rows and its columns' starts come before its values.
        fits, size = kinds <= _VALUE_TYPES and len(parts) == 2 + value_parts, shape[-1]
    else:
        fits = bits & 0xFF in _PLAIN_CLASSES and kinds <= _VALUE_TYPES and len(parts) == value_parts
    if not fits or len(shape) < 2 or min(shape) < 0 or size > len(content):
        raise ValueError("a variable is damaged, or holds more than numbers and text")
    for kind, part in parts:
        if kind == _MATRIX:
            _check_matrix(part, order)


def _unpacked(path: Path, packed: memoryview, order: str) -> memoryview:
    _, size = struct.unpack(f"{order}II", zlib.decompressobj().decompress(packed[:_START], 8))
    check_expansion(path, "", size)
    return memoryview(zlib.decompressobj().decompress(packed, 8 + size))


def _variables(path: Path) -> tuple[Iterator[tuple[int, memoryview]], str]:
    content = np.memmap(path, np.uint8, "r").data
    if 0 in content[:4] or bytes(content[124:128]) not in (b"\0\1IM", b"\1\0MI"):
        raise ValueError("it is not a .mat file of version 5 or later")
    order = "<" if bytes(content[126:128]) == b"IM" else ">"
    return _elements(content[128:], order), order


def check_headings(path: Path) -> None:
    """Checks how every variable starts. Like `check_variable`, it raises many kinds of error."""
    variables, order = _variables(path)
    for kind, content in variables:
        start = content[:_START]
        if kind == _COMPRESSED:
            start = memoryview(zlib.decompressobj().decompress(start, _START))[8:]
        (_, flags), _, _ = islice(_elements(start, order), 3)
        if len(flags) != 8:
            raise ValueError("a variable is damaged")


def check_variable(path: Path, position: int) -> None:
    variables, order = _variables(path)
    kind, matrix = next(islice(variables, position, None))
    if kind == _COMPRESSED:
        _, matrix = next(_elements(_unpacked(path, matrix, order), order))
    _check_matrix(matrix, order)
