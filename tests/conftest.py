import importlib
import pkgutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from click.testing import CliRunner

from evaluators.cli import main as replay_main
from stream.cli import main as store_main

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def pytest_collection_finish():
    """Commands import lazily. A module that was first imported during a test would keep, for all
    later tests, whatever that test had patched in the names that the module imports."""
    for package in map(importlib.import_module, ("stream", "evaluators", "extract")):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            with suppress(ModuleNotFoundError):  # An extra that is not installed.
                importlib.import_module(module.name)


@pytest.fixture(scope="session")
def real_data():
    if not DATA.is_dir():
        pytest.skip("the real data sets are not in ../shared/data")
    return DATA


@pytest.fixture(scope="session")
def shared_cases():
    if not (cases := DATA.with_name("cases")).is_dir():
        pytest.skip("the sample inputs are not in ../shared/cases")
    return cases


@pytest.fixture(autouse=True)
def _own_cache_folder(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("user-cache")
    monkeypatch.setattr("stream.neighbours.cache.user_cache_folder", lambda: folder)


@pytest.fixture(autouse=True)
def _own_import_path(tmp_path_factory):
    """A user's file puts its folder on `sys.path`, where it would hide a later test's modules."""
    before, base = set(sys.path), str(tmp_path_factory.getbasetemp())
    yield
    sys.path[:] = [entry for entry in sys.path if entry in before or not entry.startswith(base)]


@pytest.fixture
def interruptible():
    """A background shell ignores Ctrl-C, and its children would inherit that."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr("stream.neighbours.graph.BLOCK_ROWS", 100)


@pytest.fixture
def short_epochs(monkeypatch):
    """So that a few thousand rows go through lists, several epochs, batches and blocks."""
    from stream.neighbours.approx.search import Lengths

    lengths = Lengths(exact=512, lists=1, thrifty=False)
    monkeypatch.setattr("stream.neighbours.approx.search.LENGTHS", lengths)
    monkeypatch.setattr("stream.neighbours.graph.BLOCK_ROWS", 700)


class Command:
    def __init__(self, main):
        self.main = main

    def run(self, *arguments):
        return CliRunner().invoke(self.main, list(map(str, arguments)), catch_exceptions=False)

    def __call__(self, *arguments):
        result = self.run(*arguments)
        assert result.exit_code == 0, result.output
        return result

    def error(self, *arguments):
        """The message of a command that must fail."""
        result = self.run(*arguments)
        assert result.exit_code != 0
        assert result.stdout == ""
        assert sum(line.startswith("Error:") for line in result.stderr.splitlines()) == 1
        return result.stderr


class WithUsual(Command):
    """A command with usual options. Of two --name=value that may not repeat, the last stays."""

    def __init__(self, main, *usual):
        super().__init__(main)
        self.usual = usual

    def run(self, *arguments):
        words = [*self.usual, *map(str, arguments)]
        once = {name for p in self.main.params if not p.multiple for name in p.opts}
        names = [word.partition("=")[0] for word in words]
        overridden = [name in once and name in names[n + 1 :] for n, name in enumerate(names)]
        return super().run(
            *(word for word, gone in zip(words, overridden, strict=True) if not gone)
        )


@pytest.fixture
def feature_store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Command(store_main)


@pytest.fixture
def replay_stream(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Command(replay_main)
