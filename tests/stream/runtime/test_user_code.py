"""A user's file gets the modules of its own folder, as they are now."""

import importlib
import os
import pickle
import sys

import pytest

from evaluators import replay
from stream import from_arrays
from stream.runtime.user_code import run_file
from tests.streams import labelled

AT_THE_TOP = "import helper\ndef value(): return helper.VALUE"
IN_A_FUNCTION = "def value():\n    from helper import VALUE\n    return VALUE"
THROUGH_ANOTHER = "from middle import VALUE\ndef value(): return VALUE"
IN_A_PACKAGE = "from kit.outer import value"
IN_A_PLAIN_FOLDER = "from plain_kit.inner import VALUE\ndef value(): return VALUE"
BY_NAME = "import importlib\nh = importlib.import_module('helper')\ndef value(): return h.VALUE"
HEAD = """
class Head:
    def learn(self, x, y): pass
    def predict(self, x): return [value()] * len(x)
"""
STATEMENTS = [AT_THE_TOP, IN_A_FUNCTION, THROUGH_ANOTHER, IN_A_PACKAGE, IN_A_PLAIN_FOLDER]


@pytest.fixture(autouse=True)
def _own_modules(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    yield
    for name in list(sys.modules):
        if name.partition(".")[0] in ("helper", "middle", "kit", "plain_kit"):
            del sys.modules[name]


def project(folder, value, head=AT_THE_TOP):
    """Every file keeps its size and time from one version to the next, as a .pyc cannot tell."""
    files = dict.fromkeys(["helper", "kit/inner", "plain_kit/inner"], f"VALUE = {value}") | {
        "head": head,
        "middle": "from helper import VALUE",
        "kit/__init__": "",
        "kit/outer": "def value():\n    from .inner import VALUE\n    return VALUE",
    }
    for name, text in files.items():
        (path := folder / f"{name}.py").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
        os.utime(path, (10**9, 10**9))
    return folder / "head.py"


def answers(paths, **options):
    """The last prediction of a head in each of these files, which predicts `value()`."""
    for path in paths:
        path.write_text(path.read_text() + HEAD)
    store = from_arrays(labelled(0, 9)[0], [0, 1, 2] * 3)
    run = replay(store, [f"{path}:Head" for path in paths], audit=False, **options)
    return tuple(result.online[-1] for result in run.results)


def value(path):
    return run_file(path)[0].value()


@pytest.mark.parametrize("head", STATEMENTS)
def test_two_folders_keep_their_own_modules_of_one_name(tmp_path, head):
    a, b = (project(tmp_path / str(n), n, head) for n in (1, 2))
    assert list(map(value, [a, b, a, b])) == [1, 2, 1, 2]


@pytest.mark.parametrize("head", STATEMENTS)
def test_an_edit_shows_in_the_next_run(tmp_path, head):
    assert [value(project(tmp_path, n, head)) for n in (1, 2, 1)] == [1, 2, 1]


@pytest.mark.parametrize("head", STATEMENTS)
def test_the_digest_follows_imported_code_and_nothing_else(tmp_path, head):
    first = run_file(project(tmp_path / "a", 1, head))[1]
    assert run_file(project(tmp_path / "a", 2, head))[1] != first
    path = project(tmp_path / "b", 1, head)
    path.with_name("unused.py").write_text("import helper")
    assert run_file(path)[1] == first


def test_the_digest_is_the_one_that_unfinished_jobs_hold(tmp_path):
    assert (
        run_file(project(tmp_path, 1, IN_A_PACKAGE + "\nimport middle"))[1]
        == "6b15e1f9bf6a29b408755212c316aa0e"
    )


def test_a_module_elsewhere_on_the_path_is_followed_too(tmp_path):
    sys.path.append(str(tmp_path / "common"))
    (head := tmp_path / "head.py").write_text(THROUGH_ANOTHER)
    found = []
    for number in 3, 4:
        project(tmp_path / "common", number)
        found.append(run_file(head))
    assert [module.value() for module, _ in found] == [3, 4]
    assert found[0][1] != found[1][1]


def test_installed_packages_come_first_and_a_helpers_objects_can_be_pickled(tmp_path):
    path = project(tmp_path, "type('VALUE', (), {})", f"import click, colorsys\n{AT_THE_TOP}")
    for name in "click", "colorsys":
        path.with_name(f"{name}.py").write_text("raise SystemExit")
    module, _ = run_file(path)
    assert module.click.command
    assert pickle.loads(pickle.dumps(module.value())) is module.value()


@pytest.mark.parametrize("debug", [False, True])
def test_replays_in_one_process_run_each_heads_own_helper(tmp_path, debug):
    for values in (0, 1), (2, 0):
        paths = [project(tmp_path / f, v, IN_A_FUNCTION) for f, v in zip("ab", values, strict=True)]
        assert answers(paths, debug=debug) == values


def test_each_trial_finds_its_own_module_by_name(tmp_path):
    assert answers([project(tmp_path / str(n), n, BY_NAME) for n in (1, 2)]) == (1, 2)


def test_a_module_that_a_notebook_imported_before_its_edit_is_taken_as_it_is_now(tmp_path):
    sys.path.insert(0, str(project(tmp_path, 1).parent))
    helper = importlib.import_module("helper")
    assert answers([project(tmp_path, 2)]) == (2,)
    assert (sys.modules["helper"], helper.VALUE) == (helper, 1)
