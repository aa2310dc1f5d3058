"""A run on disk: summary.json, the curves as CSV, and the predictions for each row."""

import csv
import io
import json
import re
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import fields
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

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
from stream.errors import InputError
from stream.runtime.atomic import claimed, discard_partials, replacing, sync
from stream.runtime.formats import DAMAGE, as_text_cell, json_digest, write_arrays, write_npy
from stream.runtime.progress import log

FORMAT = 1
FIELDS = [own.name for own in fields(Result) if own.name not in ARRAYS and own.name[0] != "_"]
AS_THEY_ARE = (  # The fields of a run that its summary holds unchanged.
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
PREDICTIONS = re.compile(rf"predictions/[0-9]{{3,}}-({'|'.join(ARRAYS)}|sample)\.npy")
_FILES = re.compile(rf"counts\.npz|a_t\.csv|ir_h\.csv|{PREDICTIONS.pattern}")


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
    entry = {name: getattr(result, name) for name in FIELDS}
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


def summary_and_arrays(run: RunRecord) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
    """What `summary.json` holds, and the arrays that it names, by path."""
    entries, arrays = _entries(run.results)
    summary = {
        "format": FORMAT,
        "version": run.versions["replay-stream"],
        **{name: getattr(run, name) for name in AS_THEY_ARE},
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
    (summary, arrays), sample = summary_and_arrays(run), run.protocol.get("sample")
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
