""".mat files: up to v7 through scipy, and v7.3, which is HDF5 with its axes reversed."""

import faulthandler
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from stream.errors import InputError
from stream.importers.arrays import Array, ArrayFile, check_expansion, held, reading
from stream.importers.hdf5 import check_dataset, dataset_array, opened_hdf5
from stream.importers.sparse import sparse_array
from stream.runtime.processes import Died, each_alone

_NOT_ARRAYS = ("struct", "object", "function", "function_handle", "opaque", "string")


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


def _apart(path: Path, read: Callable[..., Any], **options: Any) -> Any:
    """Calls one of scipy's readers in a process of its own, since a damaged file can crash them.

    They read outside their tables, so whether they crash, and what they raise, is down to chance.
    """

    def work(_tell: object) -> Any:
        faulthandler.disable()  # The message below is all that a crash should print.
        with suppress(Exception), path.open("rb") as file:
            found = read(file, **options)
            if file.tell() <= path.stat().st_size:  # Or it has skipped a variable that is cut.
                return found
        return None

    [(_, found)] = each_alone([work], 1)
    if found is None or isinstance(found, Died):
        raise ValueError("a variable is damaged, cut short, or too large for the memory")
    return found


def _old_variable(path: Path, name: str, shape: tuple[int, ...], kind: str) -> Array:
    from scipy.io.matlab import loadmat

    if kind in _NOT_ARRAYS:
        return _refuse(path, name, kind)
    check_expansion(path, name, 4 * math.prod(shape))  # As float32, if it is sparse.
    with reading(path):
        values = _apart(path, loadmat, variable_names=[name])[name]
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

        found = _apart(path, whosmat)
        arrays = {variable[0]: partial(_old_variable, path, *variable) for variable in found}
        if len(arrays) < len(found):
            raise ValueError("two variables have one name")
        return ArrayFile(path, dict(arrays))
