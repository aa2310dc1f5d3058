import pytest

from evaluators.report.cli import main
from evaluators.report.figures import Drawn
from tests.conftest import Command


@pytest.fixture
def replay_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Command(main)


@pytest.fixture
def plots(monkeypatch):
    """The plots of the reports made since, by name. They are not drawn, which saves most time."""
    seen = {}

    def noted(plot):
        seen[plot.name] = plot
        return Drawn("", b"", b"")

    monkeypatch.setattr("evaluators.report.page.draw", noted)
    return seen
