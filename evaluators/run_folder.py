"""A run on disk: summary.json, the curves as CSV, and the predictions for each row."""

import csv
import io
import json
import math
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import fields as fields_of
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluators.audit.verdict import duplicate_warning
from evaluators.counts import Counts
from evaluators.options import Location
from evaluators.out_folder import (
    ARRAYS,
    COUNTS,
    SUMMARY,
    check_folder,
    check_ours,
    check_page,
    our_files,
    replacing_ours,
)
from evaluators.protocol import compared_rules
from evaluators.results import Curve, Result, RunRecord, as_json
from evaluators.run import Run
from stream.errors import InputError
from stream.runtime.atomic import claimed, discard_partials, replacing, sync
from stream.runtime.formats import (
    DAMAGE,
    Arrays,
    as_text_cell,
    json_digest,
    read_arrays,
    read_json,
    reading,
    write_arrays,
    write_npy,
)
from stream.runtime.progress import log

FORMAT = 1
_FIELDS = [own.name for own in fields_of(Result) if own.name not in ARRAYS and own.name[0] != "_"]
_AS_THEY_ARE = (  # The fields of a run that its summary holds unchanged.
    *("versions", "command", "data", "protocol", "search", "IR_spans", "over_seeds"),
    *("differences", "audit", "warnings", "classes"),
)
_IF_SET = (
    *("search_seconds", "capacity", "keep", "order_seed", "retention", "top", "imports"),
    *("calibration_error", "task_ends"),
)
_TRIAL = (
    "head",
    "source",
    "options",
    "delay",
    "batch",
    "cost",
    "seed",
    "order_seed",
    "capacity",
    "keep",
)
_SAMPLE = "predictions/000-sample.npy"
_PREDICTIONS = re.compile(rf"predictions/[0-9]{{3,}}-({'|'.join(ARRAYS)}|sample)\.npy")
_FILES = re.compile(rf"counts\.npz|a_t\.csv|ir_h\.csv|{_PREDICTIONS.pattern}")
_AGAIN = "Copy it or run it again."
_MAPPED_BYTES = 2**22  # Smaller files are read whole, since each map keeps a file open.
_FIRST_HEADS = "knn acm blind ncm slda ridge ranpac randumb fecam sgd er".split()  # noqa: SIM905


