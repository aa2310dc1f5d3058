"""What every kind of image source provides, and the rules for names that they all follow."""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from stream.importers.interface import Hints
from stream.store.model import SPLITS

VALIDATION = "val"
_SPLIT_NAMES = {name: name for name in SPLITS} | {
    "pretraining": "pretrain",
    "training": "train",
    "testing": "test",
    **dict.fromkeys(("val", "valid", "validation"), VALIDATION),
}
_IMAGE_NAME = re.compile(
    r"\.(jpe?g|jpe|jfif|png|webp|bmp|gif|tiff?|p[bgpn]m|avif|jp2|hei[cf])$", re.IGNORECASE
)


class Location(NamedTuple):
    """Where an image's bytes lie: in a file below the source's root, or in part of one.

    archive    offset and size                    checksum (CRC-32)   method
    ""         none: it is the whole file
    "zip"      of the member                      of the member       the zip's
    "tar"      of the member                      of its header
    "bytes"    of a span                          of the span
    "text"     of a span of Latin-1 in UTF-8      of the span
    "record"   of a RecordIO record               of its start        bytes before the image
    "parquet"  the row group, and the row in it   of the file's end   the column
    "item"     its number in a PyTorch data set   of its pixels       the data set's version
    """

    file: str
    archive: str = ""
    offset: int = 0
    size: int = 0
    checksum: int = 0
    packed_size: int = 0  # Of a zip member.
    method: int = 0


Files = Iterator[tuple[str, Location]]


class Asked(NamedTuple):
    """What the user says of a source."""

    images: Path | None  # Where a list's paths start.
    columns: Mapping[str, str]  # By role.
    hints: Hints
    layout: str | None


class Row(NamedTuple):
    id: str
    label: str
    location: Location | None  # None: the image is the file or zip member that `id` names.
    split: str | None = None
    time: float | None = None
    group: str | None = None


@dataclass(frozen=True)
class ImageSource:
    """Labelled images, however they are packed."""

    kind: str  # As the log names it.
    root: Path
    fingerprint: str  # Changes when the rows do, and not when the source is moved.
    rows: Callable[[], Iterator[Row]]
    ordered: bool = True
    has_columns: bool = False
    takes_layout: bool = False
    # The files in it, by the ids that their rows would have. Those with no row are passed over.
    members: Callable[[], Iterable[tuple[str, Location]]] = tuple
    start: Path | None = None  # Where ids start, if that is not the root.
    read: Sequence[str] = ()  # The lists and archives that it reads, by name or as "*.tar".


def is_own_code(name: str) -> bool:
    return name.endswith(".py") or ".py:" in name


def is_image_name(name: str) -> bool:
    return bool(_IMAGE_NAME.search(name))


def is_hidden(name: str) -> bool:
    return any(part.startswith(".") or part == "__MACOSX" for part in name.split("/"))


def readable(name: str) -> str:
    """A file name as text, with any bytes that are not UTF-8 spelled out."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def split_named(text: str) -> str | None:
    return _SPLIT_NAMES.get(re.sub(r"[-_ ]", "", text.lower()))


def split_in(name: str) -> str | None:
    """The split that a path's last telling word names, as in cglm_train.txt or val/003.tar."""
    words = re.findall(r"pre[-_]?train(?:ing)?|[a-z]+", name.lower())
    return next(filter(None, map(split_named, reversed(words))), None)


def split_of_folders(path: str) -> str | None:
    """The split that the first such folder of a file's path is named as."""
    return next(filter(None, map(split_named, path.split("/")[:-1])), None)


def splits_of(files: Iterable[str]) -> dict[str, str | None]:
    """The split that each file's path names. Files that all say "train" divide nothing."""
    splits = {file: split_in(file) for file in files}
    return splits if len(set(splits.values())) > 1 else dict.fromkeys(splits)


def digest_of_texts(texts: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for text in texts:
        digest.update(text.encode(errors="surrogateescape") + b"\0")
    return digest.hexdigest()


def digest_of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
