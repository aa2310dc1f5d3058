"""From results to a paper: names, percent, chosen heads, axis limits, sweeps and many heads."""

import re
from pathlib import Path

import numpy as np
import pytest

from evaluators import Head, make_report, replay
from evaluators.report.figures import Line, Plot, draw, styles
from stream import from_arrays
from tests.evaluators.report.reading import page, table
from tests.streams import labelled, stored

pytestmark = pytest.mark.usefixtures("plots", "replay_report")


def data(seed):
    x, y = labelled(seed, 500)
    return {
        "train": (x[:300], y[:300]),
        "test": (x[300:400], y[300:400]),
        "pretrain": (x[400:], y[400:]),
    }


def saved(out, heads, seed=0, **options):
    splits = data(seed)
    store = from_arrays(*splits.pop("train"), **splits)
    return replay(store, heads, out=out, report=False, **options).results


def names(plot):
    return [line.name for line in plot.lines]


def test_one_name_is_one_row_whatever_its_options_and_tuned_values_show(replay_report):
    first = saved("a", ["kNN=knn:k=1", "Ridge=ridge:penalty=0.1|1e4"])
    second = saved("b", ["kNN=knn:k=9,weights=distance", "Ridge=ridge:penalty=7"], seed=1)
    chosen = f"penalty={first[1].tuned['chosen']['penalty']}"
    assert f"{chosen} tuned on pretrain" in replay_report("a", "b", "--out=report").stdout
    rows = table("report", "paper")
    assert [row["head"] for row in rows] == ["kNN", "Ridge", "blind (best window)"]
    for row, a, b in zip(rows, first, second, strict=False):
        assert (float(row["a a_T"]), float(row["b a_T"])) == (a.a_T, b.a_T)
    assert [row["tuned on"] for row in rows] == ["not tuned", "pretrain (a); not tuned (b)", ""]
    assert table("report", "options")[1]["tuned"] == chosen
    options = {(r["head"], r["data set"]): r["options"] for r in table("report", "options")}
    assert options["kNN", "b"] == "k=9,weights=distance,ties=nearest"
    assert (options["Ridge", "a"], options["Ridge", "b"]) == ("", "penalty=7.0")


def test_a_head_that_is_tuned_to_other_values_at_other_seeds_stays_one_row():
    class Seeded:
        """Knows the labels only where its guess is its seed."""

        def __init__(self, seed, guess):
            self.right = guess == seed

        def learn(self, x, y):
            self.last = y[-1]

        def predict(self, x):
            return np.full(len(x), self.last if self.right else 0)

    for seed in 0, 1:
        saved(f"s{seed}", Head(Seeded, name="mine", seed=seed, tune={"guess": [0, 1]}))
    make_report(["s0", "s1"], "report")
    row, _blind = table("report", "paper")
    assert (row["head"], table("report", "options")[0]["tuned"]) == ("mine", "guess=0 or guess=1")


