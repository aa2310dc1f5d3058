"""The tables for a paper: heads against data sets, and the options behind their names."""

from collections.abc import Iterable
from dataclasses import replace

from evaluators.boards import Board, Entry
from evaluators.captions import options_text, tuning_place
from evaluators.report.options import ReportOptions
from evaluators.report.selection import row_order
from evaluators.results import LOWER_IS_BETTER
from evaluators.tables import Cell, Estimate, Heading, Table, without_empty_columns
from stream.errors import one_of

_BLIND, _MEGABYTES = "blind (best window)", "MB"
_PERCENT_DIGITS = 2
Column = dict[str, Cell]  # By the name of the row.


def check_columns(columns: Iterable[str], scores: Iterable[str]) -> None:
    known = dict.fromkeys([*scores, _MEGABYTES])
    for column in columns:
        one_of("column", column, known)


def _order_kind(board: Board) -> str:
    return str(board.rules.get("order", "")).partition(":")[0]


def _by_classes(board: Board) -> bool:
    return board.class_ordered or _order_kind(board) == "blurry"


def _usual_columns(board: Board) -> list[str]:
    """The first two that it has, of those that papers give for such a setting."""
    wanted = ["a_T", "IR_all"]
    if _by_classes(board) or _order_kind(board) == "groups":
        wanted = ["A_last", "A_avg", "A_auc", "IR_all", "a_T"]
        wanted = ["A_auc", "A_last", *wanted[3:]] if _order_kind(board) == "blurry" else wanted
    return [score for score in wanted if score in board.columns][:2]


def _data_set(board: Board, delay: int, *, online: bool = True) -> str:
    """A sample is named only above `online` scores, since it changes no other."""
    words = [board.name]
    if board.delays != [0]:
        words.append(f"delay {delay}")
    if online and "sample" in board.rules:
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


def _column(board: Board, rows: dict[str, Entry], score: str, *, percent: bool) -> Column:
    """All that look the same as the best are bold. An offline head is a yardstick, and no rival."""
    if score == _MEGABYTES:
        return {
            head: None if entry.bytes("state") is None else entry.all_bytes / 1e6
            for head, entry in rows.items()
        }
    factor, digits = (100, _PERCENT_DIGITS) if percent else (1, Table.digits)
    cells = {
        head: Estimate(factor * own.value, deviation=own.deviation and factor * own.deviation)
        for head, entry in rows.items()
        if (own := entry.over_repeats(score))
    }
    rivals = [head for head in cells if rows[head].first.kind != "offline"]
    if score.endswith("a_T") and _by_classes(board):  # It rewards forgetting there.
        rivals = []
    shown = {head: round(cells[head].value, digits) for head in rivals}
    best = (min if score in LOWER_IS_BETTER else max)(shown.values(), default=None)
    return {h: replace(cell, best=h in shown and shown[h] == best) for h, cell in cells.items()}


def _tuned_on(boards: list[Board]) -> Column:
    """Where a head was tuned differently in different settings, each is named."""
    places: dict[str, dict[str, dict[str, None]]] = {}
    for board in boards:
        for entry in (entry for entry in board.entries if entry.could_be_tuned):
            for place in [*map(tuning_place, entry.tunings)] or ["not tuned"]:
                places.setdefault(entry.name, {}).setdefault(place, {})[board.name] = None
    return {
        head: "; ".join(
            f"{place} ({', '.join(names)})" if len(own) > 1 else place
            for place, names in own.items()
        )
        for head, own in places.items()
    }


def paper_table(boards: list[Board], options: ReportOptions) -> Table:
    """Heads as rows, and setting by score as columns. Each delay counts as a setting."""
    audited = any(entry.baseline for board in boards for entry in board.entries)
    header: list[Heading] = ["head"]
    columns: list[Column] = []
    for board in boards:
        scores = [score for score in options.columns if score in (*board.columns, _MEGABYTES)]
        scores = scores or _usual_columns(board)
        for delay in board.delays:
            rows = _rows_at(board, delay, audited=audited and "a_T" in scores)
            group = _data_set(board, delay, online=any(own.endswith("a_T") for own in scores))
            header += [(group, score) for score in scores]
            columns += [_column(board, rows, score, percent=options.percent) for score in scores]
    order = dict.fromkeys([*row_order(boards, options.heads), _BLIND])
    heads = [head for head in order if any(head in column for column in columns)]
    if any(board.some_tuned for board in boards):
        header.append("tuned on")
        columns.append(_tuned_on(boards))
    cells = [[head, *(column.get(head) for column in columns)] for head in heads]
    return Table("paper", header, cells, _PERCENT_DIGITS if options.percent else Table.digits)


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
