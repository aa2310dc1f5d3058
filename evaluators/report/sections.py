"""The report of one run or of several, section by section."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from evaluators.audit.verdict import why_no_delay
from evaluators.captions import settings_line
from evaluators.out_folder import SUMMARY, check_folder, check_page, write_files
from evaluators.report import curves, leaderboards, retention
from evaluators.report.alerts import alerts, incomparable
from evaluators.report.boards import Board, boards_of
from evaluators.report.curves import Looks
from evaluators.report.page import Alert, Code, Folded, Part, Section, report_files
from evaluators.report.saved import SavedRun, blaming_edits, read_runs
from evaluators.report.searches import search_parts
from evaluators.report.tables import Cell, Table
from stream.errors import InputError
from stream.runtime.atomic import claimed

_FIGURES = "a_t|windowed|ir_h|delay|blind|cost|recall|seen|all|tasks|storage|storage_ir"
_TABLES = "leaderboard|differences|paper|classes|worst_classes|blind|search|retention|tasks|storage"
_NUMBERED = r"(-data\d+)?(-run\d+|-delay\d+)?"
_FILES = re.compile(
    rf"figures/({_FIGURES}){_NUMBERED}\.(pdf|png)|tables/({_TABLES}){_NUMBERED}\.(csv|md|tex)"
)
_DELAYS_DRAWN = 3
_INTERVALS = (
    "Brackets are 95% intervals from a block bootstrap over the rows. ± is the deviation over "
    "orders and seeds. Differences are paired: where one's interval holds 0, this stream does not "
    "tell the two heads apart."
)


def _leaderboard(board: Board) -> list[Part]:
    spans = {key: span for run in board.runs for key, span in run.summary["IR_spans"].items()}
    sizes = "; ".join(f"IR_{key}: {span['test_rows']:,}" for key, span in spans.items())
    note = f"{_INTERVALS} Test rows in {sizes}." if sizes else _INTERVALS
    parts: list[Part] = [leaderboards.leaderboard(board), note]
    if (pairs := leaderboards.differences(board)).rows:
        parts.append(Folded("Every pair of heads", pairs))
    return parts


def _bursts(board: Board, looks: Looks) -> list[Part]:
    if not board.audits:
        off = "The audit was switched off, so nothing has looked for bursts or duplicate test rows."
        return [off, curves.over_delay(board, looks)] if len(board.delays) > 1 else [off]
    audit = board.audits[0]
    verdict = f"It is at chance at delay {audit['delay']}."
    if audit["delay"] is None:
        verdict = f"No delay keeps it at chance, since {why_no_delay(audit)}."
    text = (
        "The blind classifier guesses the commonest of the last few labels, and sees no feature. "
        f"Chance, the share of the commonest class, is {audit['chance']:.4f}. {verdict} "
        f"A burst of one label lasts {audit['mean_burst']:,.1f} rows on average."
    )
    if found := audit["duplicates"]:
        text += f" Of {found['of']:,} test rows, {found['rows']:,} duplicate a learned row."
    header = ["delay", *(f"window {window}" for window in audit["windows"]), "scored rows"]
    columns = audit["delays"], *audit["blind"], audit["scored"]
    rows: list[list[Cell]] = [list(row) for row in zip(*columns, strict=True)]
    table = Folded("The blind classifier's scores", Table(f"blind{board.suffix}", header, rows))
    return [text, curves.over_delay(board, looks), curves.blind(board), table]


def _drawn_delays(board: Board) -> list[int]:
    every = board.delays
    return every if len(every) <= _DELAYS_DRAWN else [every[0], every[len(every) // 2], every[-1]]


def _over_time(board: Board, looks: Looks) -> list[Part]:
    drawn = _drawn_delays(board)
    plots = [draw(board, d, looks) for d in drawn for draw in (curves.online, curves.windowed)]
    if drawn != board.delays:
        return [*plots, "Curves at the other delays are in a_t.csv."]
    return [*plots]


def _retention_and_cost(board: Board, looks: Looks) -> list[Part]:
    parts: list[Part] = [*curves.retention(board, looks)]
    parts += [plot for d in _drawn_delays(board) for plot in curves.against_cost(board, d, looks)]
    searching = [entry for entry in board.entries if entry["kind"] == "neighbours"]
    if searching:
        parts.append(
            "A neighbour head's time includes the search for its graphs, as it was timed when "
            "they were made. No time includes compiling."
        )
    if untimed := dict.fromkeys(entry.name for entry in searching if entry.seconds is None):
        parts.append(
            f"The cached graphs of {', '.join(untimed)} have no time on record, so the plot leaves "
            "them out. Clear the cache to time them."
        )
    return parts


def _sections(board: Board, looks: Looks) -> Iterator[tuple[str, list[Part]]]:
    if not board.entries:
        return
    yield "Leaderboard", _leaderboard(board)
    yield "Retention over time", retention.over_time(board, looks)
    yield "Storage", retention.storage(board, looks)
    yield "Bursts and delay", _bursts(board, looks)
    yield "Over time", _over_time(board, looks)
    yield "Retention and cost" if board.scores[1:] else "Cost", _retention_and_cost(board, looks)
    note = "Balanced accuracy is the mean over classes, so a rare class counts as much as any."
    worst = Folded("The ten worst classes of each head", leaderboards.worst_classes(board))
    yield "Classes", [leaderboards.classes(board), note, worst]
    searches: list[Part] = []
    for number, run in enumerate(board.runs, 1):
        suffix = f"{board.suffix}-run{number}" if len(board.runs) > 1 else board.suffix
        searches += search_parts(run.summary["search"], run.name, suffix)
    yield "Search", searches


def _reproduction(run: SavedRun) -> list[Part]:
    def listed(values: dict[str, str]) -> str:
        return ", ".join(f"{name} {value}" for name, value in values.items())

    summary = run.summary
    return [
        Code(summary["command"]),
        f"Saved as {run.name}, by {listed(summary['versions'])}. "
        f"Fingerprints of its data: {listed(summary['data']['fingerprints'])}.",
    ]


def _write_report(runs: list[SavedRun], out: Path) -> list[Board]:
    boards = boards_of(runs)
    looks, several = curves.looks_of(boards), len(boards) > 1
    paper = leaderboards.paper_table(boards)
    side_by_side = Section(
        "For a paper", [paper, "Means, with their deviation over orders and seeds."]
    )
    sections = [Section("", [*map(Alert, incomparable(boards))])]
    if several:
        sections.append(side_by_side)
    for board in boards:
        summary = board.runs[0].summary
        opening: list[Part] = [settings_line(summary["data"], summary["protocol"]), *alerts(board)]
        sections.append(Section(board.name if several else "", opening))
        for title, parts in _sections(board, looks):
            sections.append(Section(f"{board.name}: {title.lower()}" if several else title, parts))
    if paper.rows and not several:
        sections.append(side_by_side)
    sections.append(Section("To reproduce", [p for run in runs for p in _reproduction(run)]))
    title = f"Replay of {boards[0].name}" if len(runs) == 1 else f"{len(runs)} replays compared"
    write_files(out, report_files(title, sections))
    return boards


def check_report_folder(out: Path) -> None:
    """Raise if a report in `out` could replace one of the user's files."""
    check_page(out, identities=False)
    check_folder(out, _FILES)


def build_report(folders: Sequence[Path], out: Path) -> list[Board]:
    with claimed(out, wait=True):  # From the reading on, since `out` may be the run itself.
        check_report_folder(out)
        runs = read_runs(folders)
        if (out / SUMMARY).exists() and [run.folder for run in runs] != [out.resolve()]:
            raise InputError(f"{out} holds a run, whose own report would be lost. Change --out.")
        with blaming_edits(runs):
            return _write_report(runs, out)
