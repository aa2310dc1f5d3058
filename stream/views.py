"""From a store to the rows of a replay, in their order. The labels stay behind here."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream.rows import RowOptions, Segment, StreamRows
from stream.runtime.scratch import Scratch
from stream.store.checks import checked_features, rows_of
from stream.store.features import Features
from stream.store.folder import open_store
from stream.store.model import (
    Split,
    Store,
    check_version,
    column_into,
    part_of,
    store_version,
    stored_rows,
    where,
)

_BYTES_AT_ONCE = 2**26


def segment_of(split: Split, scratch: Scratch | None = None) -> Segment:
    """A split's features. Given `scratch` to hold the norms, each row is multiplied by its own."""
    norms = None
    if scratch:
        norms = column_into(scratch.empty((len(split),), np.float32), split, "norms")
    return Segment(split.features, norms, where(split))


def _gathered(stored: Segment, rows: NDArray[np.int64], scratch: Scratch) -> NDArray[Any]:
    """The features of these distinct rows, with no random access to a file.

    The source is read once in order, and each row is appended to the stretch of the copy that it
    belongs in. Each stretch is then put in order in memory.
    """
    features = stored.features
    step = max(1, _BYTES_AT_ONCE // (features.shape[1] * features.dtype.itemsize))
    copy = scratch.empty((len(rows), features.shape[1]), features.dtype)
    stretches = [slice(first, first + step) for first in range(0, len(rows), step)]
    interim = np.full(len(features), -1)  # Where each stored row goes at first.
    for stretch in stretches:
        interim[np.sort(rows[stretch])] = np.arange(len(rows[stretch])) + stretch.start
    for first in range(0, len(features), step):
        values, places = features[first : first + step], interim[first : first + step]
        checked_features(values, rows_of(stored.name, first))  # While its rows can be named.
        copy[places[places >= 0]] = values[places >= 0]
    for stretch in stretches:
        copy[stretch] = copy[interim[rows[stretch]]]
    return copy


def stream_rows(
    store: Store,
    options: RowOptions | None = None,
    scratch: Scratch | None = None,
    order: NDArray[np.int64] | None = None,
) -> StreamRows:
    """The features that a replay reads. With an `order`, `train` is a copy of those stored rows."""
    options, scratch = options or RowOptions(), scratch or Scratch()
    names = ["pretrain", "train"] if options.warm_start else ["train"]
    if "test" in store:
        names.append("test")
    for_norms = scratch if options.restore_norms else None
    segments = {name: segment_of(store[name], for_norms) for name in names}
    if order is not None:
        stored = segments["train"]
        norms = None if stored.norms is None else stored.norms[order]
        features = Features([_gathered(stored, order, scratch)])
        segments["train"] = Segment(features, norms, f"{stored.name}, in its new order")
    return StreamRows(segments, options)


@dataclass(frozen=True)
class StoreAddress:
    """How another process opens the same store. `splits` names the split that plays each role."""

    path: Path
    splits: dict[str, str]
    version: str
    parts: dict[str, NDArray[np.uint8]]  # For a role that has only some rows, a bit for each.

    @classmethod
    def of(cls, store: Store) -> "StoreAddress":
        assert store.path
        names = {role: split.name for role, split in store.splits.items()}
        kept = {role: stored_rows(split) for role, split in store.splits.items()}
        parts = {r: np.packbits(np.bincount(own)) for r, own in kept.items() if own is not None}
        return cls(store.path.absolute(), names, store_version(store), parts)

    def open(self) -> Store:
        whole = open_store(self.path)
        splits = {role: whole[name] for role, name in self.splits.items()}
        for role, bits in self.parts.items():
            kept = np.unpackbits(bits, count=len(splits[role])).view(np.bool_)
            splits[role] = part_of(splits[role], kept)
        check_version(store := Store(splits, self.path), self.version)
        return store
