"""What the report of one run holds, against the predictions themselves."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest

from evaluators import replay
from evaluators.report.curves import POINTS
from evaluators.report.figures import draw
from stream import from_arrays
from tests.evaluators.report.reading import alerts, page, table
from tests.streams import labelled, stored

X, Y = labelled(0, 500)
pytestmark = pytest.mark.usefixtures("plots", "replay_report")


def summary(folder="run"):
    return json.loads(Path(folder, "summary.json").read_text())


def long_run(rows, out):
    rng = np.random.default_rng(0)
    y, held = rng.integers(30, size=rows) ** 2 // 30, rng.integers(9, size=rows // 3)
    guesses = [np.where(rng.random(len(t)) < np.linspace(0, 1, len(t)), t, 0) for t in (y, held)]
    for name, array in zip("ot", guesses, strict=True):
        np.save(name, array)
    store = from_arrays(np.ones((rows, 1)), y, test=(np.zeros((len(held), 1)), held))
    replay(store, [], predictions="p=o.npy,t.npy", unscored=7, out=out)
    return y[7:], (guesses[0] == y)[7:], guesses[1] == held


@pytest.mark.parametrize("rows", [30, 1234, 50_001])
def test_every_point_and_class_is_exact(rows, plots):
    y, hits, test_hits = long_run(rows, "run")
    a_t, windowed, ir_h = (plots[name].lines[0] for name in ("a_t", "windowed", "ir_h"))
    assert (len(a_t.x), a_t.x[-1], ir_h.x[-1]) == (min(POINTS, rows - 7), rows, len(test_hits))
    assert a_t.y.tolist() == [hits[: t - 7].mean() for t in a_t.x]
    assert ir_h.y.tolist() == [test_hits[-h:].mean() for h in ir_h.x.astype(int)]
    assert windowed.y.tolist() == [part.mean() for part in np.split(hits, windowed.x[:-1] - 7)]
    each = {str(label): hits[y == label].mean() for label in np.unique(y)}
    (row,) = (row for row in table("run", "classes") if row["head"] == "p")
    assert float(row["balanced"]) == pytest.approx(np.mean(list(each.values())))
    worst = [row for row in table("run", "worst_classes") if row["head"] == "p"]
    assert [float(row["accuracy"]) for row in worst] == sorted(each.values())[:10]
    assert all(each[row["class"]] == float(row["accuracy"]) for row in worst)


def test_the_blind_baseline_comes_unasked_at_each_delay(plots):
    bursts = np.random.default_rng(0).integers(9, size=60).repeat(8)
    run = replay(from_arrays(X[:480], bursts), "knn", delays=[0, 2, 5, 20], out="run")
    rows = table("run", "leaderboard")
    blind = {int(r["delay"]): float(r["a_T"]) for r in rows if r["notes"] == "sees no feature"}
    assert blind == {result.delay: result.a_T for result in run.baselines}
    assert blind[0] == np.sum(bursts[1:] == bursts[:-1]) / 480
    knn = plots["delay"].lines[0]
    assert (knn.x, knn.y) == ([0, 2, 5, 20], [result.a_T for result in run.results])
    assert {"a_t-delay0", "cost-delay5", "windowed-delay20"} < set(plots)
    (rival,) = alerts("run")
    assert f"--delay {run.audit['delay']}" in rival


def test_the_command_reproduces_the_run(replay_stream, tmp_path):
    stored(tmp_path / "my store", train=(X[:400], Y[:400]), test=(X[400:], Y[400:]))
    replay_stream(
        *("my store", "--head=knn:k=3", "--head=sgd", "--seeds=2", "--delay=auto", "--delay=50"),
        *("--ir=10%", "--metric=euclidean", "--scale=online", "--no-restore-norms", "--batch=4"),
        *("--rows=390", "--unscored=3", "--graph-k=5", "--no-cache", "--out=run"),
    )
    first = summary()
    for shown in first["command"], np.__version__, *first["data"]["fingerprints"].values():
        assert shown in page("run")
    replay_stream(*shlex.split(first["command"])[1:], "--out=again")
    assert table("again", "leaderboard") == table("run", "leaderboard")
    assert all(summary("again")[key] == first[key] for key in ("command", "protocol", "data"))


def test_the_audit_and_the_report_switch_off_and_only_our_files_are_replaced(replay_stream):
    stored(Path("s").resolve(), train=(X, Y))
    replay_stream("s", "--delay=0", "--delay=3", "--out=run")
    (mine := Path("run/tables/mine.csv")).touch()
    replay_stream("s", "--no-audit", "--out=run")
    assert summary()["audit"] is None
    assert "The audit was switched off" in page("run")
    assert not [*Path("run").glob("*/*delay*"), *Path("run").glob("*/blind*")]
    replay_stream("s", "--no-report", "--out=run")
    assert [*Path("run").glob("*.html"), *Path("run").glob("[ft]*/*")] == [mine]
    Path("run/report.html").write_text("Mine")
    assert "not from replay-stream" in replay_stream.error("s", "--out=run")
    assert page("run") == "Mine"


@pytest.mark.parametrize("others", [[], ["knn"]])
def test_a_failed_head_is_named_and_not_ranked(others):
    def broken(labels, similarities, ages):
        raise ValueError("no luck")

    replay(from_arrays(X, Y), [broken, *others], out="run", audit=False)
    (alert,) = alerts("run")
    assert "broken" in alert
    assert "no luck" in alert
    assert ('id="leaderboard"' in page("run")) == bool(others)


@pytest.mark.parametrize(("rows", "classes"), [(1, 1), (2, 2), (50, 1), (50, 50)])
@pytest.mark.slow
def test_the_smallest_streams_have_a_report(rows, classes, monkeypatch):
    if rows == 1:  # Only one, since drawing is slow.
        monkeypatch.setattr("evaluators.report.page.draw", draw)
    y = np.arange(rows) % classes
    run = replay(from_arrays(X[:rows], y, test=(X[-2:], [0, 1])), "knn", out="run")
    (row,) = (row for row in table("run", "leaderboard") if row["head"] == "knn")
    assert float(row.get("a_T low") or 0) <= run.results[0].a_T == float(row["a_T"])
    assert "nan" not in page("run")


def test_an_approximate_search_shows_its_audited_recall(replay_report, plots):
    store = from_arrays(X[:400], Y[:400], test=(X[400:], Y[400:]))
    replay(store, "knn", out="exact")
    assert "Exact 16-neighbour graph" in page("exact")
    audit = replay(store, "knn", search="approx", out="run").search["audit"]
    assert "Recall@16 is {recall:.4f} ({interval[0]:.4f}".format(**audit) in page("run")
    assert plots["recall"].lines[0].y == [span["recall"] for span in audit["over_time"]]
    (row,), (head,) = table("run", "search"), audit["heads"]
    assert float(row["change in a_T low"]) == head["interval"][0]
    assert float(row["change in IR_all high"]) == head["test"]["interval"][1]
    assert "approximate search" in {row["notes"] for row in table("run", "leaderboard")}
    assert "missed its recall" not in page("run")
    saved = summary()
    saved["search"]["audit"]["test"]["recall"] = 0.9
    Path("run/summary.json").write_text(json.dumps(saved))
    assert "missed its recall of 0.98 on the test split" in replay_report("run", "--out=run").stdout
    assert "missed its recall" in alerts("run")[-1]
