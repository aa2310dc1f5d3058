"""One HDF5 shard: contiguous, page-aligned features, and a dataset for each column.

A text column is a dataset of int32 indices into a second one, `<column>_text`.
"""

import errno
import hashlib
import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from stream.errors import InputError
from stream.store.columns import Coded, coded
from stream.store.features import FileVersion, MappedArray
from stream.store.manifest import FORMAT, ShardRecord

SHARDS = "shards"
ShardRows = Mapping[str, NDArray[Any]]  # "features" and the columns, checked and of equal length.
_NOT_DAMAGE = errno.EACCES, errno.EPERM, errno.EMFILE, errno.ENFILE
_RESTORE = "Restore it from a copy, or import the split again with --replace."


def write_shard(path: Path, stem: str, batch: ShardRows) -> ShardRecord:
    """Write and sync `path`. The record gives its final name: `stem` and its checksum's start."""
    # Built in memory: HDF5 does not recover from a failed write, and a plain file does.
    image = io.BytesIO()
    features = batch["features"]
    with h5py.File(image, "w", alignment_threshold=1, alignment_interval=4096) as shard:
        shard.attrs["format"] = FORMAT
        little_endian = features.dtype.newbyteorder("<")
        offset = shard.create_dataset(
            "features", data=features, dtype=little_endian
        ).id.get_offset()
        for name, column in batch.items():
            if column.dtype == object:
                texts, column = coded(column)
                shard.create_dataset(f"{name}_text", data=texts, dtype=h5py.string_dtype())
            if name != "features":
                shard.create_dataset(name, data=column)
    with image.getbuffer() as content, path.open("wb") as file:
        size, digest = file.write(content), hashlib.sha256(content).hexdigest()
        file.flush()
        os.fsync(file.fileno())
    name = f"{stem}-{digest[:12]}.h5"
    return ShardRecord(name, len(features), features.dtype.name, offset, size, digest)


def mapped_features(folder: Path, record: ShardRecord, dim: int) -> MappedArray:
    path = folder / SHARDS / record.file
    if not path.is_file():
        raise InputError(f"{path} is missing, so the store is incomplete. {_RESTORE}")
    version = FileVersion.of(path)
    if version.size != record.size:
        raise InputError(
            f"{path} has {version.size:,} bytes and should have {record.size:,}. {_RESTORE}"
        )
    dtype = np.dtype(record.dtype).newbyteorder("<")
    return MappedArray(path, version, record.offset, (record.rows, dim), dtype)


def _is_described(shard: h5py.File, record: ShardRecord, dim: int) -> bool:
    features = shard["features"]
    found = features.shape, features.dtype.name, features.id.get_offset()
    return found == ((record.rows, dim), record.dtype, record.offset)


def read_column(folder: Path, record: ShardRecord, name: str, dim: int) -> NDArray[Any] | Coded:
    path = folder / SHARDS / record.file
    try:
        # Shards never change, and locks fail on some cluster file systems.
        with h5py.File(path, "r", locking=False) as shard:
            if not _is_described(shard, record, dim):
                raise ValueError("the manifest misdescribes it")
            column: NDArray[Any] = shard[name][:]
            texts = shard[f"{name}_text"].asstr()[:] if f"{name}_text" in shard else None
        if column.shape != (record.rows,):
            raise ValueError(f"{len(column)} {name} for {record.rows} rows")
        if texts is not None and not 0 <= column.min() <= column.max() < len(texts):
            raise ValueError(f"{name} out of range")
    except (OSError, KeyError, ValueError, RuntimeError, TypeError) as error:
        if isinstance(error, OSError) and error.errno in _NOT_DAMAGE:
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise InputError(f"{path} is damaged ({error}). {_RESTORE}") from None
    return column if texts is None else Coded(texts, column)


def verify_shard(folder: Path, record: ShardRecord, dim: int, columns: tuple[str, ...]) -> None:
    """Check the shard against its checksum, and the record against the shard."""
    path = mapped_features(folder, record, dim).path
    with path.open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != record.sha256:
            raise InputError(f"{path} does not match its checksum, so it is damaged. {_RESTORE}")
    for name in columns:
        read_column(folder, record, name, dim)
