"""What it takes to tell whether a run was repeated: the versions, and fingerprints of the data."""

import hashlib
import platform
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from evaluators.driver.labels import Labels
from evaluators.driver.ordered_stream import OrderedStream
from evaluators.driver.scored_rows import coded_groups
from evaluators.protocol import Protocol
from stream import Store
from stream.neighbours.digests import Digests
from stream.runtime.hashing import digest_of
from stream.runtime.machine import project_version
from stream.runtime.scratch import Scratch
from stream.store.folder import is_synthetic
from stream.views import segment_of

# Saved runs hold fingerprints, so this never changes. While a graph's blocks are as long, the two
# share their hashes.
_HASHED_ROWS = 65_536
_LABEL_BYTES = 4


def versions() -> dict[str, str]:
    packages = {"numpy": np.__version__, "numba": numba.__version__}
    return {"replay-stream": project_version(), **packages, "python": platform.python_version()}


def _digest(*arrays: NDArray[Any] | None) -> list[str | None]:
    return [None if a is None else hashlib.sha256(a.data).hexdigest() for a in arrays]


@dataclass(frozen=True)
class Fingerprints:
    """Of the stored rows that a run uses, whatever their files, their shards and their --order."""

    store: Store
    protocol: Protocol
    labels: Labels  # As stored.
    digests: Digests

    @cached_property
    def _used(self) -> dict[str, int]:
        """The splits, with how many rows of each."""
        names = ("pretrain", "train", "test") if self.protocol.warm_start else ("train", "test")
        used = {name: len(self.store[name]) for name in names if name in self.store}
        return used | {"train": self.protocol.rows} if self.protocol.order == "stored" else used

    @cached_property
    def features(self) -> str:
        chains = [
            self.digests.chain(segment_of(self.store[name]), rows, _HASHED_ROWS)
            for name, rows in self._used.items()
        ]
        return digest_of(list(self._used), [chain[-1] for chain in chains])

    def all(self) -> dict[str, str]:
        labels, rows = self.labels, self._used["train"]
        learned = labels.learned[: labels.warm_rows + rows]
        found = {"features": self.features}
        found["labels"] = digest_of(labels.classes, _digest(learned, labels.test))
        if self.protocol.restore_norms:
            norms = (np.ascontiguousarray(self.store[name].column("norms")) for name in self._used)
            found["norms"] = digest_of(_digest(*norms))
        if self.protocol.score != "all":
            found["groups"] = digest_of(_digest(coded_groups(self.store, Scratch())[0][:rows]))
        return found


def data_summary(stream: OrderedStream, fingerprints: dict[str, str] | None) -> dict[str, Any]:
    """The `data` of `summary.json`."""
    store, features, order = stream.store, stream.store["train"].features, stream.order
    data = {
        "store": store.path and str(store.path),
        "synthetic": is_synthetic(store),
        "dim": features.shape[1],
        "rows": {name: len(split) for name, split in store.splits.items()},
        "row_bytes": features.shape[1] * features.dtype.itemsize + _LABEL_BYTES,
        "class_ordered": stream.class_ordered,
        "fingerprints": fingerprints,
    }
    if order.rows is not None and order.seed is None:
        data["order_file"] = digest_of(_digest(order.rows))
    return data
