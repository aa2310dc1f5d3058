import csv
import json
from pathlib import Path

import numpy as np
import pytest

from tests.streams import labelled, snapshot, stored

X, Y = labelled(0, 340)
NAMES = np.array(["ant", "bee", "cat", "[red]", "=1"])[Y]


@pytest.fixture(autouse=True)
def _store(tmp_path, plots):
    train = {"features": X[:300], "labels": NAMES[:300], "times": np.arange(300)}
    test = {"features": X[300:], "labels": NAMES[300:], "times": np.arange(40) * 10}
    stored(tmp_path / "s", train=train, test=test)


def summary():
    return json.loads(Path("run/summary.json").read_text())


def test_a_run_folder_can_be_scored_again_from_its_files(replay_stream):
    options = "--head=knn:k=3 --head=blind --delay=5 --delay=0 --ir=10 --ir=12.5% --ir=stream:100"
    output = replay_stream("s", *options.split(), "--out", "run")
    run = summary()
    assert run["format"] == 1
    assert run["search"].items() >= {"mode": "exact", "recall": 1.0, "cached": False}.items()
    order = [(r["head"], r["delay"], r["batch"], r["seed"]) for r in run["results"]]
    assert order == [(head, delay, 1, 0) for head in ("knn:k=3", "blind") for delay in (5, 0)]
    assert [span["test_rows"] for span in run["IR_spans"].values()] == [10, 5, 10, 40]
    classes = np.array([*run["classes"], ""])
    curves = [
        list(csv.reader(Path(f"run/{n}.csv").read_text().splitlines())) for n in ("a_t", "ir_h")
    ]
    for result in run["results"]:
        online = classes[np.load(Path("run", result["online"]))] == NAMES[:300]
        test = classes[np.load(Path("run", result["test"]))] == NAMES[300:]
        assert (result["a_T"], result["scored"]) == (online.mean(), 300)
        spans = {"10": test[-10:], "12.5%": test[-5:], "stream:100": test[20:30], "all": test}
        assert result["IR"] == {key: hits.mean() for key, hits in spans.items()}
        key = [result["head"], str(result["delay"]), "1", "0"]
        assert [*key, "77", str(online[:77].mean())] in curves[0]
        assert [*key, "13", str(test[-13:].mean())] in curves[1]
        assert f"{result['a_T']:.4f}" in output.stdout
    assert "rows/s" in output.stderr
    assert "left" in output.stderr
    assert "rows/s" not in output.stdout


def test_the_default_heads_replace_an_earlier_run_and_reuse_its_graph(replay_stream):
    replay_stream("s", *["--head=knn"] * 3, "--out", "run")
    Path("run/notes.txt").write_text("mine")
    assert "from the cache" in replay_stream("s", "--out", "run").stdout
    assert [result["head"] for result in summary()["results"]] == ["acm", "blind"]
    assert summary()["search"]["cached"]
    assert len(list(Path("run/predictions").iterdir())) == 4
    assert Path("run/notes.txt").exists()


def test_where_the_graph_goes(replay_stream):
    replay_stream("s", "--no-cache")
    replay_stream("s", "--cache", "elsewhere")
    assert not Path("s/graphs").exists()
    assert len(list(Path("elsewhere").glob("*.graph"))) == 2


def test_a_partial_run_and_departures_are_marked(replay_stream):
    options = "--protocol=cloc --rows=280 --scale=none --head=blind:window=3 --out=run"
    output = replay_stream("s", *options.split())
    assert "PARTIAL, the first 280 of 300 rows" in output.stdout
    for departure in ("scale is none, not online", "window is 3, not 25", "first 280 rows"):
        assert departure in output.stderr
    assert summary()["protocol"]["partial"]
    assert summary()["results"][0]["scored"] == 24


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--ir=41", "which has 40 rows"),
        ("--ir=0", "from 1 to 40"),
        ("--ir=101%", "up to 100%"),
        ("--ir=last", "stream:H"),
        ("--ir=stream:301", "from 1 to 300"),
        ("--ir=stream:2", "no test row"),
        ("--head=kmm", "Unknown head 'kmm'"),
        ("--head=blnd", "Did you mean 'blind'?"),
        ("--head=knn:wieghts=distance", "Did you mean 'weights'?"),
        ("--head=knn:ties=smalest", "Did you mean 'smallest'?"),
        ("--head=knn:k=0", "at least 1"),
        ("--head=knn:k=2.5", "whole number"),
        ("--head=knn:5", "key=value"),
        ("--head=knn:k=1,k=2", "twice"),
        ("--head=knn:k=99999", "limit"),
        ("--head=acm:start_k=3", "power of two"),
        ("--head=knn:k=9 --graph-k=8", "needs 9 neighbours"),
        ("--dealy=1", "--delay"),
        ("--rows=301", "the stream has 300"),
        ("--protocol=cloc --rows=200", "--unscored"),
        ("--warm-start", "no 'pretrain' split"),
        ("--restore-norms", "--norms"),
        ("--out=s.npz", "is a file"),
        ("--out=s.npz/run", "cannot be written"),
        ("--cache=c --no-cache", "not both"),
    ],
)
def test_bad_options_are_explained_before_any_work(replay_stream, tmp_path, options, message):
    before = snapshot(tmp_path)
    out = [] if "--out" in options else ["--out=run"]
    assert message in replay_stream.error("s", *out, *options.split())
    assert snapshot(tmp_path) == before


def test_what_is_not_a_store(replay_stream, tmp_path):
    assert "does not exist" in replay_stream.error("nowhere")
    assert "feature-store import" in replay_stream.error("s.npz")
    assert "\x1b" not in replay_stream.error("\x1b[2J")
    stored(tmp_path / "plain", train=(X, Y))
    assert "no 'test' split" in replay_stream.error("plain", "--ir=1")
