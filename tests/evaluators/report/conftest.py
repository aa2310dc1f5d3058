import pytest

from evaluators.report.cli import main
from tests.conftest import Command


@pytest.fixture
def replay_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Command(main)
