"""Tables, plots and the page, whatever they show."""

import csv
import io
import string
from contextlib import nullcontext

import numpy as np
import pytest
from PIL import Image

from evaluators.report.figures import Line, Plot, draw, styles
from evaluators.report.page import Alert, Code, Section, write_report
from evaluators.tables import Estimate, Table
from tests.browser import LAPTOP, PHONE, browser  # noqa: F401

AWKWARD = ["<script>alert(1)</script>", "$\\frac$", "_a_b", "100%", "=1+1", "[x]|*y*", "猫 & é"]


def test_a_table_in_each_format():
    table = Table(
        "t",
        ["head", ("s_1", "a_T"), ("s_1", "IR_10%"), "rows"],
        [
            ["=a_b", Estimate(-0.123456, (-0.2, 0.1)), Estimate(0.5, deviation=0.01), 12345],
            ["[<$%>]--", 0.25, None, 7],
        ],
        digits=2,
    )
    assert list(csv.reader(io.StringIO(table.csv()))) == [
        [
            *("head", "s_1 a_T", "s_1 a_T low", "s_1 a_T high"),
            *("s_1 IR_10%", "s_1 IR_10% deviation", "rows"),
        ],
        ["'=a_b", "-0.123456", "-0.2", "0.1", "0.5", "0.01", "12345"],
        ["[<$%>]--", "0.25", "", "", "", "", "7"],
    ]
    assert table.markdown().splitlines() == [
        "| head | s_1 a_T | s_1 IR_10% | rows |",
        "| :-- | --: | --: | --: |",
        "| =a_b | -0.12 [-0.20, 0.10] | 0.50 ± 0.01 | 12,345 |",
        r"| \[&lt;\$%&gt;\]-- | 0.25 |  | 7 |",
    ]
    assert table.latex().splitlines()[2:8] == [
        r"\multicolumn{1}{c}{} & \multicolumn{2}{c}{s\_1} & \multicolumn{1}{c}{} \\",
        r"\cmidrule(lr){2-3}",
        r"head & $a_T$ & IR\textsubscript{10\%} & rows \\",
        r"\midrule",
        r"=a\_b & $-$0.12 [$-$0.20, 0.10] & 0.50 $\pm$ 0.01 & 12,345 \\",
        r"{[}\textless{}\$\%\textgreater{}]-{}- & 0.25 &  & 7 \\",
    ]


def test_many_names_get_different_styles():
    assert len(set(styles(map(str, range(210))).values())) == 210
    assert len({style[:2] for style in styles(map(str, range(30))).values()}) == 30


def plot_of(names, name="p"):
    x = np.arange(1, 6)
    lines = [Line(n, x, x * i, s, x * i - 1, x * i + 1) for i, (n, s) in enumerate(names.items())]
    return Plot(name, "$x$", "<y>", lines, caption=AWKWARD[0])


@pytest.mark.filterwarnings("error")
def test_names_stay_text_in_a_figure_whatever_the_users_settings(monkeypatch):
    import matplotlib
    from matplotlib.backends.backend_agg import RendererAgg

    set_as_text, original = [], RendererAgg.draw_text

    def recording(self, gc, x, y, text, prop, angle, ismath=False, mtext=None):
        set_as_text.extend([text] * (not ismath))
        original(self, gc, x, y, text, prop, angle, ismath, mtext)

    monkeypatch.setattr(RendererAgg, "draw_text", recording)
    with matplotlib.rc_context({"text.usetex": True}):
        drawn = draw(plot_of(styles(AWKWARD)))
        assert matplotlib.rcParams["text.usetex"]
    assert {*AWKWARD[:-1], "\\u732b & é", "$x$"} <= set(set_as_text)
    assert drawn.pdf.startswith(b"%PDF")
    assert b"/Type3" not in drawn.pdf
    assert drawn.png.startswith(b"\x89PNG")


def test_the_small_font_draws_the_same_picture(monkeypatch):
    def picture(drawn):
        return np.asarray(Image.open(io.BytesIO(drawn.png)), float)

    plot = plot_of(styles([string.ascii_letters, string.punctuation + string.digits]))
    small = draw(plot)
    monkeypatch.setattr("evaluators.report.figures._in_small_font", nullcontext)
    whole = draw(plot)
    assert b"/FontFile2" in small.pdf
    assert np.abs(picture(small) - picture(whole)).mean() < 0.5


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("scale", "x"), [("linear", []), ("symlog", [0]), ("log", [1e-3]), ("log", [100, 100])]
)
def test_a_plot_of_one_point_or_none_is_drawn(scale, x):
    ones = np.ones(len(x))
    line = Line("a", x, ones / 2, styles("a")["a"], ones / 3, ones)
    assert "nan" not in draw(Plot("p", "x", "y", [line] * bool(x), scale)).svg


@pytest.mark.slow
def test_names_stay_text_on_the_page(browser, tmp_path):  # noqa: F811
    name = AWKWARD[0]
    plots = [plot_of(styles(AWKWARD), stem) for stem in "pq"]
    parts = [name, Alert(name), Code(name), Table("t", [name], [[n] for n in AWKWARD]), *plots]
    page = write_report(tmp_path, name, [Section(name, parts), Section("Empty", [])])
    for width in LAPTOP, PHONE:
        assert browser.open(page, width).faults() == []
    assert browser.texts("h1, h2, p, pre, th, figcaption") == [name] * 8
    assert browser.texts("td") == browser.texts("#plot-p li") == AWKWARD
    assert {"$x$", "<y>"} < set(browser.texts("#plot-q text"))
    made = {path.name for path in tmp_path.glob("*/*")}
    assert made == {"p.pdf", "p.png", "q.pdf", "q.png", "t.csv", "t.md", "t.tex"}
