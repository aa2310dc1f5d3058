"""What the network reads, by row number: decoded images, or stored features."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from extract.continual.alignment import Landmarks, aligned
from extract.continual.options import Recipe
from extract.images import Preprocessing, Unreadable, decoded, opened, upright
from extract.sources.archives import read_bytes
from extract.sources.source import Location, Row
from stream.errors import InputError
from stream.runtime.progress import log
from stream.store.features import RandomAccess

Numbers = NDArray[np.int64]
_TASK_ROWS = 16


class RowReader(Protocol):
    def read(self, rows: Numbers) -> tuple[Numbers, NDArray[Any]]:
        """The rows that could be read, and their pixels (n, h, w, 3) or features (n, width)."""

    def subset(self, rows: Numbers, *, lenient: bool) -> "RowReader":
        """A reader of these rows alone, numbered from 0. Only if `lenient` may it skip any."""


@dataclass
class Decoder:
    """What the sets of images share. Decoded images are kept while `room` bytes last."""

    recipe: Recipe
    pool: Executor
    room: int

    def reserve(self, images: int) -> NDArray[np.uint8] | None:
        """An array to keep that many decoded images in, if there is room."""
        shape = (images, *self.recipe.size, 3)
        if math.prod(shape) > self.room:
            return None
        self.room -= math.prod(shape)
        return np.empty(shape, np.uint8)


@dataclass
class ImageReader:
    """Decodes a split's images. If `lenient`, it skips unreadable ones, up to one in twenty."""

    root: Path
    rows: Sequence[Row]
    landmarks: Landmarks | None
    decoder: Decoder
    lenient: bool
    _failed: set[int] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._is_kept = np.zeros(len(self.rows), bool)

    @cached_property
    def _kept(self) -> NDArray[np.uint8] | None:
        """Reserved at the first read, so that a split which is never read takes no room."""
        return self.decoder.reserve(len(self.rows))

    def subset(self, rows: Numbers, *, lenient: bool) -> "ImageReader":
        chosen = [self.rows[row] for row in rows]
        return ImageReader(self.root, chosen, self.landmarks, self.decoder, lenient=lenient)

    def _pixels(self, row: Row) -> NDArray[np.uint8]:
        recipe = self.decoder.recipe
        content = read_bytes(self.root, row.location or Location(row.id))
        if self.landmarks:
            return np.asarray(aligned(upright(content), self.landmarks.of(row.id), recipe.size))
        if not recipe.aligned and (size := opened(content).size[::-1]) != recipe.size:
            raise InputError(
                f"'{row.id}' in {self.root} is {size[0]}x{size[1]}, not {recipe.size[0]}x"
                f"{recipe.size[1]}, so it may not be an aligned face. Give five landmarks for each "
                "image with --landmarks, or pass --aligned if the faces only need scaling."
            )
        return decoded(content, Preprocessing(recipe.size, None, "bilinear", (), ()), draft=False)

    def _fail(self, number: int, cause: Unreadable) -> None:
        problem = f"'{self.rows[number].id}' in {self.root} cannot be read ({cause})"
        if number not in self._failed:
            self._failed.add(number)
            if not self.lenient or len(self._failed) > len(self.rows) / 20:
                raise InputError(f"{problem}. Restore it, and run the command again.")
            log.warning("%s, and is not trained on.", problem)

    def read(self, rows: Numbers) -> tuple[Numbers, NDArray[Any]]:
        shape = (len(rows), *self.decoder.recipe.size, 3)
        pixels = np.empty(shape, np.uint8) if self._kept is None else self._kept[rows]
        good = self._is_kept[rows]
        if good.all():
            return rows, pixels

        def decode(places: Numbers) -> None:
            for at in places:
                try:
                    pixels[at], good[at] = self._pixels(self.rows[rows[at]]), True
                except Unreadable as cause:
                    self._fail(int(rows[at]), cause)

        new = np.flatnonzero(~good)
        list(self.decoder.pool.map(decode, np.split(new, range(_TASK_ROWS, len(new), _TASK_ROWS))))
        if self._kept is not None:
            self._kept[rows], self._is_kept[rows] = pixels, good
        return rows[good], pixels[good]


@dataclass(frozen=True)
class FeatureReader:
    """Reads a stored split. `places` are its rows' numbers there, if it has only some of them."""

    features: RandomAccess
    places: Numbers | None = None

    def _stored_rows(self, rows: Numbers) -> Numbers:
        return rows if self.places is None else self.places[rows]

    def subset(self, rows: Numbers, *, lenient: bool) -> "FeatureReader":
        return FeatureReader(self.features, self._stored_rows(rows))

    def read(self, rows: Numbers) -> tuple[Numbers, NDArray[Any]]:
        return rows, self.features[self._stored_rows(rows)].astype(np.float32)


def read_ahead(
    reader: RowReader, batches: Sequence[Numbers], background: Executor | None
) -> Iterator[tuple[Numbers, NDArray[Any]]]:
    """Each batch in turn. With a `background` thread, the next is read while this one is used."""
    if background is None or not batches:
        yield from map(reader.read, batches)
        return
    coming = background.submit(reader.read, batches[0])
    for rows in batches[1:]:
        ready, coming = coming.result(), background.submit(reader.read, rows)
        yield ready
    yield coming.result()
