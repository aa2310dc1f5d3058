"""`replay-report` on several runs."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from evaluators import Head, replay
from stream import from_arrays
from tests.evaluators.report.reading import alerts, page, table
from tests.streams import labelled, snapshot, stored

X, Y = labelled(0, 400)
STORE = from_arrays(X[:300], Y[:300], test=(X[300:], Y[300:]))
pytestmark = pytest.mark.usefixtures("plots", "replay_report")


def saved(out, heads="knn", store=STORE, **options):
    return replay(store, heads, out=out, report=False, **options).results


def test_runs_on_the_same_rows_share_a_leaderboard_with_imported_predictions(replay_report):
    ours = saved("a", ["knn", "ncm"])
    resharded = stored(Path("s").resolve(), 64, train=(X[:300], Y[:300]), test=(X[300:], Y[300:]))
    np.save("p.npy", Y[:300])
    ours += saved("b", "knn", resharded, predictions="theirs=p.npy", ir=10)[1:]
    output = replay_report("a", "b/summary.json", "a", "--out=report")
    assert "ranked apart" not in output.stderr + page("report")
    rows = {row["head"]: row for row in table("report", "leaderboard")}
    assert len(table("report", "leaderboard")) == len(rows) == 4
    for result in ours:
        assert float(rows[result.head]["a_T"]) == result.a_T
        assert f"\n{result.head} " in output.stdout
    assert float(rows["ncm"]["minus the best"]) == ours[1].a_T - 1
    assert (bool(rows["knn"]["IR_10"]), rows["ncm"]["IR_10"]) == (True, "")
    assert "not checked for leaks" in rows["theirs"]["notes"]
    assert len(table("report", "differences")) == 6


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"store": from_arrays(X[:300] * 2, Y[:300], test=(X[300:], Y[300:]))}, "(features)"),
        ({"store": from_arrays(X[:300], Y[:300], test=(X[300:], Y[:100]))}, "(labels)"),
        ({"metric": "euclidean"}, "(metric)"),
        ({"batch": 8}, "(batch)"),
        ({"unscored": 8}, "(unscored)"),
        ({"rows": 200}, "rows)"),
    ],
)
def test_other_data_or_rules_are_ranked_apart_with_a_warning(options, cause, replay_report):
    (a,), (b,) = saved("a"), saved("b", **options)
    assert cause in replay_report("a", "b", "--out=report").stderr
    assert cause in alerts("report")[0]
    for number, result in (1, a), (2, b):
        rows = table("report", f"leaderboard-data{number}")
        assert [float(row["a_T"]) for row in rows if row["head"] == "knn"] == [result.a_T]


def test_the_paper_table_has_each_data_set_and_the_spread_over_seeds(replay_report, plots):
    x, y = labelled(1, 200)
    first, second = (
        stored(Path(name).resolve(), train=(f[:150], t[:150]), test=(f[150:], t[150:]))
        for name, f, t in (("first", X, Y), ("second", x, y))
    )
    seeds = saved("a", "ranpac:width=8", first, seeds=2)
    seeds += saved("b", "ranpac:seed=2,width=8", first)
    knn, ranpac = saved("c", ["knn", "ranpac:width=8"], second)
    replay_report("a", "b", "c", "--out=report")
    rows = {row.pop("head"): row for row in table("report", "paper")}
    assert list(rows) == ["ranpac:width=8", "knn", "blind (best window)"]
    online, test = [r.a_T for r in seeds], [r.IR["all"] for r in seeds]
    assert {name: float(cell) for name, cell in rows["ranpac:width=8"].items()} == pytest.approx(
        {
            "first a_T": np.mean(online),
            "first a_T deviation": np.std(online, ddof=1),
            "first IR_all": np.mean(test),
            "first IR_all deviation": np.std(test, ddof=1),
            "second a_T": ranpac.a_T,
            "second IR_all": ranpac.IR["all"],
        }
    )
    assert (rows["knn"]["first a_T"], float(rows["knn"]["second a_T"])) == ("", knn.a_T)
    assert f"{np.mean(online):.4f} $\\pm$" in Path("report/tables/paper.tex").read_text()
    looks = {(line.name, line.style[:2]) for plot in plots.values() for line in plot.lines}
    assert len(looks) == len(dict(looks))


def test_one_name_for_two_heads_is_told_apart(replay_report):
    for out, k in ("x/run", 1), ("y/run", 5):
        saved(out, Head("knn", name="mine", k=k), audit=False)
    replay_report("x/run", "y/run", "--out=report")
    assert {row["head"] for row in table("report", "paper")} == {"mine (x/run)", "mine (y/run)"}


def test_what_is_not_a_run_is_refused_and_nothing_is_written(replay_report):
    def refusal(run, out="report"):
        return replay_report.error("good", run, "--out", out)

    saved("good")
    saved("other", "ncm")
    np.save("p.npy", Y)
    assert "does not exist" in refusal("nothing")
    assert "has no summary.json" in refusal("good/predictions")
    assert "--predictions p.npy" in refusal("p.npy")
    summary, counts = (Path("good", name).read_bytes() for name in ("summary.json", "counts.npz"))
    for name, content, cause in (
        ("summary.json", summary[:99], "damaged"),
        ("summary.json", b"[]", "damaged"),
        ("summary.json", b'{"format": 2}', "format 2"),
        ("counts.npz", counts[:999], "damaged"),
        ("counts.npz", b"", "damaged"),
        ("counts.npz", Path("other/counts.npz").read_bytes(), "does not match"),
    ):
        shutil.copytree("good", "bad", dirs_exist_ok=True)
        Path("bad", name).write_bytes(content)
        assert cause in refusal("bad")
    assert not Path("report").exists()
    assert "good/summary.json" in refusal("good", out="good/summary.json/x")


@pytest.mark.slow
def test_a_summary_that_lacks_any_field_gives_a_report_or_a_message(replay_report):
    def without_one(value):
        for key in value if isinstance(value, dict) else ():
            yield {k: v for k, v in value.items() if k != key}
            yield from (value | {key: less} for less in without_one(value[key]))
        if isinstance(value, list) and value:
            yield from ([less, *value[1:]] for less in without_one(value[0]))

    saved("run")
    refused = 0
    for less in without_one(json.loads(Path("run/summary.json").read_text())):
        Path("run/summary.json").write_text(json.dumps(less))
        output = replay_report.run("run", "--out=report")
        assert output.exit_code == 0 or "run is damaged" in output.stderr
        refused += output.exit_code
    assert refused > 30


def test_a_comparison_does_not_replace_the_report_of_a_run(replay_report):
    replay(STORE, "knn", out="a")
    saved("b", "ncm")
    before = snapshot(Path("a"))
    assert "holds a run" in replay_report.error("a", "b", "--out=a")
    assert snapshot(Path("a")) == before
    replay_report("b", "--out=b")
    assert "ncm" in page("b")
