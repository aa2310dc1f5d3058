"""The whole page of a run, in Chromium, and users' text in every output."""

import csv
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from evaluators import Head, replay
from tests.browser import LAPTOP, PHONE, browser  # noqa: F401
from tests.evaluators.report.reading import table
from tests.streams import labelled, stored

SECTIONS = [
    *("Leaderboard", "Storage", "Bursts and delay", "Over time", "Retention and cost", "Classes"),
    *("Search", "For a paper", "To reproduce"),
]
PLOTS = ["delay", "blind", "a_t", "windowed", "ir_h", "cost"]
TWENTY = [
    *(f"knn:k={k}" for k in range(1, 13)),
    *(f"knn:k={k},weights=distance,ties=smallest" for k in (4, 8, 16)),
    *("acm", "ncm", "er:batch=16", "blind", "blind:window=7"),
]
HOSTILE = ["<script>alert(1)</script>", "$\\frac$", "_a_b", "100% #1 & {", "=1+1", "[red]x\x1b[2J"]
SHOWN = [name.replace("\x1b", "\\x1b") for name in HOSTILE]
_HIDDEN_COLUMNS = """
return [...document.querySelectorAll(".table")].filter(t => t.scrollWidth > t.clientWidth).length;
"""
_STROKES = """
const stroke = element => getComputedStyle(element).stroke;
return [...document.querySelectorAll("figure")].flatMap(figure =>
    [...figure.querySelectorAll("li")].map((key, at) => [
        key.textContent,
        stroke(key.querySelector("path")),
        stroke([...figure.querySelectorAll(`.line-${at} > path`)].pop()),
    ]));
"""


def a_store(folder, names=None):
    x, y = labelled(0, 700, classes=6)
    y = y if names is None else np.array(names)[y]
    return stored(folder, train=(x[:600], y[:600]), test=(x[600:], y[600:]))


@pytest.mark.parametrize("heads", [["acm", "blind"], TWENTY], ids=["2 heads", "20 heads"])
@pytest.mark.slow
def test_the_page_alone_is_whole_and_readable(heads, browser, tmp_path):  # noqa: F811
    run = replay(a_store(tmp_path / "s"), heads, ir="10%", out=tmp_path / "run")
    alone = Path(shutil.copy(tmp_path / "run/report.html", tmp_path))
    assert alone.stat().st_size < 1e6  # Its curves are full, and at most three delays are drawn.
    for width in PHONE, LAPTOP:
        browser.open(alone, width)
        for summary in browser.driver.find_elements("tag name", "summary"):
            summary.click()
        assert browser.faults() == []
    assert browser.driver.execute_script(_HIDDEN_COLUMNS) == 0
    swept = ["Sweeps"] if heads == TWENTY else []
    assert browser.texts("h2") == [SECTIONS[0], *swept, *SECTIONS[1:]]
    ranked = sorted(run.results + run.baselines, key=lambda result: -result.a_T)
    assert browser.texts("#leaderboard td:first-child") == [result.head for result in ranked]
    assert browser.texts("#leaderboard td:nth-child(3)") == [
        "{:.4f} [{:.4f}, {:.4f}]".format(result.a_T, *result.intervals["a_T"]) for result in ranked
    ]
    assert browser.texts("pre") == [run.command]
    for plot in PLOTS:
        assert "acm" in browser.texts(f"#plot-{plot} li") or plot == "blind"
        assert (tmp_path / f"run/figures/{plot}.pdf").read_bytes().startswith(b"%PDF")
        assert (tmp_path / f"run/figures/{plot}.png").read_bytes().startswith(b"\x89PNG")
    colours = {}
    for name, key, line in browser.driver.execute_script(_STROKES):
        assert colours.setdefault(name, key) == key == line
    assert {head for head in heads if not head.startswith(("knn", "blind:"))} <= set(colours)
    browser.driver.find_element("css selector", "#plot-a_t .key-0").click()
    faded = "return getComputedStyle(document.querySelector(arguments[0])).opacity"
    assert [browser.driver.execute_script(faded, f"#plot-a_t .line-{i}") for i in (0, 1)] == [
        "1",
        "0.1",
    ]


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    """A run whose store, folder, labels and heads all have such names."""
    folder = tmp_path_factory.mktemp("hostile")
    store = a_store(folder / "=<b>$_%", HOSTILE)
    heads = [Head("knn", name=name, k=k) for k, name in enumerate(HOSTILE, 1)]
    replay(store, heads, ir="10%", out=folder / "=<i>$_%")
    return folder / "=<i>$_%"


@pytest.mark.slow
def test_names_stay_text_on_the_page_and_in_its_plots(hostile, browser):  # noqa: F811
    for width in LAPTOP, PHONE:
        assert browser.open(hostile / "report.html", width).faults() == []
    assert browser.texts("h1") == ["Replay of =<b>$_%"]
    assert browser.texts("b, i") == []
    for where in "#leaderboard td", "#paper td", "#worst_classes td:nth-child(3)", "#plot-a_t li":
        assert set(SHOWN) <= set(browser.texts(where))
    assert shlex.split(browser.texts("pre")[0])[3:14:2] == [
        f"{name}=knn:k={k}" for k, name in enumerate(SHOWN, 1)
    ]


def test_names_stay_text_in_every_csv(hostile):
    files = list(hostile.rglob("*.csv"))
    assert {"a_t", "ir_h", "paper", "classes"} < {file.stem for file in files}
    for file in files:
        with file.open(newline="") as lines:
            cells = {cell for row in csv.reader(lines) for cell in row}
        assert all(re.fullmatch(r"-[0-9.e-]+", c) for c in cells if c.startswith(tuple("=+-@")))
        assert "'=1+1" in cells or file.stem == "blind"
    found = {row["class"].removeprefix("'") for row in table(hostile, "worst_classes")}
    assert found == set(HOSTILE)


def test_names_stay_text_in_markdown_and_latex(hostile):
    for file in hostile.glob("tables/*.md"):
        assert not re.search(r"[<\x1b]|(?<!\\)(\$|\[red|\b_)", file.read_text())
    for file in hostile.glob("tables/*.tex"):
        text = re.sub(r"\$(a_T|-|\\pm)\$", "", file.read_text())
        assert not re.search(r"[<\x1b]|\\frac|(?<!\\)[$_%#]", text)
    for name in r"\$\textbackslash{}frac\$", r"\_a\_b", r"100\% \#1 \& \{":
        assert f"\n{name} & " in (hostile / "tables/paper.tex").read_text()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on PATH")
def test_latex_compiles_the_tables(hostile, tmp_path):
    body = "\n".join(file.read_text() for file in hostile.glob("tables/*.tex"))
    start = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "paper.tex").write_text(start + body + r"\end{document}")
    command = "pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.usefixtures("plots")
def test_names_stay_text_in_the_terminal(hostile, replay_stream, replay_report):
    np.save("p.npy", np.array(HOSTILE)[np.arange(600) % 6])
    store = hostile.with_name("=<b>$_%")
    replayed = replay_stream(store, *(f"--predictions={name}=p.npy" for name in HOSTILE))
    for output in replayed.output, replay_report(hostile, "--out=report").output:
        assert "\x1b" not in output
        assert all(f"\n{name} " in output for name in SHOWN)
