"""A run on disk: summary.json, the curves as CSV, and per-row predictions."""

import csv
import json
import re
import tempfile
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from evaluators.results import Curve, Result, Run
from stream.atomic import replacing
from stream.errors import InputError

FORMAT = 1
SUMMARY = "summary.json"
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
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(f"{folder} cannot be written ({error.strerror}). Change --out.") from None


def _entry(index: int, result: Result) -> dict[str, Any]:
    files = {split: f"predictions/{index:03d}-{split}.npy" for split in ("online", "test")}
    return {
        "head": result.head,
        "options": result.options,
        "delay": result.delay,
        "batch": result.batch,
        "seed": 0,
        "a_T": result.a_T,
        "correct": result.correct,
        "scored": result.scored,
        "IR": result.IR,
        "seconds": result.seconds,
        "online": files["online"],
        "test": None if result.test is None else files["test"],
    }


def _write_curves(path: Path, names: tuple[str, str], curves: list[tuple[Result, Curve]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["head", "delay", *names])
        for result, (x, y) in curves:
            points = zip(x.tolist(), y.tolist(), strict=True)
            writer.writerows((result.head, result.delay, *point) for point in points)


def save_run(run: Run, folder: Path) -> None:
    """An earlier run in `folder` is replaced only once all new files are complete."""
    entries = [_entry(index, result) for index, result in enumerate(run.results)]
    summary = {
        "format": FORMAT,
        "version": version("replay-stream"),
        "data": run.data,
        "protocol": run.protocol,
        "search": run.search,
        "IR_spans": run.IR_spans,
        "results": entries,
        "classes": run.classes,
    }
    (folder / "predictions").mkdir(parents=True, exist_ok=True)
    stale = {p for p in (folder / "predictions").iterdir() if _PREDICTIONS.fullmatch(p.name)}
    stale |= {folder / SUMMARY, folder / "ir_h.csv"}
    with ExitStack() as stack:  # Unwinds in reverse, so the summary appears last.

        def staged(name: str) -> Path:
            return stack.enter_context(replacing(folder / name))

        staged(SUMMARY).write_text(json.dumps(summary, indent=1) + "\n")
        _write_curves(staged("a_t.csv"), ("t", "a_t"), [(r, r.a_t) for r in run.results])
        if retention := [(r, r.IR_h) for r in run.results if r.IR_h]:
            _write_curves(staged("ir_h.csv"), ("h_test_rows", "IR_h"), retention)
        for entry, result in zip(entries, run.results, strict=True):
            for split, predictions in (("online", result.online), ("test", result.test)):
                if predictions is not None:
                    with staged(entry[split]).open("wb") as file:
                        np.save(file, predictions)
        for path in sorted(stale, reverse=True):  # The summary first.
            path.unlink(missing_ok=True)
