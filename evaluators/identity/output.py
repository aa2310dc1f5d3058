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
from evaluators.report.folder import check_ours, check_page
from evaluators.report.page import Alert, Code, Section, write_report
from evaluators.report.tables import Table
from stream.runtime.atomic import claimed
from stream.runtime.progress import log
from stream.runtime.terminal import print_table

FORMAT = 1
SCORES = "scores.json"
_TITLES = {
    "retrieval": "Retrieval of unseen identities",
    "centres": "Nearest class centre",
    "pairs": "Verification of pairs",
    "distractors": "Identification among distractors",
    "steps": "Unseen identities, step by step",
}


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
        print_table(*table.plain())
        click.echo(legend)
    if out:
        command = shlex.join(["score-identities", *sys.argv[1:]])
        sections = [
            Section("", [*map(Alert, scores["warnings"]), *parts]),
            *more,
            Section("Scoring", [Code(f"{command}\n# replay-stream {version('replay-stream')}")]),
        ]
        content = json.dumps(scores, indent=1).encode() + b"\n"
        with claimed(out, wait=True):
            check_page(out)
            check_ours(out / SCORES, FORMAT, "protocol", "score-identities")
            page = write_report(out, _TITLES[protocol], sections, {SCORES: content})
        log.info("Report: %s", page)
