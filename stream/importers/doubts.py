"""Warnings about imported rows that are legal, but are more often a mistake."""

import numpy as np
from numpy.typing import NDArray

from stream.importers.interface import CHUNK_VALUES, InputArray
from stream.runtime.progress import log
from stream.store.checks import warn_of_spellings
from stream.store.columns import coded, joined
from stream.store.shards import ShardRows

_MOST_SAMPLED, _FEWEST_SAMPLED = 2048, 64  # Rows in which features are compared with the labels.
_FEWEST_ALIKE = 8  # Rows that must fit a pattern for it to be more than chance.
_UNLABELLED_SHARE = 0.1
_JUNK_SPLITS = "query", "gallery"  # There, -1 is the usual mark of a junk image.


def _label_copies(features: NDArray[np.float32], codes: NDArray[np.int32]) -> list[int]:
    """The columns that have one value for each class, and a different one for every class."""
    firsts = np.unique(codes, return_index=True)[1]
    if len(firsts) < 2 or len(codes) - len(firsts) < _FEWEST_ALIKE:
        return []
    constant = np.flatnonzero((features == features[firsts][codes]).all(axis=0)).tolist()
    return [c for c in constant if len(np.unique(features[firsts, c])) == len(firsts)]


def _row_counters(features: NDArray[np.float32], rows: NDArray[np.intp]) -> list[int]:
    """The columns that count up by one a row. `rows` holds each sampled row's number."""
    if len(rows) < _FEWEST_ALIKE:
        return []
    counted = features[0] + (rows - rows[0])[:, None]
    return np.flatnonzero((features == counted).all(axis=0)).tolist()


class Doubts:
    """Sees a split's shards in turn. `finish` warns of what only the whole split shows."""

    def __init__(self, features: list[InputArray], split: str) -> None:
        self._source, self._split = features[0], split
        total = sum(source.shape[0] for source in features)
        sampled = min(_MOST_SAMPLED, max(_FEWEST_SAMPLED, CHUNK_VALUES // features[0].shape[1]))
        # Seeded and not evenly spaced, since classes may come in turn.
        draw = np.random.default_rng(0).choice(total, min(sampled, total), replace=False)
        self._sampled = np.sort(draw)
        self._sample: list[ShardRows] = []
        self._rows, self._latest, self._warned = 0, -np.inf, False
        self._minus_ones = 0
        self._others: set[int] = set()  # The least and the greatest other label of each shard.

    def see(self, batch: ShardRows) -> None:
        labels = batch["labels"]
        self._warned = self._warned or self._warn_of_shard(batch)
        start, stop = np.searchsorted(self._sampled, [self._rows, self._rows + len(labels)])
        if stop > start:
            rows = self._sampled[start:stop] - self._rows
            self._sample.append({"features": batch["features"][rows], "labels": labels[rows]})
        if labels.dtype != object:
            others = labels[labels != -1]
            self._minus_ones += len(labels) - len(others)
            self._others |= {others.min(), others.max()} if len(others) else set()
        self._rows += len(labels)
        self._latest = batch["times"][-1] if "times" in batch else self._latest

    def _warn_of_shard(self, batch: ShardRows) -> bool:
        """Returns whether it warned."""
        if "times" in batch:
            back = np.flatnonzero(np.diff(batch["times"], prepend=self._latest) < 0)
            if len(back):
                log.warning(
                    "Time goes backwards at row %d. Rows are replayed in the order given.",
                    self._rows + back[0],
                )
                return True
        labels = batch["labels"]
        if self._rows == 0 and len(labels) >= 20 and len(coded(labels).values) == len(labels):
            log.warning(
                "Every label is different, starting with '%s'. Is it the right column?", labels[0]
            )
            return True
        return labels.dtype == object and warn_of_spellings(coded(labels).values)

    def finish(self) -> None:
        features = np.concatenate([part["features"] for part in self._sample], dtype=np.float32)
        codes = joined(coded(part["labels"]) for part in self._sample).codes
        copies = _label_copies(features, codes)
        self._warn_of(copies, "gives the label away: it has one value for each class")
        names = [name.lower() for name in self._source.header]
        if "y" in names and "x" not in names and names.index("y") not in copies:
            self._warn_of([names.index("y")], "has a name that usually means the label")
        in_first_file = self._sampled < self._source.shape[0]  # Each file may count from 0.
        counters = _row_counters(features[in_first_file], self._sampled[in_first_file])
        self._warn_of(counters, "counts the rows")
        self._warn_of_unlabelled()

    def _warn_of(self, columns: list[int], fault: str) -> None:
        for column in columns[:3]:
            log.warning(
                "Column %s of %s is a feature, but %s. If it is no feature, remove it.",
                self._source.column_name(column),
                self._source.name,
                fault,
            )

    def _warn_of_unlabelled(self) -> None:
        share = self._minus_ones / self._rows
        # Beside 1 alone, -1 is the other of two classes.
        others_count_up = min(self._others, default=-1) >= 0 and self._others != {1}
        if share >= _UNLABELLED_SHARE and others_count_up and self._split not in _JUNK_SPLITS:
            log.warning(
                "%.0f%% of the labels are -1, which is scored as a class like any other. If it "
                "means 'unlabelled', remove those rows.",
                100 * share,
            )
