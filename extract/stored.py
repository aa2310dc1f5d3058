"""Features that are already in shards, as the input of a projector."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from extract.plan import JobFolder
from extract.tally import Report, report_of
from stream.store.columns import Coded, coded, joined
from stream.store.manifest import ShardRecord, read_manifest
from stream.store.parts import Unit
from stream.store.shards import mapped_features, read_column
from stream.store.unlabelled import CLASS, has_label, usual_meaning


@dataclass(frozen=True)
class StoredUnit:
    folder: Path
    shard: ShardRecord
    dim: int
    columns: tuple[str, ...]
    report: Report

    def column(self, name: str) -> NDArray[Any]:
        column = read_column(self.folder, self.shard, name, self.dim)
        return column.decoded() if isinstance(column, Coded) else column

    def norms(self) -> NDArray[Any] | None:
        return self.column("norms") if "norms" in self.columns else None

    def features(self, rows: slice | NDArray[np.int64], norms: NDArray[Any] | None) -> Tensor:
        """-> (n, dim) float32, at the lengths that they had before they were normalised."""
        stored = mapped_features(self.folder, self.shard, self.dim)[:][rows]
        features = torch.from_numpy(np.array(stored)).float()
        if norms is None:
            return features
        lengths: Tensor = torch.linalg.vector_norm(features, dim=1).clamp_min(1e-30)
        return features.mul_((torch.from_numpy(norms[rows]) / lengths)[:, None])


def stored_units(folder: JobFolder, units: Sequence[Unit]) -> dict[Unit, StoredUnit]:
    """Those of `units` that need no images."""
    found = {}
    if folder.plan.earlier is not None:
        manifest = read_manifest(folder.root)
        for unit in units:
            split = manifest.splits[unit.split]
            shard = split.shards[unit.number]
            found[unit] = StoredUnit(
                folder.root, shard, manifest.dim, split.columns, Report(shard.rows)
            )
        return found
    parts = folder.backbone_parts()
    for unit in units:
        if unit.split == "pretrain" and (record := parts.record(unit)) and record.shard:
            found[unit] = StoredUnit(
                parts.folder, record.shard, record.dim, record.columns, report_of(record)
            )
    return found


class StoredSplit:
    """The labelled rows of several units, by their number through all of them."""

    def __init__(self, units: Sequence[StoredUnit]) -> None:
        self._units, self._norms = units, [unit.norms() for unit in units]
        self._starts = np.cumsum([0, *(unit.shard.rows for unit in units)])
        self._rows, self.labels = np.arange(self._starts[-1]), np.empty(0, np.int32)
        if units:
            labels = joined(coded(unit.column("labels")) for unit in units)
            # Where -1 could be either, the other classes are enough to fit a projector.
            if len(labels.values) > 2 and usual_meaning(labels.values.tolist()) != CLASS:
                self._rows = np.flatnonzero(has_label(labels))
            self.labels = labels.codes[self._rows]

    def read(self, rows: NDArray[np.int64]) -> Tensor:
        """Ascending rows -> (n, dim) float32."""
        rows, features = self._rows[rows], torch.empty(len(rows), self._units[0].dim)
        cuts = np.searchsorted(rows, self._starts)
        for n, (unit, norms) in enumerate(zip(self._units, self._norms, strict=True)):
            if len(local := rows[cuts[n] : cuts[n + 1]] - self._starts[n]):
                features[cuts[n] : cuts[n + 1]] = unit.features(local, norms)
        return features
