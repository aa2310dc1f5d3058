"""MegaFace's JSON lists, and its feature files: four int32 (dim, 1, 4, 5), then dim float32."""

import json
import os
import posixpath
import re
import struct
import unicodedata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream.errors import InputError
from stream.runtime.limits import MAX_DIM, MAX_JSON_BYTES, check_limit
from stream.runtime.progress import progress
from stream.store.checks import check_widths, checked_column, checked_features, rows_of

_HEADER = struct.Struct("<4i")
_FLOAT32 = 4, 5  # The stride, and OpenCV's code for the type.


class Listing(NamedTuple):
    paths: list[str]
    identities: list[str] | None  # Only probes have them.


def _is_text(path: object) -> bool:
    return isinstance(path, str) and not re.search(r"^$|[\x00\ud800-\udfff]", path)


def _identity(value: object) -> str | None:
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value.strip())
    return str(value).removesuffix(".0") if isinstance(value, int | float) else None


def read_listing(path: Path) -> Listing:
    remedy = 'A MegaFace list is {"path": [...]}, and for probes also has "id": [...].'
    check_limit(str(path), path.stat().st_size, "bytes", MAX_JSON_BYTES, remedy)
    try:
        listing = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON ({error}). {remedy}") from None
    paths, identities = (
        listing.get(k) if isinstance(listing, dict) else None for k in ("path", "id")
    )
    if not paths or not isinstance(paths, list) or not all(map(_is_text, paths)):
        raise InputError(f"{path} lists no paths. {remedy}")
    if identities is None:
        return Listing(paths, None)
    if not isinstance(identities, list) or len(identities) != len(paths):
        raise InputError(f"{path} does not give an id for each of its paths. {remedy}")
    values = np.fromiter((_identity(value) for value in identities), object)
    return Listing(paths, checked_column(values, "ids", rows_of(str(path))).tolist())


def _ending(folder: Path, first: str) -> str:
    """What feature files add to their images' names, as in _mymodel.bin."""
    image = folder / first
    names = [path.name for path in image.parent.glob("*") if path.name.startswith(image.name)]
    endings = [name.removeprefix(image.name) for name in sorted(names)]
    endings = [ending for ending in endings if ending.endswith(".bin")] or endings
    if len(endings) != 1:
        found = f"several endings ({', '.join(endings)})" if endings else "no feature file"
        raise InputError(
            f"{image} has {found}. Name the list, the features' folder and their ending, as in "
            "list.json:features:_mymodel.bin."
        )
    return endings[0]


def _feature(path: str) -> NDArray[np.float32]:
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (A million Paths are slow.)
        content = file.read(_HEADER.size + 4 * MAX_DIM + 1)
    rows, columns, *kind = _HEADER.unpack_from(content.ljust(_HEADER.size, b"\0"))
    whole = min(rows, columns) == 1 and len(content) == _HEADER.size + 4 * rows * columns
    if not whole or kind[1] != _FLOAT32[1]:
        raise InputError(
            f"{path} is not a MegaFace feature file, or is cut short. Write four int32 "
            "(dim, 1, 4, 5) and then dim float32."
        )
    return np.frombuffer(content, "<f4", offset=_HEADER.size)


def read_features(paths: list[str], folder: Path, ending: str | None) -> NDArray[Any]:
    """The features (len(paths), dim). With no `ending`, the first path must have just one file."""
    paths = [posixpath.normpath(path.replace("\\", "/")) for path in paths]
    if outside := next((p for p in paths if f"{p}/".startswith(("/", "../", "./"))), None):
        raise InputError(f"'{outside}' leads outside {folder}. Write paths relative to it.")
    ending = _ending(folder, paths[0]) if ending is None else ending
    files = [f"{os.fspath(folder)}/{path}{ending}" for path in paths]
    features = np.empty((len(files), len(_feature(files[0]))), np.float32)
    with progress("Reading features", len(files)) as task:
        for first in range(0, len(files), 4096):
            chunk = files[first : first + 4096]
            for row, file in enumerate(chunk, first):
                feature = _feature(file)
                check_widths({files[0]: features.shape[1], file: len(feature)})
                features[row] = feature
            checked_features(features[first : first + len(chunk)], chunk.__getitem__)
            task.advance(len(chunk))
    return features
