"""Imported rows that are legal, but are more often a mistake."""

import shlex
from collections.abc import Collection

import numpy as np

from stream.errors import InputError
from stream.importers.interface import InputArray
from stream.runtime.progress import log
from stream.store.checks import warn_of_spellings
from stream.store.columns import coded, joined
from stream.store.giveaways import giveaways, sampled_rows
from stream.store.shards import ShardRows


class Doubts:
    """Sees a split's shards in turn. `finish` judges what only the whole split shows."""

    def __init__(self, features: list[InputArray], keep: Collection[int]) -> None:
        """The columns in `keep` are features, whatever they hold."""
        self._source, self._keep = features[0], keep
        self._sampled = sampled_rows(sum(one.shape[0] for one in features), features[0].shape[1])
        self._sample: list[ShardRows] = []
        self._rows, self._latest, self._warned = 0, -np.inf, False

    def see(self, batch: ShardRows) -> None:
        labels = batch["labels"]
        self._warned = self._warned or self._warn_of_shard(batch)
        start, stop = np.searchsorted(self._sampled, [self._rows, self._rows + len(labels)])
        if stop > start:
            rows = self._sampled[start:stop] - self._rows
            self._sample.append({"features": batch["features"][rows], "labels": labels[rows]})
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
        source = self._source
        features = np.concatenate([part["features"] for part in self._sample], dtype=np.float32)
        codes = joined(coded(part["labels"]) for part in self._sample).codes
        in_first_file = self._sampled[self._sampled < source.shape[0]]  # Each may count from 0.
        for column, fault in giveaways(features, codes, in_first_file).items():
            if column not in self._keep:
                name = shlex.quote(source.column_name(column))
                raise InputError(
                    f"Column {name} of {source.name} is among the features, but {fault}. Pass "
                    f"--drop {name}, or if it is a feature, --keep {name}."
                )
        names = [name.lower() for name in source.header]
        if "y" in names and "x" not in names and names.index("y") not in self._keep:
            log.warning(
                "Column y of %s is a feature, but has a name that usually means the label. If it "
                "is no feature, pass --drop y.",
                source.name,
            )
