"""Run folders, read back."""

import json
import zipfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from evaluators.counts import Counts
from evaluators.run_folder import COUNTS, FORMAT, SUMMARY
from stream.errors import InputError

_NEEDED = ("data", "protocol", "search", "audit", "IR_spans", "classes", "command", "versions")
_DAMAGE = ValueError, KeyError, TypeError, EOFError, NotImplementedError, zipfile.BadZipFile


@dataclass(frozen=True, eq=False)
class SavedResult:
    fields: dict[str, Any]  # As in `summary.json`.
    counts: Counts
    baseline: bool  # Added by the audit.


@dataclass(frozen=True, eq=False)
class SavedRun:
    name: str
    summary: dict[str, Any]
    results: list[SavedResult]  # Without those that failed.


def _results(folder: Path, summary: dict[str, Any]) -> list[SavedResult]:
    arrays: dict[int, dict[str, Any]] = {}
    with (folder / COUNTS).open("rb") as file, np.load(file, allow_pickle=False) as saved:
        for key in filter(lambda key: "/" in key, saved):
            index, _, name = key.partition("/")
            arrays.setdefault(int(index), {})[name] = saved[key]
    results = [
        SavedResult(fields, Counts.of_arrays(arrays[at]), at >= len(summary["results"]))
        for at, fields in enumerate(summary["results"] + summary["baselines"])
        if not fields["error"]
    ]
    for one in results:
        if one.counts.online[:, -1].tolist() != [one.fields["correct"], one.fields["scored"]]:
            raise ValueError(f"{COUNTS} does not match {SUMMARY}")
    return results


def _read(folder: Path, name: str) -> SavedRun:
    if folder.suffix == ".npy" and folder.is_file():
        raise InputError(
            f"{folder} is not a run. Score predictions first: "
            f"replay-stream STORE --predictions {folder} --out RUN"
        )
    if not (folder / SUMMARY).is_file():
        problem = f"has no {SUMMARY}" if folder.exists() else "does not exist"
        raise InputError(f"{folder} {problem}. Make a run with: replay-stream STORE --out RUN")
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
        if (found := summary["format"]) == FORMAT:
            summary |= {key: summary[key] for key in _NEEDED}
            return SavedRun(name, summary, _results(folder, summary))
    except (*_DAMAGE, FileNotFoundError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{folder} is damaged ({cause}). Copy it or run it again.") from None
    raise InputError(f"{folder} has format {found}, and this reads {FORMAT}. Update replay-stream.")


def read_runs(given: Sequence[Path]) -> list[SavedRun]:
    """Each once, under its folder's name, or its path where two names are the same."""
    folders = (path.parent if path.name == SUMMARY else path for path in given)
    paths = {folder.resolve(): folder for folder in folders}
    names = Counter(path.name for path in paths)
    return [_read(p, full.name if names[full.name] == 1 else str(p)) for full, p in paths.items()]