def test_the_best_of_each_chosen_column_is_bold_but_for_a_T_in_a_class_order(replay_report):
    heads = ["ncm", "twin=ncm", "sgd", "knn"]
    results = saved("run", heads, order="classes:tasks=2", test_every="task", audit=False)
    chosen = "--column=a_T", "--column=IR_all", "--column=forgetting"
    replay_report("run", "--out=report", "--percent", *chosen)
    lines = Path("report/tables/paper.md").read_text().splitlines()
    header, _, *rows = (line.strip("| ").split(" | ") for line in lines)
    columns = {
        "a_T": ([r.a_T for r in results], lambda _: None),
        "IR_all": ([r.IR["all"] for r in results], max),
        "forgetting": ([r.retention["forgetting"] for r in results], min),
    }
    for name, (values, best) in columns.items():
        rounded = [round(100 * value, 2) for value in values]
        shown = [f"**{v:.2f}**" if v == best(rounded) else f"{v:.2f}" for v in rounded]
        assert [row[header.index(f"run {name}")] for row in rows] == shown
    top = f"{100 * max(columns['IR_all'][0]):.2f}"
    assert rf"\textbf{{{top}}}" in Path("report/tables/paper.tex").read_text()
    assert f"<strong>{top}</strong>" in page("report")
    assert float(table("report", "paper")[0]["run a_T"]) == 100 * results[0].a_T
    assert "Did you mean 'A_last'" in replay_report.error("run", "--out=report", "--column=a_last")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"ir": 10, "top": 2, "test_every": 100}, ["a_T", "IR_all"]),
        ({"test": False}, ["a_T"]),
        ({"order": "classes:tasks=4", "test_every": "task", "sample": 9}, ["A_last", "A_avg"]),
        ({"order": "blurry:tasks=2", "test_every": 50}, ["A_auc", "A_last"]),
        ({"order": "classes:tasks=4"}, ["IR_all", "a_T"]),
    ],
    ids=str,
)
def test_the_usual_columns_suit_the_setting(options, expected):
    saved("run", "ncm", **options)
    make_report("run", "report")
    assert list(table("report", "paper")[0]) == ["head", *(f"run {name}" for name in expected)]


def test_each_score_has_its_own_deviation_and_the_yardstick_is_not_bold():
    options = {"order": "classes:tasks=2", "orders": 3, "test_every": "task"}
    *orders, joint, _, _ = saved("run", ["blind", "joint"], **options)
    make_report("run", "report", percent=True, columns=["A_last", "A_avg", "MB"])
    blind, _ = table("report", "paper")
    values = [100 * result.retention["A_avg"] for result in orders]
    assert float(blind["run A_avg deviation"]) == pytest.approx(np.std(values, ddof=1))
    *_, blind, yardstick = Path("report/tables/paper.md").read_text().splitlines()
    assert blind.count("**") == 4
    assert yardstick == f"| joint | {100 * joint.IR['all']:.2f} ± 0.00 |  | 0.01 |"


def test_chosen_heads_fill_the_figures_and_the_paper_table_in_their_order(replay_report, plots):
    saved("a", ["knn", "ncm", "Linear=ridge"], capacity=[20, "all"], test_every=100)
    saved("b", ["slda", "knn"], seed=1, tasks=2)
    saved("c", "ncm", seed=2, tasks=2)
    replay_report("a", "b", "c", "--out=report", "--head=slda", "--head=Linear", "--head=knn")
    chosen = ["Linear", "knn (20 recent)", "knn"]
    assert [row["head"] for row in table("report", "paper")] == ["slda", *chosen]
    assert names(plots["a_t-data1"]) == names(plots["cost-data1"]) == chosen
    assert sorted(names(plots["seen-data1"])) == sorted(chosen)
    assert "ncm" not in names(plots["storage-data1"])
    assert "a_t-data3" not in plots
    assert "ncm" in [row["head"] for row in table("report", "leaderboard-data1")]
    replay_report("a", "--out=report", "--head=ncm", "--head=blind")
    assert [row["head"] for row in table("report", "paper")] == ["ncm", "blind (best window)"]


def test_limits_reach_the_figures_that_they_name(replay_report, plots):
    saved("run", ["knn", "ncm"], delays=[0, 5])
    limits = "--ylim=a_t-delay5=:0.9", "--ylim=0.1:1", "--xlim=a_t=100:"
    replay_report("run", "--out=report", *limits)
    found = {name: (plot.x_limits, plot.y_limits) for name, plot in plots.items()}
    assert found["a_t-delay0"] == ((100, None), (0.1, 1))
    assert found["a_t-delay5"] == ((100, None), (None, 0.9))
    assert found["ir_h"] == (None, (0.1, 1))


