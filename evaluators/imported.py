"""Predictions that other code made, read from array files or tables and scored like a head's."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluators.core.queries import ONLINE, TEST, sample_of
from evaluators.core.schedule import Schedule, Storage
from evaluators.core.stream import Labels, Stream
from evaluators.core.trial import Answers, Trial
from evaluators.heads.interface import NONE
from evaluators.heads.spec import Recipe
from evaluators.protocol import PAPER_UNSCORED
from stream import InputError
from stream.importers.formats import open_input
from stream.importers.ids import Ids, column_by_ids, id_names
from stream.importers.interface import INDEX_NAME, InputArray, InputFile
from stream.runtime.progress import log
from stream.store.columns import coded
from stream.store.model import Split, where

_ONLINE, _TEST = "_online_preds", "_test_preds"  # In the names of ACM's files.
_NAMES = ("predictions", "prediction", "predicted", "preds", "pred", "y_pred")
Meanings = dict[str, int]  # A value in a file, as text -> its index in the run's classes.


@dataclass(frozen=True)
class _Files:
    name: str
    online: Path | None
    test: Path | None


def _beside(path: Path, old: str, new: str) -> Path | None:
    other = path.with_name(path.name.replace(old, new))
    return other if other != path and other.is_file() else None


def _files(given: str, *, tested: bool) -> _Files:
    """[NAME=][ONLINE][,TEST]. File names may hold both marks: the first that exist are meant."""
    for start in (0, *(at + 1 for at, mark in enumerate(given) if mark == "=")):
        rest = given[start:]
        for cut in (len(rest), *(at for at, mark in enumerate(rest) if mark == ",")):
            online, test = Path(rest[:cut]), Path(rest[cut + 1 :]) if cut < len(rest) else None
            if not cut and test and test.is_file():
                return _Files(given[: max(start - 1, 0)] or test.stem, None, test)
            if online.is_file() and (test is None or test.is_file()):
                name = given[: max(start - 1, 0)] or online.stem.replace(_ONLINE, "").rstrip("_")
                beside = _beside(online, _ONLINE, _TEST) if tested else None
                return _Files(name, online, test or beside)
    raise InputError(
        f"--predictions {given} names a file that does not exist. "
        "Give ONLINE.npy, ONLINE.npy,TEST.npy or ,TEST.npy, perhaps after NAME=."
    )


def made_online(given: str) -> bool:
    """Whether a --predictions has any for the stream."""
    return _files(given, tested=False).online is not None


def _column(path: Path, names: Sequence[str] = ()) -> InputArray:
    file = open_input(path, one_column=True, wanted=names)
    return file.column("labels", _part(file, names))


def _part(file: InputFile, names: Sequence[str]) -> str | None:
    """True labels may lie beside the predictions, so among several parts only a name will do."""
    ids = id_names(file, [])
    parts = [n for n in file.names if not INDEX_NAME.fullmatch(n) and n not in ids]
    name = next((name for name in parts if name.lower() in names), None)
    if names and not name and len(parts) > 1:
        raise InputError(f"Which part of {file.path} holds the predictions? Name it 'prediction'.")
    return name or (parts[0] if len(parts) == 1 else None)


def _has_ids(file: InputFile, split: Split) -> bool:
    return "ids" in split.columns and bool(id_names(file, []))


def _predictions(path: Path, split: Split, ids: Callable[[], NDArray[Any]]) -> InputArray:
    """Where both the file and `split` have ids, those decide the order. `ids` gives that order."""
    file = open_input(path, one_column=True, wanted=_NAMES)
    name = _part(file, _NAMES)
    column = file.column("labels", name)
    if not _has_ids(file, split):
        return column
    wanted = Ids("", where(split), lambda: ids()[: column.shape[0]])
    return column_by_ids([file], "labels", name, wanted)[0]


def _pieces(column: InputArray, first: int, rows: range) -> Iterator[tuple[slice, list[str], Any]]:
    """Of a file that starts at row `first`: a piece of `rows`, its distinct values, and codes."""
    for chunk in column.chunks():
        start, stop = max(first, rows.start), min(first + len(chunk), rows.stop)
        if start < stop:
            values, codes = coded(chunk[start - first : stop - first])
            yield slice(start, stop), list(map(str, values)), codes
        first += len(chunk)


def _learn_meanings(
    path: Path, first: int, skipped: int, truth: NDArray[np.int32], meanings: Meanings
) -> None:
    """ACM renumbers the classes, and saves the labels so numbered beside its predictions."""
    for rows, values, codes in _pieces(_column(path), first, range(first + skipped, len(truth))):
        firsts = truth[rows][np.unique(codes, return_index=True)[1]].tolist()
        table = np.array([meanings.setdefault(v, c) for v, c in zip(values, firsts, strict=True)])
        wrong = np.flatnonzero(table[codes] != truth[rows])
        if len(wrong) or len(set(meanings.values())) < len(meanings):
            place = f", from its row {rows.start - first + wrong[0]:,}" if len(wrong) else ""
            raise InputError(
                f"{path} does not hold the labels of this store{place}. "
                "Replay the data that these predictions were made on, in the same order."
            )


def _first_row(path: Path, rows: int, stream: Stream) -> int:
    """The row at which a file of so many predictions starts. It may lack the unscored ones."""
    order, unscored = stream.order.rows, stream.scored.unscored
    total = len(stream.store["train"] if order is None else order)
    for whole in total, stream.rows:
        if whole - rows in (0, unscored) or whole - rows == PAPER_UNSCORED <= unscored:
            return whole - rows
    remedy = "Give one for each labelled row, or for each after the first --unscored."
    if rows == len(stream.store.splits.get("test", ())):
        remedy = f"If they are for the test split, put a comma first: --predictions ,{path}"
    elif total - rows == PAPER_UNSCORED:
        remedy = f"ACM leaves out the first {PAPER_UNSCORED}: pass --protocol, or --unscored."
    raise InputError(f"{path} has {rows:,} predictions, and the stream {total:,} rows. {remedy}")


def _leading_zeros(column: InputArray) -> int:
    count = 0
    for chunk in column.chunks():
        zero = chunk == 0
        if not zero.all():
            return count + int(zero.argmin())
        count += len(chunk)
    return count


def _acms_delay(zeros: int, truth: NDArray[np.int32], meanings: Meanings, asked: int) -> int:
    """At delay d, ACM's online files open with 2d entries that are 0 and stand for no row.

    Its class 0 looks the same. So of the `zeros` that they open with, the filler runs at least to
    the last whose row in `truth` is of another class. The run's delay is believed if it fits.
    """
    others = np.flatnonzero(truth[:zeros] != meanings.get("0", NONE))
    least = (int(others[-1]) + 2) // 2 if len(others) else 0
    return asked if least <= asked <= zeros // 2 else least


def _fill(out: NDArray[np.int32], column: InputArray, first: int, meanings: Meanings) -> None:
    total = unknown = 0
    for rows, values, codes in _pieces(column, first, range(len(out))):
        out[rows] = np.array([meanings.get(value, NONE) for value in values])[codes]
        unknown += int(np.count_nonzero(out[rows] == NONE))
        total += rows.stop - rows.start
    if unknown == total:
        raise InputError(
            f"No value in {column.name} is a label of this store. Save labels such as "
            f"{next(iter(meanings), 0)!r}, not their numbers or scores."
        )
    if unknown:
        message = "%s: %d of %d values are no label here, and count as wrong."
        log.warning(message, column.name, unknown, total)


def _labels_beside(path: Path) -> Path | None:
    """The file of true labels that ACM saves beside one of predictions."""
    theirs = _beside(path, "_preds", "_labels")
    if theirs and _column(theirs).shape != _column(path, _NAMES).shape:
        raise InputError(f"{theirs} and {path} differ in length. Take both from one run.")
    return theirs


def _read_labels(
    files: _Files, first: int, labels: Labels, asked: int
) -> tuple[Meanings, int | None]:
    """What the files' values stand for, and the delay that they show if they are ACM's."""
    meanings: Meanings = {}
    delay, online = None, files.online and _labels_beside(files.online)
    if files.test and labels.test is not None and (test := _labels_beside(files.test)):
        _learn_meanings(test, 0, 0, labels.test, meanings)
    if files.online and first == PAPER_UNSCORED and _ONLINE in files.online.name:
        zeros = _leading_zeros(_column(files.online, _NAMES))
        if online:
            zeros = min(zeros, _leading_zeros(_column(online)))
            _learn_meanings(online, first, zeros, labels.stream, meanings)
            delay = _acms_delay(zeros, labels.stream[first:], meanings, asked)
        else:  # Without its labels, only too few zeros tell of another delay.
            delay = min(asked, zeros // 2)
    if online:
        _learn_meanings(online, first, 2 * (delay or 0), labels.stream, meanings)
    usual = {str(label): index for index, label in enumerate(labels.classes)}
    return usual if meanings.items() <= usual.items() else meanings, delay


def _is_as_stored(path: Path, stream: Stream) -> bool:
    """Whether a file's rows must still be put in the stream's order."""
    if stream.order.rows is None:
        return False
    if _has_ids(open_input(path, one_column=True, wanted=_NAMES), stream.store["train"]):
        return False
    if stream.options.predictions_order is None:
        raise InputError(
            f"{path} has no ids, so its rows may be in the store's order or in that of --order. "
            "Pass --predictions-order stored, or --predictions-order replayed."
        )
    return stream.options.predictions_order == "stored"


def _online(
    path: Path, stream: Stream, first: int, meanings: Meanings, *, as_stored: bool
) -> NDArray[np.int32]:
    """For each row of the stream, from a file that starts at row `first`."""
    train, scratch = stream.store["train"], stream.machine.scratch
    column = _predictions(
        path, train, lambda: stream.order.arranged(train.column("ids"), len(train))[first:]
    )
    out = scratch.full(len(train) if as_stored else stream.rows, NONE, np.int32)
    _fill(out, column, first, meanings)
    return stream.order.arranged(out, stream.rows) if as_stored else out


def read_predictions(
    given: str, stream: Stream, stored: Labels, delay: int
) -> tuple[Trial, Answers]:
    """One --predictions, as if a head had made them at `delay`, or at the one that ACM's show."""
    store, out = stream.store, Answers(unranked=True)
    files = _files(given, tested="test" in store)
    rows, first = _column(files.online, _NAMES).shape[0] if files.online else 0, 0
    as_stored = files.online is not None and _is_as_stored(files.online, stream)
    if files.online and not as_stored:
        first = _first_row(files.online, rows, stream)
    elif as_stored and rows != len(store["train"]):
        raise InputError(
            f"{files.online} has {rows:,} predictions, and the store {len(store['train']):,} rows. "
            "In the stored order, give one for each labelled row."
        )
    if files.test and (rows := _column(files.test, _NAMES).shape[0]) != len(store["test"]):
        raise InputError(
            f"{files.test} has {rows:,} predictions, and the test split {len(store['test']):,} "
            "rows. Give one for each labelled row."
        )
    meanings, shown = _read_labels(files, first, stored if as_stored else stream.labels, delay)
    if files.test:
        column = _predictions(files.test, store["test"], lambda: store["test"].column("ids"))
        _fill(out.arrays.setdefault(TEST, np.full(rows, NONE, np.int32)), column, 0, meanings)
    sample, batch = sample_of(stream), stream.options.batch
    head = Recipe(name=files.name, form="imported", source="imported", batch=batch)
    if not files.online:
        return Trial(replace(head, offline=True), Schedule(stream, batch, delay, Storage())), out
    online = _online(files.online, stream, first, meanings, as_stored=as_stored)
    if shown is not None:
        out.unscored = first + 2 * shown
        online[: out.unscored] = NONE
        if shown != delay:
            log.warning(
                "%s was made at delay %d, and this run's is %d, so it is ranked apart. To compare "
                "heads with it, pass --delay %d.",
                *(files.online, shown, delay, shown),
            )
            delay = shown
    out.arrays[ONLINE] = online if sample is None else online[sample]
    return Trial(head, Schedule(stream, batch, delay, Storage())), out
