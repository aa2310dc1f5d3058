"""What a report says of retention over time, and of bounded storage."""

import numpy as np

from evaluators import leaderboards
from evaluators.boards import Board, Entry
from evaluators.report.curves import POINTS, Looks, with_intervals
from evaluators.report.figures import Line, Matrices, Plot
from evaluators.report.page import Folded, Part
from evaluators.tables import Cell, Table

_MATRICES_DRAWN, _TASKS_TABULATED = 12, 50
_CURVES = {"seen": "Accuracy on the classes seen so far", "all": "Accuracy on the whole test split"}
_MEASURES = (
    "A_last is the final accuracy on the classes seen. A_avg is its mean over the tasks' ends, and "
    "A_auc over all test points. Forgetting is how far a task's accuracy has fallen from its best, "
    "and backward transfer how it has changed since the task ended."
)


def _mean(entry: Entry, field: str) -> np.ndarray:
    """A field of `retention` over the entry's orders and seeds, with NaN for no value."""
    every = [np.array((result.retention or {})[field], float) for result in entry.results]
    return np.asarray(np.mean([own for own in every if own.shape == every[0].shape], axis=0))


def _curve(entries: list[Entry], field: str, suffix: str, looks: Looks) -> Plot:
    lines = []
    for entry in entries:
        t, accuracy = _mean(entry, "rows"), _mean(entry, field)
        kept = np.linspace(0, len(t) - 1, min(len(t), POINTS)).round().astype(int)
        lines.append(Line(entry.name, t[kept], accuracy[kept], looks[entry.name]))
    return Plot(field + suffix, "rows seen, t", "test accuracy", lines, caption=_CURVES[field])


def _task_figure(entries: list[Entry], suffix: str) -> Matrices:
    drawn = {entry.name: _mean(entry, "tasks") for entry in entries[:_MATRICES_DRAWN]}
    caption = (
        "Accuracy on each task's test rows at the end of each task. Below the diagonal is backward "
        "transfer, and above it forward transfer."
    )
    if len(drawn) < len(entries):
        caption += f" The best {len(drawn)} heads are drawn."
    return Matrices(f"tasks{suffix}", drawn, caption)


def _task_table(entries: list[Entry], suffix: str) -> list[Part]:
    matrices = {entry.name: _mean(entry, "tasks") for entry in entries}
    if (count := max(map(len, matrices.values()))) > _TASKS_TABULATED:
        return []
    rows: list[list[Cell]] = [
        [name, after, *(None if np.isnan(v) else v for v in row), *[None] * (count - len(row))]
        for name, matrix in matrices.items()
        for after, row in enumerate(matrix.tolist(), 1)
    ]
    header = ["head", "after task", *(f"task {task + 1}" for task in range(count))]
    return [Folded("The task matrices", Table(f"tasks{suffix}", header, rows))]


def _each_once(board: Board) -> list[Entry]:
    """Test points ignore the delay, so each head is taken at its smallest."""
    once: dict[str, Entry] = {}
    for entry in board.tested:
        once.setdefault(entry.name, entry)
    return list(once.values())


def over_time(board: Board, drawn: Board, looks: Looks) -> list[Part]:
    """The tables have the heads of `board`, and the figures those of `drawn`."""
    if not (tested := board.tested):
        return []
    parts: list[Part] = [leaderboards.over_time(board), _MEASURES]
    if entries := _each_once(drawn):
        parts += [_curve(entries, field, board.suffix, looks) for field in _CURVES]
    if (tested[0].first.retention or {})["tasks"]:
        if entries:
            parts.append(_task_figure(entries, board.suffix))
        parts += _task_table(_each_once(board), board.suffix)
    return parts


def _rows_held(entry: Entry) -> int:
    """At the end. Under --labelled it is the expected count."""
    rules, sizes = entry.run.protocol, entry.run.data["rows"]
    learned = round(rules["rows"] * rules.get("labelled", 1))
    if rules["warm_start"]:
        learned += sizes["pretrain"]
    return int(min(entry.first.capacity or learned, learned))


def _against_storage(board: Board, delay: int, score: str, row_bytes: int, looks: Looks) -> Plot:
    """A line for each head and --keep. Heads that hold no rows are level lines."""
    entries = [e for e in board.at(delay) if score in e.scores and e.first.kind != "blind"]
    kinds = dict.fromkeys((e.head, e.first.keep) for e in entries if e.first.capacity)
    lines = []
    for head, keep in kinds:
        own = [
            e for e in entries if e.head == head and (not e.first.capacity or e.first.keep == keep)
        ]
        own.sort(key=_rows_held)
        x, look = list(map(_rows_held, own)), looks[own[0].name]
        lines.append(with_intervals(f"{head}, {keep}", x, own, look, score))
    held = [x for line in lines for x in np.ravel(line.x)] or [1]
    for entry in entries:
        if entry.first.kind == "learner" and entry.head not in dict(list(kinds)):
            look = looks[entry.name]._replace(dashes=(1, 1.2), marker="")
            lines.append(Line(entry.name, [min(held), max(held)], [entry.scores[score]] * 2, look))
    name = f"storage{'' if score == 'a_T' else '_ir'}{board.suffix}"
    caption = f"{score} at delay {delay} against what is stored, with 95% intervals"
    return Plot(name, "rows stored", score, lines, "log", caption, ("bytes stored", row_bytes))


def storage(board: Board, drawn: Board, looks: Looks) -> list[Part]:
    if not (bounded := [entry for entry in board.entries if entry.first.capacity]):
        return []
    row_bytes, delay = bounded[0].run.data["row_bytes"], min(e.first.delay for e in bounded)
    scores = [score for score in ("a_T", "IR_all") if score in board.scores]
    heads = {entry.head for entry in bounded}
    rows: list[list[Cell]] = [
        [
            *(entry.head, entry.first.delay, entry.first.keep or "all"),
            *(_rows_held(entry), _rows_held(entry) * row_bytes, *map(entry.estimate, scores)),
        ]
        for entry in board.entries
        if entry.head in heads
    ]
    header = ["head", "delay", "keep", "rows", "bytes", *scores]
    note = (
        f"A stored row takes {row_bytes:,} bytes: its features as the store has them, and a label."
    )
    plots = [_against_storage(drawn, delay, score, row_bytes, looks) for score in scores]
    return [
        *(plot for plot in plots if plot.lines),
        Table(f"storage{board.suffix}", header, rows),
        note,
    ]
