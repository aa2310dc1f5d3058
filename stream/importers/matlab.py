""".mat files: v5 to v7 through scipy, and v7.3, which is HDF5 with its axes reversed.

scipy trusts the types and sizes in a v5 file, so damage can crash the process, and it unpacks any
amount. So they are checked first. Such a file is a 128-byte header and then elements: a type, a
size, and that many bytes. A matrix is itself elements: flags, dimensions, a name, and then its
values or its cells.
"""

import math
import struct
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from stream.errors import InputError
from stream.importers.arrays import Array, ArrayFile, check_expansion, held, reading
from stream.importers.hdf5 import check_dataset, dataset_array, opened_hdf5
from stream.importers.sparse import sparse_array

_NOT_ARRAYS = ("struct", "object", "function", "function_handle", "opaque", "string")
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


def _tagged_variables(path: Path) -> tuple[Iterator[tuple[int, memoryview]], str]:
    content = np.memmap(path, np.uint8, "r").data
    if 0 in content[:4] or bytes(content[124:128]) not in (b"\0\1IM", b"\1\0MI"):
        raise ValueError("it is not a .mat file of version 5 or later")
    order = "<" if bytes(content[126:128]) == b"IM" else ">"
    return _elements(content[128:], order), order


def _check_headings(path: Path) -> None:
    """Checks how every variable starts. Like `_check_variable`, it raises many kinds of error."""
    variables, order = _tagged_variables(path)
    for kind, content in variables:
        start = content[:_START]
        if kind == _COMPRESSED:
            start = memoryview(zlib.decompressobj().decompress(start, _START))[8:]
        (_, flags), _, _ = islice(_elements(start, order), 3)
        if len(flags) != 8:
            raise ValueError("a variable is damaged")


def _check_variable(path: Path, position: int) -> None:
    variables, order = _tagged_variables(path)
    kind, matrix = next(islice(variables, position, None))
    if kind == _COMPRESSED:
        _, matrix = next(_elements(_unpacked(path, matrix, order), order))
    _check_matrix(matrix, order)


def _refuse(path: Path, name: str, kind: str) -> Array:
    raise InputError(
        f"{path}:{name} is a MATLAB {kind}. Save it as a plain matrix, or for text as "
        "cellstr(...) or char(...)."
    )


def _cells(cells: NDArray[Any], content: Any) -> NDArray[Any]:
    """The one number or text in each cell, or None. `content` reads a cell."""
    contents = (np.asarray(content(cell)) for cell in cells.ravel())
    values = (one.item() if one.size == 1 else None for one in contents)
    return np.fromiter(values, object, cells.size).reshape(cells.shape)


def _old_variable(path: Path, name: str, kind: str, position: int) -> Array:
    from scipy.io.matlab import loadmat

    if kind in _NOT_ARRAYS:
        return _refuse(path, name, kind)
    with reading(path):
        _check_variable(path, position)
        values = loadmat(path, appendmat=False, variable_names=[name])[name]
        if not isinstance(values, np.ndarray):
            return sparse_array(path, name, values)
        if values.dtype == object:
            return held(_cells(values, lambda cell: cell))
        return held(np.strings.rstrip(values) if values.dtype.kind == "U" else values)


def _class_of(item: Any) -> str:
    kind = item.attrs.get("MATLAB_class", b"")
    return kind.decode() if isinstance(kind, bytes) else str(kind)


def _new_values(path: Path, name: str, dataset: Any) -> NDArray[Any]:
    check_dataset(path, name, dataset)
    if dataset.attrs.get("MATLAB_empty"):
        return np.empty((0, 0))
    values: NDArray[Any] = dataset[()].T
    if _class_of(dataset) == "char":  # A row of UTF-16 for each text, padded with spaces.
        rows = (row.astype("<u2").tobytes() for row in values)
        return np.array([row.decode("utf-16-le").rstrip() for row in rows])
    if _class_of(dataset) == "cell":
        return _cells(values, lambda reference: _new_values(path, name, dataset.file[reference]))
    return values


def _new_sparse(path: Path, name: str, group: Any) -> Array:
    """A group of compressed columns: the values, their rows, and where each column starts."""
    from scipy.sparse import csc_array

    keys = "data", "ir", "jc"
    if not all(isinstance(group.get(key, getlink=True), h5py.HardLink) for key in keys):
        return _refuse(path, name, "sparse matrix with no values")
    values, rows, starts = (_new_values(path, name, group[key]).ravel() for key in keys)
    shape = int(group.attrs["MATLAB_sparse"]), len(starts) - 1
    matrix = csc_array((values, rows.astype(np.int64), starts.astype(np.int64)), shape)
    return sparse_array(path, name, matrix)


def _new_variable(path: Path, name: str) -> Array:
    with opened_hdf5(path) as file:
        item, kind = file[name], _class_of(file[name])
        if "MATLAB_sparse" in item.attrs:
            return _new_sparse(path, name, item)
        if kind in _NOT_ARRAYS or not isinstance(item, h5py.Dataset):
            return _refuse(path, name, kind if kind in _NOT_ARRAYS else "object")
        if kind in ("char", "cell") or item.attrs.get("MATLAB_empty"):
            return held(_new_values(path, name, item))
    return dataset_array(path, name, transposed=True)


def open_matlab(path: Path) -> ArrayFile:
    with reading(path):
        if h5py.is_hdf5(path):
            with opened_hdf5(path) as file:  # Other kinds of link may lead to other files.
                own = (n for n in file if isinstance(file.get(n, getlink=True), h5py.HardLink))
                names = [name for name in own if not name.startswith("#")]
            return ArrayFile(path, {name: partial(_new_variable, path, name) for name in names})
        from scipy.io import whosmat

        _check_headings(path)
        found = whosmat(path, appendmat=False)
        arrays = {n: partial(_old_variable, path, n, k, at) for at, (n, _, k) in enumerate(found)}
        if len(arrays) < len(found):
            raise ValueError("two variables have one name")
        return ArrayFile(path, dict(arrays))
