"""Importing one split: its sources, side by side, cut into shards."""

import os
import shlex
from collections.abc import Collection, Generator, Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream.errors import InputError, whole_number
from stream.importers.interface import Hints, InputArray, check_comparable_times, joined_chunks
from stream.importers.locate import locate
from stream.importers.text import text_encoding
from stream.runtime.progress import log, progress
from stream.store.checks import check_row_counts, check_widths, warn_of_spellings
from stream.store.columns import coded, joined
from stream.store.giveaways import giveaways, sampled_rows
from stream.store.manifest import MANIFEST, read_manifest
from stream.store.shards import ShardRows
from stream.store.writer import editing, usual_shard_rows

Location = str | os.PathLike[str]


def _name(sources: list[InputArray]) -> str:
    return sources[0].name if len(sources) == 1 else f"{sources[0].name} ... {sources[-1].name}"


def _check_sizes(sources: dict[str, list[InputArray]]) -> None:
    features = sources["features"]
    check_widths({source.name: source.shape[1] for source in features})
    for role, column in sources.items():
        # Files that come in pairs must match pair by pair.
        groups = [(features, column)]
        if len(column) == len(features):
            groups = [([f], [c]) for f, c in zip(features, column, strict=True)]
        for ours, theirs in groups:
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


def _pieces(sources: list[InputArray], rows: int) -> Iterator[tuple[int, NDArray[Any]]]:
    """The sources' chunks, cut where shards of `rows` end. Each comes after its first row."""
    first = 0
    for source in sources:
        stop = first + source.shape[0]
        for chunk in source.chunks():
            while len(chunk) and first + len(chunk) <= stop:
                piece, chunk = np.split(chunk, [rows - first % rows])
                yield first, piece
                first += len(piece)
            first += len(chunk)
        if first != stop:
            raise InputError(f"{source.name} changed while it was read. Import it again.")


def _column_shards(sources: list[InputArray], rows: int) -> Iterator[NDArray[Any]]:
    for _, pieces in groupby(_pieces(sources, rows), lambda piece: piece[0] // rows):
        yield joined_chunks([piece for _, piece in pieces])


def _feature_shards(sources: list[InputArray], rows: int) -> Iterator[NDArray[Any]]:
    """Each piece is copied as it comes, since a view of a mapped file would hold that file open."""
    total, dim = sum(source.shape[0] for source in sources), sources[0].shape[1]
    for first, piece in _pieces(sources, rows):
        start = first % rows
        if start == 0:
            shard = np.empty((min(rows, total - first), dim), piece.dtype)
        if piece.itemsize > shard.itemsize:  # A file of float32 follows one of float16.
            narrow, shard = shard, np.empty_like(shard, piece.dtype)
            shard[:start] = narrow[:start]
        shard[start : start + len(piece)] = piece
        if start + len(piece) == len(shard):
            yield shard


class _Doubts:
    """Finds what is legal but more often a mistake: in each shard, and then in the whole split."""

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


def _shards(
    sources: dict[str, list[InputArray]], rows: int, split: str, doubts: _Doubts
) -> Generator[ShardRows]:
    total = sum(source.shape[0] for source in sources["features"])
    cut = [
        (_feature_shards if role == "features" else _column_shards)(found, rows)
        for role, found in sources.items()
    ]
    with progress(f"Importing {split}", total) as task:
        for parts in zip(*cut, strict=True):
            batch = dict(zip(sources, parts, strict=True))
            doubts.see(batch)
            yield batch
            task.advance(len(parts[0]))
    doubts.finish()


def _say_which_features(sources: list[InputArray]) -> None:
    first = sources[0]
    names = [first.column_name(column) for column in range(first.shape[1])]
    if first.header or first.positions:
        shown = names if len(names) <= 12 else [*names[:6], "...", *names[-5:]]
        log.info("The features are these columns of %s: %s.", _name(sources), ", ".join(shown))
    else:
        log.info("The features are the %d columns of %s.", len(names), _name(sources))


def _names(given: Iterable[int | str] | int | str) -> list[str]:
    return list(map(str, [given] if isinstance(given, int | str) else given))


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
    encoding: str | None = None,
    shard_rows: int | None = None,
    drop: Iterable[int | str] | int | str = (),
    keep: Iterable[int | str] | int | str = (),
) -> None:
    """Import files as a split of `store`, as `feature-store import` does.

    Each input is FILE, FILE:NAME, a pattern, or the NAME of a part of the features file. `mode` is
    "create", "replace" or "append". `drop` names columns that are no features, and `keep` those
    that are, though they give the label away or count the rows. On any error the store stays as it
    was.
    """
    typed = {"features": features, "labels": labels, "ids": ids, "times": times}
    typed |= {"groups": groups, "norms": norms}
    given = {role: os.fspath(text) for role, text in typed.items() if text is not None}
    if shard_rows is not None:
        whole_number("shard_rows", shard_rows, 1)
    hints = Hints(header, decimal, time_format)
    with text_encoding(encoding), editing(Path(store)) as edit:
        edit.check_free(split, mode)
        sources = locate(given, hints, split=split, drop=_names(drop))
        kept = [sources["features"][0].column_named(name) for name in _names(keep)]
        _check_sizes(sources)
        _say_which_features(sources["features"])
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
        shards = _shards(sources, rows, split, _Doubts(sources["features"], kept))
        edit.write(split, shards, origin, mode, _name(sources["features"]))
