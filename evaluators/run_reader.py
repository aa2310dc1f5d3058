"""A run's folder, read back. `run_folder.py` writes it."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluators.counts import Counts
from evaluators.options import Location
from evaluators.out_folder import COUNTS, SUMMARY
from evaluators.results import Result, Run
from evaluators.run_folder import FIELDS, FIELDS_IF_SET, FORMAT, PREDICTIONS
from stream.errors import InputError
from stream.runtime.formats import Arrays, json_digest, read_arrays, read_json, reading
from stream.runtime.progress import log

AGAIN = "Copy it or run it again."
_MAPPED_BYTES = 2**22  # Smaller files are read whole, since each map keeps a file open.


@dataclass(frozen=True, eq=False)
class RunFiles:
    """All that a folder says of its run, except the predictions."""

    folder: Path
    summary: dict[str, Any]
    counts: list[Counts | None]  # Of the results and then the baselines. A failed head has none.
    edited: bool  # The summary is not as it was saved.


def warn_of_edits(folder: Path) -> None:
    log.warning("%s has changed since it was saved.", folder / SUMMARY)


def _add_later_fields(summary: dict[str, Any]) -> None:
    """Version 0.1.0 saved no warnings, and timed the search only for the run as a whole."""
    if "warnings" in summary:
        return
    summary["warnings"] = []
    for fields in summary["results"]:
        if fields["kind"] == "neighbours" and not summary["search"]["cached"]:
            fields["search_seconds"] = summary["search"]["seconds"]


def _check_paths(summary: dict[str, Any]) -> None:
    paths = [fields[split] for fields in summary["results"] for split in ("online", "test")]
    paths += [fields.get("order") for fields in summary["results"]]
    for path in *paths, summary.get("sample"):
        if path is not None and not PREDICTIONS.fullmatch(path):
            raise ValueError(f"{path!r} is not one of its prediction files")


def _counts(summary: dict[str, Any], saved: Arrays) -> list[Counts | None]:
    arrays: dict[int, dict[str, Any]] = {}
    for key in filter(lambda key: "/" in key, saved):
        index, _, name = key.partition("/")
        arrays.setdefault(int(index), {})[name] = saved[key]
    every = []
    for at, fields in enumerate(summary["results"] + summary["baselines"]):
        counts = None if fields["error"] else Counts.of_arrays(arrays[at])
        if counts and counts.online[:, -1].tolist() != [fields["correct"], fields["scored"]]:
            raise ValueError(f"{COUNTS} does not match {SUMMARY}")
        every.append(counts)
    return every


def folder_of(given: Location) -> Path:
    """A run is named by its folder, or by the summary in that."""
    path = Path(given)
    return path.parent if path.name == SUMMARY else path


def read_run_files(folder: Path) -> RunFiles:
    if folder.suffix == ".npy" and folder.is_file():
        raise InputError(
            f"{folder} is not a run. Score predictions first: "
            f"replay-stream STORE --predictions {folder} --out RUN"
        )
    if not (folder / SUMMARY).is_file():
        problem = f"has no {SUMMARY}" if folder.exists() else "does not exist"
        raise InputError(f"{folder} {problem}. Make a run with: replay-stream STORE --out RUN")
    with reading(folder, AGAIN):
        summary, saved = read_json(folder / SUMMARY, FORMAT), read_arrays(folder / COUNTS, FORMAT)
        edited = saved["summary"].item() != json_digest(summary)
        _add_later_fields(summary)
        _check_paths(summary)
        return RunFiles(folder.resolve(), summary, _counts(summary, saved), edited)


class _SavedArrays:
    """The files in `predictions/`. One that several results name is opened once."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._opened: dict[str, NDArray[Any]] = {}

    def get(self, name: str | None, length: int | None = None) -> Any:
        if name is None:
            return None
        if name not in self._opened:
            array = np.lib.format.open_memmap(self._folder / name, "r")
            if array.shape != (length or array.size,) or array.dtype.kind != "i":
                raise ValueError(f"{name} does not hold an integer for each row")
            self._opened[name] = np.array(array) if array.nbytes < _MAPPED_BYTES else array
        return self._opened[name]


def _curves(counts: Counts | None) -> dict[str, Any]:
    if counts is None:
        return {"a_t": None, "IR_h": None}
    (correct, scored), test = counts.online, counts.test
    some = scored > 0
    return {
        "a_t": (counts.t[some], correct[some] / scored[some]),
        "IR_h": None if test is None else (test[1], test[0] / test[1]),
    }


def _result(
    fields: dict[str, Any], counts: Counts | None, summary: dict[str, Any], arrays: _SavedArrays
) -> Result:
    rules, test_rows = summary["protocol"], summary["data"]["rows"].get("test", 0)
    sample = arrays.get(summary.get("sample"))
    online = arrays.get(fields["online"], rules["rows"] if sample is None else len(sample))
    values = {name: fields[name] for name in FIELDS}
    values |= {name: fields.get(name) for name in FIELDS_IF_SET}
    values["a_T"] = math.nan if fields["error"] else fields["a_T"]
    return Result(
        **values,
        **_curves(counts),
        named=fields.get("named", False),
        online=np.empty(0, np.int32) if online is None else online,
        test=arrays.get(fields["test"], test_rows),
        order=arrays.get(fields.get("order"), rules["rows"]),
        _counts=counts,
    )


def load_run(folder: Location) -> Run:
    """The run that `replay(..., out=folder)` or `replay-stream --out` saved, in any release.

    Long arrays of predictions stay on disk until they are used. Those of baselines and of failed
    heads were not saved, so their `online` is empty.
    """
    files = read_run_files(folder_of(folder))
    if files.edited:
        warn_of_edits(files.folder)
    summary, arrays = files.summary, _SavedArrays(files.folder)
    with reading(files.folder, AGAIN):
        entries = zip(summary["results"] + summary["baselines"], files.counts, strict=True)
        every = [_result(fields, counts, summary, arrays) for fields, counts in entries]
        asked = len(summary["results"])
        return Run(
            results=every[:asked],
            baselines=every[asked:],
            sample=arrays.get(summary.get("sample")),
            over_seeds=summary["over_seeds"],
            differences=summary["differences"],
            audit=summary["audit"],
            warnings=summary["warnings"],
            classes=summary["classes"],
            protocol=summary["protocol"],
            search=summary["search"],
            data={"class_ordered": False} | summary["data"],
            IR_spans=summary["IR_spans"],
            command=summary["command"],
            versions=summary["versions"],
            _folder=files.folder,
        )
