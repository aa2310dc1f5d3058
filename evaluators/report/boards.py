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

from evaluators.captions import differing_options
from evaluators.counts import Counts
from evaluators.intervals import Blocks, accuracy, interval
from evaluators.protocol import compared_settings
from evaluators.report.saved import SavedResult, SavedRun
from evaluators.report.tables import Estimate


@dataclass(frozen=True, eq=False)
class Entry:
    """One head at one delay and capacity, over its orders and seeds."""

    head: str  # `given`, with what tells it from other heads of that name.
    given: str  # As the user gave it, without a seed.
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

    @property
    def named(self) -> bool:
        return bool(self.results[0].fields.get("named"))

    @property
    def tunings(self) -> list[dict[str, Any]]:
        return [result.fields["tuned"] for result in self.results if result.fields["tuned"]]

    @property
    def untuned_options(self) -> dict[str, Any]:
        return _untuned_options(self.results[0])

    @cached_property
    def settings(self) -> dict[str, Any]:
        """All that its spec could set, except the seed and the options that were tuned."""
        return self.untuned_options | {"batch": self["batch"], "cost": self["cost"]}

    @cached_property
    def counts(self) -> Counts:
        """The mean of its results'."""
        every = [result.counts for result in self.results]
        return Counts.mean(every) if len(every) > 1 else every[0]

    @cached_property
    def blocks(self) -> dict[str, Blocks]:
        """For a_T and each IR."""
        return self.counts.scores

    @cached_property
    def accuracies(self) -> dict[str, float]:
        return {score: accuracy(blocks) for score, blocks in self.blocks.items()}

    @property
    def a_T(self) -> float:
        return self.accuracies["a_T"]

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
        if (blocks := self.blocks.get(score)) is None:
            return None
        each = [result.accuracies[score] for result in self.results]
        return self._over_results(each, interval(blocks) if bounded else None)

    def measure(self, name: str) -> Estimate | None:
        """Of one of the measures of retention over time."""
        each = [result.fields.get("retention", {}).get(name) for result in self.results]
        return None if None in each else self._over_results(each)

    def top(self, heading: str) -> Estimate | None:
        """Of a top-K score, if each of its results has that."""
        each = [result.top[heading] for result in self.results if heading in result.top]
        return self._over_results(each) if len(each) == len(self.results) else None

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
    def rules(self) -> dict[str, Any]:
        """The `protocol` of its first run."""
        return dict(self.runs[0].summary["protocol"])

    @cached_property
    def delays(self) -> list[int]:
        return sorted({entry["delay"] for entry in self.entries})

    @property
    def drawn_delays(self) -> list[int]:
        """Those that get figures of their own: the first, the middle and the last."""
        every = self.delays
        return every if len(every) <= 3 else [every[0], every[len(every) // 2], every[-1]]

    @cached_property
    def tops(self) -> list[str]:
        """The headings of the top-K scores. Runs may differ in K."""
        return list(dict.fromkeys(name for e in self.entries for r in e.results for name in r.top))

    @cached_property
    def scores(self) -> list[str]:
        names = dict.fromkeys(name for entry in self.entries for name in entry.blocks)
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
        return sorted(self.at(delay), key=lambda entry: -entry.accuracies.get(score, -1))


def conditions(run: SavedRun) -> dict[str, Any]:
    """All that must be equal for two runs to be ranked together."""
    data = run.summary["data"]["fingerprints"] or {"features": f"unknown in {run.name}"}
    return {**data, **compared_settings(run.summary["protocol"])}


def _without_seed(head: str) -> str:
    return re.sub(r"[:,]seed=[0-9]+$|(?<=[:,])seed=[0-9]+,", "", head)


def _untuned_options(result: SavedResult) -> dict[str, Any]:
    chosen = result.fields["tuned"]["chosen"] if result.fields["tuned"] else {}
    return {key: value for key, value in result.fields["options"].items() if key not in chosen}


def _identity(result: SavedResult) -> str:
    """What the seeds and orders of one head share. Tuning may choose other values in each run."""
    fields = result.fields
    tried = [one["options"] for one in fields["tuned"]["tried"]] if fields["tuned"] else None
    shared = [fields[key] for key in ("kind", "batch", "cost", "delay")]
    bound = fields.get("capacity"), fields.get("keep")
    return json.dumps([*shared, *bound, _untuned_options(result), tried])


def _same(ours: Counts, theirs: Counts) -> bool:
    a, b = ours.arrays(), theirs.arrays()
    return all(np.array_equal(a[name], b[name]) for name in a.keys() & b.keys())


def _absorbs(entry: Entry, result: SavedResult) -> bool:
    """Add the result as another seed or order of the entry, or as a repeat, if it is one."""
    twin = next((own for own in entry.results if own.repeat == result.repeat), None)
    if twin is None:
        entry.results.append(result)
    elif _same(twin.counts, result.counts):  # It may add other keys of IR, or another top K.
        counts = Counts.of_arrays(result.counts.arrays() | twin.counts.arrays())
        merged = replace(twin, counts=counts, top=twin.top | result.top)
        entry.results[entry.results.index(twin)] = merged
    else:
        return False
    return True


def _gathered(runs: list[SavedRun]) -> list[Entry]:
    entries = []
    alike: dict[str, list[Entry]] = {}
    every = [(run, result) for run in runs for result in run.results]
    for run, result in sorted(every, key=lambda pair: pair[1].baseline):
        given, own = _without_seed(result.fields["head"]), alike.setdefault(_identity(result), [])
        if not any((e.given == given or result.baseline) and _absorbs(e, result) for e in own):
            own.append(entry := Entry(given, given, run, [result]))
            entries.append(entry)
    return entries


def _told_apart(namesakes: list[Entry]) -> dict[Entry, str]:
    """Heads of one run are told apart by their options, and others by their runs."""
    if len({entry["delay"] for entry in namesakes}) == len(namesakes):
        return {entry: entry.head for entry in namesakes}
    runs, heads = dict.fromkeys(entry.run for entry in namesakes), {}
    for run in runs:
        own = [entry for entry in namesakes if entry.run is run]
        for entry, options in zip(own, differing_options([e.settings for e in own]), strict=True):
            marks = [options, run.name if len(runs) > 1 else ""]
            heads[entry] = entry.head + "".join(f" ({mark})" for mark in marks if mark)
    return heads


def _entries(runs: list[SavedRun]) -> list[Entry]:
    entries = _gathered(runs)
    namesakes: dict[str, list[Entry]] = {}
    for entry in entries:
        namesakes.setdefault(entry.name, []).append(entry)
    heads = {entry: head for own in namesakes.values() for entry, head in _told_apart(own).items()}
    seen = Counter[tuple[str, int]]()
    for at, entry in enumerate(entries):
        key = replace(entry, head=heads[entry]).name, entry["delay"]
        seen[key] += 1
        number = f" #{seen[key]}" if seen[key] > 1 else ""
        entries[at] = replace(entry, head=heads[entry] + number)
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
