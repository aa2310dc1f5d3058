"""The tables that rank and compare heads."""

from itertools import combinations

import numpy as np

from evaluators.captions import seeds_and_orders
from evaluators.counts import balanced
from evaluators.intervals import difference
from evaluators.report.boards import Board, Entry
from evaluators.report.tables import Cell, Estimate, Table
from evaluators.results import MEASURES

_WORST = 10
_ON_PAPER = ("A_avg", "A_auc", "forgetting")


def without_empty_columns(name: str, header: list[str], rows: list[list[Cell]]) -> Table:
    kept = [at for at in range(len(header)) if any(row[at] not in (None, "") for row in rows)]
    return Table(name, [header[at] for at in kept], [[row[at] for at in kept] for row in rows])


def _minus(ours: Entry, theirs: Entry, score: str) -> Estimate | None:
    if ours is theirs or score not in ours.counts.scores or score not in theirs.counts.scores:
        return None
    return Estimate(*difference(ours.counts.scores[score], theirs.counts.scores[score]))


def _notes(entry: Entry) -> str:
    rules, kind = entry.run.summary["protocol"], entry["kind"]
    unbounded = not entry.capacity and "labelled" not in rules
    notes = seeds_and_orders([result.repeat for result in entry.results])
    if kind == "blind":
        notes.insert(0, "sees no feature")
    elif kind == "imported":
        notes.insert(0, "imported; not checked for leaks")
    elif kind == "neighbours" and unbounded and entry.run.summary["search"]["mode"] != "exact":
        notes.insert(0, "approximate search")
    if entry["tuned"]:
        notes.append(f"{'tied' if entry['tuned'].get('tied', 1) > 1 else 'tuned'} on pretrain")
    return "; ".join(notes)


def leaderboard(board: Board) -> Table:
    """The score that ranks the heads comes first."""
    batched = any(entry["batch"] > 1 for entry in board.entries)
    by_group = board.runs[0].summary["protocol"]["score"] != "all"
    first = board.ranked_by
    others = [score for score in board.scores if score != first]
    rows: list[list[Cell]] = []
    for delay in board.delays:
        ranked = board.ranked(delay)
        rows += [
            [
                *(entry.name, delay, entry.estimate(first), _minus(entry, ranked[0], first)),
                *map(entry.estimate, others),
                entry["batch"] if batched else None,
                entry["scored"] if by_group else None,
                _notes(entry),
            ]
            for entry in ranked
        ]
    header = ["head", "delay", first, "minus the best", *others, "batch", "scored", "notes"]
    return without_empty_columns(f"leaderboard{board.suffix}", header, rows)


def differences(board: Board) -> Table:
    rows: list[list[Cell]] = [
        [ours.name, theirs.name, delay, *(_minus(ours, theirs, score) for score in board.scores)]
        for delay in board.delays
        for ours, theirs in combinations(board.ranked(delay), 2)
    ]
    return Table(f"differences{board.suffix}", ["head", "minus", "delay", *board.scores], rows)


def _paper_cell(entry: Entry, score: str) -> Estimate | None:
    return entry.measure(score) if score in MEASURES else entry.estimate(score, bounded=False)


def paper_table(boards: list[Board]) -> Table:
    """Heads as rows, and data set by score as columns. Each delay counts as a data set."""
    header: list[str | tuple[str, str]] = ["head"]
    cells: dict[str, dict[int, Cell]] = {}
    blind: dict[int, Cell] = {}
    for board in boards:
        measures = [m for m in _ON_PAPER if any(entry.measure(m) for entry in board.entries)]
        for delay in board.delays:
            group = board.name if board.delays == [0] else f"{board.name}, delay {delay}"
            asked = [entry for entry in board.at(delay) if not entry.results[0].baseline]
            blinds = [entry for entry in board.at(delay) if entry["kind"] == "blind"]
            best = max(blinds, key=lambda entry: entry.a_T, default=None)
            for score in board.scores + measures:
                for entry in asked:
                    cells.setdefault(entry.name, {})[len(header)] = _paper_cell(entry, score)
                blind[len(header)] = _paper_cell(best, score) if best else None
                header.append((group, score))
    if any(entry.results[0].baseline for board in boards for entry in board.entries):
        cells["blind (best window)"] = blind
    rows = [[head, *map(own.get, range(1, len(header)))] for head, own in cells.items()]
    return Table("paper", header, rows)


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
