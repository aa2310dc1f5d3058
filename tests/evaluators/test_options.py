"""The command, the function and the classes of options agree, so none can be forgotten."""

import inspect
import shlex
from dataclasses import fields

import pytest

from evaluators import replay
from evaluators.cli import main
from evaluators.options import Options

FIELDS = {option.name: option for group in fields(Options) for option in fields(group.type)}


def test_each_option_is_a_keyword_a_field_and_a_flag_with_one_default():
    keywords = dict(list(inspect.signature(replay).parameters.items())[1:])
    flags = {option.name for option in main.params} - {"store", "version", "list_heads"}
    assert set(keywords) == set(FIELDS) == flags - {"part", "plan", "no_cache"}
    usual = Options.of(**{name: keyword.default for name, keyword in keywords.items()})
    assert usual == Options.of(heads=("acm", "blind"))


def test_replay_hands_on_every_keyword(monkeypatch):
    monkeypatch.setitem(replay.__globals__, "run_replay", lambda _, options: options)
    given = {name: f"some {name}" for name in FIELDS}
    assert replay("store", **given) == Options.of(**given)


@pytest.mark.parametrize(
    "given",
    [
        {"order": "classes:tasks=2", "orders": 3, "test_every": "10%", "labelled": 0.5},
        {"capacity": (5, "all"), "keep": "balanced", "tasks": 2, "delays": ("auto", 3)},
        {"order": "my rows.txt", "restore_norms": False, "audit": False, "warm_start": True},
    ],
)
def test_the_command_line_reads_back_as_the_same_options(given):
    options = Options.of(heads="knn:k=3", **given)
    parsed = main.make_context("replay-stream", shlex.split(options.command("s"))[1:]).params
    assert Options.of(**{name: parsed[name] for name in FIELDS} | {"cache": True}) == options
