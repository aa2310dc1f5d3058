"""A file's bytes, decompressed as they are read if the whole file is compressed."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from stream.errors import InputError
from stream.importers.arrays import reading

# zipfile unpacks the other methods with no bound on memory.
ZIP_METHODS = zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED
_MARKS = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh[1-9]1AY&SY",
    "xz": rb"\xfd7zXZ",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "lz4": rb"\x04\x22\x4d\x18",
    "zip": rb"PK(\x03\x04|\x05\x06)",
}


def _only_member(path: Path, archive: zipfile.ZipFile) -> zipfile.ZipInfo:
    members = [m for m in archive.infolist() if not (m.is_dir() or "__MACOSX/" in m.filename)]
    if {"xl/workbook.xml", "content.xml"} & {member.filename for member in members}:
        raise InputError(f"{path} is a spreadsheet. Save it as CSV.")
    if len(members) != 1 or members[0].compress_type not in ZIP_METHODS:
        raise InputError(f"{path} is a zip archive, and not of one deflated file. Unpack it first.")
    return members[0]


@contextmanager
def decompressed(path: Path) -> Iterator[io.BufferedReader]:
    """The content of a plain file, a compressed file, or a zip archive of one file."""
    with path.open("rb") as file, reading(path), ExitStack() as stack:
        codec = next((name for name, mark in _MARKS.items() if re.match(mark, file.peek())), None)
        content: Any = file
        if codec == "zip":
            archive = stack.enter_context(zipfile.ZipFile(file))
            content = archive.open(_only_member(path, archive))
        elif codec in ("zstd", "lz4"):
            import pyarrow

            content = pyarrow.CompressedInputStream(file, codec)
        elif codec:
            modules: dict[str, Any] = {"gzip": gzip, "bz2": bz2, "xz": lzma}
            content = modules[codec].open(file)
        yield stack.enter_context(io.BufferedReader(content)) if codec else file
