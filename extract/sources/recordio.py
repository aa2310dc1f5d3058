"""MXNet RecordIO, in which face training sets ship. The framing is in archives.py.

A record starts with a count, a float32 label and two ids. Where the count is not 0, that many
float32 labels follow in place of the one. Then comes the image. insightface adds records that hold
two numbers and no image: they give the range of the images, and of each identity's.
"""

import struct
from collections.abc import Iterator
from pathlib import Path

from extract.images import Unreadable
from extract.sources.archives import RECORD_MARK, record_at, record_checksum
from extract.sources.source import (
    ImageSource,
    Location,
    Row,
    digest_of_texts,
    readable,
    splits_of,
)
from stream.errors import InputError
from stream.importers.locate import in_number_order
from stream.runtime.progress import log

_HEAD = struct.Struct("<IfQQf")  # With the first of the labels that may follow.
_INDEX_BYTES = 24 + 2 * 4


def _check_length(path: Path) -> None:
    """A file that was cut between two records looks whole, but its .idx knows better."""
    if not (index := path.with_suffix(".idx")).is_file():
        return
    try:
        with index.open("rb") as lines:
            last = max((int(line.split()[1]) for line in lines if line.strip()), default=0)
    except (ValueError, IndexError):
        raise InputError(f"{index} is damaged. Fetch it again, or remove it.") from None
    if last >= path.stat().st_size:
        raise InputError(f"{path} is cut short: {index.name} lists more records. Fetch it again.")


def _rows(root: Path, file: str, split: str | None) -> Iterator[Row]:
    path, offset, images, indexes = root / file, 0, 0, 0
    _check_length(path)
    with path.open("rb") as stream:
        length = path.stat().st_size
        while offset < length:
            try:
                head, size, end = record_at(stream, offset, _HEAD.size)
                count, label, _, _, first = _HEAD.unpack(head.ljust(_HEAD.size, b"\0"))
                if end > length or size < 24 + 4 * count:
                    raise Unreadable
            except Unreadable:
                raise InputError(
                    f"{path} is damaged or cut short at byte {offset:,}. Fetch it again."
                ) from None
            label = first if count else label
            if count == 2 and size == _INDEX_BYTES:
                indexes += 1
            elif not label.is_integer():
                raise InputError(
                    f"{path}, image {images} has the label {label:g}, which is not a class. Pack "
                    "it again with a whole number as each image's first label."
                )
            else:
                checksum = record_checksum(stream, offset)
                location = Location(file, "record", offset, size, checksum, 0, 24 + 4 * count)
                yield Row(f"{readable(file)}/{images}", str(int(label)), location, split)
                images += 1
            offset = end
    if indexes:
        log.info("Passed over %s of insightface's index records in %s.", f"{indexes:,}", file)


def _is_recordio(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(RECORD_MARK)) == RECORD_MARK


def open_recordio(path: Path) -> ImageSource | None:
    """A .rec file, its .idx, or a folder of them."""
    root = path if path.is_dir() else path.parent
    paths = root.glob("[!.]*.rec") if path.is_dir() else [path.with_suffix(".rec")]
    files = sorted((found.name for found in paths if found.is_file()), key=in_number_order)
    if not files:
        return None
    for file in files:
        if not _is_recordio(root / file):
            raise InputError(f"{root / file} is not an MXNet RecordIO file. Fetch it again.")

    def rows() -> Iterator[Row]:
        for file, split in splits_of(files).items():
            yield from _rows(root, file, split)

    fingerprint = digest_of_texts(f"{file} {(root / file).stat().st_size}" for file in files)
    return ImageSource(
        f"RecordIO ({', '.join(files)})", root, fingerprint, rows, read=[*files, "*.idx"]
    )
