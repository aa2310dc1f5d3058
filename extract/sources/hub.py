"""Hugging Face image data sets: Parquet or Arrow files in which a column holds the images' bytes.

An image in an Arrow file is read from its offset. Parquet compresses many rows together, so there
an image's place is its row group and its row within that.
"""

import zlib
from collections.abc import Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from extract.sources.archives import MAX_GROUP_BYTES, parquet_checksum, parquet_file
from extract.sources.columns import ROLE_NAMES, column_for, row_of, with_times
from extract.sources.source import (
    Asked,
    ImageSource,
    Location,
    Row,
    digest_of_texts,
    is_hidden,
    readable,
    split_named,
    splits_of,
)
from stream.errors import InputError
from stream.importers.arrays import reading
from stream.importers.locate import in_number_order
from stream.runtime.progress import log

SUFFIXES = (".parquet", ".arrow")
_BINARY = ("binary", "large_binary")
Batches = Iterator[tuple[Any, list[Location]]]  # Some rows' other columns, and their images.


def _arrow_reader(path: Path) -> tuple[Any, Any]:
    """The file's mapped bytes, and a reader whose arrays point into them."""
    import pyarrow

    content = pyarrow.memory_map(str(path)).read_buffer()
    start = 8 if content[:6].to_pybytes() == b"ARROW1" else 0  # The file form wraps the stream.
    return content, pyarrow.ipc.open_stream(content[start:])


def _schema(path: Path) -> tuple[dict[str, str], list[str]]:
    """Each column of images with the dotted path of its bytes, and the other columns' names."""
    images = {}
    with reading(path):
        if path.suffix.lower() == ".arrow":
            schema = _arrow_reader(path)[1].schema
        else:
            with parquet_file(path) as file:
                schema = file.schema_arrow
        for column in schema:
            kind = str(column.type)
            if kind in _BINARY:
                images[column.name] = column.name
            elif kind.startswith("struct<") and "bytes" in (part.name for part in column.type):
                images[column.name] = f"{column.name}.bytes"
        return images, [name for name in schema.names if name not in images]


def _columns(path: Path, chosen: Mapping[str, str]) -> tuple[str, str, list[str]]:
    """The column of images, the path of its bytes, and the columns that play other roles."""
    images, others = _schema(path)
    named = {role: column_for(role, others, chosen) for role in ROLE_NAMES}
    named["path"] = column_for("path", images, chosen)
    if not named["path"] and len(images) == 1:
        named["path"] = next(iter(images))
    for role, name in named.items():
        choices = list(images) if role == "path" else others
        if name not in choices and (name or role in ("path", "label")):
            wanted = "image" if role == "path" else role
            raise InputError(
                f"Which column of {path} holds each row's {wanted}? Pass --column {role}=NAME, "
                f"with one of: {', '.join(choices) or 'none'}."
            )
    image = str(named.pop("path"))
    return image, images[image], list(dict.fromkeys(filter(None, named.values())))


def _parquet_batches(path: Path, file: str, leaf: str, others: list[str]) -> Batches:
    checksum = parquet_checksum(path)
    with parquet_file(path) as parquet:
        column = [column.path for column in parquet.schema].index(leaf)
        for number in range(parquet.num_row_groups):
            group = parquet.metadata.row_group(number)
            if (size := group.column(column).total_uncompressed_size) > MAX_GROUP_BYTES:
                raise InputError(
                    f"{path} has a row group with {size:,} bytes of images, and the limit is "
                    f"{MAX_GROUP_BYTES:,}. Save it again with row_group_size=100."
                )
            places = range(group.num_rows)
            locations = [Location(file, "parquet", number, n, checksum, 0, column) for n in places]
            yield parquet.read_row_group(number, others, use_threads=False), locations


def _arrow_batches(path: Path, file: str, image: str, others: list[str]) -> Batches:
    content, reader = _arrow_reader(path)

    for batch in reader:
        batch.validate(full=True)
        column = batch.column(image)
        if str(column.type) not in _BINARY:
            column = column.flatten()[column.type.get_field_index("bytes")]
        _, bounds, values = column.buffers()
        start = values.address - content.address
        if values.size and not 0 <= start < content.size:
            raise InputError(f"{path} is compressed. Save it uncompressed, or as Parquet.")
        kind = np.int32 if str(column.type) == "binary" else np.int64
        ends = np.frombuffer(bounds, kind, len(column) + 1).tolist() if len(column) else []
        locations = []
        for (first, end), given in zip(pairwise(ends), column.is_valid().to_pylist(), strict=True):
            span = start + first, end - first, zlib.crc32(values[first:end])
            # The root is no file, so a row with no image is listed as missing.
            locations.append(
                Location(file, "bytes", *span) if given and end > first else Location("")
            )
        yield batch.select(others), locations


def _rows(root: Path, file: str, split: str | None, chosen: Mapping[str, str]) -> list[Row]:
    path, rows = root / file, list[Row]()
    image, leaf, others = _columns(path, chosen)
    with reading(path):
        if path.suffix.lower() == ".arrow":
            batches = _arrow_batches(path, file, image, others)
        else:
            batches = _parquet_batches(path, file, leaf, others)
        for table, locations in batches:
            for cells, location in zip(table.to_pylist(), locations, strict=True):
                dates = {k: v.isoformat() for k, v in cells.items() if hasattr(v, "isoformat")}
                name, place = f"{readable(file)}/{len(rows)}", f"{path}, row {len(rows)}"
                rows.append(row_of(name, cells | dates, location, split, chosen, place))
    if rows and all(row.label == "-1" for row in rows):  # How the hub hides a test set's labels.
        log.warning("Passed over %s, in which every label is -1.", path)
        return []
    return rows


def open_hub(path: Path, asked: Asked) -> ImageSource | None:
    """One file, or a folder with them up to two levels down."""
    root, paths = path.parent, [path]
    if path.is_dir():
        patterns = (f"{'*/' * depth}*{suffix}" for depth in range(3) for suffix in SUFFIXES)
        root, paths = path, [found for pattern in patterns for found in path.glob(pattern)]
    names = (found.relative_to(root).as_posix() for found in paths)
    files = sorted((n for n in names if not is_hidden(n)), key=in_number_order)
    files = [file for file in files if not Path(file).name.startswith("cache-")]  # Of `datasets`.
    files = [file for file in files if _schema(root / file)[0]]
    if not files:
        return None
    homes = {Path(*(p for p in Path(file).parent.parts if not split_named(p))) for file in files}
    if len(homes) > 1:
        listed = ", ".join(sorted(map(str, homes)))
        raise InputError(f"{path} holds several sets of images ({listed}). Name one's folder.")
    splits = splits_of(files)

    def rows() -> Iterator[Row]:
        return with_times(
            root, files, lambda f: _rows(root, f, splits[f], asked.columns), asked.hints
        )

    fingerprint = digest_of_texts(f"{file} {(root / file).stat().st_size}" for file in files)
    kind = f"a Hugging Face data set, in {len(files):,} files"
    return ImageSource(kind, root, fingerprint, rows, has_columns=True, read=files)
