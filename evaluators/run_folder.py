"""A run on disk: summary.json, the curves as CSV, and the predictions for each row."""

import csv
import io
import json
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluators.out_folder import (
    COUNTS,
    SUMMARY,
    check_folder,
    check_ours,
    check_page,
    our_files,
    replacing_ours,
)
from evaluators.results import Curve, Result, Run, as_json
from stream.errors import InputError
from stream.runtime.atomic import claimed
from stream.runtime.formats import as_text_cell, json_digest, write_arrays, write_npy

FORMAT = 1
FIELDS = (
    *("head", "options", "delay", "batch", "cost", "seed", "a_T", "correct", "scored", "IR"),
    *("updates", "seconds", "reused", "tuned", "error", "kind", "intervals", "balanced"),
)
FIELDS_IF_SET = ("search_seconds", "capacity", "keep", "order_seed", "retention", "top")
_SAMPLE = "predictions/000-sample.npy"
PREDICTIONS = re.compile(r"predictions/[0-9]{3,}-(online|test|order|sample)\.npy")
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
    entry |= {"options": as_json(result.options), "tuned": as_json(result.tuned)}
    entry |= {n: getattr(result, n) for n in FIELDS_IF_SET if getattr(result, n) is not None}
    if result.named:
        entry["named"] = True
    return entry | {"a_T": None if result.error else result.a_T, "online": None, "test": None}


def _entries(results: list[Result]) -> tuple[list[dict[str, Any]], dict[str, NDArray[Any]]]:
    """The results' entries, and the arrays that they name, by path. An order is saved once."""
    entries = []
    arrays: dict[str, NDArray[Any]] = {}
    order_paths: dict[int | None, str] = {}
    for index, result in enumerate(results):
        entries.append(entry := _entry(result))
        for split, predictions in (("online", result.online), ("test", result.test)):
            if predictions is not None and not result.error:
                entry[split] = f"predictions/{index:03d}-{split}.npy"
                arrays[entry[split]] = predictions
        if result.order is not None:
            path = f"predictions/{len(order_paths):03d}-order.npy"
            entry["order"] = order_paths.setdefault(result.order_seed, path)
            arrays[entry["order"]] = result.order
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


def summary_and_arrays(run: Run) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
    """What `summary.json` holds, and the arrays that it names, by path."""
    entries, arrays = _entries(run.results)
    summary = {
        "format": FORMAT,
        "version": run.versions["replay-stream"],
        "versions": run.versions,
        "command": run.command,
        "data": run.data,
        "protocol": run.protocol,
        "search": run.search,
        "IR_spans": run.IR_spans,
        "results": entries,
        "over_seeds": run.over_seeds,
        "differences": run.differences,
        "audit": run.audit,
        "baselines": [_entry(result) for result in run.baselines],
        "warnings": run.warnings,
        "classes": run.classes,
    }
    if run.sample is not None:
        summary["sample"], arrays[_SAMPLE] = _SAMPLE, run.sample
    return summary, arrays


def save_run(run: Run, folder: Path) -> None:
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
