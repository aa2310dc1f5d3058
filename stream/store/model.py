"""A store and its splits, the same whether they come from shards, .npy files or arrays."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream.errors import InputError
from stream.runtime.hashing import digest_of
from stream.store.columns import Coded, coded, joined
from stream.store.features import ChosenRows, Features, InputChanged, sample_checksums

SPLITS = ("pretrain", "train", "test", "query", "gallery")
Pieces = Iterator[NDArray[Any] | Coded]  # A column, a shard at a time.


@dataclass(frozen=True, eq=False)
class Split:
    """Rows in order. `columns` names what they have besides features."""

    name: str
    features: Features = field(repr=False)
    columns: tuple[str, ...]
    _where: str = field(repr=False)
    _pieces: Callable[[str], Pieces] = field(repr=False)
    _version: str = field(default="", repr=False)  # Of its files, as any machine would give it.
    _stored_rows: NDArray[np.int64] | None = field(default=None, repr=False)  # Of a part of one.

    def __len__(self) -> int:
        return len(self.features)

    def column(self, name: str) -> NDArray[Any]:
        """One value a row: "labels", "ids", "times", "groups" or "norms"."""
        _require(self, name)
        pieces = list(self._pieces(name))
        if len({(p.values if isinstance(p, Coded) else p).dtype for p in pieces}) > 1:
            return coded_column(self, name).decoded()
        return np.concatenate([p.decoded() if isinstance(p, Coded) else p for p in pieces])


def _require(split: Split, name: str) -> None:
    if name not in split.columns:
        raise InputError(f"{split._where} has no {name}. Import it again with --{name}.")


def coded_column(split: Split, name: str) -> Coded:
    return joined(p if isinstance(p, Coded) else coded(p) for p in split._pieces(name))


def coded_into(codes: NDArray[np.int32], splits: Iterable[Split], name: str) -> NDArray[Any]:
    """Fill `codes` with the splits' column, a piece at a time, and return its distinct values."""
    tables, spans, start = [], [], 0
    for piece in chain.from_iterable(split._pieces(name) for split in splits):
        values, own = piece if isinstance(piece, Coded) else coded(piece)
        tables.append(Coded(values, np.arange(len(values), dtype=np.int32)))
        spans.append(codes[start : start + len(own)])
        spans[-1][:] = own
        start += len(own)
    values, merged = joined(tables)
    for table, span in zip(tables, spans, strict=True):
        span[:] = merged.take(span)  # From the piece's own codes to the shared ones.
        merged = merged[len(table.values) :]
    return values


def column_into(out: NDArray[Any], split: Split, name: str) -> NDArray[Any]:
    """Fill `out` with a column of numbers, a piece at a time."""
    _require(split, name)
    start = 0
    for piece in split._pieces(name):
        values = piece.decoded() if isinstance(piece, Coded) else piece
        out[start : start + len(values)] = values
        start += len(values)
    return out


def part_of(split: Split, kept: NDArray[np.bool_]) -> Split:
    """The rows that are `kept`. Nothing is copied."""
    if kept.all():
        return split

    def pieces(name: str) -> Pieces:
        start = 0
        for piece in split._pieces(name):
            values = piece.decoded() if isinstance(piece, Coded) else piece
            if len(own := values[kept[start : start + len(values)]]):
                yield own
            start += len(values)

    rows = np.flatnonzero(kept)
    stored = rows if split._stored_rows is None else split._stored_rows[rows]
    features = Features([ChosenRows(split.features, rows)])
    return replace(split, features=features, _pieces=pieces, _stored_rows=stored)


def stored_rows(split: Split) -> NDArray[np.int64] | None:
    """Each row's number in the stored split, if some of those were left out."""
    return split._stored_rows


def where(split: Split) -> str:
    """How messages name a split."""
    return split._where


@dataclass(frozen=True, eq=False)
class Store:
    """Splits by name. `path` is None for arrays in memory."""

    splits: Mapping[str, Split]
    path: Path | None = None

    def __getitem__(self, name: str) -> Split:
        if name not in self.splits:
            held = ", ".join(self.splits)
            raise InputError(
                f"{self.path or 'The stream'} has no '{name}' split, only: {held}. "
                f"Add one with: feature-store import STORE --split {name}"
            )
        return self.splits[name]

    def __contains__(self, name: str) -> bool:
        return name in self.splits


def store_version(store: Store) -> str:
    """The same in every process that has opened the same version of these splits' files."""
    return digest_of(
        [
            (name, split._version, sample_checksums(split.features, 0, len(split)))
            for name, split in sorted(store.splits.items())
        ]
    )


def check_version(store: Store, version: str) -> None:
    """For a worker: raise unless it has opened what the command did, whose version is given."""
    if store_version(store) != version:
        raise InputChanged.at(store.path)
