""".npy files, and .npz files of them."""

import math
import shutil
import tempfile
import zipfile
from functools import partial
from pathlib import Path

import numpy as np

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
from stream.store.npy import mapped_npy, read_header


def open_npy(path: Path) -> ArrayFile:
    return ArrayFile(path, {"": partial(held, mapped_npy(path))})


def _member(path: Path, member: zipfile.ZipInfo) -> Array:
    name = member.filename.removesuffix(".npy")
    check_expansion(path, name, member.file_size)
    # zipfile unpacks the other methods with no bound on memory, and numpy never writes them.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise InputError(f"{path}:{name} is not compressed as numpy does it. Unpack it first.")
    with reading(path), zipfile.ZipFile(path) as archive, archive.open(member) as file:
        shape, fortran, dtype = read_header(file, f"{path}:{name}", member.file_size)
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
            for first in range(0, shape[0], chunk_rows(shape)):
                part = (min(chunk_rows(shape), shape[0] - first), *shape[1:])
                content = file.read(math.prod(part) * dtype.itemsize)
                yield np.frombuffer(content, dtype).reshape(part)

    return Array(shape, dtype, chunks)


def open_npz(path: Path) -> ArrayFile:
    members = [member for member in zip_entries(path) if member.filename.endswith(".npy")]
    return ArrayFile(path, {m.filename[:-4]: partial(_member, path, m) for m in members})