def test_limits_set_the_axes_and_y_follows_x():
    def ticks(**limits):
        line = Line("a", np.arange(1001), np.arange(1001) / 1000, styles("a")["a"])
        svg = draw(Plot("p", "x", "y", [line], **limits)).svg
        values = [float(text) for text in re.findall(r">([0-9.]+)</text>", svg)]
        x, y = [v for v in values if v > 1], [v for v in values if v <= 1]
        return min(x), max(x), min(y), max(y)

    assert ticks(x_limits=(200, 300)) == (200, 300, 0.2, 0.3)
    assert ticks(x_limits=(200, 300), y_limits=(0, 1)) == (200, 300, 0, 1)


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--head=nmc", "Did you mean 'ncm'"),
        ("--ylim=50:100", "give 0.5 for 50%"),
        ("--ylim=0.9:0.1", "lower end first"),
        ("--ylim=0.5", "not FIGURE=LOW:HIGH"),
        ("--ylim=nan:1", "each a number"),
        ("--ylim=at=0:1", "Did you mean 'a_t'"),
        ("--xlim=0:10", "must name one"),
        ("--xlim=a_t=5000:", "run from 1 to 300"),
        ("--xlim=cost=0:10", "logarithmic"),
    ],
)
def test_a_bad_choice_is_refused_and_nothing_is_written(flag, cause, replay_report):
    saved("run", "ncm")
    assert cause in replay_report.error("run", "--out=report", flag)
    assert not Path("report").exists()


def test_a_sweep_is_plotted_against_its_option_and_is_one_line_elsewhere(plots):
    ks = [16, 1, 2, 4, 8]
    heads = [f"knn:k={k}{more}" for more in ("", ",weights=distance") for k in ks]
    results = saved("run", [*heads, "ncm", "ridge:penalty=1", "ridge:penalty=2"])
    make_report("run", "report")
    assert [name for name in plots if "sweep" in name] == ["sweep-k", "sweep_ir-k"]
    assert names(plots["sweep-k"]) == ["knn", "knn:weights=distance"]
    assert (plots["sweep-k"].x_label, plots["sweep-k"].x_scale) == ("k", "log")
    assert plots["sweep-k"].x_ticks == sorted(ks)
    weighted = sorted(results[5:10], key=lambda result: result.options["k"])
    online, test = plots["sweep-k"].lines[1], plots["sweep_ir-k"].lines[1]
    assert (online.x, online.y) == (sorted(ks), [result.a_T for result in weighted])
    assert test.y == [result.IR["all"] for result in weighted]
    best = max(results[:10], key=lambda result: result.a_T)
    assert names(plots["a_t"])[:-1] == [best.head, "ncm", "ridge:penalty=1", "ridge:penalty=2"]
    assert len(table("report", "paper")) == len(results) + 1


def test_a_sweep_under_one_name_is_told_apart_by_its_option(replay_stream, plots):
    stored(Path("s").resolve(), **data(0))
    output = replay_stream("s", *(f"--head=kNN=knn:k={k}" for k in (1, 2, 3)), "--out=run").stdout
    rows = [f"kNN (k={k})" for k in (1, 2, 3)]
    assert all(f"\n{row} " in output for row in rows)
    assert [row["head"] for row in table("run", "paper")][:3] == rows
    assert (names(plots["sweep-k"]), plots["sweep-k"].x_scale) == (["kNN"], "linear")
    replay_stream("s", "--out=run")
    assert not list(Path("run/figures").glob("sweep*"))


def test_a_report_grows_no_faster_than_its_heads(plots):
    def pairs_and_lines(count):
        saved("run", [f"head {k}=knn:k={k}" for k in range(1, count + 1)], audit=False)
        make_report("run", "report")
        return len(table("report", "differences")), len(plots["a_t"].lines)

    assert [pairs_and_lines(count) for count in (21, 60)] == [(210, 20), (210 + 39, 20)]
    assert len(table("report", "leaderboard")) == 60
    assert "20 heads at most" in page("report")
