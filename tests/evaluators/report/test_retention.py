"""What a report says of class orders, retention over time and storage."""

from pathlib import Path

import numpy as np
import pytest

from evaluators import replay
from stream import from_arrays
from tests.evaluators.report.reading import alerts, page, table
from tests.streams import labelled, stored

X, Y = labelled(0, 900, classes=6)
X += 2 * np.eye(6, dtype="f")[Y]
STORE = from_arrays(X[:700], Y[:700], test=(X[700:], Y[700:]))
TASKS = {"order": "classes:tasks=3", "test_every": "task"}
pytestmark = pytest.mark.usefixtures("replay_report")


def test_a_stream_stored_class_by_class_is_ranked_by_retention(plots, replay_stream, tmp_path):
    rows = Y[:700].argsort(kind="stable")
    stored(tmp_path / "s", train=(X[rows], Y[rows]), test=(X[700:], Y[700:]))
    output = replay_stream("s", "--head=sgd", "--head=ncm", "--no-audit", "--out=run").stdout
    ncm, sgd = table("run", "leaderboard")
    assert (ncm["head"], list(ncm)[2]) == ("ncm", "IR_all")
    assert float(sgd["a_T"]) > float(ncm["a_T"])
    assert float(sgd["minus the best"]) == pytest.approx(
        float(sgd["IR_all"]) - float(ncm["IR_all"])
    )
    assert output.index("ncm") < output.index("sgd")
    assert "class by class" in output
    assert "class by class" in alerts("run")[0]
    assert not replay(STORE, "blind").data["class_ordered"]


def test_orders_of_one_store_are_one_line_also_across_runs(plots, replay_report):
    results = replay(STORE, "sgd", orders=2, out="a", **TASKS).results
    results += replay(STORE, "sgd", out="b", **TASKS | {"order": "classes:tasks=3,seed=1"}).results
    replay(STORE, "sgd", out="again", report=False, **TASKS)
    assert "ranked apart" not in replay_report("a", "b", "again", "--out=both").stderr
    assert table("both", "leaderboard")[0]["notes"] == "3 orders"
    (row,) = (row for row in table("both", "retention") if row["head"] == "sgd")
    for name in ("A_last", "A_avg", "A_auc", "forgetting", "backward_transfer"):
        values = [result.retention[name] for result in results]
        assert float(row[name]) == pytest.approx(np.mean(values))
        assert float(row[f"{name} deviation"]) == pytest.approx(np.std(values, ddof=1))
    for field, drawn in ("seen", plots["seen"].lines[0].y), ("tasks", plots["tasks"].panels["sgd"]):
        np.testing.assert_allclose(drawn, np.mean([r.retention[field] for r in results], axis=0))
    assert r"A\textsubscript{avg}" in Path("both/tables/paper.tex").read_text()
    replay(STORE, "sgd", order="classes:tasks=2", test_every="task", out="other", report=False)
    assert "(order)" in replay_report("a", "other", "--out=both").stderr


def test_accuracy_is_plotted_against_rows_and_bytes(plots):
    run = replay(STORE, ["knn", "ncm"], capacity=[100, 10, "all"], keep="balanced", out="run")
    (knn, ncm), state = plots["storage_ir"].lines, len(run.classes) * 7 * 8
    assert (knn.name, knn.x, ncm.x) == ("knn, balanced", [280, 2800, 19600], [state])
    assert knn.y == [run.results[at].IR["all"] for at in (1, 0, 2)]
    assert ncm.y == [run.results[3].IR["all"]]
    assert [(row["rows"], row["bytes"]) for row in table("run", "storage")][1] == ("10", "280")
    heads = {row["head"] for row in table("run", "leaderboard")}
    assert heads > {"knn", "knn (10 balanced)", "knn (100 balanced)"}


@pytest.mark.slow
def test_the_figures_are_drawn_and_the_run_can_be_made_again():
    for _ in range(2):
        replay(STORE, ["knn", "sgd"], capacity=[20, "all"], out="run", audit=False, **TASKS)
    for name in ("seen", "all", "tasks", "storage", "storage_ir"):
        assert Path(f"run/figures/{name}.pdf").read_bytes().startswith(b"%PDF")
        assert f'id="plot-{name}"' in page("run")
