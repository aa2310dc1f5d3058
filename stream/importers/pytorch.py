"""Files of tensors: safetensors, and .pt files, of which no code is ever run.

A .pt file holds tensors and numpy arrays, alone or in dicts, lists and tuples.
"""

import pickle
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream.errors import InputError
from stream.importers.arrays import (
    Array,
    ArrayFile,
    Chunks,
    check_expansion,
    chunk_rows,
    held,
    reading,
    sliced,
    zip_entries,
)
from stream.importers.sparse import sparse_array
from stream.runtime.extras import require

OLD_MAGIC = b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"  # Before PyTorch 1.6.
_DEEPEST, _MOST_PARTS = 4, 10_000


class _NumpyType:
    """Stands in for a pickled numpy.dtype, and admits only numbers and text."""

    def __init__(self, code: str, *_: object) -> None:
        if not re.fullmatch(r"[biufSU][0-9]{1,6}", code):
            raise pickle.UnpicklingError(code)
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _NumpyArray:
    """Stands in for a pickled array. numpy's own unpickling can be made to read any memory."""

    def __init__(self, *_: object) -> None:
        self.values: NDArray[Any] = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, kind, fortran, content = state
        values = np.frombuffer(content, kind.dtype).reshape(shape, order="F" if fortran else "C")
        self.values = values.astype(values.dtype.newbyteorder("="), copy=False)


def _numpy_scalar(kind: _NumpyType, content: bytes) -> Any:
    return np.frombuffer(content, kind.dtype).item()


def _stand_ins() -> list[Any]:
    """Each stand-in, with a name under which numpy 1 or 2 pickles what it stands for."""
    found: list[Any] = [(_NumpyType, "numpy.dtype"), (_NumpyArray, "numpy.ndarray")]
    for module in ("numpy.core.multiarray", "numpy._core.multiarray"):
        found.append((_NumpyArray, f"{module}._reconstruct"))
        found.append((_numpy_scalar, f"{module}.scalar"))
    return found


def _unwrapped(value: Any) -> Any:
    """A numpy array of numbers as a tensor, and one of text as a list. Anything else as it is."""
    import torch

    if not isinstance(value, _NumpyArray):
        return value
    is_text = value.values.dtype.kind in "SU"
    return value.values.ravel().tolist() if is_text else torch.from_numpy(value.values)


def _sparse(path: Path, name: str, tensor: Any) -> Array:
    from scipy.sparse import coo_array

    entries = tensor.to_sparse_coo().coalesce().float().detach()
    matrix = coo_array((entries.values().numpy(), tuple(entries.indices().numpy())), tensor.shape)
    return sparse_array(path, name, matrix)


def _tensors(path: Path, name: str, tensors: list[Any]) -> Array:
    """Tensors (rows, ...), one after another."""
    import torch

    def as_numpy(tensor: Any) -> Any:
        known = tensor.dtype in (torch.float16, torch.float64) or not tensor.is_floating_point()
        return (tensor if known else tensor.float()).numpy(force=True)

    def chunks() -> Chunks:
        with reading(path):
            yield from (as_numpy(chunk) for tensor in tensors for chunk in sliced(tensor))

    check_expansion(path, name, sum(tensor.numel() * tensor.element_size() for tensor in tensors))
    shape = sum(map(len, tensors)), *tensors[0].shape[1:]
    return Array(shape, as_numpy(tensors[0][:0]).dtype, chunks)


def _is_list_of(value: Any, kind: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, kind) for item in value)


def _array(path: Path, name: str, value: Any) -> Array:
    import torch

    with reading(path):
        if _is_list_of(value, str | bytes | int | float):
            return held(np.array(value, object))
        if isinstance(value, torch.Tensor) and value.layout != torch.strided:
            return _sparse(path, name, value)
        if isinstance(value, torch.Tensor):
            return _tensors(path, name, [torch.atleast_1d(value)])
        # Vectors of fractions are a row of features each. Any others are batches of rows.
        is_row = value[0].ndim == 0 or (value[0].ndim == 1 and value[0].is_floating_point())
        if is_row and len({tensor.shape for tensor in value}) > 1:
            raise InputError(f"{path} holds vectors of several lengths. Save them as one tensor.")
        return _tensors(path, name, [tensor[None] if is_row else tensor for tensor in value])


