"""The tables that rank and compare heads."""

from itertools import combinations

import numpy as np

from evaluators.captions import seeds_and_orders, tuning_note
from evaluators.counts import balanced
from evaluators.intervals import difference
from evaluators.report.boards import Board, Entry
from evaluators.report.saved import SEARCHING
from evaluators.report.tables import Cell, Estimate, Table, without_empty_columns

_WORST = 10
PAIRED = 21  # Twenty heads and the blind baseline. Pairs grow as the square of this.


def _minus(ours: Entry, theirs: Entry, score: str) -> Estimate | None:
    if ours is theirs or score not in ours.blocks or score not in theirs.blocks:
        return None
    return Estimate(*difference(ours.blocks[score], theirs.blocks[score]))


def _notes(entry: Entry) -> str:
    rules, kind = entry.run.summary["protocol"], entry["kind"]
    unbounded = not entry.capacity and "labelled" not in rules
    notes = seeds_and_orders([result.repeat for result in entry.results])
    if kind == "blind":
        notes.insert(0, "sees no feature")
    elif kind == "imported":
        notes.insert(0, "imported; not checked for leaks")
    elif kind in SEARCHING and unbounded and entry.run.summary["search"]["mode"] != "exact":
        notes.insert(0, "approximate search")
    return "; ".join([*notes, *dict.fromkeys(map(tuning_note, entry.tunings))])


def leaderboard(board: Board) -> Table:
    """The score that ranks the heads comes first."""
    batched = any(entry["batch"] > 1 for entry in board.entries)
    by_group = board.rules["score"] != "all"
    first = board.ranked_by
    others = [score for score in board.scores if score != first]
    rows: list[list[Cell]] = []
    for delay in board.delays:
        ranked = board.ranked(delay)
        rows += [
            [
                *(entry.name, delay, entry.estimate(first), _minus(entry, ranked[0], first)),
                *map(entry.estimate, others),
                *map(entry.top, board.tops),
                entry["batch"] if batched else None,
                entry["scored"] if by_group else None,
                _notes(entry),
            ]
            for entry in ranked
        ]
    header = ["head", "delay", first, "minus the best", *others, *board.tops]
    header += ["batch", "scored", "notes"]
    return without_empty_columns(f"leaderboard{board.suffix}", header, rows)


def differences(board: Board) -> Table:
    """Every pair of the leading heads, and the best with each of the rest."""
    rows: list[list[Cell]] = []
    for delay in board.delays:
        ranked = board.ranked(delay)
        pairs = [*combinations(ranked[:PAIRED], 2), *((ranked[0], e) for e in ranked[PAIRED:])]
        rows += [
            [ours.name, theirs.name, delay, *(_minus(ours, theirs, s) for s in board.scores)]
            for ours, theirs in pairs
        ]
    return Table(f"differences{board.suffix}", ["head", "minus", "delay", *board.scores], rows)


def _worst(entry: Entry, count: int) -> list[tuple[str, float, int]]:
    """Classes with their accuracy and rows. Of equally bad ones, the largest come first."""
    right, rows = entry.counts.classes
    met = np.flatnonzero(rows)
    order = met[np.lexsort((-rows[met], right[met] / rows[met]))][:count]
    names = entry.run.summary["classes"]
    return [(str(names[at]), float(right[at] / rows[at]), int(rows[at])) for at in order]


def classes(board: Board) -> Table:
    rows: list[list[Cell]] = [
        [
            *(entry.name, delay, entry.a_T, balanced(entry.counts.classes)),
            None if entry.counts.test_classes is None else balanced(entry.counts.test_classes),
            ", ".join(f"{name} ({score:.2f})" for name, score, _ in _worst(entry, 3)),
        ]
        for delay in board.delays
        for entry in board.ranked(delay)
    ]
    header = ["head", "delay", "a_T", "balanced", "balanced on test", "worst classes"]
    return without_empty_columns(f"classes{board.suffix}", header, rows)


def worst_classes(board: Board) -> Table:
    rows: list[list[Cell]] = [
        [entry.name, delay, *worst]
        for delay in board.delays
        for entry in board.ranked(delay)
        for worst in _worst(entry, _WORST)
    ]
    header = ["head", "delay", "class", "accuracy", "scored rows"]
    return Table(f"worst_classes{board.suffix}", header, rows)
