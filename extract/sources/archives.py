"""Finding images in archives once, and afterwards reading each straight from its offset.

Opening a zip parses its whole directory, and a stream visits the archives in no order, so nothing
is opened as an archive after the job is planned. Parquet is the exception: it compresses rows
together, so whole row groups are read, and the latest are kept.
"""

import bz2
import errno
import io
import lzma
import posixpath
import struct
import tarfile
import threading
import unicodedata
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from extract.images import Unreadable
from extract.sources.datasets import item_bytes
from extract.sources.source import Location
from stream.errors import InputError
from stream.importers.arrays import check_expansion, reading

MAX_BYTES = 2**28
MAX_GROUP_BYTES = 2**30  # Of the images in one Parquet row group, and in all that are kept.
RECORD_MARK = struct.pack("<I", 0xCED7230A)
_LONGEST_HEADER = 2**16
_ZIP_HEADER = struct.Struct("<4s22xHH")  # Signature, then the lengths of the name and the extras.
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.ELOOP)


def zip_members(path: Path, file: str) -> Iterator[tuple[str, Location]]:
    """`file` is the zip's name below the source's root."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise InputError(f"{path} is damaged or cut short ({error}). Fetch it again.") from None
    sizes = (member.file_size for member in members if member.file_size <= MAX_BYTES)
    check_expansion(path, "", sum(sizes), "unpack it")  # Larger members are never read.
    length = path.stat().st_size
    for member in members:
        if not 0 <= member.header_offset < length:
            raise InputError(f"{path} is damaged or cut short. Fetch it again.")
        if member.flag_bits & _ENCRYPTED:
            raise InputError(f"{path} needs a password. Unpack it, and name the folder.")
        name = member.filename
        if not member.flag_bits & _UTF8_NAME:
            with suppress(UnicodeError):  # Many tools write UTF-8 without saying so.
                name = name.encode("cp437").decode()
        if not name.endswith(("/", "\\")):
            name = posixpath.normpath(name.replace("\\", "/"))
            place = member.header_offset, member.file_size, member.CRC, member.compress_size
            yield name, Location(file, "zip", *place, member.compress_type)


class _Guarded(io.BufferedReader):
    """tarfile reads as many bytes as a header claims, and seeks wherever it points."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is None or not 0 <= size <= _LONGEST_HEADER:
            raise tarfile.ReadError("a header is too long")
        return super().read(size)

    def seek(self, offset: int, whence: int = 0, /) -> int:
        if not self.tell() - 1 <= offset < 2**48:  # Going back would list members for ever.
            raise tarfile.ReadError("a member has an impossible size")
        return super().seek(offset, whence)


def tar_members(path: Path, file: str) -> Iterator[tuple[str, Location]]:
    """Regular files only: links are never followed."""
    try:
        with _Guarded(io.FileIO(path)) as tar, tarfile.open(fileobj=tar, mode="r:") as archive:
            members, end = archive.getmembers(), archive.offset
        with path.open("rb") as stream:
            stream.seek(end)
            if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("no end mark")
    except (tarfile.TarError, ValueError, IndexError, RecursionError) as error:
        raise InputError(
            f"{path} is compressed, damaged or cut short ({error}). Decompress it to a plain "
            ".tar, or fetch it again."
        ) from None
    with path.open("rb") as stream:
        for member in members:
            if member.isreg() and not member.issparse():
                start = member.offset_data - tarfile.BLOCKSIZE
                stream.seek(start)
                checksum = zlib.crc32(stream.read(tarfile.BLOCKSIZE))
                location = Location(file, "tar", start, member.size, checksum)
                yield member.name.removeprefix("./"), location


def _check_size(size: int) -> None:
    if not 0 <= size <= MAX_BYTES:
        raise Unreadable(f"too large: {size:,} bytes, and the limit is {MAX_BYTES:,}")


def _unpacked(packed: bytes, location: Location) -> bytes:
    """zipfile would unpack these two methods whole, whatever size the member claims."""
    if location.method == zipfile.ZIP_LZMA:  # Its five bytes of settings, then "size unknown".
        alone = lzma.LZMADecompressor(lzma.FORMAT_ALONE, 2 * MAX_BYTES)
        content = alone.decompress(packed[4:9] + b"\xff" * 8 + packed[9:], location.size)
    else:
        try:
            content = bz2.BZ2Decompressor().decompress(packed, location.size)
        except OSError as error:
            raise zipfile.BadZipFile(error) from None
    if zlib.crc32(content) != location.checksum:
        raise zipfile.BadZipFile("bad CRC-32")
    return content


def _from_zip(stream: BinaryIO, location: Location) -> bytes:
    member = zipfile.ZipInfo("image")
    member.file_size, member.compress_size = location.size, location.packed_size
    member.CRC, member.compress_type = location.checksum, location.method
    try:
        signature, *lengths = _ZIP_HEADER.unpack(stream.read(_ZIP_HEADER.size))
        if signature != b"PK\x03\x04":
            raise zipfile.BadZipFile("no member at its offset")
        stream.seek(sum(lengths), 1)
        if location.method in (zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA):
            return _unpacked(stream.read(location.packed_size), location)
        return zipfile.ZipExtFile(stream, "r", member).read(location.size)
    except (zipfile.BadZipFile, struct.error, zlib.error, lzma.LZMAError, EOFError) as error:
        raise Unreadable(f"damaged: in its zip ({error})") from None
    except NotImplementedError:
        raise Unreadable(f"damaged: zip method {location.method} is not supported") from None


