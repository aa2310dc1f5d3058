"""The features that a replay presents: which rows, in what order, and after what scaling."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from stream.errors import InputError
from stream.limits import MAX_ROWS
from stream.scaler import FinallyScaled, OnlineScaled
from stream.scratch import Scratch
from stream.store.model import Store, column_into
from stream.store.opening import open_store
from stream.view import Concatenated, Segment, View


@dataclass(frozen=True)
class Inputs:
    """The learned rows are numbered through: `pretrain` under a warm start, then `train`."""

    store: Store
    warm_start: bool = False
    restore_norms: bool = False
    scale: bool = False
    scratch: Scratch = field(default_factory=Scratch)

    @cached_property
    def _segments(self) -> dict[str, Segment]:
        return {}

    def segment(self, name: str) -> Segment:
        """Made once, since it holds the split's norms."""
        if name not in self._segments:
            split, norms = self.store[name], None
            if self.restore_norms:
                norms = column_into(self.scratch.empty((len(split),), np.float32), split, "norms")
            self._segments[name] = Segment(split, norms)
        return self._segments[name]

    @cached_property
    def learned_segments(self) -> list[Segment]:
        names = ("pretrain", "train") if self.warm_start else ("train",)
        if sum(len(self.store[name]) for name in names) > MAX_ROWS:
            raise InputError(f"The stream passes the limit of {MAX_ROWS:,} rows. Cut it.")
        return [self.segment(name) for name in names]

    @property
    def warm_rows(self) -> int:
        return len(self.store["pretrain"]) if self.warm_start else 0

    @cached_property
    def learned(self) -> View:
        raw = Concatenated(self.learned_segments)
        return OnlineScaled(raw) if self.scale else raw

    def test(self, rows: int) -> View:
        """The test split, as seen after `rows` rows of `train`."""
        raw = Concatenated([self.segment("test")])
        if isinstance(self.learned, OnlineScaled):
            return FinallyScaled(raw, self.learned, self.warm_rows + rows)
        return raw

    def stored(self) -> "StoredInputs":
        assert self.store.path
        names = {role: split.name for role, split in self.store.splits.items()}
        options = self.warm_start, self.restore_norms, self.scale
        return StoredInputs(self.store.path.absolute(), names, options)


@dataclass(frozen=True)
class StoredInputs:
    """How another process opens the same inputs. `splits` names the split that plays each role."""

    path: Path
    splits: dict[str, str]
    options: tuple[bool, bool, bool]

    def opened(self, scratch: Scratch) -> Inputs:
        whole = open_store(self.path)
        store = Store({role: whole[name] for role, name in self.splits.items()}, self.path)
        return Inputs(store, *self.options, scratch)
