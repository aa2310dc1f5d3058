"""The formats that are not read, so that each is refused by its name."""

import re
from pathlib import Path

from stream.errors import InputError

_SAVE = "Save its rows as .npy, .npz, Parquet or CSV."
_BY_START = {
    rb"\x80[\x02-\x05]": f"a pickle, and those are never loaded. {_SAVE}",
    rb"\xd0\xcf\x11\xe0": "a spreadsheet. Save it as CSV.",
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Run git lfs pull.",
    rb"(?i)\s*<(!doctype html|html)": "a web page, not the data. Download it again.",
    rb"\s*<\?xml": f"XML, which is not read. {_SAVE}",
    rb"(?s).{257}ustar(\0|  \0)": "a tar archive. Unpack it, or for images use extract-features.",
    rb"7z\xbc\xaf|Rar!\x1a": "a 7z or RAR archive. Unpack it first.",
    rb"\x89PNG|\xff\xd8\xff": "an image. Make features of images with extract-features.",
    rb"%PDF-": f"a PDF document. {_SAVE}",
    rb"SQLite format 3\0": f"an SQLite database, which is not read. {_SAVE}",
    rb"Obj\x01": f"an Avro file, which is not read. {_SAVE}",
    rb"CDF[\x01\x02\x05]": f"a classic NetCDF file, which is not read. {_SAVE}",
    rb"(RDX[23]\n)?X\n\0": f"an R data file, which is not read. {_SAVE}",
    rb"FEA1\0": "a Feather file of version 1. Save it as version 2.",
    # Only a compressed one of these is left to be taken for text.
    rb"PAR1\x15|ARROW1\0|\x89HDF|MATLAB [57]\.\d MAT|PK\x03\x04|\x1f\x8b": (
        "a compressed copy of a binary file. Unpack it first."
    ),
}
_BY_SUFFIX = {
    ".tfrecord .tfrecords": "a TFRecord file",
    ".rec": "a RecordIO file",
    ".orc": "an ORC file",
    ".fvecs .ivecs .bvecs .fbin": "a vector benchmark's file",
    ".faiss .index": "a search index",
    ".mdb": "an LMDB database",
    ".duckdb": "a DuckDB database",
    ".joblib .pkl .pickle": "a pickle",
    ".gguf .onnx": "a model",
    ".dta": "a Stata file",
    ".sav": "an SPSS file",
    ".sas7bdat": "a SAS file",
    ".msgpack": "a MessagePack file",
    ".br": "compressed with Brotli",
}


def refuse_unread(path: Path, start: bytes) -> None:
    """Raises if a file that would be read as text starts as another format does."""
    for mark, what in _BY_START.items():
        if re.match(mark, start):
            raise InputError(f"{path} is {what}")


def not_text(path: Path, number: int, line: str) -> InputError:
    """The error for a line that could not be decoded, or that holds a NUL."""
    for suffixes, what in _BY_SUFFIX.items():
        if path.suffix.lower() in suffixes.split():
            return InputError(f"{path} is {what}, which is not read. {_SAVE}")
    if re.search(r"[\0-\x08\x0e-\x1a]", line):
        return InputError(f"{path}, line {number}: this is binary data of no known format. {_SAVE}")
    return InputError(f"{path}, line {number}: this is not UTF-8 text. Save the file as UTF-8.")