def _vectors_by_id(value: Any) -> list[Any]:
    """The vectors of a dict from id to vector, as CLEAR's features are. A word is not an id."""
    import torch

    if not isinstance(value, Mapping) or any(re.fullmatch(r"[^\W\d]+", str(key)) for key in value):
        return []
    vectors = list(map(_unwrapped, value.values()))
    if _is_list_of(vectors, torch.Tensor) and all(
        v.is_floating_point() and v.squeeze().ndim == 1 for v in vectors
    ):
        return [vector.squeeze() for vector in vectors]
    return []


def _parts(value: Any, stem: str, name: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """`stem` is the file's name less its ending, which in CLEAR is the class of its vectors."""
    import torch

    if vectors := _vectors_by_id(value):
        ids = [key if isinstance(key, int) else str(key) for key in value]
        value = {"features": vectors, "ids": ids, "stem": [stem] * len(ids)}
    value = _unwrapped(value)
    if _is_list_of(value, _NumpyArray):
        value = list(map(_unwrapped, value))
    # A pair such as (features, labels) is two arrays. A list of like tensors is one.
    alike = _is_list_of(value, torch.Tensor) and len({(t.shape[1:], t.dtype) for t in value}) == 1
    if isinstance(value, torch.Tensor) or alike or _is_list_of(value, str | bytes | int | float):
        yield name, value
    elif isinstance(value, Mapping | list | tuple) and depth < _DEEPEST:
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        for key, item in islice(items, _MOST_PARTS + 1):
            yield from _parts(item, stem, f"{name}/{key}".lstrip("/"), depth + 1)


def open_pytorch(path: Path) -> ArrayFile:
    try:
        import torch
    except ImportError:
        require("extract", f"Reading {path}")
        raise
    members = zip_entries(path) if zipfile.is_zipfile(path) else []
    check_expansion(path, "", sum(member.file_size for member in members))
    mapped = bool(members) and not any(member.compress_type for member in members)
    with (
        reading(path),
        warnings.catch_warnings(action="ignore"),
        torch.serialization.safe_globals(_stand_ins()),
        torch.sparse.check_sparse_tensor_invariants(),
    ):
        try:
            content = torch.load(path, "cpu", weights_only=True, mmap=mapped)
        except pickle.UnpicklingError:
            raise InputError(
                f"{path} is damaged, or holds Python objects, which are never loaded. "
                "Save only tensors, numpy arrays of numbers or text, and lists."
            ) from None
        parts = dict(islice(_parts(content, path.stem), _MOST_PARTS + 1))
    if not 0 < len(parts) <= _MOST_PARTS:
        raise InputError(
            f"{path} holds {'too many' if parts else 'no'} tensors. Save one (rows, dim) tensor, "
            "or a dict of 'features' and 'labels'."
        )
    return ArrayFile(path, {name: partial(_array, path, name, v) for name, v in parts.items()})


def _safe_open(path: Path, framework: str = "numpy") -> Any:
    import safetensors

    library: Any = safetensors  # Only some of its versions have types.
    return library.safe_open(path, framework)


def _safetensor(path: Path, name: str) -> Array:
    def rows(first: int, stop: int) -> Any:
        with reading(path), _safe_open(path, "pt" if needs_torch else "numpy") as file:
            chunk = file.get_slice(name)[first : min(stop, shape[0])]
            return chunk.float().numpy() if needs_torch else chunk

    def chunks() -> Chunks:
        step = chunk_rows(shape)
        return (rows(first, first + step) for first in range(0, shape[0], step))

    with reading(path), _safe_open(path) as file:
        shape, kind = tuple(file.get_slice(name).get_shape()), file.get_slice(name).get_dtype()
    if not shape or 0 in shape:
        return Array(shape, np.dtype(float), lambda: iter(()))
    needs_torch = kind.startswith(("BF", "F8"))  # numpy has no such types.
    if needs_torch:
        require("extract", f"Reading the {kind} values of {path}")
    return Array(shape, rows(0, 1).dtype, chunks)


def open_safetensors(path: Path) -> ArrayFile:
    with reading(path), _safe_open(path) as file:
        names = file.keys()
    return ArrayFile(path, {name: partial(_safetensor, path, name) for name in names})
