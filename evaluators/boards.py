"""Which results may be ranked together, and which are seeds or orders of one head.

Every table and figure of results is drawn from a `Board`, wherever it is shown.
"""

import json
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import PurePath
from statistics import fmean
from typing import Any

import numpy as np

from evaluators import estimates
from evaluators.captions import differing_options, slug
from evaluators.counts import Counts
from evaluators.protocol import compared_rules
from evaluators.results import MEASURES, Result, RunRecord, as_json, scores_of
from evaluators.tables import Estimate

SEARCHING = "neighbours", "hybrid"  # The kinds of head that read a graph.


@dataclass(frozen=True, eq=False)
class Repeat:
    """One result that has not failed. Another run of the same trial may have added scores to it."""

    result: Result
    which: tuple[Hashable, int]  # What tells its order from others of that kind, and its seed.
    counts: Counts
    scores: dict[str, float]


def _untuned(result: Result) -> dict[str, Any]:
    chosen = result.tuned["chosen"] if result.tuned else {}
    return {key: value for key, value in as_json(result.options).items() if key not in chosen}


def _same(ours: Counts, theirs: Counts) -> bool:
    a, b = ours.arrays(), theirs.arrays()
    return all(np.array_equal(a[name], b[name]) for name in a.keys() & b.keys())


@dataclass(frozen=True, eq=False)
class Entry:
    """One head at one delay and capacity, over its orders and seeds."""

    head: str  # `given`, with what tells it from other heads of that name.
    given: str  # As the user gave it, without a seed.
    run_name: str
    run: RunRecord
    baseline: bool  # Whether the audit added it.
    repeats: list[Repeat]

    @property
    def first(self) -> Result:
        """For what all of its results share."""
        return self.repeats[0].result

    @property
    def results(self) -> list[Result]:
        return [repeat.result for repeat in self.repeats]

    @property
    def name(self) -> str:
        """As tables and legends give it."""
        capacity, keep = self.first.capacity, self.first.keep
        return f"{self.head} ({capacity:,} {keep or 'rows'})" if capacity else self.head

    @property
    def tunings(self) -> list[dict[str, Any]]:
        return [as_json(result.tuned) for result in self.results if result.tuned]

    @property
    def could_be_tuned(self) -> bool:
        return not self.baseline and self.first.kind != "imported"

    @property
    def untuned_options(self) -> dict[str, Any]:
        return _untuned(self.first)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """All that its spec could set, except the seed and the options that were tuned."""
        return self.untuned_options | {"batch": self.first.batch, "cost": self.first.cost}

    @cached_property
    def counts(self) -> Counts:
        """The mean of its results'."""
        every = [repeat.counts for repeat in self.repeats]
        return Counts.mean(every) if len(every) > 1 else every[0]

    @cached_property
    def scores(self) -> dict[str, float]:
        """The means of those that all of its results have."""
        each = [repeat.scores for repeat in self.repeats]
        shared = [name for name in each[0] if all(name in own for own in each)]
        return {name: fmean(own[name] for own in each) for name in shared}

    def _values(self, score: str) -> estimates.Repeats:
        return {repeat.which: repeat.scores[score] for repeat in self.repeats}

    def _varies(self, score: str) -> bool:
        return len(set(self._values(score).values())) > 1

    def doubt(self, score: str) -> str | None:
        """Why a_T or an IR has no interval, and what would give one."""
        if self._varies(score):
            return None
        result = replace(self.first, _counts=self.repeats[0].counts)
        return estimates.doubt(result, score, self.run.protocol, self.run.data)

    def over_repeats(self, score: str) -> Estimate | None:
        """Its mean, with a deviation wherever it has several orders or seeds, even one of 0."""
        if score not in self.scores:
            return None
        found = estimates.spread(list(self._values(score).values()))
        return Estimate(self.scores[score], deviation=found["deviation"] if found else None)

    def estimate(self, score: str) -> Estimate | None:
        """Where its orders and seeds all give one value, that is shown as a single result's."""
        if score not in self.scores:
            return None
        if self._varies(score):
            return estimates.of_repeats(self._values(score))
        if (blocks := self.repeats[0].counts.scores.get(score)) is None:
            return Estimate(self.scores[score])
        return estimates.of_rows(blocks, self.doubt(score))

    def minus(self, other: "Entry", score: str) -> Estimate | None:
        """Of a_T or an IR."""
        if self is other or score not in self.scores or score not in other.scores:
            return None
        ours, theirs = self._values(score), other._values(score)
        apart = {order for order, _ in ours} != {order for order, _ in theirs}
        if apart or self._varies(score) or other._varies(score):
            return estimates.repeats_minus(ours, theirs)
        order = self.repeats[0].which[0]
        paired = next(repeat for repeat in other.repeats if repeat.which[0] == order)
        blocks = self.repeats[0].counts.scores[score], paired.counts.scores[score]
        return estimates.rows_minus(*blocks, self.doubt(score) or other.doubt(score))

    def bytes(self, part: str) -> int | None:
        """Of its "rows" or its "state" at the end, as a mean. None if that is not known."""
        each = [(result.bytes or {}).get(part) for result in self.results]
        return None if None in each else round(fmean(own or 0 for own in each))

    @property
    def rows_held(self) -> int:
        """At the end. A run that saved no bytes gets the expected count under --labelled."""
        rules, data = self.run.protocol, self.run.data
        if (held := self.bytes("rows")) is not None:
            return round(held / int(data["row_bytes"]))
        learned = round(rules["rows"] * rules.get("labelled", 1))
        if rules["warm_start"]:
            learned += data["rows"]["pretrain"]
        return int(min(self.first.capacity or learned, learned))

    @property
    def all_bytes(self) -> int:
        """Of its rows, and of its state where that is known."""
        return int(self.rows_held * self.run.data["row_bytes"] + (self.bytes("state") or 0))

    @property
    def seconds(self) -> float | None:
        """With the making of its graphs, in whichever run that was. None if that is not known."""
        known = [
            result.seconds + (result.search_seconds or 0)
            for result in self.results
            if result.kind != "imported"
            and (result.kind not in SEARCHING or result.search_seconds is not None)
        ]
        return fmean(known) if known else None


