"""Runs as a report reads them: from their folders, or from memory."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from evaluators.captions import top_heading
from evaluators.counts import Counts
from evaluators.intervals import accuracy
from evaluators.options import Location
from evaluators.results import Run
from evaluators.run_folder import summary_and_arrays
from evaluators.run_reader import AGAIN, folder_of, read_run_files, warn_of_edits
from stream.runtime.formats import json_digest, reading

SEARCHING = "neighbours", "hybrid"  # The kinds of head that read a graph.


@dataclass(frozen=True, eq=False)
class SavedResult:
    fields: dict[str, Any]  # As in `summary.json`.
    counts: Counts
    baseline: bool  # Added by the audit.
    repeat: tuple[int, Hashable]  # Its seed, and what tells its order from others of that kind.
    seconds: float | None  # With its search, where that time is known.
    top: dict[str, float]  # By the headings of their columns.

    @cached_property
    def accuracies(self) -> dict[str, float]:
        return {score: accuracy(blocks) for score, blocks in self.counts.scores.items()}


@dataclass(frozen=True, eq=False)
class SavedRun:
    name: str
    folder: Path | None  # None for a run that `replay` has just returned.
    summary: dict[str, Any]
    results: list[SavedResult]  # Without those that failed.
    edited: bool  # The summary is not as it was saved.

    def is_saved_in(self, folder: Path) -> bool:
        if self.folder:
            return self.folder == folder.resolve()
        return json_digest(self.summary) == json_digest(read_run_files(folder).summary)


def _seconds(fields: dict[str, Any]) -> float | None:
    if fields["kind"] not in SEARCHING:
        return None if fields["kind"] == "imported" else float(fields["seconds"])
    search = fields.get("search_seconds")
    return None if search is None else float(fields["seconds"] + search)


def _top(fields: dict[str, Any]) -> dict[str, float]:
    top = fields.get("top") or {}
    scores = [score for score in ("a_T", "IR_all") if top.get(score) is not None]
    return {top_heading(top["k"], score): float(top[score]) for score in scores}


def _results(summary: dict[str, Any], every: list[Counts | None]) -> list[SavedResult]:
    entries = zip(summary["results"] + summary["baselines"], every, strict=True)
    return [
        SavedResult(
            fields=fields,
            counts=counts,
            baseline=at >= len(summary["results"]),
            repeat=(fields["seed"], fields.get("order_seed", summary["data"].get("order_file"))),
            seconds=_seconds(fields),
            top=_top(fields),
        )
        for at, (fields, counts) in enumerate(entries)
        if counts
    ]


def _from_folder(folder: Path, name: str) -> SavedRun:
    files = read_run_files(folder)
    with reading(folder, AGAIN):
        results = _results(files.summary, files.counts)
    return SavedRun(name, files.folder, files.summary, results, files.edited)


def _from_memory(run: Run, name: str) -> SavedRun:
    summary, _ = summary_and_arrays(run)
    counts = [result._counts for result in run.results + run.baselines]
    return SavedRun(name, run._folder, summary, _results(summary, counts), edited=False)


def read_runs(given: Sequence[Run | Location]) -> list[SavedRun]:
    """Each once, under its folder's name, or its path where two names are the same.

    A run with no folder is named by its place among those given.
    """
    once: dict[Run | Path, Path | None] = {}
    for run in given:
        if isinstance(run, Run):
            once[run] = run._folder
        else:
            once[folder_of(run).resolve()] = folder_of(run)
    short = [path.resolve().name if path else f"run {n}" for n, path in enumerate(once.values(), 1)]
    taken, runs = Counter(short), []
    for (source, path), name in zip(once.items(), short, strict=True):
        name = str(path) if path and taken[name] > 1 else name
        if isinstance(source, Run):
            runs.append(_from_memory(source, name))
        else:
            runs.append(_from_folder(path or source, name))
    return runs


@contextmanager
def blaming_edits(runs: Sequence[SavedRun]) -> Iterator[None]:
    """A summary may be edited, say to rename a head. If it then cannot be used, it is named."""
    with ExitStack() as stack:
        for folder in (run.folder for run in runs if run.edited and run.folder):
            warn_of_edits(folder)
            stack.enter_context(reading(folder, AGAIN))
        yield
