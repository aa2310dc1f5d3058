""".mat files: the old formats through scipy, and v7.3, which is HDF5 with its axes reversed."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from stream.errors import InputError
from stream.importers.arrays import Array, ArrayFile, reading, sliced
from stream.importers.source import CHUNK_VALUES

_NOT_ARRAYS = ("struct", "object", "function", "function_handle", "opaque", "sparse", "string")


def _held(values: NDArray[Any]) -> Array:
    return Array(values.shape, values.dtype, partial(sliced, values))


def _refuse(path: Path, name: str, kind: str) -> Array:
    raise InputError(
        f"{path}:{name} is a MATLAB {kind}. Save it as a plain matrix, or for text as "
        "cellstr(...) or char(...)."
    )


def _cells(cells: NDArray[Any], content: Any) -> NDArray[Any]:
    """Each cell holds one number or one text."""
    values = [np.asarray(content(cell)).ravel().tolist() for cell in cells.ravel()]
    return np.array([v[0] if len(v) == 1 else None for v in values], object).reshape(cells.shape)


def _old_variable(path: Path, name: str, kind: str) -> Array:
    from scipy.io import loadmat

    if kind in _NOT_ARRAYS:
        return _refuse(path, name, kind)
    with reading(path):
        values = loadmat(path, appendmat=False, variable_names=[name])[name]
        if values.dtype == object:
            return _held(_cells(values, lambda cell: cell))
        return _held(np.strings.rstrip(values) if values.dtype.kind == "U" else values)


def _class_of(item: Any) -> str:
    kind = item.attrs.get("MATLAB_class", b"")
    return kind.decode() if isinstance(kind, bytes) else str(kind)


def _new_values(dataset: Any) -> NDArray[Any]:
    if dataset.attrs.get("MATLAB_empty"):
        return np.empty((0, 0))
    values: NDArray[Any] = dataset[()].T
    if _class_of(dataset) == "char":  # A row of UTF-16 for each text, padded with spaces.
        rows = (row.astype("<u2").tobytes() for row in values)
        return np.array([row.decode("utf-16-le").rstrip() for row in rows])
    if _class_of(dataset) == "cell":
        return _cells(values, lambda reference: _new_values(dataset.file[reference]))
    return values


def _new_variable(path: Path, name: str) -> Array:
    def chunks() -> Iterator[NDArray[Any]]:
        with reading(path), h5py.File(path, "r", locking=False) as file:
            dataset = file[name]  # Whole HDF5 chunks, so that none is decompressed twice.
            step = max(1, CHUNK_VALUES // dataset.shape[0])
            multiple = min((dataset.chunks or (1, 1))[1], 64 * step)
            step = -(-step // multiple) * multiple
            yield from (dataset[:, at : at + step].T for at in range(0, dataset.shape[1], step))

    with reading(path), h5py.File(path, "r", locking=False) as file:
        item, kind = file[name], _class_of(file[name])
        if kind in _NOT_ARRAYS or not isinstance(item, h5py.Dataset) or item.is_virtual:
            return _refuse(path, name, kind if kind in _NOT_ARRAYS else "object")
        if kind in ("char", "cell") or item.ndim != 2 or 0 in item.shape:
            return _held(_new_values(item))
        return Array(item.shape[::-1], item.dtype, chunks)


def open_matlab(path: Path) -> ArrayFile:
    with reading(path):
        if h5py.is_hdf5(path):
            with h5py.File(path, "r", locking=False) as file:
                names = [name for name in file if not name.startswith("#")]
            return ArrayFile(path, {name: partial(_new_variable, path, name) for name in names})
        from scipy.io import whosmat

        found = whosmat(path, appendmat=False)
        return ArrayFile(path, {n: partial(_old_variable, path, n, kind) for n, _, kind in found})
