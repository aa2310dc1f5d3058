"""A run's folder, read back. `run_folder.py` writes it."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluators.audit.verdict import duplicate_warning
from evaluators.counts import Counts
from evaluators.options import Location
from evaluators.out_folder import ARRAYS, COUNTS, SUMMARY
from evaluators.results import Result
from evaluators.run import Run
from evaluators.run_folder import AS_THEY_ARE, FIELDS, FORMAT, PREDICTIONS, summary_and_arrays
from stream.errors import InputError
from stream.runtime.formats import Arrays, json_digest, read_arrays, read_json, reading
from stream.runtime.progress import log

_AGAIN = "Copy it or run it again."
_MAPPED_BYTES = 2**22  # Smaller files are read whole, since each map keeps a file open.
_FIRST_HEADS = "knn acm blind ncm slda ridge ranpac randumb fecam sgd er".split()  # noqa: SIM905


def _add_later_fields(summary: dict[str, Any]) -> None:
    """What earlier releases did not save, as far as it can be told from the rest."""
    audit, data = summary["audit"] or {}, summary["data"]
    if "warnings" not in summary:  # That release timed the search only for the run as a whole.
        summary["warnings"] = []
        for fields in summary["results"]:
            if fields["kind"] == "neighbours" and not summary["search"]["cached"]:
                fields["search_seconds"] = summary["search"]["seconds"]
    if "without_duplicates" not in audit and (audit.get("duplicates") or {}).get("rows"):
        summary["warnings"].append(duplicate_warning(audit))
    bursts = {"train": audit.get("mean_burst", 1), "test": audit.get("test_mean_burst", 1)}
    summary["data"] = {
        "class_ordered": False,
        "test_class_ordered": False,
        "mean_burst": bursts,
    } | data
    for fields in summary["results"] + summary["baselines"]:
        name = fields["head"].partition(":")[0]
        known = (
            "imported" if fields["kind"] == "imported" else name if name in _FIRST_HEADS else None
        )
        fields.setdefault("source", known)


def _check_paths(summary: dict[str, Any]) -> None:
    paths = [fields.get(name) for fields in summary["results"] for name in ARRAYS]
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


def _folder_of(given: Location) -> Path:
    """A run is named by its folder, or by the summary in that."""
    path = Path(given)
    return path.parent if path.name == SUMMARY else path


class _SavedArrays:
    """The files in `predictions/`. One that several results name is opened once."""

    def __init__(self, folder: Path | None) -> None:
        """Without a folder, there are none."""
        self._folder = folder
        self._opened: dict[str, NDArray[Any]] = {}

    def get(self, name: str | None, *shape: int) -> Any:
        if name is None or self._folder is None:
            return None
        if name not in self._opened:
            array = np.lib.format.open_memmap(self._folder / name, "r")
            kind, what = ("f", "scores") if len(shape) > 1 else ("i", "an integer")
            if array.shape != (shape or (array.size,)) or array.dtype.kind != kind:
                raise ValueError(f"{name} does not hold {what} for each row")
            self._opened[name] = np.array(array) if array.nbytes < _MAPPED_BYTES else array
        return self._opened[name]


def _result(
    fields: dict[str, Any], counts: Counts | None, summary: dict[str, Any], arrays: _SavedArrays
) -> Result:
    rows, sample = summary["protocol"]["rows"], arrays.get(summary.get("sample"))
    lengths = {"online": rows if sample is None else len(sample), "order": rows}
    lengths["test"] = lengths["test_tasks"] = summary["data"]["rows"].get("test", 0)
    values = {name: fields[name] for name in FIELDS if name in fields}
    values |= {name: arrays.get(fields.get(name), length) for name, length in lengths.items()}
    shape = lengths["test"], len(summary["classes"])
    values["test_scores"] = arrays.get(fields.get("test_scores"), *shape)
    values |= {"a_T": fields["a_T"] if fields["scored"] else math.nan, "_counts": counts}
    if values["online"] is None:
        del values["online"]
    return Result(**values)


def _read(folder: Path, *, predictions: bool) -> Run:
    if folder.suffix == ".npy" and folder.is_file():
        raise InputError(
            f"{folder} is not a run. Score predictions first: "
            f"replay-stream STORE --predictions {folder} --out RUN"
        )
    if not (folder / SUMMARY).is_file():
        problem = f"has no {SUMMARY}" if folder.exists() else "does not exist"
        raise InputError(f"{folder} {problem}. Make a run with: replay-stream STORE --out RUN")
    with reading(folder, _AGAIN):
        summary, saved = read_json(folder / SUMMARY, FORMAT), read_arrays(folder / COUNTS, FORMAT)
        if edited := saved["summary"].item() != json_digest(summary):
            log.warning("%s has changed since it was saved.", folder / SUMMARY)
        _add_later_fields(summary)
        _check_paths(summary)
        arrays, asked = _SavedArrays(folder if predictions else None), len(summary["results"])
        entries = zip(
            summary["results"] + summary["baselines"], _counts(summary, saved), strict=True
        )
        every = [_result(fields, counts, summary, arrays) for fields, counts in entries]
        return Run(
            results=every[:asked],
            baselines=every[asked:],
            sample=arrays.get(summary.get("sample")),
            _folder=folder.resolve(),
            _edited=edited,
            **{name: summary[name] for name in AS_THEY_ARE},
        )


def load_run(folder: Location) -> Run:
    """The run that `replay(..., out=folder)` or `replay-stream --out` saved, in any release.

    Long arrays of predictions stay on disk until they are used. Those of baselines and of failed
    heads were not saved, so their `online` is empty.
    """
    return _read(_folder_of(folder), predictions=True)


def named_runs(given: Sequence[Run | Location]) -> dict[str, Run]:
    """For a report, which needs no predictions. Each run comes once.

    It is named after its folder, or by its path where two names are the same. One with no folder
    is named by its place among those given.
    """
    once: dict[Run | Path, Path | None] = {}
    for run in given:
        if isinstance(run, Run):
            once[run._folder or run] = run._folder
        else:
            once[_folder_of(run).resolve()] = _folder_of(run)
    loaded = {run._folder or run: run for run in given if isinstance(run, Run)}
    short = [path.resolve().name if path else f"run {n}" for n, path in enumerate(once.values(), 1)]
    taken = Counter(short)
    return {
        str(path) if path and taken[name] > 1 else name: (
            loaded.get(source) or _read(path or Path(), predictions=False)
        )
        for (source, path), name in zip(once.items(), short, strict=True)
    }


def is_saved_in(run: Run, folder: Path) -> bool:
    if run._folder:
        return run._folder == folder.resolve()
    with reading(folder, _AGAIN):
        saved = read_json(folder / SUMMARY, FORMAT)
    return json_digest(summary_and_arrays(run)[0]) == json_digest(saved)


@contextmanager
def blaming_edits(runs: Iterable[Run]) -> Iterator[None]:
    """A summary may be edited, say to rename a head. If it then cannot be used, it is named."""
    with ExitStack() as stack:
        for run in runs:
            if run._edited and run._folder:
                stack.enter_context(reading(run._folder, _AGAIN))
        yield
