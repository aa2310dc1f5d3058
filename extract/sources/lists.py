"""Images that a list names by path: keeping paths below their root, and finding them in zips.

The CLDatasets layout of CLOC and CGLM is the plainest such list: order_files/*.hdf5, beside data/.
"""

import os
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from extract.sources.archives import zip_members
from extract.sources.source import ImageSource, Location, Row, digest_of_file, digest_of_texts
from stream.errors import InputError, suggest
from stream.importers.hdf5 import open_hdf5
from stream.store.checks import check_row_counts, rows_of
from stream.store.columns import Place
from stream.store.model import SPLITS

_NO_STREAMS = (*SPLITS, "val", "preval", "pretest")
_ESCAPES = re.compile(r"/|\.\.(/|$)|[A-Za-z]:/")


def below(root: Path, text: str, place: Place, row: int) -> str:
    """A listed path in its plain form, relative to `root`."""
    path = posixpath.normpath(text.strip().replace("\\", "/"))
    if path.startswith("/"):
        for base in (os.path.abspath(root), os.path.realpath(root)):  # noqa: PTH100
            if path.startswith(prefix := base.rstrip("/") + "/"):
                return path.removeprefix(prefix).lstrip("/")
    if _ESCAPES.match(path):
        raise InputError(
            f"{place(row)}: '{text}' leads outside {root}. Write paths relative to the images' "
            "folder, or pass --images with a folder that holds them all."
        )
    return path


def zips_at(root: Path) -> list[Path]:
    return [root] if root.is_file() else sorted(root.glob("[!.]*.[zZ][iI][pP]"))


def _members(root: Path, zips: Sequence[Path]) -> Iterator[tuple[str, Location]]:
    for path in zips:
        if path == root:
            yield from zip_members(path, "")
            continue
        folder = f"{path.stem}/"  # X.zip stands for X/, whether or not its members say so.
        for name, location in zip_members(path, path.name):
            yield folder + name, location
            if name.startswith(folder):
                yield name, location


def listed_source(
    kind: str,
    lists: Sequence[Path],
    rows: Callable[[], Iterator[Row]],
    root: Path,
    zips: Sequence[Path],
) -> ImageSource:
    sizes = (f"{path.name} {path.stat().st_size}" for path in zips)
    fingerprint = digest_of_texts([*map(digest_of_file, lists), *sizes])
    read = [path.name for path in (*lists, *zips)]
    return ImageSource(
        kind, root, fingerprint, rows, members=lambda: _members(root, zips), read=read
    )


def _column(path: Path, role: str) -> tuple[int, Iterator[object]]:
    """The number of rows, and each row's value."""
    if not path.is_file():
        raise InputError(f"{path} is missing. Each split needs its image paths and its labels.")
    source = open_hdf5(path).column(role, "store_list")
    return source.shape[0], source.values()


def _rows(split: str, path_file: Path, label_file: Path, root: Path) -> Iterator[Row]:
    (rows, paths), (count, labels) = _column(path_file, "paths"), _column(label_file, "labels")
    check_row_counts(str(path_file), rows, str(label_file), "labels", count)
    place = rows_of(str(path_file))
    for row, (path, label) in enumerate(zip(paths, labels, strict=True)):
        yield Row(below(root, str(path), place, row), str(label).strip(), None, split)


def _stream_name(folder: Path, stream: str | None) -> str:
    """The order files that are `train`. ImageNet2K has two streams, and neither has that name."""
    files = folder.glob("order_files/*_image_paths.hdf5")
    names = sorted(file.name.removesuffix("_image_paths.hdf5") for file in files)
    if stream is not None and names and stream not in names:
        raise InputError(f"{folder} has no stream '{stream}'. {suggest(stream, names)}")
    others = [name for name in names if name not in _NO_STREAMS]
    if stream is None and others and "train" not in names:
        choices = " or ".join(f"{folder}:{name}" for name in others)
        raise InputError(f"Which order files of {folder} are the stream? Name it as {choices}.")
    return stream or "train"


def open_cldatasets(folder: Path, stream: str | None, images: Path | None) -> ImageSource | None:
    chosen = _stream_name(folder, stream)
    names = {split: split for split in SPLITS if split != chosen} | {"train": chosen}
    pairs = {
        split: [folder / f"order_files/{names[split]}_{n}.hdf5" for n in ("image_paths", "labels")]
        for split in SPLITS
        if split in names
    }
    pairs = {split: pair for split, pair in pairs.items() if any(map(Path.exists, pair))}
    if not pairs:
        return None
    root = images or folder / "data"
    if not root.exists():
        raise InputError(f"{root} does not exist. Pass --images with the folder of the images.")

    def rows() -> Iterator[Row]:
        for split, (paths, labels) in pairs.items():
            yield from _rows(split, paths, labels, root)

    lists = [path for pair in pairs.values() for path in pair if path.exists()]
    return listed_source("the CLDatasets layout", lists, rows, root, zips_at(root))
