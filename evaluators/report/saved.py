"""Run folders, read back."""

import json
import zipfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from evaluators.counts import Counts
from evaluators.run_folder import COUNTS, FORMAT, SUMMARY
from stream.errors import InputError

_OF_A_RESULT = "head kind options delay batch cost seed correct scored seconds tuned error"
# The fields that a report reads, under the path of what holds them. * is each item or value.
_NEEDED = {
    "": "data protocol search audit IR_spans classes command versions results baselines",
    "data": "store synthetic rows fingerprints",
    "protocol": "name metric scale restore_norms warm_start unscored score batch rows partial "
    "departures",
    "search": "mode cached seconds",
    "search.audit": "wanted rows recall interval over_time test heads",
    "audit": "chance margin mean_burst test_mean_burst delay period longest_tried windows delays "
    "blind scored duplicates",
    "audit.duplicates": "rows of",
    "IR_spans.*": "test_rows",
    "results.*": _OF_A_RESULT,
    "baselines.*": _OF_A_RESULT,
}
_DAMAGE = (
    *(ValueError, KeyError, TypeError, AttributeError, EOFError, NotImplementedError),
    *(zipfile.BadZipFile, FileNotFoundError),
)


@dataclass(frozen=True, eq=False)
class SavedResult:
    fields: dict[str, Any]  # As in `summary.json`.
    counts: Counts
    baseline: bool  # Added by the audit.


@dataclass(frozen=True, eq=False)
class SavedRun:
    name: str
    folder: Path
    summary: dict[str, Any]
    results: list[SavedResult]  # Without those that failed.


def _check_fields(summary: dict[str, Any]) -> None:
    for path, fields in _NEEDED.items():
        holders: list[Any] = [summary]
        for step in filter(None, path.split(".")):
            if step == "*":
                holders = [v for h in holders for v in (h.values() if isinstance(h, dict) else h)]
            else:
                holders = [holder[step] for holder in holders if holder.get(step) is not None]
        for holder, field in product(holders, fields.split()):
            if field not in holder:
                raise KeyError(field)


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
            _check_fields(summary)
            return SavedRun(name, folder.resolve(), summary, _results(folder, summary))
    except _DAMAGE as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{folder} is damaged ({cause}). Copy it or run it again.") from None
    raise InputError(f"{folder} has format {found!r}, not {FORMAT}. Update replay-stream.")


def read_runs(given: Sequence[Path]) -> list[SavedRun]:
    """Each once, under its folder's name, or its path where two names are the same."""
    folders = (path.parent if path.name == SUMMARY else path for path in given)
    paths = {folder.resolve(): folder for folder in folders}
    names = Counter(path.name for path in paths)
    return [_read(p, full.name if names[full.name] == 1 else str(p)) for full, p in paths.items()]
