"""Importing one split: its sources, side by side, cut into shards."""

import os
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream.errors import InputError, whole_number
from stream.importers.interface import Hints, InputArray, check_comparable_times, joined_chunks
from stream.importers.locate import locate
from stream.runtime.progress import log, progress
from stream.store.checks import check_row_counts, check_widths, warn_of_spellings
from stream.store.columns import coded
from stream.store.manifest import MANIFEST, read_manifest
from stream.store.shard import Batch
from stream.store.writer import editing, usual_shard_rows

Location = str | os.PathLike[str]


def _name(sources: list[InputArray]) -> str:
    return sources[0].name if len(sources) == 1 else f"{sources[0].name} ... {sources[-1].name}"


def _check_sizes(sources: dict[str, list[InputArray]]) -> None:
    features = sources["features"]
    check_widths({source.name: source.shape[1] for source in features})
    for role, column in sources.items():
        # Files that come in pairs must match pair by pair.
        paired = len(column) == len(features)
        groups = [([f], [c]) for f, c in zip(features, column, strict=False)]
        for ours, theirs in groups if paired else [(features, column)]:
            rows, count = (sum(source.shape[0] for source in group) for group in (ours, theirs))
            try:
                check_row_counts(_name(ours), rows, _name(theirs), role, count)
            except InputError as error:
                if abs(rows - count) != 1:
                    raise
                raise InputError(
                    f"{error} If a text file's first line was misjudged, "
                    "pass --header or --no-header."
                ) from None


def _origins(store: Path, replaced: str | None) -> list[tuple[str, dict[str, Any]]]:
    """How the rows that the store keeps were made, each after a name for messages."""
    splits = read_manifest(store).splits if (store / MANIFEST).exists() else {}
    kept = {name: split for name, split in splits.items() if name != replaced}
    return [(f"'{n}' in {store}", origin) for n, split in kept.items() for origin in split.origins]


def _check_column_order(features: list[InputArray], headers: dict[str, list[str]]) -> None:
    """Columns are matched by position, so tables that name the same ones must agree on order."""
    for source in features:
        for other, header in headers.items():
            if list(source.header) != header and sorted(source.header) == sorted(header):
                raise InputError(
                    f"{source.name} has the columns of {other} in another order. "
                    f"Put them in the same one, starting with: {', '.join(header[:8])}."
                )
        headers.setdefault(features[0].name, list(features[0].header))


def _recut(sources: list[InputArray], rows: int) -> Iterator[NDArray[Any]]:
    held: list[NDArray[Any]] = []
    missing = rows
    for chunk in chain.from_iterable(source.chunks() for source in sources):
        while len(chunk):
            held.append(chunk[:missing])
            chunk, missing = chunk[missing:], missing - len(held[-1])
            if not missing:
                yield joined_chunks(held)
                held, missing = [], rows
    if held:
        yield joined_chunks(held)


def _warn_of_doubts(batch: Batch, first: int, latest: float) -> bool:
    """Warn of what is legal but is more often a mistake. Returns whether it did."""
    if (
        "times" in batch
        and (back := np.flatnonzero(np.diff(batch["times"], prepend=latest) < 0)).size
    ):
        log.warning(
            "Time goes backwards at row %d. Rows are replayed in the order given.", first + back[0]
        )
        return True
    labels = batch["labels"]
    if first == 0 and len(labels) >= 20 and len(coded(labels).values) == len(labels):
        log.warning(
            "Every label is different, starting with '%s'. Is it the right column?", labels[0]
        )
        return True
    return labels.dtype == object and warn_of_spellings(coded(labels).values)


def _shards(sources: dict[str, list[InputArray]], rows: int, label: str) -> Iterator[Batch]:
    first, latest, warned = 0, -np.inf, False
    with progress(label, sum(source.shape[0] for source in sources["features"])) as task:
        for parts in zip(*(_recut(column, rows) for column in sources.values()), strict=True):
            batch = dict(zip(sources, parts, strict=True))
            warned = warned or _warn_of_doubts(batch, first, latest)
            yield batch
            first += len(parts[0])
            latest = batch["times"][-1] if "times" in batch else latest
            task.advance(len(parts[0]))


def import_split(
    store: Location,
    features: Location,
    labels: Location | None = None,
    *,
    split: str = "train",
    ids: Location | None = None,
    times: Location | None = None,
    groups: Location | None = None,
    norms: Location | None = None,
    mode: str = "create",
    header: bool | None = None,
    decimal: str | None = None,
    time_format: str | None = None,
    shard_rows: int | None = None,
) -> None:
    """Import files as a split of `store`, as `feature-store import` does.

    Each input is FILE, FILE:NAME, a pattern, or the NAME of a part of the features file. `mode` is
    "create", "replace" or "append". On any error the store stays as it was.
    """
    typed = {"features": features, "labels": labels, "ids": ids, "times": times}
    typed |= {"groups": groups, "norms": norms}
    given = {role: os.fspath(text) for role, text in typed.items() if text is not None}
    if shard_rows is not None:
        whole_number("shard_rows", shard_rows, 1)
    hints = Hints(header, decimal, time_format)
    with editing(Path(store)) as edit:
        edit.check_free(split, mode)
        sources = locate(given, hints)
        _check_sizes(sources)
        earlier = _origins(Path(store), split if mode == "replace" else None)
        _check_column_order(sources["features"], {n: o.get("header", []) for n, o in earlier})
        rows = shard_rows or usual_shard_rows(sources["features"][0].shape[1], itemsize=4)
        origin: dict[str, Any] = {"by": "import"}
        origin |= {role: [source.name for source in found] for role, found in sources.items()}
        if names := sources["features"][0].header:
            origin["header"] = list(names)
        if clocks := {source.name: source.dated for source in sources.get("times", ())}:
            check_comparable_times(
                {n: o["dated"] for n, o in earlier if "dated" in o} | clocks, hints
            )
            origin["dated"] = all(clocks.values())
        shards = _shards(sources, rows, f"Importing {split}")
        edit.write(split, shards, origin, mode, _name(sources["features"]))
