"""Reading a query x gallery matrix of distances, as re-ranking gives in place of embeddings."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluators.identity.embeddings import METRICS
from evaluators.identity.files import (
    ColumnFiles,
    Sides,
    first_named,
    open_labels,
    open_sides,
    side_arrays,
)
from stream.errors import InputError
from stream.importers.arrays import Array, ArrayFile
from stream.importers.formats import open_input
from stream.importers.interface import InputArray, InputFile, usual_name
from stream.importers.locate import address
from stream.runtime.progress import log

_NAMES = "dist_?mat(rix)?|distances?(_matrix)?|dists?"


def check_no_metric(metric: str) -> None:
    if metric != METRICS[0]:
        raise InputError(
            f"The distances are given, so they cannot be {metric}. Leave out the metric."
        )


def checked_matrix(name: str, array: Array) -> InputArray:
    """The rows as float64, since a narrower type would make ties. Infinity is a distance."""
    if len(array.shape) != 2 or array.dtype.kind not in "fiu":
        raise InputError(
            f"{name} holds {array.dtype} values of shape {array.shape}. Save distances as a matrix "
            "of numbers, with a row for each query and a column for each gallery image."
        )

    def chunks() -> Iterator[NDArray[Any]]:
        first = 0
        for chunk in array.chunks():
            values = np.ascontiguousarray(chunk, np.float64)
            if np.isnan(values).any():
                row, column = np.argwhere(np.isnan(values))[0]
                raise InputError(
                    f"{name}, row {first + row}: column {column} is NaN, which has no rank. "
                    "Compute that distance again, or write infinity to put that image last."
                )
            yield values
            first += len(values)

    return InputArray(name, array.shape, chunks)


def _matrix(file: InputFile, name: str | None) -> InputArray:
    """The array `name`, or else the one named like distmat, or the only matrix, or a table."""
    if not isinstance(file, ArrayFile):
        return file.features(name)
    name = name or first_named(file.names, _NAMES)
    if name is None and len(file.names) > 1:
        shapes = {own: file.array(own).shape for own in file.names}
        matrices = [own for own, shape in shapes.items() if len(shape) == 2 and min(shape) > 1]
        if len(matrices) > 1:
            raise InputError(
                f"Which array of {file.path} holds the distances? Write --distances "
                f"{file.path}:NAME. Its matrices are: {', '.join(matrices)}."
            )
        if not matrices:  # A Parquet table, with a column for each gallery image.
            return file.features(None)
        name = matrices[0]
    name = file.choose("distances", name)
    return checked_matrix(f"{file.path}:{name}" if name else str(file.path), file.array(name))


def _results_file(text: str) -> InputFile | None:
    """The file, if it is of a kind in which re-identification code saves both sides."""
    path = Path(text)
    return open_input(path) if path.suffix.lower() in (".mat", ".npz") and path.is_file() else None


def distances_in(text: str) -> str | None:
    """FILE:NAME of the matrix that a .mat or .npz file holds in place of embeddings, if it does."""
    file = _results_file(text)
    if file is None:
        return None
    # Beside one set of embeddings, an array with a vaguer name may be anything.
    name = first_named(file.names, _NAMES if side_arrays(file, "query") else "distmat")
    if name is None:
        return None
    if "features" in side_arrays(file, "query") or usual_name("features", file.names):
        log.warning(
            "The embeddings in %s are scored. For its matrix, pass --distances %s:%s.",
            text,
            text,
            name,
        )
        return None
    return f"{text}:{name}"


def open_distances(
    distances: str,
    first: str,
    second: str | None,
    columns: ColumnFiles,
    gallery_columns: ColumnFiles,
) -> tuple[InputArray, Sides]:
    """The matrix, and the labels and cameras of its rows and columns.

    `first` and `second` are the command's FILE and GALLERY. FILE is `distances` if it was left out.
    """
    paths, name = address("distances", distances, [])
    if len(paths) > 1:
        raise InputError(
            f"{distances} names {len(paths):,} files. Save the distances as one matrix."
        )
    file = open_input(paths[0])
    matrix = _matrix(file, name)
    if second is None:
        if first == distances or Path(first) == paths[0]:
            return matrix, open_labels(file, columns, gallery_columns)
        results = _results_file(first)
        if results and side_arrays(results, "query"):
            return matrix, open_labels(results, columns, gallery_columns)
    return matrix, open_sides(first, second, columns, gallery_columns)