def check_run_folder(folder: Path) -> None:
    """Find out before the work whether its results can be saved."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, but a run is a folder. Choose another --out.")
    check_ours(folder / SUMMARY, FORMAT, "results", "a run")
    check_folder(folder, _FILES)
    check_page(folder, identities=False)
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(f"{folder} cannot be written ({error.strerror}). Change --out.") from None


def _entry(result: Result) -> dict[str, Any]:
    """Its fields in the summary, with no paths yet."""
    entry = {name: getattr(result, name) for name in _FIELDS}
    entry = {
        name: value for name, value in entry.items() if value is not None or name not in _IF_SET
    }
    entry |= {"options": as_json(result.options), "tuned": as_json(result.tuned)}
    return entry | {"a_T": result.a_T if result.scored else None, "online": None, "test": None}


def _entries(results: list[Result]) -> tuple[list[dict[str, Any]], dict[str, NDArray[Any]]]:
    """The results' entries, and the arrays that they name, by path. An order's are saved once."""
    entries = []
    arrays: dict[str, NDArray[Any]] = {}
    orders: dict[int | None, int] = {}
    for index, result in enumerate(results):
        entries.append(entry := _entry(result))
        for name in ARRAYS:
            shared = name in ("order", "test_tasks")
            if (array := getattr(result, name)) is not None and len(array):
                number = orders.setdefault(result.order_seed, len(orders)) if shared else index
                entry[name] = f"predictions/{number:03d}-{name}.npy"
                arrays[entry[name]] = array
    return entries, arrays


def _csv_line(cells: Iterable[object]) -> str:
    csv.writer(line := io.StringIO()).writerow(cells)
    return line.getvalue()


def _write_curves(
    path: Path, names: tuple[str, str], curves: list[tuple[Result, Curve]], sample: int | None
) -> None:
    """A run with capacities, seeded orders or a sample has a column for them."""
    keys = ["delay", "batch", "seed"]
    for key in ("capacity", "order_seed"):
        if any(getattr(result, key) is not None for result, _ in curves):
            keys.append(key)
    shared = {"sample": sample} if sample else {}
    with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        file.write(_csv_line(["head", *keys, *shared, *names]))
        for result, (x, y) in curves:
            which = as_text_cell(result.head), *(getattr(result, key) for key in keys)
            start = _csv_line([*which, *shared.values()]).rstrip()  # Quoted once, for speed.
            points = zip(x.tolist(), y.tolist(), strict=True)
            file.write("".join([f"{start},{place},{score}\r\n" for place, score in points]))


def _write_counts(path: Path, results: list[Result], summary: object) -> None:
    arrays: dict[str, Any] = {
        f"{index}/{name}": array
        for index, result in enumerate(results)
        for name, array in (result._counts.arrays() if result._counts else {}).items()
    }
    write_arrays(path, FORMAT, arrays | {"summary": np.array(json_digest(summary))})


def _summary_and_arrays(run: RunRecord) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
    """What `summary.json` holds, and the arrays that it names, by path."""
    entries, arrays = _entries(run.results)
    summary = {
        "format": FORMAT,
        "version": run.versions["replay-stream"],
        **{name: getattr(run, name) for name in _AS_THEY_ARE},
        "results": entries,
        "baselines": [_entry(result) for result in run.baselines],
    }
    if run.sample is not None:
        summary["sample"], arrays[_SAMPLE] = _SAMPLE, run.sample
    return summary, arrays


def _findings(summary: dict[str, Any]) -> set[str]:
    """Each score of a summary, with all that says what it is a score of."""
    data, found = summary["data"], set()
    rules = data["fingerprints"], data.get("order_file"), compared_rules(summary["protocol"])
    for own in summary["results"]:
        which = [own.get(name) for name in _TRIAL]
        scores = {name: own.get(name) for name in ("a_T", "top", "calibration_error")} | own["IR"]
        scores |= own.get("retention") or {}
        found |= {
            json_digest([rules, which, *pair]) for pair in scores.items() if pair[1] is not None
        }
    return found


def _keep_aside(folder: Path, summary: dict[str, Any]) -> None:
    """Copy the run in `folder` to a folder within it, if it has a result that the new one lacks."""
    if not (folder / SUMMARY).exists():
        return
    old = (folder / SUMMARY).read_bytes()
    with suppress(*DAMAGE):
        if _findings(json.loads(old)) <= _findings(summary):
            return
    places = (folder / f"earlier-{number}" for number in count(1))
    # One that holds this very run is from a command that was stopped here.
    place = next(p for p in places if not p.exists() or _holds(p / SUMMARY, old))
    if not place.exists():
        discard_partials(place)
        with replacing(place) as copy:
            for name in our_files(folder):
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(folder / name, copy / name)
                sync(copy / name)
    log.warning("%s had results that this run lacks, so that run is kept in %s.", folder, place)


def _holds(path: Path, content: bytes) -> bool:
    return path.is_file() and path.read_bytes() == content


def save_run(run: RunRecord, folder: Path) -> None:
    """An earlier run in `folder` is replaced only once all new files are complete."""
    (summary, arrays), sample = _summary_and_arrays(run), run.protocol.get("sample")
    online = [(result, result.a_t) for result in run.results if result.a_t]
    retention = [(result, result.IR_h) for result in run.results if result.IR_h]
    names = [COUNTS, "a_t.csv", "ir_h.csv", *arrays, SUMMARY]
    with claimed(folder, wait=True):
        check_run_folder(folder)  # The run may have taken days.
        with replacing_ours(folder, names, our_files(folder)) as staged:
            _write_counts(staged(COUNTS), run.results + run.baselines, summary)
            _write_curves(staged("a_t.csv"), ("t", "a_t"), online, sample)
            if retention:
                _write_curves(staged("ir_h.csv"), ("h_test_rows", "IR_h"), retention, sample)
            for path, array in arrays.items():
                write_npy(staged(path), array)
            staged(SUMMARY).write_text(json.dumps(summary, indent=1) + "\n")
            _keep_aside(folder, summary)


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
        if path is not None and not _PREDICTIONS.fullmatch(path):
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
    values = {name: fields[name] for name in _FIELDS if name in fields}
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
            **{name: summary[name] for name in _AS_THEY_ARE},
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
    return json_digest(_summary_and_arrays(run)[0]) == json_digest(saved)


@contextmanager
def blaming_edits(runs: Iterable[Run]) -> Iterator[None]:
    """A summary may be edited, say to rename a head. If it then cannot be used, it is named."""
    with ExitStack() as stack:
        for run in runs:
            if run._edited and run._folder:
                stack.enter_context(reading(run._folder, _AGAIN))
        yield
