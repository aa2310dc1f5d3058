"""Sparse matrices, made dense a chunk of rows at a time; and the two text formats that hold one."""

import io
import math
from pathlib import Path
from typing import Any

import numpy as np

from stream.importers.arrays import Array, ArrayFile, check_expansion, held, reading, sliced
from stream.importers.text import text_lines
from stream.runtime.extras import require


def _check_dense_size(path: Path, name: str, shape: tuple[int, ...]) -> None:
    size = 4 * math.prod(max(length, 1) for length in shape)
    check_expansion(path, name, size, "reduce its columns, or save it dense as .npy")


def sparse_array(path: Path, name: str, matrix: Any) -> Array:
    """A scipy matrix of any sparse format, which is the part `name` of `path`."""
    _check_dense_size(path, name, matrix.shape)
    if hasattr(matrix, "check_format"):  # scipy's compiled code trusts the indices.
        matrix.check_format(full_check=True)
        if (np.diff(matrix.indptr) < 0).any():  # It skips this where there are no values.
            raise ValueError("its indices are out of order")
    rows = matrix.tocsr()
    return Array(rows.shape, rows.dtype, lambda: map(type(rows).toarray, sliced(rows)))


def _content(path: Path) -> bytes:
    return "".join(line.strip() + "\n" for _, line in text_lines(path)).encode()


def open_matrix_market(path: Path) -> ArrayFile:
    from scipy.io import mminfo, mmread

    content = _content(path)
    with reading(path):
        rows, columns, entries, *_ = mminfo(io.BytesIO(content))
        _check_dense_size(path, "", (rows, columns))
        if entries > len(content):
            raise ValueError("it is cut short")
        matrix = mmread(io.BytesIO(content))
        array = held(matrix) if isinstance(matrix, np.ndarray) else sparse_array(path, "", matrix)
    return ArrayFile(path, {"": lambda: array})


def open_libsvm(path: Path) -> ArrayFile:
    require("libsvm", f"Reading {path}")
    from sklearn.datasets import load_svmlight_file

    with reading(path):
        matrix, labels = load_svmlight_file(io.BytesIO(_content(path)))
        features = sparse_array(path, "features", matrix)
    return ArrayFile(path, {"features": lambda: features, "labels": lambda: held(labels)})
