import json

import pytest

from evaluators.identity.cli import main
from tests.conftest import Command


class Scoring(Command):
    def json(self, *arguments):
        return json.loads(self(*arguments, "--json").stdout)


@pytest.fixture
def score(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Scoring(main)
