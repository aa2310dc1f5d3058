"""No command removes or replaces a file that it did not write."""

import errno
import shutil
from pathlib import Path

import pytest

from evaluators import load_run, replay
from evaluators.report.cli import main as report_main
from tests.compatibility.making import RELEASES
from tests.conftest import Command
from tests.streams import labelled, snapshot, stored

OF_A_REPORT = ["figures/cost.pdf", "figures/recall.png", "tables/paper.tex", "report.html"]
OF_A_RUN = ["a_t.csv", "ir_h.csv", "counts.npz", "predictions/000-online.npy", "figures"]


@pytest.fixture(autouse=True)
def _store(tmp_path, plots):
    stored(tmp_path / "s", train=labelled(0, 60), test=labelled(1, 9))


def mine(*names):
    for name in names:
        Path("paper", name).parent.mkdir(parents=True, exist_ok=True)
        Path("paper", name).write_text("mine")


@pytest.mark.parametrize("name", OF_A_REPORT + OF_A_RUN)
def test_a_users_file_in_the_way_is_named_before_any_work(name, replay_stream, tmp_path):
    mine(name)
    before = snapshot(tmp_path)
    assert f"paper/{name} is not from replay-stream" in replay_stream.error("s", "--out=paper")
    assert snapshot(tmp_path) == before
    if name in OF_A_REPORT:
        replay_stream("s", "--out=run", "--no-report")
        assert f"paper/{name} is not" in Command(report_main).error("run", "--out=paper")
        assert Path("paper", name).read_text() == "mine"


def test_without_a_report_a_users_figures_stay(replay_stream):
    mine(*OF_A_REPORT[:3])
    for _ in range(2):
        replay_stream("s", "--out=paper", "--no-report")
    assert {Path("paper", name).read_text() for name in OF_A_REPORT[:3]} == {"mine"}


def test_a_file_added_to_a_run_is_not_taken_for_the_runs(replay_stream):
    replay_stream("s", "--out=paper")
    mine("figures/recall.png", "predictions/007-test.npy")
    assert "predictions/007-test.npy is not" in replay_stream.error("s", "--out=paper")
    Path("paper/predictions/007-test.npy").rename("paper/predictions/old.npy")
    replay_stream("s", "--out=paper", "--no-report")
    left = {path.name for path in Path("paper").glob("[ft]*/*")}
    assert left == {"recall.png"}
    assert Path("paper/predictions/old.npy").exists()


def test_a_folder_of_the_first_release_is_replaced(replay_stream):
    shutil.copytree(RELEASES / "0.1.0/run", "paper")
    replay_stream("s", "--head=knn", "--out=paper")
    assert len(list(Path("paper/predictions").iterdir())) == 2


def test_a_run_with_results_that_the_new_one_lacks_is_kept_aside(replay_stream):
    def run(*options):
        return replay_stream("s", "--out=paper", *options).stderr

    assert "earlier" not in run("--head=knn") + run("--head=ncm", "--head=knn", "--ir=3")
    before = load_run("paper").records()
    assert "that run is kept in paper/earlier-1" in run("--head=knn", "--ir=3")
    assert load_run("paper/earlier-1").records() == before
    assert Path("paper/earlier-1/report.html").exists()
    assert "paper/earlier-2" in run("--head=knn")
    assert "paper/earlier-3" in run("--head=knn", "--metric=euclidean")


def test_scores_are_shown_even_if_saving_fails(replay_stream, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    a_T = f"{replay('s', 'ncm').results[0].a_T:.4f}"
    monkeypatch.setattr("evaluators.run_folder.write_npy", full)
    output = replay_stream.run("s", "--head=ncm", "--out=paper")
    assert (output.exit_code, a_T in output.stdout) == (1, True)
    with pytest.raises(OSError, match="No space"):
        replay("s", "ncm", out="paper")
    assert a_T in caplog.text


def test_a_cache_folder_keeps_the_users_own_digests(replay_stream, monkeypatch):
    monkeypatch.setattr("stream.neighbours.digests.SETTLED_NANOSECONDS", -(10**18))
    monkeypatch.setattr("stream.neighbours.digests.ALWAYS_HASHED_BYTES", 0)
    Path("paper").mkdir()
    for text in '{"my.tar": "sha256:1234"}', '{"format": 1, "files": []}', "not JSON":
        Path("paper/digests.json").write_text(text)
        assert "so it stays" in replay_stream("s", "--cache=paper").stderr
        assert Path("paper/digests.json").read_text() == text
