"""Scores to the terminal, and to a folder with their page, plots and tables."""

import json
import shlex
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import click

from evaluators.identity.embeddings import Scores
from evaluators.identity.showing import parts_of
from evaluators.report.page import Alert, Code, Section, write_report
from evaluators.report.tables import Cell, Estimate, Table
from stream.atomic import replacing
from stream.progress import log
from stream.terminal import print_table

FORMAT = 1


def _cell(cell: Cell) -> str:
    if isinstance(cell, Estimate):
        return _cell(cell.value) + ("" if cell.deviation is None else f" ± {cell.deviation:.2f}")
    if cell is None or isinstance(cell, str):
        return cell or ""
    return f"{cell:,}" if isinstance(cell, int) else f"{cell:.2f}"


def _print(table: Table) -> None:
    header = [name if isinstance(name, str) else "\n".join(name) for name in table.header]
    left = [column for column, cell in enumerate(table.rows[0]) if isinstance(cell, str)]
    print_table(header, (list(map(_cell, row)) for row in table.rows), left)


def hand_over(
    protocol: str, scores: Scores, as_json: bool, out: Path | None, more: Sequence[Section] = ()
) -> None:
    scores = {"format": FORMAT, "protocol": protocol, **scores}
    table, legend, *_ = parts = parts_of(scores)
    for warning in scores["warnings"]:
        log.warning("%s", warning)
    if as_json:
        click.echo(json.dumps(scores))
    else:
        assert isinstance(table, Table)
        _print(table)
        click.echo(legend)
    if out:
        command = shlex.join(["score-identities", *sys.argv[1:]])
        sections = [
            Section("", [*map(Alert, scores["warnings"]), *parts]),
            *more,
            Section("Scoring", [Code(f"{command}\n# replay-stream {version('replay-stream')}")]),
        ]
        page = write_report(out, f"Identities: {protocol}", sections)
        with replacing(out / "scores.json") as temporary:
            temporary.write_text(json.dumps(scores, indent=1) + "\n")
        log.info("Report: %s", page)
