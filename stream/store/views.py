"""From a store to the rows of a replay. The labels stay behind here."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from stream.rows import RowOptions, Segment, StreamRows
from stream.runtime.scratch import Scratch
from stream.store.folder import open_store
from stream.store.model import Split, Store, column_into, where


def segment_of(split: Split, scratch: Scratch | None = None) -> Segment:
    """A split's features. Given `scratch` to hold the norms, each row is multiplied by its own."""
    norms = None
    if scratch:
        norms = column_into(scratch.empty((len(split),), np.float32), split, "norms")
    return Segment(split.features, norms, where(split))


def stream_rows(
    store: Store, options: RowOptions | None = None, scratch: Scratch | None = None
) -> StreamRows:
    """The features of the splits that a replay with these options reads."""
    options = options or RowOptions()
    names = ["pretrain", "train"] if options.warm_start else ["train"]
    if "test" in store:
        names.append("test")
    for_norms = (scratch or Scratch()) if options.restore_norms else None
    return StreamRows({name: segment_of(store[name], for_norms) for name in names}, options)


@dataclass(frozen=True)
class StoreAddress:
    """How another process opens the same store. `splits` names the split that plays each role."""

    path: Path
    splits: dict[str, str]

    @classmethod
    def of(cls, store: Store) -> "StoreAddress":
        assert store.path
        return cls(store.path.absolute(), {role: s.name for role, s in store.splits.items()})

    def open(self) -> Store:
        whole = open_store(self.path)
        return Store({role: whole[name] for role, name in self.splits.items()}, self.path)

    def rows(self, options: RowOptions, scratch: Scratch) -> StreamRows:
        return stream_rows(self.open(), options, scratch)
