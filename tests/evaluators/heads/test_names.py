"""--head NAME=SPEC."""

import json
import shlex
from pathlib import Path

import pytest

from evaluators import Head, replay
from evaluators.heads.spec import name_and_spec
from tests.streams import labelled, stored

NEAREST = "def rule(labels, similarities, ages, base=None):\n    return labels[:, 0]\n"


@pytest.fixture(autouse=True)
def _files(replay_stream):
    for name in "own.py", "lr=1/own.py", "a=own.py", "b=knn.py":
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(NEAREST)
    stored(Path("s").resolve(), train=labelled(0, 200))


@pytest.mark.parametrize(
    "spec",
    [
        *("knn", "knn:k=5", " knn : k=5,ties=smallest", "ridge:penalty=1|10", "own.py"),
        *("own.py:rule:base=ncm", "lr=1/own.py:rule", "a=own.py:rule:k=3", "b=knn.py"),
        "missing.py:rule:base=ncm",
    ],
)
def test_a_spec_as_it_stands_has_no_name(spec):
    assert name_and_spec(spec) == (None, spec)


@pytest.mark.parametrize("name", ["5-NN", "kNN (k=5)", "ours: fast, small", "knn", "=1+1", "猫"])
@pytest.mark.parametrize("spec", ["ncm", "knn:k=5", "own.py:rule:base=ncm", "lr=1/own.py:rule"])
def test_a_name_ends_where_a_spec_starts(name, spec):
    assert name_and_spec(f"{name}={spec}") == (name, spec)


def test_a_name_changes_no_prediction_and_the_command_repeats_it(replay_stream):
    heads = ["5-NN=knn:k=5", "knn:k=5", Head("own.py:rule", name="it's mine", k=3), "a=own.py:rule"]
    run = replay("s", [*heads, Head("knn", name="knn:odd", k=2)], out="run", report=False)
    assert [(result.head, result.named) for result in run.results] == [
        *(("5-NN", True), ("knn:k=5", False), ("it's mine", True)),
        *(("a=own.py:rule", False), ("knn:odd", True)),
    ]
    assert run.results[0].online.tolist() == run.results[1].online.tolist()
    replay_stream(*shlex.split(run.command)[1:], "--out=again")
    again = json.loads(Path("again/summary.json").read_text())["results"]
    assert [(r["options"], r["a_T"]) for r in again] == [(r.options, r.a_T) for r in run.results]
    assert [r["head"] for r in again] == [*(r.head for r in run.results[:4]), "knn:k=2"]


@pytest.mark.parametrize(
    ("head", "cause"),
    [
        ("mine=kn:k=5", "Unknown head 'kn'"),
        ("mine=knn:kk=5", "Unknown knn option 'kk'"),
        ("mine=missing.py:rule", "Error: missing.py does not exist"),
        ("lr=2/own.py:rule", "lr=2/own.py does not exist"),
        ("knn,k=5", "Unknown head 'knn,k=5'"),
        ("mine=", "Unknown head 'mine='"),
        ("=knn", "has no name"),
        ("x" * 300 + "=kn.py", "kn.py does not exist"),
    ],
)
def test_a_mistake_is_blamed_on_the_right_part(head, cause, replay_stream):
    assert cause in replay_stream.error("s", f"--head={head}")
