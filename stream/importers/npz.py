""".npy files, plain or compressed, and .npz files of them."""

import io
import math
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from stream.errors import InputError
from stream.importers.arrays import (
    ZIP_METHODS,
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
from stream.importers.text import unpacked
from stream.store.npy import mapped_npy, read_header

NPY_MAGIC = b"\x93NUMPY"
_HOLDS_HEADER = 2**14  # Bytes.
_Opener = Callable[[], AbstractContextManager[IO[bytes]]]


def _streamed(opened: _Opener, label: str, size: int) -> Array:
    """A .npy of `size` bytes that can only be read from its start."""
    with opened() as file:
        start = io.BytesIO(file.read(_HOLDS_HEADER))
    shape, fortran, dtype = read_header(start, label, size)
    offset = start.tell()

    def chunks() -> Chunks:
        with opened() as file:
            if fortran:  # Its rows are scattered, so it is unpacked and then mapped.
                with tempfile.NamedTemporaryFile() as copy:
                    shutil.copyfileobj(file, copy)
                    copy.flush()
                    yield from sliced(mapped_npy(Path(copy.name)))
                return
            file.read(offset)
            for first in range(0, shape[0], chunk_rows(shape)):
                part = (min(chunk_rows(shape), shape[0] - first), *shape[1:])
                content = file.read(math.prod(part) * dtype.itemsize)
                yield np.frombuffer(content, dtype).reshape(part)

    return Array(shape, dtype, chunks)


def open_npy(path: Path) -> ArrayFile:
    return ArrayFile(path, {"": partial(held, mapped_npy(path))})


def open_compressed_npy(path: Path) -> ArrayFile:
    size = 0
    with unpacked(path) as file:
        while content := file.read(2**20):
            size += len(content)
            check_expansion(path, "", size, "unpack it first")
    return ArrayFile(path, {"": partial(_streamed, partial(unpacked, path), str(path), size)})


def _member(path: Path, member: zipfile.ZipInfo) -> Array:
    name = member.filename.removesuffix(".npy")
    check_expansion(path, name, member.file_size)
    if member.compress_type not in ZIP_METHODS:
        raise InputError(f"{path}:{name} is not compressed as numpy does it. Unpack it first.")

    @contextmanager
    def opened() -> Iterator[IO[bytes]]:
        with reading(path), zipfile.ZipFile(path) as archive, archive.open(member) as file:
            yield file

    return _streamed(opened, f"{path}:{name}", member.file_size)


def _scipy_matrix(path: Path, members: list[zipfile.ZipInfo]) -> Array:
    from scipy.sparse import load_npz

    for member in members:  # numpy would trust the sizes that their headers claim.
        _member(path, member)
    with reading(path):
        return sparse_array(path, "", load_npz(path))


def open_npz(path: Path) -> ArrayFile:
    members = {m.filename[:-4]: m for m in zip_entries(path) if m.filename.endswith(".npy")}
    if {"format", "shape", "data"} <= set(members):  # As scipy.sparse.save_npz writes it.
        return ArrayFile(path, {"": partial(_scipy_matrix, path, list(members.values()))})
    return ArrayFile(path, {name: partial(_member, path, m) for name, m in members.items()})
