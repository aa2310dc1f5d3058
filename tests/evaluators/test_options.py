"""Options are stated once, and mean the same as keywords, as flags and in a saved command."""

import shlex
from dataclasses import fields

import pytest

from evaluators.cli import main
from evaluators.options import Options
from evaluators.report.cli import main as report_main
from extract.cli import main as extract_main
from stream.cli import main as store_main
from tests.conftest import Command

FIELDS = [option.name for option in fields(Options)]


@pytest.mark.parametrize(
    ("command", "line"),
    [
        (main, "s --order shuffle --order=classes"),
        (main, "s --audit --head knn --head ncm --no-audit"),
        (report_main, "run --out a --out b"),
        (store_main, "import s --split train --split test --features x.npy"),
        (extract_main, "images s --size 8 --size 9"),
    ],
)
def test_an_option_that_does_not_repeat_is_refused_when_given_twice(command, line):
    assert "is given 2 times" in Command(command).error(*line.split())


@pytest.mark.parametrize(
    "given",
    [
        {"order": "classes:tasks=2", "orders": 3, "test_every": "10%", "labelled": 0.5},
        {"capacity": (5, "all"), "keep": "balanced", "tasks": 2, "delays": ("auto", 3)},
        {"order": "my rows.txt", "restore_norms": False, "audit": False, "warm_start": True},
    ],
)
def test_the_command_line_reads_back_as_the_same_options(given):
    options = Options(heads="knn:k=3", **given)
    parsed = main.make_context("replay-stream", shlex.split(options.command("s"))[1:]).params
    assert Options(**{name: parsed[name] for name in FIELDS} | {"cache": True}) == options