def _from_file(path: Path) -> bytes:
    # A list written on macOS spells accents differently from a Linux disk, and the reverse.
    spellings = [path, *(Path(unicodedata.normalize(f, str(path))) for f in ("NFC", "NFD"))]
    for spelling in spellings:
        try:
            if spelling.is_file():
                _check_size(spelling.stat().st_size)
                return spelling.read_bytes()
        except PermissionError:
            raise Unreadable("forbidden: no permission to read it") from None
        except OSError as error:
            if error.errno not in _ABSENT:  # A failing disk is no reason to drop an image.
                raise
    raise Unreadable("missing")


def record_at(stream: BinaryIO, offset: int, most: int) -> tuple[bytes, int, int]:
    """Up to `most` bytes of a RecordIO record, its whole size, and the offset of the next.

    As dmlc-core frames it, a piece is the mark, 3 bits of flag over 29 of length, and its bytes
    padded to a multiple of 4. Flag 0 is a whole record. One that holds the mark itself is cut
    there, without the mark, into pieces flagged 1 (first), 2 (middle) and 3 (last).
    """
    content, size, flags = bytearray(), 0, (0, 1)
    while True:
        stream.seek(offset)
        frame = stream.read(8)
        flag, length = divmod(int.from_bytes(frame[4:], "little"), 2**29)
        if len(frame) < 8 or frame[:4] != RECORD_MARK or flag not in flags:
            raise Unreadable("damaged: no record at its offset")
        content += stream.read(min(length, max(most - size, 0)))
        size, offset = size + length, offset + 8 + length + -length % 4
        if flag in (0, 3):
            return bytes(content[:most]), size, offset
        content += RECORD_MARK
        size, flags = size + len(RECORD_MARK), (2, 3)


def record_checksum(stream: BinaryIO, offset: int) -> int:
    """Covers the record's length, label and ids."""
    stream.seek(offset)
    return zlib.crc32(stream.read(36))


def parquet_file(path: Path) -> Any:
    from pyarrow.parquet import ParquetFile

    return ParquetFile(path)


def parquet_checksum(path: Path) -> int:
    """Covers the end of the file, where its row groups are listed."""
    with path.open("rb") as stream:
        stream.seek(max(path.stat().st_size - _LONGEST_HEADER, 0))
        return zlib.crc32(stream.read())


def _check_unchanged(path: Path, checksum: int, location: Location) -> None:
    if checksum != location.checksum:
        raise InputError(f"{path} has changed since the job began. Restore it, or pass --replace.")


class _RowGroups:
    """The images of the Parquet row groups that were read last."""

    def __init__(self) -> None:
        self._kept: OrderedDict[tuple[Path, int, int, int], Any] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()  # Held while reading, as threads want the same group at once.

    def image(self, path: Path, location: Location) -> bytes:
        key = path, location.checksum, location.offset, location.method
        with self._lock:
            if key not in self._kept:
                self._kept[key] = self._read(path, location)
                self._bytes += self._kept[key].nbytes
            self._kept.move_to_end(key)
            images = self._kept[key]
            while self._bytes > MAX_GROUP_BYTES and len(self._kept) > 1:
                self._bytes -= self._kept.popitem(last=False)[1].nbytes
        with reading(path):
            content: bytes | None = images[location.size].as_py()
        if content is None:
            raise Unreadable("missing")
        _check_size(len(content))
        return content

    @staticmethod
    def _read(path: Path, location: Location) -> Any:
        _check_unchanged(path, parquet_checksum(path), location)
        with reading(path), parquet_file(path) as file:
            leaf = file.schema.column(location.method).path
            return file.read_row_group(location.offset, [leaf], use_threads=False).flatten()[0]


_ROW_GROUPS = _RowGroups()


def read_bytes(root: Path, location: Location) -> bytes:
    path, kind = root / location.file, location.archive
    if not kind:
        return _from_file(path)
    if kind == "parquet":
        return _ROW_GROUPS.image(path, location)
    if kind == "item":
        return item_bytes(root, location)
    _check_size(max(location.size, location.packed_size))
    with path.open("rb") as stream:
        if kind == "record":
            _check_unchanged(path, record_checksum(stream, location.offset), location)
            return record_at(stream, location.offset, location.size)[0][location.method :]
        stream.seek(location.offset)
        if kind == "zip":
            return _from_zip(stream, location)
        checked = stream.read(tarfile.BLOCKSIZE if kind == "tar" else location.size)
        _check_unchanged(path, zlib.crc32(checked), location)
        if kind == "tar":
            return stream.read(location.size)
        return checked if kind == "bytes" else checked.decode().encode("latin-1")
