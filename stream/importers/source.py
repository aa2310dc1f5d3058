"""What every kind of input file provides, and the names by which its parts are recognised."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from numpy.typing import NDArray

CHUNK_VALUES = 2**20
USUAL_NAMES = {
    "features": ("features", "feature", "feats", "embeddings", "embedding"),
    "labels": ("labels", "label", "class", "target", "targets", "category"),
    "ids": ("ids", "id"),
    "times": ("times", "time", "timestamp", "timestamps", "date"),
    "groups": ("groups", "group"),
    "norms": ("norms",),
}


def usual_name(role: str, names: Iterable[str]) -> str | None:
    """The first of `names` that usually means `role`, in any letter case."""
    by_spelling = {name.lower(): name for name in reversed(list(names))}
    usual = USUAL_NAMES.get(role, ())
    return next((by_spelling[name] for name in usual if name in by_spelling), None)


@dataclass(frozen=True)
class Source:
    """Features (rows, dim) or a column (rows,), checked as they are read."""

    name: str
    shape: tuple[int, ...]
    chunks: Callable[[], Iterator[NDArray[Any]]]
    header: tuple[str, ...] = ()  # The names of a table's feature columns.


class InputFile(Protocol):
    """A file with named parts: arrays, datasets or columns."""

    @property
    def path(self) -> Path: ...

    @property
    def names(self) -> list[str]: ...

    def features(self, name: str | None) -> Source:
        """With no name: the only matrix, or a table's columns that `column` has not taken."""

    def column(self, role: str, name: str | None) -> Source: ...
