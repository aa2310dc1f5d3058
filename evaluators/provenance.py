"""What it takes to tell whether a run was repeated: the versions, and fingerprints of the data."""

import platform
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numba
import numpy as np

from evaluators.core.scored_rows import coded_groups
from evaluators.core.stream import Labels, Stream, mean_burst
from stream.orders import class_by_class
from stream.runtime.hashing import array_digest, digest_of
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


def labels_digest(labels: Labels, rows: int) -> str:
    """With so many rows of `train`."""
    truth = labels.learned[: labels.warm + rows], labels.test
    return digest_of(labels.classes, [*map(array_digest, truth)])


@dataclass(frozen=True)
class Fingerprints:
    """Of the stored rows that a run uses, whatever their files, their shards and their --order."""

    stream: Stream
    labels: Labels  # As stored.

    @cached_property
    def _used(self) -> dict[str, int]:
        """The splits, with how many rows of each."""
        store, options = self.stream.store, self.stream.options
        names = ("pretrain", "train", "test") if options.warm_start else ("train", "test")
        used = {name: len(store[name]) for name in names if name in store}
        return used | {"train": self.stream.rows} if options.order == "stored" else used

    @cached_property
    def features(self) -> str:
        store, digests = self.stream.store, self.stream.machine.digests
        chains = [
            digests.chain(segment_of(store[n]), rows, _HASHED_ROWS)
            for n, rows in self._used.items()
        ]
        return digest_of(list(self._used), [chain[-1] for chain in chains])

    def all(self) -> dict[str, str]:
        store, labels, rows = self.stream.store, self.labels, self._used["train"]
        found = {"features": self.features, "labels": labels_digest(labels, rows)}
        if self.stream.options.restore_norms:
            norms = (np.ascontiguousarray(store[name].column("norms")) for name in self._used)
            found["norms"] = digest_of([*map(array_digest, norms)])
        if self.stream.options.score != "all":
            found["groups"] = digest_of([array_digest(coded_groups(store, Scratch())[0][:rows])])
        return found


def data_summary(stream: Stream) -> dict[str, Any]:
    """The `data` of `summary.json`, but for its fingerprints."""
    store, order, test = stream.store, stream.order, stream.labels.test
    features = store["train"].features
    data = {
        "store": store.path and str(store.path),
        "synthetic": is_synthetic(store),
        "dim": features.shape[1],
        "rows": {name: len(split) for name, split in store.splits.items()},
        "row_bytes": features.shape[1] * features.dtype.itemsize + _LABEL_BYTES,
        "class_ordered": class_by_class(stream.labels.stream),
        "test_class_ordered": test is not None and class_by_class(test),
        "mean_burst": {"train": mean_burst(stream.labels.stream), "test": mean_burst(test)},
    }
    if order.rows is not None and order.seed is None:
        data["order_file"] = digest_of([array_digest(order.rows)])
    return data | ({"setting": stream.options.setting} if stream.options.setting else {})
