"""The tables of a report."""

from itertools import combinations

import numpy as np

from evaluators.counts import balanced
from evaluators.intervals import difference
from evaluators.report.boards import Board, Entry
from evaluators.report.tables import Cell, Estimate, Table

_WORST = 10


def without_empty_columns(name: str, header: list[str], rows: list[list[Cell]]) -> Table:
    kept = [at for at in range(len(header)) if any(row[at] not in (None, "") for row in rows)]
    return Table(name, [header[at] for at in kept], [[row[at] for at in kept] for row in rows])


def _minus(ours: Entry, theirs: Entry, score: str) -> Estimate | None:
    if ours is theirs or score not in ours.counts.scores or score not in theirs.counts.scores:
        return None
    return Estimate(*difference(ours.counts.scores[score], theirs.counts.scores[score]))


def _notes(entry: Entry) -> str:
    search = entry.run.summary["search"]
    notes = [
        entry["kind"] == "blind" and "sees no feature",
        entry["kind"] == "imported" and "imported; not checked for leaks",
        entry["kind"] == "neighbours" and search["mode"] != "exact" and "approximate search",
        len(entry.seeds) > 1 and f"{len(entry.seeds)} seeds",
        entry["tuned"] and "tuned on pretrain",
    ]
    return "; ".join(note for note in notes if note)


def leaderboard(board: Board) -> Table:
    batched = any(entry["batch"] > 1 for entry in board.entries)
    by_group = board.runs[0].summary["protocol"]["score"] != "all"
    rows: list[list[Cell]] = [
        [
            *(entry.head, delay, entry.estimate("a_T")),
            _minus(entry, board.ranked(delay)[0], "a_T"),
            *map(entry.estimate, board.scores[1:]),
            entry["batch"] if batched else None,
            entry["scored"] if by_group else None,
            _notes(entry),
        ]
        for delay in board.delays
        for entry in board.ranked(delay)
    ]
    header = ["head", "delay", "a_T", "minus the best", *board.scores[1:], "batch", "scored"]
    return without_empty_columns(f"leaderboard{board.suffix}", [*header, "notes"], rows)


def differences(board: Board) -> Table:
    rows: list[list[Cell]] = [
        [ours.head, theirs.head, delay, *(_minus(ours, theirs, score) for score in board.scores)]
        for delay in board.delays
        for ours, theirs in combinations(board.ranked(delay), 2)
    ]
    return Table(f"differences{board.suffix}", ["head", "minus", "delay", *board.scores], rows)


def paper_table(boards: list[Board]) -> Table:
    """Heads as rows, and data set by score as columns. Each delay counts as a data set."""
    header: list[str | tuple[str, str]] = ["head"]
    cells: dict[str, dict[int, Cell]] = {}
    blind: dict[int, Cell] = {}
    for board in boards:
        for delay in board.delays:
            group = board.name + f", delay {delay}" * (board.delays != [0])
            best = next((e for e in board.ranked(delay) if e["kind"] == "blind"), None)
            for score in board.scores:
                for entry in filter(lambda e: not e.seeds[0].baseline, board.at(delay)):
                    own = cells.setdefault(entry.head, {})
                    own[len(header)] = entry.estimate(score, bounded=False)
                blind[len(header)] = best.estimate(score, bounded=False) if best else None
                header.append((group, score))
    if any(entry.seeds[0].baseline for board in boards for entry in board.entries):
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
            *(entry.head, delay, entry.a_T, balanced(entry.counts.classes)),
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
        [entry.head, delay, *worst]
        for delay in board.delays
        for entry in board.ranked(delay)
        for worst in _worst(entry, _WORST)
    ]
    header = ["head", "delay", "class", "accuracy", "scored rows"]
    return Table(f"worst_classes{board.suffix}", header, rows)
