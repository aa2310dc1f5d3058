"""A run's labels, read a shard at a time."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from evaluators.protocol import Protocol
from stream import Store
from stream.runtime.limits import MAX_CLASSES, check_limit
from stream.runtime.scratch import Scratch
from stream.store.model import coded_into


@dataclass(frozen=True)
class Labels:
    """Labels as indices into the sorted `classes`: the smaller index is the smaller label."""

    classes: list[int] | list[str]
    learned: NDArray[np.int32]  # Warm-start rows, then the replayed rows of the stream.
    stream: NDArray[np.int32]
    test: NDArray[np.int32] | None
    scratch: Scratch  # Where they are, and where predictions of them go.

    @classmethod
    def read(cls, store: Store, protocol: Protocol, scratch: Scratch | None = None) -> "Labels":
        scratch = scratch or Scratch()
        names = ["pretrain"] * protocol.warm_start + ["train"] + ["test"] * ("test" in store)
        splits = [store[name] for name in names]
        codes = scratch.empty((sum(map(len, splits)),), np.int32)
        values = coded_into(codes, splits, "labels")
        where, remedy = str(store.path or "The stream"), "Check that the labels are not ids."
        check_limit(where, len(values), "classes", MAX_CLASSES, remedy)
        warm = len(store["pretrain"]) if protocol.warm_start else 0
        learned = codes[: warm + protocol.rows]
        test = codes[warm + len(store["train"]) :] if "test" in store else None
        return cls(values.tolist(), learned, learned[warm:], test, scratch)

    @property
    def warm_rows(self) -> int:
        return len(self.learned) - len(self.stream)
