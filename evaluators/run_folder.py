"""A run on disk: summary.json, the curves as CSV, and per-row predictions, and the report."""

import csv
import json
import math
import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from evaluators.report.folder import (
    COUNTS,
    SUMMARY,
    check_folder,
    check_ours,
    our_files,
    replacing_ours,
)
from evaluators.results import Curve, Result, Run
from stream.errors import InputError
from stream.runtime.atomic import claimed
from stream.runtime.formats import as_text_cell, json_digest, write_arrays, write_npy

FORMAT = 1
_FIELDS = (
    *("head", "options", "delay", "batch", "cost", "seed", "a_T", "correct", "scored", "IR"),
    *("updates", "seconds", "reused", "tuned", "error", "kind", "intervals", "balanced"),
)
PREDICTIONS = re.compile(r"predictions/[0-9]{3,}-(online|test)\.npy")
_FILES = re.compile(rf"counts\.npz|a_t\.csv|ir_h\.csv|{PREDICTIONS.pattern}")


def prepare_folder(folder: Path) -> None:
    """Find out before the work whether its results can be saved."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, but a run is a folder. Choose another --out.")
    check_ours(folder / SUMMARY, FORMAT, "results", "a run")
    check_folder(folder, _FILES)
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(f"{folder} cannot be written ({error.strerror}). Change --out.") from None


def _plain(value: object) -> object:
    """An option of a user's head, as JSON can hold it."""
    if isinstance(value, dict):
        return {str(key): _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    value = value.item() if isinstance(value, np.generic) else value
    finite = isinstance(value, float) and math.isfinite(value)
    return value if finite or value is None or isinstance(value, int | str) else repr(value)


def _entry(index: int | None, result: Result) -> dict[str, Any]:
    """Predictions are saved under `index`, unless that is None."""
    fields = {name: getattr(result, name) for name in _FIELDS}
    fields |= {"options": _plain(result.options), "tuned": _plain(result.tuned)}
    for split in ("online", "test"):
        absent = index is None or result.error or getattr(result, split) is None
        fields[split] = None if absent else f"predictions/{index:03d}-{split}.npy"
    return fields | ({"a_T": None} if result.error else {})


def _write_curves(path: Path, names: tuple[str, str], curves: list[tuple[Result, Curve]]) -> None:
    with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.writer(file)
        writer.writerow(["head", "delay", "batch", "seed", *names])
        for result, (x, y) in curves:
            head = as_text_cell(result.head)
            points = zip(x.tolist(), y.tolist(), strict=True)
            writer.writerows((head, result.delay, result.batch, result.seed, *p) for p in points)


def _write_counts(path: Path, results: list[Result], summary: object) -> None:
    arrays: dict[str, Any] = {
        f"{index}/{name}": array
        for index, result in enumerate(results)
        for name, array in (result._counts.arrays() if result._counts else {}).items()
    }
    write_arrays(path, FORMAT, arrays | {"summary": np.array(json_digest(summary))})


def save_run(run: Run, folder: Path, *, report: bool) -> None:
    """An earlier run in `folder` is replaced only once all new files are complete."""
    entries = [_entry(index, result) for index, result in enumerate(run.results)]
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
        "baselines": [_entry(None, result) for result in run.baselines],
        "classes": run.classes,
    }
    with claimed(folder, wait=True):
        prepare_folder(folder)  # The run may have taken days.
        names = [
            COUNTS,
            "a_t.csv",
            "ir_h.csv",
            *(e[s] for e in entries for s in ("online", "test") if e[s]),
            SUMMARY,
        ]
        with replacing_ours(folder, names, our_files(folder)) as staged:
            _write_counts(staged(COUNTS), run.results + run.baselines, summary)
            online = [(r, r.a_t) for r in run.results if r.a_t]
            _write_curves(staged("a_t.csv"), ("t", "a_t"), online)
            if retention := [(r, r.IR_h) for r in run.results if r.IR_h]:
                _write_curves(staged("ir_h.csv"), ("h_test_rows", "IR_h"), retention)
            for entry, result in zip(entries, run.results, strict=True):
                for split in filter(entry.get, ("online", "test")):
                    write_npy(staged(entry[split]), getattr(result, split))
            staged(SUMMARY).write_text(json.dumps(summary, indent=1) + "\n")
    if report:  # Last, so that nothing is lost if it fails.
        from evaluators.report.building import build_report

        build_report([folder], folder)
