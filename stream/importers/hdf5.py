"""HDF5 files. Only data that lies whole in the file itself is read."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import h5py

from stream.errors import InputError
from stream.importers.arrays import Array, ArrayFile, Chunks, check_expansion, chunk_rows, reading


@contextmanager
def opened_hdf5(path: Path) -> Iterator[Any]:
    with reading(path), h5py.File(path, "r", locking=False) as file:
        yield file


def check_dataset(path: Path, name: str, dataset: Any) -> None:
    if dataset.is_virtual:
        raise InputError(
            f"{path}:{name} is a virtual dataset, which reads as zeros where a source is "
            "missing. Import its source files, with a pattern such as 'part*.h5'."
        )
    if dataset.external:
        raise InputError(f"{path}:{name} keeps its data in other files. Save it in this one.")
    largest = max(dataset.size or 0, math.prod(dataset.chunks or ()))
    check_expansion(path, name, largest * dataset.dtype.itemsize)
    if dataset.chunks:
        grid = (-(-size // step) for size, step in zip(dataset.shape, dataset.chunks, strict=True))
        written = dataset.id.get_num_chunks() >= math.prod(grid)
    else:
        written = not dataset.size or dataset.id.get_storage_size()
    if not written:
        raise InputError(
            f"Part of {path}:{name} was never written, and would read as zeros. Check that the "
            "program that made it finished, or resize the dataset to the rows that it has."
        )


def dataset_array(path: Path, name: str, transposed: bool = False) -> Array:
    def chunks() -> Chunks:
        with opened_hdf5(path) as file:
            dataset, step = file[name], chunk_rows(shape)
            # Whole HDF5 chunks, so that none is decompressed twice.
            multiple = min((dataset.chunks or (1,))[-1 if transposed else 0], 64 * step)
            step = -(-step // multiple) * multiple
            for at in range(0, shape[0], step):
                yield dataset[..., at : at + step].T if transposed else dataset[at : at + step]

    with opened_hdf5(path) as file:
        check_dataset(path, name, file[name])
        shape = (file[name].shape or ())[:: -1 if transposed else 1]
        return Array(shape, file[name].dtype, chunks)


def open_hdf5(path: Path) -> ArrayFile:
    with opened_hdf5(path) as file:
        names: list[str] = []
        file.visit(names.append)  # It follows no links, so none leads to another file.
        names = [n for n in names if isinstance(n, str) and isinstance(file[n], h5py.Dataset)]
    return ArrayFile(path, {name: partial(dataset_array, path, name) for name in names})
