"""What it takes to repeat a run: its command, the versions, and fingerprints of the data."""

import hashlib
import os
import platform
import shlex
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluators.driver.running import Job
from evaluators.scoring import Scoring
from stream.neighbours.digests import Digests
from stream.runtime.hashing import digest_of
from stream.store.views import segment_of

# Saved runs hold fingerprints, so this never changes. While a graph's blocks are as long, the two
# share their hashes.
_HASHED_ROWS = 65_536
_FLAGS = {"heads": "head", "delays": "delay"}
_OF_THE_MACHINE = (
    *("threads", "memory", "scratch", "scheduler", "cache", "checkpoint", "checkpoint_every"),
    "out",
)


def _words(name: str, value: Any) -> Iterator[str]:
    flag = _FLAGS.get(name, name.replace("_", "-"))
    if isinstance(value, bool):
        yield f"--{flag}" if value else f"--no-{flag}"
    else:
        for one in value if isinstance(value, list) else [value]:
            yield f"--{flag} {shlex.quote(str(one))}"


def command(store: os.PathLike[str] | None, options: Mapping[str, Any]) -> str:
    """From the options of `replay` that are not at their defaults. Those of the machine change no
    result, and are left out."""
    words = [w for k, v in options.items() if k not in _OF_THE_MACHINE for w in _words(k, v)]
    return " ".join(["replay-stream", shlex.quote(os.fspath(store or "STORE")), *words])


def versions() -> dict[str, str]:
    packages = {name: version(name) for name in ("replay-stream", "numpy", "numba")}
    return packages | {"python": platform.python_version()}


def learned_splits(job: Job) -> dict[str, int]:
    """With how many rows of each are learned."""
    warm = {"pretrain": job.labels.warm_rows} if job.protocol.warm_start else {}
    return warm | {"train": job.protocol.rows}


def _digest(*arrays: NDArray[Any] | None) -> list[str | None]:
    return [None if a is None else hashlib.sha256(a.data).hexdigest() for a in arrays]


@dataclass(frozen=True)
class Fingerprints:
    """Of the rows that a run uses, whatever their files and shards."""

    job: Job
    scoring: Scoring

    @cached_property
    def features(self) -> str:
        store, resources = self.job.store, self.job.resources
        used = learned_splits(self.job) | ({"test": len(store["test"])} if "test" in store else {})
        with ThreadPoolExecutor(resources.threads) as pool:
            digests = Digests(resources.cache, pool)
            chains = [digests.chain(segment_of(store[n]), used[n], _HASHED_ROWS) for n in used]
        return digest_of(list(used), [chain[-1] for chain in chains])

    def all(self) -> dict[str, str]:
        job, labels = self.job, self.job.labels
        found = {"features": self.features}
        found["labels"] = digest_of(labels.classes, _digest(labels.learned, labels.test))
        if job.protocol.restore_norms:
            splits = [
                job.store[name] for name in (*learned_splits(job), "test") if name in job.store
            ]
            norms = (np.ascontiguousarray(split.column("norms")) for split in splits)
            found["norms"] = digest_of(_digest(*norms))
        if self.scoring.groups is not None:
            found["groups"] = digest_of(_digest(self.scoring.groups))
        return found
