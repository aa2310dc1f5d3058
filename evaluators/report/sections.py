"""The report of one run or of several, section by section."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from evaluators import leaderboards
from evaluators.alerts import alerts, incomparable, missing_intervals
from evaluators.audit.verdict import why_no_delay
from evaluators.boards import SEARCHING, Board, boards_of
from evaluators.captions import sample_phrase, search_lines, settings_line
from evaluators.options import Location
from evaluators.out_folder import SUMMARY, check_folder, check_page, write_files
from evaluators.report import curves, retention
from evaluators.report.curves import Looks
from evaluators.report.figures import REFERENCE, Line, Matrices, Plot, Style
from evaluators.report.limits import with_limits
from evaluators.report.options import ReportOptions
from evaluators.report.page import Alert, Code, Folded, Part, Section, report_files
from evaluators.report.paper import check_columns, options_table, paper_table
from evaluators.report.selection import MOST_HEADS, chosen_heads, leading_heads
from evaluators.report.sweeps import sweep_plots, sweeps_at
from evaluators.results import RunRecord
from evaluators.run import Run
from evaluators.run_folder import blaming_edits, is_saved_in, named_runs
from evaluators.tables import Cell, Estimate, Table, without_empty_columns
from stream.errors import InputError
from stream.runtime.atomic import claimed

_FIGURES = (
    "a_t|windowed|ir_h|delay|blind|cost|recall|seen|all|tasks|confusion|storage|storage_ir|"
    r"sweep(_ir)?-\w+"
)
_TABLES = (
    "leaderboard|differences|paper|options|classes|worst_classes|blind|search|retention|tasks|"
    "confusion|storage"
)
_NUMBERED = r"(-data\d+)?(-run\d+|-delay\d+)?"
_FILES = re.compile(
    rf"figures/({_FIGURES}){_NUMBERED}\.(pdf|png)|tables/({_TABLES}){_NUMBERED}\.(csv|md|tex)"
)
_INTERVALS = (
    "± is the deviation over orders and seeds, and brackets are 95% intervals: from that spread "
    "where there is one, and otherwise from a block bootstrap over the rows. Where the interval of "
    "a difference holds 0, these runs do not tell the two heads apart."
)


class _Heads(NamedTuple):
    """One board with fewer and fewer of its heads."""

    every: Board
    chosen: Board  # By the user, who has chosen them all by default.
    drawn: Board  # Those that get a line of their own.


def _leaderboard(heads: _Heads) -> list[Part]:
    board, chosen, drawn = heads
    spans = {key: span for run in board.runs.values() for key, span in run.IR_spans.items()}
    sizes = "; ".join(f"IR_{key}: {span['test_rows']:,}" for key, span in spans.items())
    note = f"{_INTERVALS} Test rows in {sizes}." if sizes else _INTERVALS
    parts: list[Part] = [
        leaderboards.leaderboard(board),
        note,
        *missing_intervals(board, board.scores),
    ]
    if (pairs := leaderboards.differences(chosen)).rows:
        whole = all(len(chosen.at(delay)) <= leaderboards.PAIRED for delay in chosen.delays)
        parts.append(Folded(f"Every pair of {'heads' if whole else 'the best heads'}", pairs))
    if len(drawn.entries) < len(chosen.entries):
        parts.append(
            f"To stay readable, the figures have a line only for the best of each sweep, and for "
            f"{MOST_HEADS} heads at most. Choose others with replay-report --head."
        )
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


def _over_time(board: Board, looks: Looks) -> list[Part]:
    drawn = board.drawn_delays
    plots = [draw(board, d, looks) for d in drawn for draw in (curves.online, curves.windowed)]
    if drawn != board.delays:
        return [*plots, "Curves at the other delays are in a_t.csv."]
    return [*plots]


def _retention_and_cost(board: Board, looks: Looks) -> list[Part]:
    parts: list[Part] = [*curves.retention(board, looks)]
    online = board.online
    parts += [plot for d in online.drawn_delays for plot in curves.against_cost(online, d, looks)]
    searching = [entry for entry in board.entries if entry.first.kind in SEARCHING]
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


def _change(found: dict[str, Any] | None) -> Estimate | None:
    return Estimate(found["change"], found["interval"]) if found else None


def _search_parts(search: dict[str, Any], run: str, suffix: str) -> list[Part]:
    lines = search_lines(search, effects=False)
    parts: list[Part] = [f"{run}: {' '.join(lines)}"] if lines else []
    if not (audit := search.get("audit")):
        return parts
    if spans := audit["over_time"]:
        middles = [(span["first"] + span["last"]) // 2 for span in spans]
        drawn = [
            Line("audited", middles, [span["recall"] for span in spans], Style("#332288")),
            Line("asked for", [0, spans[-1]["last"]], [audit["wanted"]] * 2, REFERENCE),
        ]
        caption = f"Recall over the stream, in {run}"
        parts.append(
            Plot(f"recall{suffix}", "row", f"recall@{search['k']}", drawn, caption=caption)
        )
    rows: list[list[Cell]] = [
        [h["head"], h["delay"], h["batch"], h["seed"], _change(h), _change(h.get("test"))]
        for h in audit["heads"]
    ]
    header = ["head", "delay", "batch", "seed", "change in a_T", "change in IR_all"]
    note = "A change is the accuracy on the sampled rows, minus that with exact search."
    return [*parts, without_empty_columns(f"search{suffix}", header, rows), note]


def _sections(heads: _Heads, looks: Looks) -> Iterator[tuple[str, list[Part]]]:
    board, chosen, drawn = heads
    if not board.entries:
        return
    yield "Leaderboard", _leaderboard(heads)
    yield "Sweeps", [*sweep_plots(chosen, looks)]
    yield "Retention over time", retention.over_time(board, drawn, looks)
    yield "Confusion between tasks", retention.confusion(board, drawn)
    yield "Storage", retention.storage(board, drawn, looks)
    yield "Bursts and delay", _bursts(drawn.online, looks)
    yield "Over time", _over_time(drawn.online, looks)
    yield "Retention and cost" if board.scores[1:] else "Cost", _retention_and_cost(drawn, looks)
    note = "Balanced accuracy is the mean over classes, so a rare class counts as much as any."
    worst = Folded("The ten worst classes of each head", leaderboards.worst_classes(board))
    yield "Classes", [leaderboards.classes(board), note, worst]
    searches: list[Part] = []
    for number, (name, run) in enumerate(board.runs.items(), 1):
        suffix = f"{board.suffix}-run{number}" if len(board.runs) > 1 else board.suffix
        searches += _search_parts(run.search, name, suffix)
    yield "Search", searches


def _reproduction(name: str, run: RunRecord) -> list[Part]:
    def listed(values: dict[str, str]) -> str:
        return ", ".join(f"{name} {value}" for name, value in values.items())

    about = f"{name} was made by {listed(run.versions)}."
    if fingerprints := run.data["fingerprints"]:
        about += f" Fingerprints of its data: {listed(fingerprints)}."
    own = {
        f"'{result.head}' is {result.source}, with {listed(result.imports)}.": None
        for result in run.results
        if result.imports
    }
    return [Code(run.command), about, *own]


def _for_a_paper(chosen: list[Board], options: ReportOptions) -> Section:
    paper = paper_table(chosen, options)
    note = (
        f"Means{' in percent' * options.percent}, with their deviation over orders and seeds. The "
        "best of each column is in bold: never an offline head, nor a_T in a class order."
    )
    if not any(board.some_tuned for board in chosen):
        note += " No head was tuned; --tune gives each the same budget."
    parts: list[Part] = [paper, note] if paper.rows else []
    if (behind := options_table(chosen)).rows:
        parts.append(Folded("The options of named and tuned heads", behind))
    return Section("For a paper", parts)


def marked_table(table: Table, board: Board) -> Table:
    """A table or a figure of a sampled run says so, since it may be copied out alone."""
    if "sample" not in board.rules:
        return table
    rows = [[*row, board.rules["sample"]] for row in table.rows]
    return replace(table, header=[*table.header, "sample"], rows=rows)


def _marked(part: Part, board: Board) -> Part:
    if isinstance(part, Table):
        return marked_table(part, board)
    if isinstance(part, Folded):
        return replace(part, table=marked_table(part.table, board))
    if isinstance(part, Plot | Matrices) and (sample := sample_phrase(board.rules)):
        return replace(part, note=f"From a run on {sample}")
    return part


def _board_sections(heads: _Heads, looks: Looks, *, several: bool) -> Iterator[Section]:
    """Where a report has several boards, each title names its own."""
    board = heads.every
    opening: list[Part] = [settings_line(board.first.data, board.rules)]
    yield Section(board.name if several else "", [*opening, *map(Alert, alerts(board))])
    for title, parts in _sections(heads, looks):
        title = f"{board.name}: {title.lower()}" if several else title
        yield Section(title, [_marked(part, board) for part in parts])


def _write_report(runs: dict[str, Run], out: Path, options: ReportOptions) -> list[Board]:
    boards = boards_of(runs)
    chosen = chosen_heads(boards, options.heads)
    check_columns(options.columns, [s for b in boards for s in b.columns])
    drawn = chosen if options.heads else list(map(leading_heads, boards))
    sweeps = [s.name for own in chosen for d in own.drawn_delays for s in sweeps_at(own, d)]
    looks, several = curves.looks_of(drawn, sweeps), len(boards) > 1
    sections = [
        section
        for heads in map(_Heads, boards, chosen, drawn)
        for section in _board_sections(heads, looks, several=several)
    ]
    sections.insert(0 if several else len(sections), _for_a_paper(chosen, options))
    sections.insert(0, Section("", [*map(Alert, incomparable(boards))]))
    sections.append(
        Section("To reproduce", [p for own in runs.items() for p in _reproduction(*own)])
    )
    title = f"Replay of {boards[0].name}" if len(runs) == 1 else f"{len(runs)} replays compared"
    write_files(out, report_files(title, with_limits(sections, options)))
    return boards


def check_report_folder(out: Path) -> None:
    """Raise if a report in `out` could replace one of the user's files."""
    check_page(out, identities=False)
    check_folder(out, _FILES)


def build_report(
    given: Sequence[Run | Location], out: Path, options: ReportOptions | None = None
) -> list[Board]:
    with claimed(out, wait=True):  # From the reading on, since `out` may be the run itself.
        check_report_folder(out)
        runs = named_runs(given)
        if (out / SUMMARY).exists() and [is_saved_in(r, out) for r in runs.values()] != [True]:
            raise InputError(f"{out} holds a run, whose own report would be lost. Change --out.")
        with blaming_edits(runs.values()):
            return _write_report(runs, out, options or ReportOptions())
