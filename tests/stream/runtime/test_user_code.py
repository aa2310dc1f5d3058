"""A user's file gets the modules of its own folder, as they are now."""

import importlib
import os
import pickle
import sys

import pytest

from evaluators import replay
from stream import from_arrays
from stream.runtime.user_code import code_digest, run_file
from tests.streams import labelled

AT_THE_TOP = "import helper\ndef value(): return helper.VALUE"
IN_A_FUNCTION = "def value():\n    from helper import VALUE\n    return VALUE"
THROUGH_ANOTHER = "from middle import VALUE\ndef value(): return VALUE"
IN_A_PACKAGE = "from kit.outer import value"
IN_A_PLAIN_FOLDER = "from plain_kit.inner import VALUE\ndef value(): return VALUE"
BY_NAME = "import importlib\nh = importlib.import_module('helper')\ndef value(): return h.VALUE"
STATEMENTS = [AT_THE_TOP, IN_A_FUNCTION, THROUGH_ANOTHER, IN_A_PACKAGE, IN_A_PLAIN_FOLDER]


@pytest.fixture(autouse=True)
def _own_modules(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    yield
    for name in list(sys.modules):
        if name.partition(".")[0] in ("helper", "middle", "kit", "plain_kit", "settings"):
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


@pytest.mark.parametrize("head", [*STATEMENTS, BY_NAME])
def test_two_folders_keep_their_own_modules_of_one_name(tmp_path, head):
    a, b = (run_file(project(tmp_path / str(n), n, head)) for n in (1, 2))
    assert [a.value(), b.value(), a.value(), b.value()] == [1, 2, 1, 2]


@pytest.mark.parametrize("head", [*STATEMENTS, BY_NAME])
def test_an_edit_shows_in_the_next_run(tmp_path, head):
    assert [run_file(project(tmp_path, n, head)).value() for n in (1, 2, 1)] == [1, 2, 1]


@pytest.mark.parametrize("head", STATEMENTS)
def test_the_digest_follows_imported_code_and_nothing_else(tmp_path, head):
    first = code_digest(run_file(project(tmp_path / "a", 1, head)))
    assert code_digest(run_file(project(tmp_path / "a", 2, head))) != first
    path = project(tmp_path / "b", 1, head)
    path.with_name("unused.py").write_text("import helper")
    assert code_digest(run_file(path)) == first


def test_a_module_elsewhere_on_the_path_is_followed_too(tmp_path):
    sys.path.append(str(tmp_path / "common"))
    (head := tmp_path / "head.py").write_text(THROUGH_ANOTHER)
    found = []
    for value in 3, 4:
        project(tmp_path / "common", value)
        found.append(run_file(head))
    assert [module.value() for module in found] == [3, 4]
    assert len(set(map(code_digest, found))) == 2


def test_the_program_shares_an_unedited_module_and_keeps_its_own_of_the_same_name(tmp_path):
    path = project(tmp_path / "a", 1, f"import settings\n{AT_THE_TOP}")
    path.with_name("settings.py").write_text("RATE = 0")
    sys.path.append(str(path.parent))
    importlib.import_module("settings").RATE = 5
    own = importlib.import_module("helper")
    assert run_file(project(tmp_path / "b", 2)).value() == 2
    assert importlib.import_module("helper") is own
    assert run_file(path).helper is own
    edited = run_file(project(path.parent, 3, path.read_text()))
    assert (edited.value(), edited.settings.RATE) == (3, 5)


def test_installed_packages_come_first_and_a_helpers_objects_can_be_pickled(tmp_path):
    path = project(tmp_path, "type('VALUE', (), {})", f"import click, colorsys\n{AT_THE_TOP}")
    for name in "click", "colorsys":
        path.with_name(f"{name}.py").write_text("raise SystemExit")
    module = run_file(path)
    assert module.click.command
    assert pickle.loads(pickle.dumps(module.value())) is module.value()


def test_replays_in_one_process_run_each_heads_own_helper(tmp_path):
    head = (
        "class Head:\n"
        "    def learn(self, x, y): pass\n"
        "    def predict(self, x):\n"
        "        import helper\n"
        "        return [helper.VALUE] * len(x)\n"
    )
    store = from_arrays(labelled(0, 9)[0], [0, 1, 2] * 3)
    for values in (0, 1), (2, 0):
        paths = [project(tmp_path / f, v, head) for f, v in zip("ab", values, strict=True)]
        run = replay(store, [f"{path}:Head" for path in paths], audit=False)
        assert tuple(result.online[-1] for result in run.results) == values
