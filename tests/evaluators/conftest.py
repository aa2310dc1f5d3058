import pytest

from evaluators.report.figures import Drawn


@pytest.fixture
def plots(monkeypatch):
    """The plots of the reports made since, by name. They are not drawn, which saves most time."""
    seen = {}

    def noted(plot):
        seen[plot.name] = plot
        return Drawn("", b"", b"")

    monkeypatch.setattr("evaluators.report.page.draw", noted)
    return seen
