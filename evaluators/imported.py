"""Predictions that other code made, read from array files or tables and scored like a head's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluators.driver.running import Job
from evaluators.driver.trial import Trial
from evaluators.heads.interface import NONE
from evaluators.heads.plans import Plan
from evaluators.protocol import PAPER_UNSCORED
from evaluators.scoring import Scoring
from stream import InputError
from stream.importers.formats import open_input
from stream.importers.ids import Ids, column_by_ids, id_names
from stream.importers.interface import INDEX_NAME, NO_HINTS, InputArray, InputFile
from stream.runtime.progress import log
from stream.store.columns import coded
from stream.store.model import Split, where

_ONLINE, _TEST = "_online_preds", "_test_preds"  # In the names of ACM's files.
_NAMES = ("predictions", "prediction", "predicted", "preds", "pred", "y_pred")
Meanings = dict[str, int]  # A value in a file, as text -> its index in the run's classes.


@dataclass(frozen=True)
class _Files:
    name: str
    online: Path
    test: Path | None


def _beside(path: Path, old: str, new: str) -> Path | None:
    other = path.with_name(path.name.replace(old, new))
    return other if other != path and other.is_file() else None


def _files(given: str, tested: bool) -> _Files:
    """[NAME=]ONLINE[,TEST]. File names may hold both marks: the first that exist are meant."""
    for start in (0, *(at + 1 for at, mark in enumerate(given) if mark == "=")):
        rest = given[start:]
        for cut in (len(rest), *(at for at, mark in enumerate(rest) if mark == ",")):
            online, test = Path(rest[:cut]), Path(rest[cut + 1 :]) if cut < len(rest) else None
            if online.is_file() and (test is None or test.is_file()):
                name = given[: max(start - 1, 0)] or online.stem.replace(_ONLINE, "").rstrip("_")
                beside = _beside(online, _ONLINE, _TEST) if tested else None
                return _Files(name, online, test or beside)
    raise InputError(
        f"--predictions {given} names a file that does not exist. "
        "Give ONLINE.npy, ONLINE.npy,TEST.npy, or either after NAME=."
    )


def _column(path: Path, names: Sequence[str] = ()) -> InputArray:
    file = open_input(path, NO_HINTS, True, names)
    return file.column("labels", _part(file, names))


def _part(file: InputFile, names: Sequence[str]) -> str | None:
    """True labels may lie beside the predictions, so among several parts only a name will do."""
    ids = id_names(file, [])
    parts = [n for n in file.names if not INDEX_NAME.fullmatch(n) and n not in ids]
    name = next((name for name in parts if name.lower() in names), None)
    if names and not name and len(parts) > 1:
        raise InputError(f"Which part of {file.path} holds the predictions? Name it 'prediction'.")
    return name or (parts[0] if len(parts) == 1 else None)


def _predictions(path: Path, split: Split, first: int) -> InputArray:
    """Of the rows of `split` from `first`. Where both have ids, those decide the order."""
    file = open_input(path, NO_HINTS, True, _NAMES)
    source = file.column("labels", name := _part(file, _NAMES))
    if "ids" not in split.columns or not id_names(file, []):
        return source
    ids = Ids("", where(split), lambda: split.column("ids")[first : first + source.shape[0]])
    return column_by_ids([file], "labels", name, ids)[0]


def _pieces(source: InputArray, first: int, stop: int) -> Iterator[tuple[slice, list[str], Any]]:
    """Of a file that starts at row `first`: rows before `stop`, distinct values, and codes."""
    for chunk in source.chunks():
        if len(chunk := chunk[: max(stop - first, 0)]):
            values, codes = coded(chunk)
            yield slice(first, first := first + len(chunk)), list(map(str, values)), codes


def _learn_meanings(path: Path, first: int, truth: NDArray[np.int32], meanings: Meanings) -> None:
    """ACM renumbers the classes, and saves the labels so numbered beside its predictions."""
    for rows, values, codes in _pieces(_column(path), first, len(truth)):
        firsts = truth[rows][np.unique(codes, return_index=True)[1]].tolist()
        table = np.array([meanings.setdefault(v, c) for v, c in zip(values, firsts, strict=True)])
        wrong = np.flatnonzero(table[codes] != truth[rows])
        if len(wrong) or len(set(meanings.values())) < len(meanings):
            where = f", from its row {rows.start - first + wrong[0]:,}" if len(wrong) else ""
            raise InputError(
                f"{path} does not hold the labels of this store{where}. "
                "Replay the data that these predictions were made on, in the same order."
            )


def _first_row(path: Path, rows: int, job: Job) -> int:
    """A file may lack the first rows, if those are unscored."""
    total, unscored = len(job.store["train"]), job.protocol.unscored
    for whole in total, job.protocol.rows:
        if whole - rows in (0, unscored) or whole - rows == PAPER_UNSCORED <= unscored:
            return whole - rows
    remedy = "Give one for each row, or for each row after the first --unscored."
    if total - rows == PAPER_UNSCORED:
        remedy = f"ACM leaves out the first {PAPER_UNSCORED}: pass --protocol, or --unscored."
    raise InputError(f"{path} has {rows:,} predictions, and the stream {total:,} rows. {remedy}")


def _fill(
    predictions: NDArray[np.int32], source: InputArray, first: int, meanings: Meanings
) -> None:
    total = unknown = 0
    for rows, values, codes in _pieces(source, first, len(predictions)):
        predictions[rows] = np.array([meanings.get(value, NONE) for value in values])[codes]
        unknown += int(np.count_nonzero(predictions[rows] == NONE))
        total += rows.stop - rows.start
    if unknown == total:
        raise InputError(
            f"No value in {source.name} is a label of this store. Save labels such as "
            f"{next(iter(meanings), 0)!r}, not their numbers or scores."
        )
    if unknown:
        log.warning(
            "%s: %d of %d values are no label here, and count as wrong.",
            source.name,
            unknown,
            total,
        )


def imported_trial(given: str, job: Job, scoring: Scoring, delay: int) -> Trial:
    files, labels = _files(given, "test" in job.store), job.labels
    plan = Plan(
        name=files.name,
        built_in=None,
        kind="labels",
        build=lambda _seed: None,
        options={},
        seed=None,
        gradient=False,
        batch=job.protocol.batch,
        cost=1.0,
        source=files.online,
    )
    trial = Trial(plan, delay, 0, job.protocol, labels, scoring)
    trial.imported = True
    first = _first_row(files.online, _column(files.online, _NAMES).shape[0], job)
    splits = [(trial.online, files.online, first, labels.stream)]
    if files.test:
        if (rows := _column(files.test, _NAMES).shape[0]) != (held := len(job.store["test"])):
            raise InputError(
                f"{files.test} has {rows:,} predictions, and the test split {held:,} rows. "
                "Give one for each row."
            )
        assert trial.test is not None
        assert labels.test is not None
        splits.append((trial.test, files.test, 0, labels.test))
    else:
        trial.test = None
    meanings: Meanings = {}
    for _, path, start, truth in splits:
        if theirs := _beside(path, "_preds", "_labels"):
            if _column(theirs).shape != _column(path, _NAMES).shape:
                raise InputError(f"{theirs} and {path} differ in length. Take both from one run.")
            _learn_meanings(theirs, start, truth, meanings)
    usual = {str(label): index for index, label in enumerate(labels.classes)}
    meanings = usual if meanings.items() <= usual.items() else meanings
    for name, (predictions, path, start, _) in zip(("train", "test"), splits, strict=False):
        _fill(predictions, _predictions(path, job.store[name], start), start, meanings)
    trial.score(len(trial.online))
    return trial