@dataclass(frozen=True, eq=False)
class Board:
    """Runs on the same data under the same rules."""

    name: str
    suffix: str  # Of its files' names.
    runs: dict[str, RunRecord]  # By name.
    entries: list[Entry]

    @property
    def first(self) -> RunRecord:
        return next(iter(self.runs.values()))

    @property
    def rules(self) -> dict[str, Any]:
        return self.first.protocol

    @property
    def setting(self) -> str | None:
        return self.first.data.get("setting")

    @cached_property
    def some_tuned(self) -> bool:
        return any(entry.tunings for entry in self.entries)

    @cached_property
    def online(self) -> "Board":
        """Without the heads that are scored on the test split alone."""
        return replace(self, entries=[entry for entry in self.entries if "a_T" in entry.scores])

    @cached_property
    def delays(self) -> list[int]:
        return sorted({entry.first.delay for entry in self.entries})

    @property
    def drawn_delays(self) -> list[int]:
        """Those that get figures of their own: the first, the middle and the last."""
        every = self.delays
        return every if len(every) <= 3 else [every[0], every[len(every) // 2], every[-1]]

    @cached_property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for entry in self.entries for name in entry.scores))

    @property
    def scores(self) -> list[str]:
        """a_T, and each IR."""
        names = [name for name in self.columns if name == "a_T" or name.startswith("IR_")]
        return sorted(names, key=lambda name: (name != "a_T", name == "IR_all"))

    @property
    def tops(self) -> list[str]:
        """All others, but for the measures of retention over time. Runs may differ in their K."""
        return [name for name in self.columns if name not in (*self.scores, *MEASURES)]

    @property
    def audits(self) -> list[dict[str, Any]]:
        return [run.audit for run in self.runs.values() if run.audit]

    def at(self, delay: int) -> list[Entry]:
        return [entry for entry in self.entries if entry.first.delay == delay]

    @property
    def class_ordered(self) -> bool:
        return any(run.data["class_ordered"] for run in self.runs.values())

    @property
    def ranked_by(self) -> str:
        """Retention where a_T would mislead."""
        by_retention = self.class_ordered or "a_T" not in self.scores
        return "IR_all" if by_retention and "IR_all" in self.scores else "a_T"

    def ranked(self, delay: int) -> list[Entry]:
        score = self.ranked_by
        return sorted(self.at(delay), key=lambda entry: -entry.scores.get(score, -1))

    @property
    def in_order(self) -> list[Entry]:
        """By delay, and then by rank."""
        return [entry for delay in self.delays for entry in self.ranked(delay)]

    @property
    def tested(self) -> list[Entry]:
        """Those of them that have test points."""
        return [entry for entry in self.in_order if entry.first.retention]


def conditions(name: str, run: RunRecord) -> dict[str, Any]:
    """All that must be equal for two runs to be ranked together."""
    data = run.data["fingerprints"] or {"features": f"unknown in {name}"}
    return {**data, **compared_rules(run.protocol), "setting": run.data.get("setting")}


