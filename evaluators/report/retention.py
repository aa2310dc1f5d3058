"""What a report says of retention over time, of confusion between tasks, and of storage."""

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
    "and class forgetting the same for each class. Backward transfer is how a task's accuracy has "
    "changed since it ended."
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
    """Tests ignore the delay, so each head is taken at its smallest."""
    once: dict[str, Entry] = {}
    for entry in board.in_order:
        once.setdefault(entry.name, entry)
    return list(once.values())


def _followed(board: Board) -> list[Entry]:
    """Those that were tested along the way."""
    return [entry for entry in _each_once(board) if "A_auc" in entry.scores]


def over_time(board: Board, drawn: Board, looks: Looks) -> list[Part]:
    """The tables have the heads of `board`, and the figures those of `drawn`."""
    if not board.tested:
        return []
    parts: list[Part] = [leaderboards.over_time(board), _MEASURES]
    if entries := _followed(drawn):
        parts += [_curve(entries, field, board.suffix, looks) for field in _CURVES]
    if (followed := _followed(board)) and "A_avg" in followed[0].scores:
        if entries:
            parts.append(_task_figure(entries, board.suffix))
        parts += _task_table(followed, board.suffix)
    return parts


def confusion(board: Board, drawn: Board) -> list[Part]:
    counts = {
        entry.name: entry.counts.confusion
        for entry in _each_once(board)
        if entry.counts.confusion is not None and entry.first.kind != "blind"
    }
    if not counts:
        return []
    rows: list[list[Cell]] = []
    for name, own in counts.items():
        every, earlier = max(own.sum(), 1), max(own[:-1].sum(), 1)
        rows.append([name, float(own.trace() / every), float(own[:-1, -2].sum() / earlier)])
    header = ["head", "right task", "earlier rows given to the last task"]
    names = [entry.name for entry in _each_once(drawn) if entry.name in counts][:_MATRICES_DRAWN]
    panels = {n: counts[n][:, :-1] / counts[n].sum(axis=1, keepdims=True).clip(1) for n in names}
    caption = (
        "At the end, the share of each task's test rows that is given a class of each task. A "
        "bright last column is a bias towards the last task."
    )
    name = f"confusion{board.suffix}"
    figure = Matrices(name, panels, caption, x_label="predicted task", y_label="true task")
    return [*[figure] * bool(panels), Table(name, header, rows)]


def _against_storage(entries: list[Entry], score: str, suffix: str, looks: Looks) -> Plot:
    """A line for each head and --keep, and a point for a head that has no bound."""
    entries = sorted(
        (e for e in entries if score in e.scores and e.all_bytes), key=lambda e: e.all_bytes
    )
    kinds = dict.fromkeys((e.head, e.first.keep) for e in entries if e.first.capacity)
    kinds |= {(e.head, None): None for e in entries if e.head not in dict(list(kinds))}
    lines = []
    for head, keep in kinds:
        own = [e for e in entries if e.head == head and e.first.keep in (None, keep)]
        name, look = f"{head}, {keep}" if keep else head, looks[own[0].name]
        lines.append(with_intervals(name, [e.all_bytes for e in own], own, look, score))
    name = f"storage{'' if score == 'a_T' else '_ir'}{suffix}"
    caption = f"{score} against the bytes of a head's rows and state, with 95% intervals"
    return Plot(name, "bytes stored", score, lines, "log", caption)


def storage(board: Board, drawn: Board, looks: Looks) -> list[Part]:
    """It is plotted where some head has a bound, at the smallest delay."""
    bounded = [entry for entry in board.entries if entry.first.capacity]
    heads = {entry.head for entry in bounded}
    known = [
        entry
        for entry in board.entries
        if entry.first.kind != "blind" and (entry.first.bytes or entry.head in heads)
    ]
    if not known:
        return []
    scores = [score for score in ("a_T", "IR_all") if score in board.scores]
    rows: list[list[Cell]] = [
        [
            *(entry.head, entry.first.delay),
            entry.first.keep or ("its own" if entry.first.capacity else "all"),
            *(entry.rows_held, entry.bytes("state"), entry.all_bytes),
            *map(entry.estimate, scores),
        ]
        for entry in known
    ]
    header = ["head", "delay", "keep", "rows", "state bytes", "bytes", *scores]
    note = (
        "A head's bytes are its rows and its state, at the end. A row takes "
        f"{known[0].run.data['row_bytes']:,} bytes: its features as the store has them, and a "
        "label. A state that is blank could not be measured, and that head is not plotted."
    )
    delay = min((entry.first.delay for entry in bounded), default=-1)
    shown = [
        e
        for e in drawn.at(delay)
        if e in known and (e.bytes("state") is not None or not e.first.bytes)
    ]
    plots = [_against_storage(shown, score, board.suffix, looks) for score in scores]
    return [
        *(plot for plot in plots if plot.lines),
        Table(f"storage{board.suffix}", header, rows),
        note,
    ]
