"""Saved runs from Python: loading them, their records, and their table in a notebook."""

import dataclasses
import json
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

from evaluators import Head, Result, Run, load_run, make_report, replay
from stream import InputError, from_arrays
from tests.compatibility.making import RELEASES
from tests.evaluators.report.reading import alerts, table
from tests.streams import labelled

X, Y = labelled(0, 500)
STORE = from_arrays(X[:300], Y[:300], test=(X[300:400], Y[300:400]), pretrain=(X[400:], Y[400:]))
HOSTILE = "<img src=x onerror=alert(1)> $a$ & \x1b"
pytestmark = pytest.mark.usefixtures("plots", "replay_stream")


def broken(labels, similarities, ages, sizes=()):
    raise ValueError("no <luck>")


def varied_run():
    heads = [f"{HOSTILE}=knn:k=3", "ridge:penalty=1|1000", Head(broken, sizes=(1, 2))]
    options = {"order": "classes:tasks=2", "orders": 2, "test_every": "task", "ir": 10}
    return replay(STORE, heads, capacity=[50, "all"], out="run", report=False, **options)


def public(thing, kind, *without):
    names = [field.name for field in dataclasses.fields(kind)]
    return {n: getattr(thing, n) for n in names if not n.startswith("_") and n not in without}


@pytest.mark.parametrize("mapped_bytes", [0, 2**22])
def test_a_loaded_run_is_the_run_that_was_saved(mapped_bytes, monkeypatch):
    monkeypatch.setattr("evaluators.run_folder._MAPPED_BYTES", mapped_bytes)
    run, loaded = varied_run(), load_run("run")
    np.testing.assert_equal(*(public(r, Run, "results", "baselines") for r in (loaded, run)))
    for ours, theirs in zip(loaded.results, run.results, strict=True):
        unsaved = ("online", "test", "options") if theirs.error else ()
        np.testing.assert_equal(public(ours, Result, *unsaved), public(theirs, Result, *unsaved))
    assert [r.a_T for r in loaded.baselines] == [r.a_T for r in run.baselines] != []
    assert loaded.records() == run.records()
    assert loaded._repr_html_() == run._repr_html_()


def test_a_run_of_the_first_release_loads_and_is_reported():
    shutil.copytree(RELEASES / "0.1.0/run", "old")
    run, saved = load_run("old/summary.json"), json.loads(Path("old/summary.json").read_text())
    for record, result, fields in zip(run.records(), run.results, saved["results"], strict=True):
        assert (record["a_T"], record["IR_10"]) == (fields["a_T"], fields["IR"]["10"])
        assert result.a_t[1][-1] == fields["a_T"]
        assert result.online.tolist() == np.load(Path("old", fields["online"])).tolist()
    assert "knn:k=3" in run._repr_html_()
    make_report(run, "loaded")
    make_report("old", "read")
    assert table("loaded", "leaderboard") == table("read", "leaderboard")


def test_records_are_flat_and_alike():
    run = varied_run()
    records = run.records()
    assert len({tuple(record) for record in records}) == 1
    assert json.loads(json.dumps(records, allow_nan=False)) == records
    assert not any(isinstance(v, list | dict) for record in records for v in record.values())
    knn, result = records[0], run.results[0]
    assert (knn["head"], knn["option_k"], knn["option_penalty"]) == (HOSTILE, 3, None)
    assert (knn["capacity"], knn["order_seed"], knn["sample"]) == (50, 1993, None)
    assert knn["a_T_low"] is result.intervals["a_T"] is None  # The rows come class by class.
    assert [records[2]["IR_10_low"], records[2]["IR_10_high"]] == run.results[2].intervals["IR"][
        "10"
    ]
    assert knn["forgetting"] == result.retention["forgetting"]
    assert records[4]["tuned"] == f"penalty={run.results[4].tuned['chosen']['penalty']}"
    assert (records[-1]["a_T"], records[-1]["option_sizes"]) == (None, "[1, 2]")


def test_a_notebook_shows_the_scores_and_users_text_as_text():
    run, parser, tags, texts = varied_run(), HTMLParser(), set(), []
    parser.handle_starttag = lambda tag, _: tags.add(tag)
    parser.handle_data = texts.append
    parser.feed(shown := run._repr_html_())
    assert tags == {"p", "table", "thead", "tbody", "tr", "th", "td", "span", "small"}
    assert HOSTILE.replace("\x1b", "\\x1b") in "".join(texts)
    assert not any(re.search(r"\$.*\$", text) for text in texts)
    assert shown.count("<tr>") == 2 * (1 + 4)  # Two tables, each of three heads and the baseline.
    for text in f"{run.over_seeds[0]['a_T']['mean']:.4f}", "ValueError: no <luck>", "forgetting":
        assert text in "".join(texts)


def test_what_cannot_be_loaded_is_named():
    with pytest.raises(InputError, match="nothing does not exist"):
        load_run("nothing")
    replay(STORE, "knn", out="run", report=False)
    path = Path("run/predictions/000-online.npy")
    for spoil in (
        lambda: path.write_bytes(path.read_bytes()[:200]),
        lambda: np.save(path, np.zeros(7, np.int32)),
        lambda: np.save(path, np.array([{}] * 300)),
        lambda: path.write_bytes(b""),
        path.unlink,
    ):
        spoil()
        with pytest.raises(InputError, match="run is damaged"):
            load_run("run")


def test_a_report_from_memory_is_that_from_the_folders():
    runs = [replay(STORE, head, out=head, report=False) for head in ("knn", "ncm")]
    assert make_report([runs[0], load_run("ncm")], "memory") == Path("memory/report.html")
    make_report(["knn", Path("ncm")], "disk")
    assert table("memory", "leaderboard") == table("disk", "leaderboard")
    assert make_report(runs[0], "knn").is_file()
    with pytest.raises(InputError, match="holds a run"):
        make_report(runs[0], "ncm")


def test_runs_that_were_never_saved_are_not_taken_for_the_same_data():
    runs = [replay(from_arrays(x, Y), "knn") for x in (X, X[::-1])]
    make_report(runs, "report")
    assert "run 2 is ranked apart" in alerts("report")[1]
    row = table("report", "paper")[0]
    assert [float(row[f"run {n} a_T"]) for n in (1, 2)] == [run.results[0].a_T for run in runs]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"runs": []}, "one or more runs"),
        ({"runs": [3]}, "one or more runs"),
        ({"out": "run/a_t.csv"}, "is a file"),
        ({"ylim": 0.5}, "a low and a high end"),
        ({"ylim": ("0", "1")}, "a low and a high end"),
        ({"xlim": (0, 100)}, "must name one"),
    ],
)
def test_make_report_refuses_bad_arguments(options, cause):
    replay(STORE, "knn", out="run", report=False)
    with pytest.raises(InputError, match=cause):
        make_report(**{"runs": "run", "out": "report"} | options)
