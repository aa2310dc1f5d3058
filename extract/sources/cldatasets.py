"""The CLDatasets layout of CLOC and CGLM: order_files/*.hdf5, and data/ with folders or zips."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py

from extract.sources.listed import below, listed_source, zips_at
from extract.sources.source import Row, Source
from stream.errors import InputError
from stream.store.checks import check_row_counts, checked_column, column_rows, rows_of
from stream.store.model import SPLITS

_CHUNK = 2**14


@contextmanager
def _store_list(path: Path) -> Iterator[Any]:
    if not path.is_file():
        raise InputError(f"{path} is missing. Each split needs its image paths and its labels.")
    try:
        with h5py.File(path, "r", locking=False) as file:
            yield file["store_list"]
    except PermissionError:
        raise
    except (OSError, KeyError) as error:
        raise InputError(
            f"{path} is damaged, or has no dataset 'store_list' ({error}). Fetch it again."
        ) from None


def _column(path: Path, role: str) -> Iterator[Any]:
    """The number of rows, and then each row's value."""
    with _store_list(path) as values:
        yield (rows := column_rows(str(path), role, values.shape))
        for first in range(0, rows, _CHUNK):
            span = slice(first, first + _CHUNK)
            chunk = values[span] if len(values) == rows else values[0, span]
            yield from checked_column(chunk.ravel(), role, rows_of(str(path), first)).tolist()


def _rows(split: str, path_file: Path, label_file: Path, root: Path) -> Iterator[Row]:
    paths, labels = _column(path_file, "paths"), _column(label_file, "labels")
    check_row_counts(str(path_file), next(paths), str(label_file), "labels", next(labels))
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
