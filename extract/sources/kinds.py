"""Telling what kind of source a path is."""

from collections.abc import Mapping
from pathlib import Path

from extract.sources.faces import open_insightface, open_lfw, open_megaface
from extract.sources.folders import open_folders, open_zip
from extract.sources.hub import SUFFIXES, open_hub
from extract.sources.lists import open_cldatasets
from extract.sources.persons import open_msmt17, open_named_folders, open_named_zip
from extract.sources.recordio import open_recordio
from extract.sources.source import ImageSource, is_image_name
from extract.sources.tables import open_table, open_tables
from extract.sources.tars import open_tars
from stream.errors import InputError
from stream.importers.interface import Hints
from stream.store.parts import refuse_unfinished

_NO_SOURCES = (".hdf5", ".h5", ".npy", ".pt")


def _is_zip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"PK" or path.suffix.lower() == ".zip"


def _recognised(
    path: Path, images: Path | None, columns: Mapping[str, str], hints: Hints
) -> ImageSource | None:
    if path.is_dir():
        refuse_unfinished(path)
        return (
            open_cldatasets(path, images)
            or open_msmt17(path)
            or open_lfw(path / "pairs.txt", images)
            or open_tables(path, images, columns, hints)
            or open_tars(path, columns, hints)
            or open_hub(path, columns, hints)
            or open_named_folders(path)
            or open_folders(path)
            or open_recordio(path)
        )
    file = next((p for p in (path, *path.parents) if p.is_file()), None)
    if file and file.suffix.lower() in (".xlsx", ".ods"):
        raise InputError(f"{file} is a spreadsheet. Save it as CSV.")
    if file and _is_zip(file):
        inside = "/".join(path.relative_to(file).parts)
        return open_named_zip(file, inside) or open_zip(file, inside)
    if file != path:
        raise InputError(f"{path} does not exist. Check the path given for the source.")
    if {".tar", ".tgz"} & {suffix.lower() for suffix in path.suffixes[-2:]}:
        return open_tars(path, columns, hints)
    if path.suffix.lower() in SUFFIXES:
        return open_hub(path, columns, hints)
    if path.suffix in (".rec", ".idx"):
        return open_recordio(path)
    if is_image_name(path.name) or path.suffix.lower() in _NO_SOURCES:
        return None
    if path.suffix.lower() == ".bin":
        return open_insightface(path)
    if path.suffix.lower() == ".json":
        return open_megaface(path, images)
    return open_lfw(path, images) or open_table(path, images, columns, hints)


def open_source(
    path: Path, images: Path | None, columns: Mapping[str, str], time_format: str | None = None
) -> ImageSource:
    """`images` is where a list's paths start, and `columns` holds the user's choices by role."""
    if images and not images.exists():
        raise InputError(f"{images} does not exist. Check the path given for --images.")
    if source := _recognised(path, images, columns, Hints(time_format=time_format)):
        if images and source.root != images:
            raise InputError(f"{path} holds its own images. Leave out --images.")
        if any(columns.values()) and not source.has_columns:
            raise InputError(f"{path} has no columns to choose from. Leave out --column.")
        return source
    raise InputError(
        f"{path} is not a source of labelled images. Name a folder, zip or tar with a folder for "
        "each class, a CSV file with the columns path and label, a CLDatasets folder, WebDataset "
        "tars, Parquet files that hold the images, a RecordIO file, a re-identification set, a "
        "file of face pairs, or a store."
    )
