"""The tables that rank and compare heads."""

from dataclasses import replace
from itertools import combinations

import numpy as np

from evaluators.boards import SEARCHING, Board, Entry
from evaluators.captions import seeds_and_orders, tuning_note
from evaluators.counts import balanced
from evaluators.results import MEASURES
from evaluators.tables import Cell, Table, without_empty_columns

_WORST = 10
PAIRED = 21  # Twenty heads and the blind baseline. Pairs grow as the square of this.


def _notes(entry: Entry, board: Board) -> list[str]:
    rules, kind = entry.run.protocol, entry.first.kind
    unbounded = not entry.first.capacity and "labelled" not in rules
    notes = seeds_and_orders(repeat.which for repeat in entry.repeats)
    if kind == "blind":
        notes.insert(0, "sees no feature")
    elif kind == "imported":
        notes.insert(0, "imported; not checked for leaks")
    elif kind in SEARCHING and unbounded and entry.run.search["mode"] != "exact":
        notes.insert(0, "approximate search")
    elif kind == "offline":
        notes.insert(0, "fitted offline")
    if board.some_tuned and entry.could_be_tuned and not entry.tunings:
        notes.append("not tuned")
    return [*notes, *dict.fromkeys(map(tuning_note, entry.tunings))]


def _table(name: str, board: Board, rows: list[dict[str, Cell]]) -> Table:
    header = list(rows[0]) if rows else []
    return without_empty_columns(name + board.suffix, header, [[*row.values()] for row in rows])


def plain(entry: Entry, score: str) -> Cell:
    """Without its interval."""
    return (estimate := entry.estimate(score)) and replace(estimate, interval=None)


def leaderboard(board: Board, *, brief: bool = False) -> Table:
    """The score that ranks the heads comes first. A `brief` one has an interval for that alone."""
    batched = any(entry.first.batch > 1 for entry in board.entries)
    first, rows = board.ranked_by, []
    for delay in board.delays:
        for entry in (ranked := board.ranked(delay)):
            row: dict[str, Cell] = {
                "head": entry.name,
                "delay": delay,
                first: entry.estimate(first),
            }
            row["minus the best"] = None if brief else entry.minus(ranked[0], first)
            for score in filter(first.__ne__, board.scores):
                row[score] = plain(entry, score) if brief else entry.estimate(score)
            row |= {score: plain(entry, score) for score in board.tops}
            row["batch"] = entry.first.batch if batched else None
            row["scored"] = entry.first.scored if board.rules["score"] != "all" else None
            row["seconds"] = entry.seconds if brief else None
            reused = ["reused"] * (brief and all(result.reused for result in entry.results))
            rows.append(row | {"notes": "; ".join([*_notes(entry, board), *reused])})
    return _table("leaderboard", board, rows)


def over_time(board: Board) -> Table:
    """The measures of retention over time."""
    rows = [
        {"head": e.name, "delay": e.first.delay} | {m: plain(e, m) for m in MEASURES}
        for e in board.tested
    ]
    return _table("retention", board, rows)  # type: ignore[arg-type]


def differences(board: Board) -> Table:
    """Every pair of the leading heads, and the best with each of the rest."""
    rows: list[list[Cell]] = []
    for delay in board.delays:
        ranked = board.ranked(delay)
        pairs = [*combinations(ranked[:PAIRED], 2), *((ranked[0], e) for e in ranked[PAIRED:])]
        rows += [
            [ours.name, theirs.name, delay, *(ours.minus(theirs, s) for s in board.scores)]
            for ours, theirs in pairs
        ]
    return Table(f"differences{board.suffix}", ["head", "minus", "delay", *board.scores], rows)


def _worst(entry: Entry, count: int) -> list[tuple[str, float, int]]:
    """Classes with their accuracy and rows. Of equally bad ones, the largest come first."""
    right, rows = entry.counts.classes
    met = np.flatnonzero(rows)
    order = met[np.lexsort((-rows[met], right[met] / rows[met]))][:count]
    names = entry.run.classes
    return [(str(names[at]), float(right[at] / rows[at]), int(rows[at])) for at in order]


def classes(board: Board) -> Table:
    rows: list[list[Cell]] = [
        [
            *(
                entry.name,
                entry.first.delay,
                entry.scores.get("a_T"),
                balanced(entry.counts.classes),
            ),
            balanced(entry.counts.test_classes),
            ", ".join(f"{name} ({score:.2f})" for name, score, _ in _worst(entry, 3)),
        ]
        for entry in board.in_order
    ]
    header = ["head", "delay", "a_T", "balanced", "balanced on test", "worst classes"]
    return without_empty_columns(f"classes{board.suffix}", header, rows)


def worst_classes(board: Board) -> Table:
    rows: list[list[Cell]] = [
        [entry.name, entry.first.delay, *worst]
        for entry in board.in_order
        for worst in _worst(entry, _WORST)
    ]
    header = ["head", "delay", "class", "accuracy", "scored rows"]
    return Table(f"worst_classes{board.suffix}", header, rows)
