"""Which results may be ranked together, and which are seeds of one head."""

import json
import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import PurePath
from statistics import fmean, stdev
from typing import Any

import numpy as np

from evaluators.counts import Counts
from evaluators.intervals import accuracy, interval
from evaluators.report.saved import SavedResult, SavedRun
from evaluators.report.tables import Estimate

_RULES = ("rows", "metric", "scale", "restore_norms", "warm_start", "unscored", "score", "batch")


@dataclass(frozen=True, eq=False)
class Entry:
    """One head at one delay, over its seeds."""

    head: str
    run: SavedRun
    seeds: list[SavedResult]

    def __getitem__(self, field: str) -> Any:
        return self.seeds[0].fields[field]

    @cached_property
    def counts(self) -> Counts:
        """The mean of its seeds'."""
        return Counts.mean([seed.counts for seed in self.seeds])

    @cached_property
    def a_T(self) -> float:
        return accuracy(self.counts.scores["a_T"])

    def estimate(self, score: str, *, bounded: bool = True) -> Estimate | None:
        if (blocks := self.counts.scores.get(score)) is None:
            return None
        each = [accuracy(seed.counts.scores[score]) for seed in self.seeds]
        deviation = stdev(each) if len(each) > 1 else None
        return Estimate(fmean(each), interval(blocks) if bounded else None, deviation)

    @property
    def seconds(self) -> float | None:
        """With the whole of the search, for a head that needs one."""
        if self["kind"] == "imported":
            return None
        search = self.run.summary["search"]["seconds"] * (self["kind"] == "neighbours")
        return float(fmean(seed.fields["seconds"] for seed in self.seeds) + search)


@dataclass(frozen=True, eq=False)
class Board:
    """Runs on the same data under the same rules."""

    name: str
    suffix: str  # Of its files' names.
    runs: list[SavedRun]
    entries: list[Entry]

    @property
    def delays(self) -> list[int]:
        return sorted({entry["delay"] for entry in self.entries})

    @property
    def scores(self) -> list[str]:
        names = dict.fromkeys(name for entry in self.entries for name in entry.counts.scores)
        return sorted(names, key=lambda name: name == "IR_all")

    @property
    def audits(self) -> list[dict[str, Any]]:
        return [run.summary["audit"] for run in self.runs if run.summary["audit"]]

    def at(self, delay: int) -> list[Entry]:
        return [entry for entry in self.entries if entry["delay"] == delay]

    def ranked(self, delay: int) -> list[Entry]:
        return sorted(self.at(delay), key=lambda entry: -entry.a_T)


def conditions(run: SavedRun) -> dict[str, Any]:
    """All that must be equal for two runs to be ranked together."""
    rules = {name: run.summary["protocol"][name] for name in _RULES}
    return {**run.summary["data"]["fingerprints"], **rules}


def _without_seed(head: str) -> str:
    return re.sub(r"[:,]seed=[0-9]+$|(?<=[:,])seed=[0-9]+,", "", head)


def _settings(result: SavedResult) -> str:
    return json.dumps([result.fields[key] for key in ("kind", "options", "batch", "cost", "delay")])


def _same(ours: Counts, theirs: Counts) -> bool:
    a, b = ours.arrays(), theirs.arrays()
    return all(np.array_equal(a[name], b[name]) for name in a.keys() & b.keys())


def _add(entries: list[Entry], run: SavedRun, result: SavedResult) -> None:
    """As another seed of an entry, as a repeat of one, or else as an entry of its own."""
    head = _without_seed(result.fields["head"])
    for entry in entries:
        named = entry.head == head or result.baseline
        if named and _settings(entry.seeds[0]) == _settings(result):
            twins = [s for s in entry.seeds if s.fields["seed"] == result.fields["seed"]]
            if not twins:
                entry.seeds.append(result)
                return
            if _same((twin := twins[0]).counts, result.counts):  # It may add other keys of IR.
                counts = Counts.of_arrays(result.counts.arrays() | twin.counts.arrays())
                entry.seeds[entry.seeds.index(twin)] = replace(twin, counts=counts)
                return
    entries.append(Entry(head, run, [result]))


def _entries(runs: list[SavedRun]) -> list[Entry]:
    entries: list[Entry] = []
    every = [(run, result) for run in runs for result in run.results]
    for run, result in sorted(every, key=lambda pair: pair[1].baseline):
        _add(entries, run, result)
    alike = Counter((entry.head, entry["delay"]) for entry in entries)
    unclear = {head for (head, _), count in alike.items() if count > 1}
    seen = Counter[tuple[str, int]]()
    for at, entry in enumerate(entries):
        head = f"{entry.head} ({entry.run.name})" if entry.head in unclear else entry.head
        seen[head, entry["delay"]] += 1
        count = seen[head, entry["delay"]]
        entries[at] = replace(entry, head=f"{head} #{count}" if count > 1 else head)
    return entries


def boards_of(runs: list[SavedRun]) -> list[Board]:
    """Named after their stores, and after their first runs where that does not tell them apart."""
    groups: dict[str, list[SavedRun]] = {}
    for run in runs:
        groups.setdefault(json.dumps(conditions(run), sort_keys=True), []).append(run)
    stores = [PurePath(own[0].summary["data"]["store"] or "").name for own in groups.values()]
    boards = []
    for number, (store, own) in enumerate(zip(stores, groups.values(), strict=True), 1):
        name = store if stores.count(store) == 1 else f"{store} ({own[0].name})"
        suffix = f"-data{number}" * (len(groups) > 1)
        boards.append(Board(name if store else own[0].name, suffix, own, _entries(own)))
    return boards
