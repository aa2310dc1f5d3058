"""The mark of a sampled run. A table or a figure carries it, since it may be copied out alone."""

from dataclasses import replace

from evaluators.boards import Board
from evaluators.captions import sample_phrase
from evaluators.report.figures import Matrices, Plot
from evaluators.report.page import Folded, Part
from evaluators.tables import Table


def marked_table(table: Table, board: Board) -> Table:
    if "sample" not in board.rules:
        return table
    rows = [[*row, board.rules["sample"]] for row in table.rows]
    return replace(table, header=[*table.header, "sample"], rows=rows)


def marked(part: Part, board: Board) -> Part:
    if isinstance(part, Table):
        return marked_table(part, board)
    if isinstance(part, Folded):
        return replace(part, table=marked_table(part.table, board))
    if isinstance(part, Plot | Matrices) and (sample := sample_phrase(board.rules)):
        return replace(part, note=f"From a run on {sample}")
    return part