def _identity(result: Result, run_name: str) -> str:
    """What the seeds and orders of one head share. Tuning may choose other values in each run.

    A head with no known source is the same as none of another run.
    """
    tried = [one["options"] for one in result.tuned["tried"]] if result.tuned else None
    timing = result.batch, result.cost, result.delay, result.capacity, result.keep
    source = result.source or ["unknown in", run_name]
    return json.dumps([source, result.kind, timing, _untuned(result), as_json(tried)])


def _absorbs(entry: Entry, repeat: Repeat) -> bool:
    """Add another seed or order of the entry, or the same trial again, if that is what it is."""
    twin = next((own for own in entry.repeats if own.which == repeat.which), None)
    if twin is None:
        entry.repeats.append(repeat)
    elif _same(twin.counts, repeat.counts):  # It may add other keys of IR, or another top K.
        counts = Counts.of_arrays(repeat.counts.arrays() | twin.counts.arrays())
        merged = replace(twin, counts=counts, scores=twin.scores | repeat.scores)
        entry.repeats[entry.repeats.index(twin)] = merged
    else:
        return False
    return True


def _singles(runs: Mapping[str, RunRecord]) -> Iterator[Entry]:
    """An entry for each result that has not failed. The baselines come last."""
    for baseline in (False, True):
        for name, run in runs.items():
            for result in run.baselines if baseline else run.results:
                if result._counts:
                    order = run.data.get("order_file", result.order_seed)
                    repeat = Repeat(result, (order, result.seed), result._counts, scores_of(result))
                    given = re.sub(r"[:,]seed=[0-9]+$|(?<=[:,])seed=[0-9]+,", "", result.head)
                    yield Entry(given, given, name, run, baseline, [repeat])


def _gathered(runs: Mapping[str, RunRecord]) -> list[Entry]:
    entries, alike = [], dict[str, list[Entry]]()
    for single in _singles(runs):
        own = alike.setdefault(_identity(single.first, single.run_name), [])
        namesakes = [entry for entry in own if entry.given == single.given or single.baseline]
        if not any(_absorbs(entry, single.repeats[0]) for entry in namesakes):
            own.append(single)
            entries.append(single)
    return entries


def _told_apart(namesakes: list[Entry]) -> dict[Entry, str]:
    """Heads of one run are told apart by their options, and others by their runs."""
    if len({entry.first.delay for entry in namesakes}) == len(namesakes):
        return {entry: entry.head for entry in namesakes}
    runs, heads = dict.fromkeys(entry.run_name for entry in namesakes), {}
    for run in runs:
        own = [entry for entry in namesakes if entry.run_name == run]
        for entry, options in zip(own, differing_options([e.settings for e in own]), strict=True):
            marks = [options, run if len(runs) > 1 else ""]
            heads[entry] = entry.head + "".join(f" ({mark})" for mark in marks if mark)
    return heads


def _entries(runs: Mapping[str, RunRecord]) -> list[Entry]:
    entries = _gathered(runs)
    namesakes: dict[str, list[Entry]] = {}
    for entry in entries:
        namesakes.setdefault(entry.name, []).append(entry)
    heads = {entry: head for own in namesakes.values() for entry, head in _told_apart(own).items()}
    seen = Counter[tuple[str, int]]()
    for at, entry in enumerate(entries):
        key = replace(entry, head=heads[entry]).name, entry.first.delay
        seen[key] += 1
        number = f" #{seen[key]}" if seen[key] > 1 else ""
        entries[at] = replace(entry, head=heads[entry] + number)
    return entries


def boards_of(runs: Mapping[str, RunRecord]) -> list[Board]:
    """Named after their settings or stores, and their first runs where those are the same."""
    groups: dict[str, dict[str, RunRecord]] = {}
    for name, run in runs.items():
        groups.setdefault(json.dumps(conditions(name, run), sort_keys=True), {})[name] = run
    firsts = [next(iter(own)) for own in groups.values()]
    datas = [runs[first].data for first in firsts]
    stores = [data.get("setting") or PurePath(data["store"] or "").name for data in datas]
    slugs = [slug(data.get("setting", "")) for data in datas]
    boards = []
    for number, (first, store, own) in enumerate(
        zip(firsts, stores, groups.values(), strict=True), 1
    ):
        name = store if stores.count(store) == 1 else f"{store} ({first})"
        suffix = f"-data{number}" if len(groups) > 1 else ""
        if (setting := slugs[number - 1]) and slugs.count(setting) == 1:
            suffix = f"-{setting}"
        boards.append(Board(name if store else first, suffix, own, _entries(own)))
    return boards
