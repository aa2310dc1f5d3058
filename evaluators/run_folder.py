"""A run on disk: summary.json, the curves as CSV, and per-row predictions, and the report."""

import csv
import json
import math
import re
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from evaluators.report.folder import check_page, report_paths
from evaluators.results import Curve, Result, Run
from stream.atomic import replacing
from stream.cells import as_text_cell
from stream.errors import InputError

FORMAT = 1
SUMMARY, COUNTS = "summary.json", "counts.npz"
_FIELDS = (
    *("head", "options", "delay", "batch", "cost", "seed", "a_T", "correct", "scored", "IR"),
    *("updates", "seconds", "reused", "tuned", "error", "kind", "intervals", "balanced"),
)
_PREDICTIONS = re.compile(r"[0-9]{3,}-(online|test)\.npy")


def prepare_folder(folder: Path) -> None:
    """Find out before the work whether its results can be saved."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, but a run is a folder. Choose another --out.")
    if (folder / SUMMARY).exists():
        try:
            ours = json.loads((folder / SUMMARY).read_bytes()).keys() >= {"format", "results"}
        except (ValueError, AttributeError):
            ours = False
        if not ours:
            raise InputError(f"{folder / SUMMARY} is not from a run. Move it, or change --out.")
    check_page(folder)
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


def _write_counts(path: Path, results: list[Result]) -> None:
    arrays: dict[str, Any] = {
        f"{index}/{name}": array
        for index, result in enumerate(results)
        for name, array in (result._counts.arrays() if result._counts else {}).items()
    }
    with path.open("wb") as file:
        np.savez(file, format=FORMAT, **arrays)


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
    (folder / "predictions").mkdir(parents=True, exist_ok=True)
    stale = {p for p in (folder / "predictions").iterdir() if _PREDICTIONS.fullmatch(p.name)}
    stale |= {folder / SUMMARY, folder / "ir_h.csv", *report_paths(folder)}
    with ExitStack() as stack:  # Unwinds in reverse, so the summary appears last.

        def staged(name: str) -> Path:
            return stack.enter_context(replacing(folder / name))

        staged(SUMMARY).write_text(json.dumps(summary, indent=1) + "\n")
        _write_counts(staged(COUNTS), run.results + run.baselines)
        _write_curves(staged("a_t.csv"), ("t", "a_t"), [(r, r.a_t) for r in run.results if r.a_t])
        if retention := [(r, r.IR_h) for r in run.results if r.IR_h]:
            _write_curves(staged("ir_h.csv"), ("h_test_rows", "IR_h"), retention)
        for entry, result in zip(entries, run.results, strict=True):
            for split, predictions in (("online", result.online), ("test", result.test)):
                if entry[split] and predictions is not None:
                    with staged(entry[split]).open("wb") as file:
                        np.save(file, predictions)
        for path in sorted(stale, key=lambda path: path.name != SUMMARY):
            path.unlink(missing_ok=True)
    if report:  # Last, so that nothing is lost if it fails.
        from evaluators.report.building import build_report

        build_report([folder], folder)
