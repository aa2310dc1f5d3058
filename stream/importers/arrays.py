""".npy, .npz and HDF5 files, read a chunk of rows at a time."""

import math
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from stream.errors import InputError, suggest
from stream.importers.source import CHUNK_VALUES, Source, usual_name
from stream.store.checks import (
    check_feature_shape,
    checked_column,
    checked_features,
    column_rows,
    rows_of,
)
from stream.store.npy import mapped_npy, read_header

Chunks = Iterator[NDArray[Any]]


@dataclass(frozen=True)
class Array:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunks: Callable[[], Chunks]


def _step(shape: tuple[int, ...]) -> int:
    return max(1, CHUNK_VALUES // math.prod(shape[1:]))


def sliced(array: Any, multiple: int = 1) -> Chunks:
    step = -(-_step(array.shape) // multiple) * multiple
    return (array[first : first + step] for first in range(0, array.shape[0], step))


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError, PermissionError):
        raise
    except Exception as error:  # zipfile and h5py raise many kinds for a damaged file.
        raise InputError(f"{path} cannot be read ({error}). Copy or save it again.") from None


@dataclass(frozen=True)
class ArrayFile:
    path: Path
    _arrays: dict[str, Callable[[], Array]]  # Opened on demand: an unused one may be anything.

    @property
    def names(self) -> list[str]:
        return [name for name in self._arrays if name]

    def array(self, name: str) -> Array:
        return self._arrays[name]()

    def _choose(self, role: str, name: str | None) -> tuple[str, Array]:
        if name is None:
            short = {"features": ("x", "X"), "labels": ("y", "Y")}.get(role, ())
            name = usual_name(role, self._arrays) or next(
                (n for n in short if n in self._arrays), None
            )
        if name is None:
            arrays = {key: opened() for key, opened in self._arrays.items()}
            wide = {key for key, a in arrays.items() if len(a.shape) > 1 and min(a.shape) > 1}
            fitting = [key for key in arrays if (key in wide) == (role == "features")]
            if len(arrays) != 1 and len(fitting) != 1:
                raise InputError(
                    f"Which array of {self.path} holds the {role}? "
                    f"Write --{role} {self.path}:NAME. It has: {', '.join(arrays) or 'none'}."
                )
            name = (fitting or list(arrays))[0]
        if (name := name.lstrip("/")) not in self._arrays:
            choices = suggest(name, self.names) if self.names else "It holds one unnamed array."
            raise InputError(f"{self.path} has no array '{name}'. {choices}")
        return f"{self.path}:{name}" if name else str(self.path), self._arrays[name]()

    def features(self, name: str | None) -> Source:
        label, array = self._choose("features", name)
        check_feature_shape(label, array.shape, array.dtype)

        def chunks() -> Chunks:
            first = 0
            for chunk in array.chunks():
                yield checked_features(chunk, rows_of(label, first))
                first += len(chunk)

        return Source(label, array.shape, chunks)

    def column(self, role: str, name: str | None) -> Source:
        label, array = self._choose(role, name)

        def chunks() -> Chunks:
            first = 0
            for chunk in array.chunks():
                yield checked_column(chunk.reshape(-1), role, rows_of(label, first))
                first += chunk.size

        return Source(label, (column_rows(label, role, array.shape),), chunks)


def open_npy(path: Path) -> ArrayFile:
    array = mapped_npy(path)
    return ArrayFile(path, {"": lambda: Array(array.shape, array.dtype, partial(sliced, array))})


def _npz_member(path: Path, member: zipfile.ZipInfo) -> Array:
    label = f"{path}:{member.filename.removesuffix('.npy')}"
    with reading(path), zipfile.ZipFile(path) as archive, archive.open(member) as file:
        shape, fortran, dtype = read_header(file, label, member.file_size)
        offset = file.tell()

    def chunks() -> Chunks:
        with reading(path), zipfile.ZipFile(path) as archive, archive.open(member) as file:
            if fortran:  # Its rows are scattered, so it is unpacked and then mapped.
                with tempfile.NamedTemporaryFile() as unpacked:
                    shutil.copyfileobj(file, unpacked)
                    unpacked.flush()
                    yield from sliced(mapped_npy(Path(unpacked.name)))
                return
            file.read(offset)
            for first in range(0, shape[0], _step(shape)):
                part = (min(_step(shape), shape[0] - first), *shape[1:])
                yield np.frombuffer(file.read(math.prod(part) * dtype.itemsize), dtype).reshape(
                    part
                )

    return Array(shape, dtype, chunks)


def open_npz(path: Path) -> ArrayFile:
    with reading(path), zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
    if not members:
        raise InputError(
            f"{path} is a zip archive with no .npy arrays. "
            "Save the data as .npy, .npz, HDF5 or delimited text."
        )
    return ArrayFile(path, {m.filename[:-4]: partial(_npz_member, path, m) for m in members})


def _hdf5_dataset(path: Path, name: str) -> Array:
    def chunks() -> Chunks:
        with reading(path), h5py.File(path, "r", locking=False) as file:
            dataset = file[name]  # Whole HDF5 chunks, so that none is decompressed twice.
            yield from sliced(dataset, min((dataset.chunks or (1,))[0], 64 * _step(dataset.shape)))

    with reading(path), h5py.File(path, "r", locking=False) as file:
        if file[name].is_virtual:
            raise InputError(
                f"{path}:{name} is a virtual dataset, which reads as zeros where a source is "
                "missing. Import its source files, with a pattern such as 'part*.h5'."
            )
        return Array(file[name].shape or (), file[name].dtype, chunks)


def open_hdf5(path: Path) -> ArrayFile:
    with reading(path), h5py.File(path, "r", locking=False) as file:
        names: list[str] = []
        file.visit(names.append)
        names = [name for name in names if isinstance(file[name], h5py.Dataset)]
    return ArrayFile(path, {name: partial(_hdf5_dataset, path, name) for name in names})
