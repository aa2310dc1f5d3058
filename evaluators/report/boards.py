"""Which results may be ranked together, and which are seeds or orders of one head."""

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
from evaluators.protocol import compared_settings
from evaluators.report.saved import SavedResult, SavedRun
from evaluators.report.tables import Estimate


@dataclass(frozen=True, eq=False)
class Entry:
    """One head at one delay and capacity, over its orders and seeds."""

    head: str
    run: SavedRun
    results: list[SavedResult]

    def __getitem__(self, field: str) -> Any:
        return self.results[0].fields[field]

    @property
    def capacity(self) -> int | None:
        return self.results[0].fields.get("capacity")

    @property
    def name(self) -> str:
        """As tables and legends give it."""
        return f"{self.head} ({self.capacity:,} {self['keep']})" if self.capacity else self.head

    @cached_property
    def counts(self) -> Counts:
        """The mean of its results'."""
        return Counts.mean([result.counts for result in self.results])

    @cached_property
    def a_T(self) -> float:
        return accuracy(self.counts.scores["a_T"])

    @cached_property
    def repeats_itself(self) -> bool:
        """Whether it has several results that are all alike, and so no spread."""
        first, *others = self.results
        return bool(others) and all(_same(first.counts, other.counts) for other in others)

    def _over_results(self, each: list[float], bounds: list[float] | None = None) -> Estimate:
        spread = len(each) > 1 and not self.repeats_itself
        return Estimate(fmean(each), bounds, stdev(each) if spread else None)

    def estimate(self, score: str, *, bounded: bool = True) -> Estimate | None:
        """Of a_T or an IR."""
        if (blocks := self.counts.scores.get(score)) is None:
            return None
        each = [result.accuracy(score) for result in self.results]
        return self._over_results(each, interval(blocks) if bounded else None)

    def measure(self, name: str) -> Estimate | None:
        """Of one of the measures of retention over time."""
        each = [result.fields.get("retention", {}).get(name) for result in self.results]
        return None if None in each else self._over_results(each)

    @property
    def seconds(self) -> float | None:
        """With the making of its graphs, in whichever run that was. None if that is not known."""
        each = [result.seconds for result in self.results]
        known = [seconds for seconds in each if seconds is not None]
        return fmean(known) if known else None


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

    @property
    def class_ordered(self) -> bool:
        return any(run.summary["data"].get("class_ordered") for run in self.runs)

    @property
    def ranked_by(self) -> str:
        """Retention where a_T would mislead."""
        return "IR_all" if self.class_ordered and "IR_all" in self.scores else "a_T"

    def ranked(self, delay: int) -> list[Entry]:
        score = self.ranked_by

        def place(entry: Entry) -> float:
            blocks = entry.counts.scores.get(score)
            return 1 if blocks is None else -accuracy(blocks)

        return sorted(self.at(delay), key=place)


def conditions(run: SavedRun) -> dict[str, Any]:
    """All that must be equal for two runs to be ranked together."""
    return {**run.summary["data"]["fingerprints"], **compared_settings(run.summary["protocol"])}


def _without_seed(head: str) -> str:
    return re.sub(r"[:,]seed=[0-9]+$|(?<=[:,])seed=[0-9]+,", "", head)


def _settings(result: SavedResult) -> str:
    settings = [result.fields[key] for key in ("kind", "options", "batch", "cost", "delay")]
    return json.dumps([*settings, result.fields.get("capacity"), result.fields.get("keep")])


def _same(ours: Counts, theirs: Counts) -> bool:
    a, b = ours.arrays(), theirs.arrays()
    return all(np.array_equal(a[name], b[name]) for name in a.keys() & b.keys())


def _add(entries: list[Entry], run: SavedRun, result: SavedResult) -> None:
    """As another seed or order of an entry, as a repeat of one, or else as an entry of its own."""
    head = _without_seed(result.fields["head"])
    for entry in entries:
        named = entry.head == head or result.baseline
        if named and _settings(entry.results[0]) == _settings(result):
            twins = [s for s in entry.results if s.repeat == result.repeat]
            if not twins:
                entry.results.append(result)
                return
            if _same((twin := twins[0]).counts, result.counts):  # It may add other keys of IR.
                counts = Counts.of_arrays(result.counts.arrays() | twin.counts.arrays())
                entry.results[entry.results.index(twin)] = replace(twin, counts=counts)
                return
    entries.append(Entry(head, run, [result]))


def _entries(runs: list[SavedRun]) -> list[Entry]:
    entries: list[Entry] = []
    every = [(run, result) for run in runs for result in run.results]
    for run, result in sorted(every, key=lambda pair: pair[1].baseline):
        _add(entries, run, result)
    alike = Counter((entry.name, entry["delay"]) for entry in entries)
    unclear = {name for (name, _), count in alike.items() if count > 1}
    seen = Counter[tuple[str, int]]()
    for at, entry in enumerate(entries):
        head = f"{entry.head} ({entry.run.name})" if entry.name in unclear else entry.head
        key = replace(entry, head=head).name, entry["delay"]
        seen[key] += 1
        count = seen[key]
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
        suffix = f"-data{number}" if len(groups) > 1 else ""
        boards.append(Board(name if store else own[0].name, suffix, own, _entries(own)))
    return boards
