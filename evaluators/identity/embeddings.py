"""What the protocols share: embeddings, how they are compared, and the scores of ranks."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream.errors import InputError, one_of
from stream.importers.identities import JUNK, is_junk
from stream.runtime.machine import checked_threads
from stream.store.checks import check_row_counts, check_widths
from stream.store.columns import coded, joined
from stream.store.features import Features

METRICS = ("euclidean", "cosine")
AP_RULES = ("plain", "trapezoid")
CMC_RANKS = 50
Column = NDArray[Any]
Scores = dict[str, Any]  # As JSON holds them. Shares are in percent.


@dataclass(frozen=True)
class Embeddings:
    """One set of rows, such as the queries, with what is known of each."""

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
    """How distances are measured."""

    metric: str
    threads: int

    @property
    def cosine(self) -> bool:
        return self.metric == "cosine"


@dataclass(frozen=True, kw_only=True)
class RetrievalRules:
    """The conventions on which retrieval benchmarks differ."""

    ap: str = "plain"
    cameras: bool = True  # Whether matches from the query's own camera are dropped.
    unmatched: str = "skip"  # What a query with no match scores: "skip" or "zero".


def comparison(metric: str, threads: int | None) -> Comparison:
    return Comparison(one_of("metric", metric, METRICS), checked_threads(threads))


def shared_codes(first: Column, second: Column, *, junk: bool = False) -> list[NDArray[np.int64]]:
    """Both columns as codes from 0. With `junk`, the label -1 gets the code -1."""
    values, codes = joined([coded(first), coded(second)])
    table = np.arange(len(values))
    if junk:
        table[list(map(is_junk, values)) if values.dtype == object else values == JUNK] = JUNK
    return np.split(table[codes], [len(first)])


def check_comparable(first: Embeddings, second: Embeddings) -> None:
    check_widths({side.name: side.features.shape[1] for side in (first, second)})


def cmc(ranks: NDArray[np.int64], trials: int, length: int) -> list[float]:
    """The CMC curve: the percent of the trials with a rank of at most 1, 2, ... `length`."""
    hits = np.bincount(ranks[ranks <= length], minlength=length + 1)[1:].cumsum()
    return [100 * hit / trials for hit in hits.tolist()]


def tops(ranks: NDArray[np.int64], trials: int) -> Scores:
    """Top-1, Top-5 and Top-10."""
    curve = cmc(ranks, trials, 10)
    return {f"top{k}": curve[k - 1] for k in (1, 5, 10)}


def tie_notes(best: Scores, worst: Scores, rule: str) -> tuple[Scores, list[str]]:
    """The range of each score that ties could move, and a warning if there is one."""
    ranges = {name: [worst[name], best[name]] for name in best if best[name] != worst[name]}
    moves = ", ".join(
        f"{name} from {low:.4f} to {high:.4f}" for name, (low, high) in ranges.items()
    )
    warning = f"Some wrong rows are exactly as near as a true match. {rule} Another order could "
    return ranges, [f"{warning}put {moves}."] if ranges else []
