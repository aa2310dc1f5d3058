"""Every command that reads text tables takes the --encoding that its refusal names."""

import json
from pathlib import Path

import numpy as np
import pytest

from evaluators.identity.cli import main as score_identities
from extract.cli import main as extract_features
from extract.continual.cli import main as train_continual
from stream import import_split
from tests.conftest import Command

LABELS = ["café", "thé"] * 4


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.random.default_rng(0).normal(np.tile(np.eye(2), (4, 1)), 0.01))
    Path("y.txt").write_text("\n".join(LABELS), "cp1252")


def test_predictions_and_an_order(replay_stream):
    import_split("s", "x.npy", "y.txt", encoding="cp1252")
    Path("order.txt").write_text("Début\n\nrow\n" + "\n".join("76543210"), "cp1252")
    command = "s", "--predictions=y.txt", "--predictions-order=stored", "--order=order.txt"
    assert "--encoding" in replay_stream.error(*command)
    replay_stream(*command, "--head=blind", "--encoding=cp1252", "--out=run", "--no-report")
    results = json.loads(Path("run/summary.json").read_text())["results"]
    assert max(result["a_T"] for result in results) == 1


def test_the_labels_of_identities():
    score, command = Command(score_identities), ("retrieval", "x.npy", "--labels=y.txt", "--json")
    assert "--encoding" in score.error(*command)
    assert json.loads(score(*command, "--encoding=cp1252").stdout)["top1"] == 100


@pytest.mark.parametrize("main", [extract_features, train_continual])
def test_a_list_of_images(main):
    Path("list.csv").write_text("path,label\n../café.png,a\n", "cp1252")
    Path("net.py").write_text("from torch.nn import Flatten\ndef net(): return Flatten()\n")
    command = "list.csv", "out", "--backbone=net.py:net", "--size=8"
    assert "--encoding" in Command(main).error(*command)
    assert "'../café.png' leads outside" in Command(main).error(*command, "--encoding=cp1252")
