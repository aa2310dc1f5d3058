"""Telling what kind of input a file is, by its content."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import h5py

from stream.errors import InputError
from stream.importers.arrays import ArrayFile, zip_entries
from stream.importers.delimited import DelimitedFile
from stream.importers.hdf5 import open_hdf5
from stream.importers.interface import NO_HINTS, Hints, InputFile
from stream.importers.matlab import open_matlab
from stream.importers.npz import open_npy, open_npz
from stream.importers.parquet import open_parquet
from stream.importers.pytorch import OLD_MAGIC, open_pytorch


def _open_zip(path: Path) -> ArrayFile:
    names = [member.filename for member in zip_entries(path)]
    if any(name.endswith("/data.pkl") for name in names):
        return open_pytorch(path)
    if any(name.endswith(".npy") for name in names):
        return open_npz(path)
    if {"xl/workbook.xml", "content.xml"} & set(names):
        raise InputError(f"{path} is a spreadsheet. Save it as CSV.")
    raise InputError(f"{path} is a zip archive with no .npy arrays. Unpack it first.")


def _open_arrays(path: Path) -> ArrayFile | None:
    with path.open("rb") as file:
        magic, suffix = file.read(16), path.suffix.lower()
    if magic.startswith((b"MATLAB 5.0", b"MATLAB 7.3")) or suffix == ".mat":
        return open_matlab(path)
    if magic.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _open_zip(path)
    if magic.startswith(b"\x93NUMPY") or suffix == ".npy":
        return open_npy(path)
    if magic.startswith(OLD_MAGIC):
        return open_pytorch(path)
    if magic.startswith(b"PAR1\x15") or suffix == ".parquet":
        return open_parquet(path)
    return open_hdf5(path) if h5py.is_hdf5(path) else None


def open_input(
    path: Path, hints: Hints = NO_HINTS, one_column: bool = False, wanted: Collection[str] = ()
) -> InputFile:
    """For a text file, `one_column` and the `wanted` column names help to find its layout."""
    if arrays := _open_arrays(path):
        return replace(arrays, hints=hints)
    return DelimitedFile(path, hints, one_column, wanted)
