"""The CLDatasets layout of CLOC and CGLM: order_files/*.hdf5, and data/ with folders or zips."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from extract.sources.listed import below, listed_source, zips_at
from extract.sources.source import Row, Source
from stream.errors import InputError
from stream.importers.hdf5 import open_hdf5
from stream.store.checks import check_row_counts, rows_of
from stream.store.model import SPLITS


def _column(path: Path, role: str) -> tuple[int, Iterator[object]]:
    """The number of rows, and each row's value."""
    if not path.is_file():
        raise InputError(f"{path} is missing. Each split needs its image paths and its labels.")
    source = open_hdf5(path).column(role, "store_list")
    return source.shape[0], chain.from_iterable(chunk.tolist() for chunk in source.chunks())


def _rows(split: str, path_file: Path, label_file: Path, root: Path) -> Iterator[Row]:
    (rows, paths), (count, labels) = _column(path_file, "paths"), _column(label_file, "labels")
    check_row_counts(str(path_file), rows, str(label_file), "labels", count)
    place = rows_of(str(path_file))
    for row, (path, label) in enumerate(zip(paths, labels, strict=True)):
        yield Row(below(root, str(path), place, row), str(label).strip(), None, split)


def open_cldatasets(folder: Path, images: Path | None) -> Source | None:
    folder = folder.parent if folder.name == "order_files" else folder
    pairs = {
        split: [folder / "order_files" / f"{split}_{n}.hdf5" for n in ("image_paths", "labels")]
        for split in SPLITS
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
