"""Face benchmarks: LFW's pairs.txt, MegaFace's JSON lists, and insightface's .bin pair files.

LFW's images are name/name_0001.jpg: beside pairs.txt, one folder down, or below --images.

A .bin file is a pickle of (encoded images, same flags), which may build lists, numbers and bytes.
The few names that such files use for bytes and numpy arrays get inert stand-ins, and any other name
is refused, so nothing that the file names is run.
"""

import io
import os
import pickle
import pickletools
import zlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from extract.sources.lists import below, listed_source, zips_at
from extract.sources.source import ImageSource, Location, Row, digest_of_file
from stream.errors import InputError
from stream.importers.identities import JUNK
from stream.importers.megaface import read_listing
from stream.importers.pairs import (
    USUAL_FOLDS,
    looks_like_pairs,
    pair_group,
    read_pairs,
    unshuffled_folds,
)
from stream.store.checks import rows_of


def _root(listing: Path, first: str) -> Path:
    """The one folder, at or beside the list, that holds its first image."""
    # Path.exists would raise for a name that is too long.
    homes = [listing.parent, *sorted(listing.parent.glob("[!.]*"))]
    found = [home for home in homes if os.path.exists(home / first)]  # noqa: PTH110
    if len(found) != 1:
        cause = f"is in both {found[0]} and {found[1]}" if found else "is not near it"
        raise InputError(
            f"{listing} lists '{first}', which {cause}. Name the folder of the images with "
            "--images, or move the list into it."
        )
    return found[0]


def open_lfw(listing: Path, images: Path | None) -> ImageSource | None:
    """Two rows for each pair, in `test`. Their group names the fold and the pair."""
    if not listing.is_file() or not looks_like_pairs(listing):
        return None
    pairs = read_pairs(listing)
    first = pairs[0].first
    root = images or _root(listing, first.name)
    is_png = os.path.isfile(root / first.name / f"{first.stem}.png")  # noqa: PTH113
    suffix = ".png" if is_png else ".jpg"

    def rows() -> Iterator[Row]:
        for n, pair in enumerate(pairs):
            for photo in (pair.first, pair.second):
                path = below(root, f"{photo.name}/{photo.stem}{suffix}", rows_of(str(listing)), n)
                yield Row(path, photo.name, None, "test", group=pair_group(pair.fold, n))

    kind = f"{len(pairs):,} pairs of the faces in {root}"
    return listed_source(kind, [listing], rows, root, zips_at(root) if images else [])


def open_megaface(listing: Path, images: Path | None) -> ImageSource:
    """Probes go to `query`. Distractors go to `gallery`, with the label -1."""
    paths, identities = read_listing(listing)
    place = rows_of(str(listing))
    root = images or _root(listing, below(listing.parent, paths[0], place, 0))

    def rows() -> Iterator[Row]:
        for n, path in enumerate(paths):
            label, split = (identities[n], "query") if identities else (str(JUNK), "gallery")
            yield Row(below(root, path, place, n), label, None, split)

    kind = f"MegaFace's list of the {'probes' if identities else 'distractors'} in {root}"
    return listed_source(kind, [listing], rows, root, zips_at(root) if images else [])


class _Array:
    """Stands for a numpy array, scalar or dtype, and keeps only its raw bytes."""

    def __init__(self, *parts: object) -> None:
        self.raw = b""
        self.__setstate__(parts)

    def __setstate__(self, parts: Any) -> None:
        self.raw = next((bytes(p) for p in parts if isinstance(p, bytes | bytearray)), self.raw)


def _check_opcodes(content: bytes) -> None:
    """The unpickler allocates whatever sizes a file claims, and hashes whatever keys it builds."""
    for count, (opcode, argument, _) in enumerate(pickletools.genops(io.BytesIO(content))):
        is_key = any(word in opcode.name for word in ("DICT", "SET"))
        if is_key or (opcode.name.endswith("PUT") and int(argument or 0) > count + 1):
            raise ValueError("it holds more than lists, numbers and bytes")


class _DataOnly(pickle.Unpickler):
    def __init__(self, content: bytes) -> None:
        super().__init__(io.BytesIO(content), encoding="bytes")
        # How Python 3 writes bytes under protocol 2. A text that is used again is not copied.
        self._latin1 = cache(lambda text: text.encode("latin-1"))

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):
            return lambda text, _encoding: self._latin1(str.__str__(text))
        arrays = "_reconstruct", "_frombuffer", "ndarray", "dtype", "scalar"
        if module.partition(".")[0] == "numpy" and name in arrays:
            return lambda *parts: _Array(*parts)
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and pickled code is never run")


def _contents(content: bytes) -> tuple[list[bytes], list[bool]]:
    _check_opcodes(content)
    images, flags = _DataOnly(content).load()
    images = [image.raw if isinstance(image, _Array) else image for image in images]
    if not images or len(images) % 2 or not all(isinstance(image, bytes) for image in images):
        raise ValueError("it does not hold two encoded images for each pair")
    if isinstance(flags, _Array) and (width := len(flags.raw) // (len(images) // 2)):
        flags = [_Array(flags.raw[at : at + width]) for at in range(0, len(flags.raw), width)]
    flags = [any(flag.raw) if isinstance(flag, _Array) else flag for flag in flags]
    if 2 * len(flags) != len(images) or not all(flag in (0, 1) for flag in flags):
        raise ValueError("it does not hold one flag for each pair")
    return images, [bool(flag) for flag in flags]


def _locations(content: bytes, images: list[bytes]) -> Iterator[Location]:
    """Where each image lies in the file, so that workers read it without the pickle."""
    found: dict[bytes, Location] = {}
    kind, cursor = "bytes" if images[0] in content else "text", 0
    for image in images:
        if image not in found:
            stored = image if kind == "bytes" else image.decode("latin-1").encode()
            if (cursor := content.find(stored, cursor)) < 0:
                raise ValueError("its images are not stored as plain bytes")
            found[image] = Location("", kind, cursor, len(stored), zlib.crc32(stored))
        yield found[image]


def open_insightface(path: Path) -> ImageSource:
    """Two rows for each pair, in `test`. The file names no people, so labels are made up."""
    content = path.read_bytes()
    try:
        images, flags = _contents(content)
        locations = list(_locations(content, images))
    except Exception as error:  # A damaged pickle raises many kinds.
        raise InputError(
            f"{path} is not an insightface pair file ({error}). It must be a binary pickle of "
            "(a list of encoded images, a list of flags). Fetch it again."
        ) from None
    folds = unshuffled_folds(len(flags), min(USUAL_FOLDS, len(flags)))

    def rows() -> Iterator[Row]:
        for n, location in enumerate(locations):
            pair = n // 2
            label = f"pair{pair}" + ("" if flags[pair] else "ab"[n % 2])
            yield Row(f"image{n}", label, location, "test", group=pair_group(folds[pair], pair))

    return ImageSource(f"{len(flags):,} of insightface's pairs", path, digest_of_file(path), rows)
