"""A folder or archive with one folder per class, perhaps below a folder for each split."""

import os
import posixpath
from collections.abc import Callable, Iterator
from itertools import takewhile
from pathlib import Path

from extract.images import Unreadable, looks_like_image
from extract.sources.archives import read_bytes, zip_members
from extract.sources.source import (
    ImageSource,
    Location,
    Row,
    digest_of_texts,
    is_hidden,
    is_image_name,
    readable,
    split_named,
)
from stream.errors import InputError
from stream.runtime.progress import log

Files = Iterator[tuple[str, Location]]
_NEVER_IMAGES = (".h5", ".json", ".gz", ".safetensors", ".xml", ".npy", ".zip")


def walk(root: Path, prefix: str = "", above: frozenset[Path] = frozenset()) -> Files:
    folder = (root / prefix).resolve()
    if folder in above:  # A link that leads back up.
        return
    with os.scandir(root / prefix) as found:
        entries = sorted((entry.name, entry.is_dir()) for entry in found)
    for name, is_folder in entries:
        if is_hidden(name):
            continue
        if is_folder:
            yield from walk(root, f"{prefix}{name}/", above | {folder})
        else:
            yield prefix + name, Location(prefix + name)


def _is_image(root: Path, name: str, location: Location) -> bool:
    if is_image_name(name):
        return True
    try:
        return not name.endswith(_NEVER_IMAGES) and looks_like_image(read_bytes(root, location))
    except Unreadable:
        return False


def class_folders(path: Path, root: Path, files: Callable[[], Files]) -> ImageSource | None:
    """The images among `files`, labelled by their folders. Messages call the source `path`."""
    folders: set[str] = set()
    others = loose = 0

    def images() -> Files:
        nonlocal others, loose
        others = loose = 0
        for name, location in files():
            if not _is_image(root, name, location):
                others += 1
            elif "/" not in name:
                loose += 1
            else:
                folders.add(posixpath.dirname(name))
                yield name, location

    fingerprint = digest_of_texts(f"{name} {place.checksum}" for name, place in images())
    if not folders and not loose:
        return None
    parts = [folder.split("/") for folder in folders]
    # Folders that wrap everything say nothing.
    levels = zip(*(part[:-1] for part in parts), strict=False)
    shared = len(list(takewhile(lambda level: len(set(level)) == 1, levels)))
    divided = all(split_named(part[shared]) for part in parts)
    if not parts or (divided and any(len(part) == shared + 1 for part in parts)):
        raise InputError(
            f"The images in {path} are not in a folder for each class, so they have no labels. "
            "Move them into such folders, or name a CSV file with the columns path and label."
        )
    if not divided and (named := sorted({p[shared] for p in parts if split_named(p[shared])})):
        log.warning("'%s' is beside folders that are not splits, so it is no split.", named[0])

    def rows() -> Iterator[Row]:
        for name, location in images():
            *part, _ = readable(name).split("/")[shared:]
            split = split_named(part.pop(0)) if divided else None
            yield Row(readable(name), "/".join(part), location, split)
        if loose:
            log.warning("Passed over %s images that are in no class folder.", f"{loose:,}")
        if others:
            log.info("Passed over %s files that are not images.", f"{others:,}")

    example = readable("/".join(min(parts)[shared + divided :]))
    return ImageSource(
        f"a folder for each class, such as '{example}'", root, fingerprint, rows, ordered=False
    )


def open_folders(folder: Path) -> ImageSource | None:
    return class_folders(folder, folder, lambda: walk(folder))


def zip_files(archive: Path, inside: str) -> Files:
    """`inside` is a folder in the zip, or empty."""
    prefix = f"{inside}/" if inside else ""
    for name, location in sorted(zip_members(archive, "")):
        if ".." in name.split("/") or name.startswith("/"):
            raise InputError(f"{archive} holds '{name}', which leads outside it. Remove that.")
        if name.startswith(prefix) and not is_hidden(name):
            yield name.removeprefix(prefix), location


def open_zip(archive: Path, inside: str) -> ImageSource | None:
    return class_folders(archive / inside, archive, lambda: zip_files(archive, inside))
