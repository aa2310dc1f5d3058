"""Run folders, read back."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evaluators.counts import Counts
from evaluators.intervals import accuracy
from evaluators.out_folder import COUNTS, SUMMARY
from evaluators.run_folder import FORMAT, PREDICTIONS
from stream.errors import InputError
from stream.runtime.formats import Arrays, json_digest, read_arrays, read_json, reading
from stream.runtime.progress import log

_AGAIN = "Copy it or run it again."


@dataclass(frozen=True, eq=False)
class SavedResult:
    fields: dict[str, Any]  # As in `summary.json`.
    counts: Counts
    baseline: bool  # Added by the audit.
    repeat: tuple[int, Hashable]  # Its seed, and what tells its order from others of that kind.
    seconds: float | None  # With its search, where that time is known.

    def accuracy(self, score: str) -> float:
        return accuracy(self.counts.scores[score])


@dataclass(frozen=True, eq=False)
class SavedRun:
    name: str
    folder: Path
    summary: dict[str, Any]
    results: list[SavedResult]  # Without those that failed.
    edited: bool  # The summary is not as it was saved.


def _seconds(fields: dict[str, Any], summary: dict[str, Any]) -> float | None:
    if fields["kind"] != "neighbours":
        return None if fields["kind"] == "imported" else float(fields["seconds"])
    search = fields.get("search_seconds")
    if "warnings" not in summary and not summary["search"]["cached"]:  # From version 0.1.0.
        search = summary["search"]["seconds"]
    return None if search is None else float(fields["seconds"] + search)


def _results(summary: dict[str, Any], saved: Arrays) -> list[SavedResult]:
    arrays: dict[int, dict[str, Any]] = {}
    for key in filter(lambda key: "/" in key, saved):
        index, _, name = key.partition("/")
        arrays.setdefault(int(index), {})[name] = saved[key]
    for path in (fields[split] for fields in summary["results"] for split in ("online", "test")):
        if path is not None and not PREDICTIONS.fullmatch(path):
            raise ValueError(f"{path!r} is not one of its prediction files")
    results = [
        SavedResult(
            fields=fields,
            counts=Counts.of_arrays(arrays[at]),
            baseline=at >= len(summary["results"]),
            repeat=(fields["seed"], fields.get("order_seed", summary["data"].get("order_file"))),
            seconds=_seconds(fields, summary),
        )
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
    with reading(folder, _AGAIN):
        summary, saved = read_json(folder / SUMMARY, FORMAT), read_arrays(folder / COUNTS, FORMAT)
        edited = saved["summary"].item() != json_digest(summary)
        return SavedRun(name, folder.resolve(), summary, _results(summary, saved), edited)


def read_runs(given: Sequence[Path]) -> list[SavedRun]:
    """Each once, under its folder's name, or its path where two names are the same."""
    folders = (path.parent if path.name == SUMMARY else path for path in given)
    paths = {folder.resolve(): folder for folder in folders}
    names = Counter(path.name for path in paths)
    return [_read(p, full.name if names[full.name] == 1 else str(p)) for full, p in paths.items()]


@contextmanager
def blaming_edits(runs: Sequence[SavedRun]) -> Iterator[None]:
    """A summary may be edited, say to rename a head. If it then cannot be used, it is named."""
    with ExitStack() as stack:
        for run in filter(lambda run: run.edited, runs):
            log.warning("%s has changed since it was saved.", run.folder / SUMMARY)
            stack.enter_context(reading(run.folder, _AGAIN))
        yield
