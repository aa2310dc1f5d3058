"""The tables for a paper: heads against data sets, and the options behind their names."""

from dataclasses import replace

from evaluators.boards import Board, Entry
from evaluators.captions import options_text
from evaluators.leaderboards import plain
from evaluators.tables import Cell, Estimate, Heading, Table, without_empty_columns

_ON_PAPER = ("A_avg", "A_auc", "forgetting")
_BLIND = "blind (best window)"
_PERCENT_DIGITS = 2
Column = dict[str, Cell]  # By the name of the row.


def _data_set(board: Board, delay: int) -> str:
    words = [board.name]
    if board.delays != [0]:
        words.append(f"delay {delay}")
    if "sample" in board.rules:
        words.append(f"sample of {board.rules['sample']:,}")
    return ", ".join(words)


def _chosen(entry: Entry) -> str:
    """The tuned values. Runs in other orders or at other seeds may have chosen others."""
    return " or ".join(dict.fromkeys(options_text(tuned["chosen"]) for tuned in entry.tunings))


def _rows_at(board: Board, delay: int, *, audited: bool) -> dict[str, Entry]:
    rows = {entry.name: entry for entry in board.at(delay) if not entry.baseline}
    blinds = [entry for entry in board.at(delay) if entry.first.kind == "blind"]
    if audited and blinds:
        rows[_BLIND] = max(blinds, key=lambda entry: entry.scores["a_T"])
    return rows


def _in_percent(column: Column, score: str) -> Column:
    """All that look the same as the best, once rounded, are marked as the best."""
    scaled = {
        head: Estimate(100 * cell.value, deviation=cell.deviation and 100 * cell.deviation)
        for head, cell in column.items()
        if isinstance(cell, Estimate)
    }
    shown = {head: round(cell.value, _PERCENT_DIGITS) for head, cell in scaled.items()}
    best = (min if score == "forgetting" else max)(shown.values(), default=None)
    return {head: replace(cell, best=shown[head] == best) for head, cell in scaled.items()}


def paper_table(boards: list[Board], order: list[str], *, percent: bool) -> Table:
    """Heads as rows, and data set by score as columns. Each delay counts as a data set.

    `order` has the heads' names.
    """
    audited = any(entry.baseline for board in boards for entry in board.entries)
    header: list[Heading] = ["head"]
    columns: list[Column] = []
    for board in boards:
        measures = [m for m in _ON_PAPER if any(m in entry.scores for entry in board.entries)]
        for delay in board.delays:
            rows, group = _rows_at(board, delay, audited=audited), _data_set(board, delay)
            for score in board.scores + board.tops + measures:
                column: Column = {head: plain(entry, score) for head, entry in rows.items()}
                header.append((group, score))
                columns.append(_in_percent(column, score) if percent else column)
            if any(entry.tunings for entry in rows.values()):
                header.append((group, "tuned"))
                columns.append({head: _chosen(entry) for head, entry in rows.items()})
    heads = [head for head in dict.fromkeys([*order, _BLIND]) if any(head in c for c in columns)]
    cells = [[head, *(column.get(head) for column in columns)] for head in heads]
    return Table("paper", header, cells, _PERCENT_DIGITS if percent else Table.digits)


def options_table(boards: list[Board]) -> Table:
    """What each head that has a name of the user's, or was tuned, ran with on each data set."""
    rows: list[list[Cell]] = [
        [
            *(entry.name, _data_set(board, entry.first.delay)),
            *(options_text(entry.untuned_options), _chosen(entry), entry.first.batch),
        ]
        for board in boards
        for entry in board.entries
        if entry.first.named or entry.tunings
    ]
    return without_empty_columns("options", ["head", "data set", "options", "tuned", "batch"], rows)
