"""Embeddings with what is known of each row, and how they are compared."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream.errors import InputError, one_of, whole_number
from stream.importers.identities import JUNK, identity_key
from stream.runtime.machine import usable_threads
from stream.store.checks import check_row_counts, check_widths
from stream.store.columns import coded, joined
from stream.store.features import Features

METRICS = ("euclidean", "cosine")
AP_RULES = ("plain", "trapezoid")
Column = NDArray[Any]
Scores = dict[str, Any]  # As JSON holds them. Shares are in percent.


@dataclass(frozen=True)
class Embeddings:
    name: str  # In messages.
    features: Features
    labels: Column | None = None
    groups: Column | None = None  # Cameras, or the pairs that rows belong to.
    ids: Column | None = None
    same: Column | None = None  # One flag for every two rows.

    def __post_init__(self) -> None:
        for role, column in (("labels", self.labels), ("cameras", self.groups), ("ids", self.ids)):
            if column is not None:
                check_row_counts(self.name, len(self), f"its list of {role}", role, len(column))

    def __len__(self) -> int:
        return len(self.features)

    @property
    def identities(self) -> Column:
        if self.labels is None:
            raise InputError(
                f"{self.name} has no labels. Save them beside it, or name their file with "
                "--labels or --gallery-labels."
            )
        return self.labels


@dataclass(frozen=True)
class Comparison:
    metric: str
    threads: int

    @property
    def cosine(self) -> bool:
        return self.metric == "cosine"


def comparison(metric: str, threads: int | None) -> Comparison:
    count = usable_threads() if threads is None else whole_number("threads", threads, 1)
    return Comparison(one_of("metric", metric, METRICS), count)


def shared_codes(first: Column, second: Column, junk: bool = False) -> list[NDArray[np.int64]]:
    """Both columns as codes from 0. With `junk`, the label -1 gets the code -1."""
    values, codes = joined([coded(first), coded(second)])
    table = np.arange(len(values))
    if junk:
        is_text = values.dtype == object
        table[[identity_key(v) == str(JUNK) for v in values] if is_text else values == JUNK] = JUNK
    return np.split(table[codes], [len(first)])


def check_comparable(first: Embeddings, second: Embeddings) -> None:
    check_widths({side.name: side.features.shape[1] for side in (first, second)})
