"""Aligning a face by five landmarks: both eyes, the nose, and both corners of the mouth."""

import posixpath
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from extract.sources.source import is_image_name
from stream.errors import InputError
from stream.importers.delimited import DelimitedFile
from stream.importers.interface import whole_column

# ArcFace's places for them in an image of 112 x 112, as x + iy, each pair from the image's left.
TEMPLATE = np.array([38.2946, 73.5318, 56.0252, 41.5493, 70.7299]) + 1j * np.array(
    [51.6963, 51.5014, 71.7366, 92.3655, 92.2041]
)
Points = NDArray[np.complex128]


def _key(path: str) -> str:
    return posixpath.normpath(unicodedata.normalize("NFC", path).strip().replace("\\", "/"))


@dataclass(frozen=True)
class Landmarks:
    file: Path
    _points: dict[str, Points]

    def of(self, image: str) -> Points:
        """The image's points (5,). The file may leave out leading folders of its path."""
        parts = _key(image).split("/")
        for first in range(len(parts)):
            if (points := self._points.get("/".join(parts[first:]))) is not None:
                return points
        raise InputError(f"{self.file} has no landmarks for '{image}'. Add them, or remove it.")


def read_landmarks(file: Path) -> Landmarks:
    """A table with each image's path and x1, y1, ... x5, y5, by these names or in this order."""
    table = DelimitedFile(file, wanted={"path", "x1"}, is_data=is_image_name)
    first = table.first_rows()[:1]
    paths = [c for row in first for c, text in enumerate(row) if is_image_name(text)]
    numbers = [c for c in table.free_columns if c not in paths]
    names = {n.lower(): n for n in table.names if re.fullmatch("[xy][0-9]", n.lower())}
    if len(names) == 10:  # Counted from 0 or from 1. Other columns, such as a score, are ignored.
        numbers = [table.position(n) for n in sorted(names, key=lambda name: name[::-1])]
    if len(paths) != 1 or len(numbers) != 10:
        raise InputError(
            f"{file} must give each image's path and ten numbers: x and y of the eyes, the nose "
            "and the mouth's corners, each pair from the image's left."
        )
    values = np.concatenate(list(table.numbers(numbers).chunks())).astype(np.float64)
    points = values[:, 0::2] + 1j * values[:, 1::2]
    keys = [
        _key(str(path)) for path in whole_column([table.column_at("paths", paths[0], str(file))])
    ]
    found: dict[str, Points] = {}
    for key, own in zip(keys, points, strict=True):
        if (own == own[0]).all() or (found.setdefault(key, own) != own).any():
            raise InputError(f"{file} must give '{key}' one set of five different points. Mend it.")
    return Landmarks(file, found)


def aligned(image: Image.Image, points: Points, size: tuple[int, int]) -> Image.Image:
    """The image turned, scaled and moved so that `points` fit the template by least squares."""
    height, width = size
    target = TEMPLATE * height / 112 + (width - height) / 2
    ours, theirs = points - points.mean(), target - target.mean()
    # From the output to the image. Pillow puts a pixel's centre at 0.5, and landmarks put it at 0.
    turn = np.vdot(ours, ours) / np.vdot(ours, theirs)
    move = points.mean() + 0.5 + 0.5j - turn * (target.mean() + 0.5 + 0.5j)
    matrix = turn.real, -turn.imag, move.real, turn.imag, turn.real, move.imag
    return image.transform(
        (width, height), Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR
    )
