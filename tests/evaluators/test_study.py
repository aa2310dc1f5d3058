"""A study file: its settings, its table, its refusals, and what a second run computes."""

import os
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

from evaluators import Head, load_run, make_report, replay, run_study
from evaluators.study import read_study
from stream import InputError
from tests.cluster import cluster, until  # noqa: F401
from tests.evaluators.heads import examples as e
from tests.evaluators.report.reading import table
from tests.streams import labelled, stored

STUDY = """store = "a"
batch = 4
orders = 2
test-every = "task"
report = false

[heads]
ours = "mine.py:Means:keep=1"
ER = "er"
rule = "mine.py:nearest"

[settings]
"A, 2 tasks" = { order = "classes:tasks=2" }

[settings."B: blurry"]
store = "b"
order = "blurry:tasks=2"
orders = 1

[table]
columns = ["A_last", "A_avg"]
"""
MINE = """
import os, time
import numpy as np

class Means:
    def __init__(self, keep=1.0, file=None):
        self.keep, self.sums = keep * float(np.loadtxt("fac" + "tor.txt")), np.zeros((5, 6))

    def learn(self, x, y):
        while os.environ.get("STALL") and self.keep < 1:
            open("stalled", "w").close(), time.sleep(0.1)
        self.sums *= self.keep
        np.add.at(self.sums, y, x)

    def predict(self, x):
        return np.where(self.sums.any(axis=1), x @ self.sums.T, -np.inf).argmax(axis=1)

def nearest(labels, similarities, ages):
    return labels[:, 0]
"""


@pytest.fixture(autouse=True)
def study(tmp_path, monkeypatch, plots):
    """It lies in another folder than the working one."""
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "work").mkdir()
    for seed, name in enumerate("ab"):
        x, y = labelled(seed, 260)
        stored(folder / name, train=(x[:200], y[:200]), test=(x[200:], y[200:]))
    for name, text in {"study.toml": STUDY, "mine.py": MINE, "factor.txt": "1"}.items():
        (folder / name).write_text(text)
    return Path("work/study.toml")


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def computed(study, **machine):
    """The heads of the first setting whose results were not reused."""
    results = next(iter(run_study(study, **machine).values())).results
    assert not any(result.error for result in results)
    return {result.head for result in results if not result.reused}


def test_each_setting_is_an_ordinary_run_and_all_share_one_table(study, replay_stream, plots):
    shown = replay_stream(study, "--out=paper", "--threads=1").stdout
    rows = table("paper", "paper")
    assert [row["head"] for row in rows] == ["ours", "ER", "rule"]
    scores = ["A_last", "A_last deviation", "A_avg", "A_avg deviation"]
    assert list(rows[0])[1:] == [f"A, 2 tasks {s}" for s in scores] + [
        f"B: blurry {s}" for s in scores[::2]
    ]
    options = {"batch": 4, "test_every": "task", "cache": False}
    alone = replay("work/a", "er", order="classes:tasks=2", orders=2, **options).results
    mean = np.mean([100 * result.retention["A_avg"] for result in alone])
    assert float(rows[1]["A, 2 tasks A_avg"]) == pytest.approx(mean)
    assert f"{mean:.2f} ± " in shown.splitlines()[-2]
    (alone,) = replay("work/b", "er", order="blurry:tasks=2", **options).results
    assert load_run("paper/b-blurry").results[1].online.tolist() == alone.online.tolist()
    assert {"seen-a-2-tasks", "confusion-b-blurry"} <= plots.keys()
    assert not Path("paper/checkpoints").exists()
    runs = ["paper/a-2-tasks", "paper/b-blurry"]
    make_report(runs, "again", columns=["A_last", "A_avg"], percent=True)
    assert table("again", "paper") == rows


def test_a_second_run_computes_only_what_changed(study):
    edit(study, "orders = 2", "orders = 1")
    assert computed(study) == {"ours", "ER", "rule"}
    edit(study, 'ER = "er"', 'Replay = "er"\nmore = "ncm"')
    study.with_name("mine.py").write_text(MINE)
    assert computed(study) == {"more"}
    edit(study, "keep=1", "keep=0.9")
    assert computed(study) == {"ours"}
    study.with_name("factor.txt").write_text("0.5")  # A file that its code does not name.
    assert computed(study) == {"ours"}
    edit(study, "batch = 4", "batch = 4\ngraph-k = 20")
    assert computed(study) == {"rule"}
    edit(study.with_name("mine.py"), "labels[:, 0]", "labels[:, 1]")
    assert computed(study) == {"ours", "rule"}
    assert computed(study, reuse=False) == {"ours", "rule"}


def test_a_file_that_an_option_names_is_watched_even_if_python_never_opens_it(study):
    (weights := study.with_name("weights.h5")).write_text("1")
    edit(study, "keep=1", "file=weights.h5")
    computed(study)
    weights.write_text("2")
    assert computed(study) == {"ours"}


def test_a_dict_takes_objects_and_a_tuned_value_is_tried_once(tmp_path):
    def runs(values):
        heads = {"mine": Head(e.Sums, tune={"keep": values}), "rule": e.nearest}
        return run_study({"store": "work/a", "heads": heads, "test_every": 100}, threads=1)

    first = runs([1, 0.5])["study"].results
    before = set(tmp_path.rglob("*.result"))
    second = runs([0.5, 0.1, 1])["study"].results
    assert [(r.head, r.reused) for r in second] == [("mine", True), ("rule", True)]
    assert second[0].a_T == first[0].a_T
    assert len(set(tmp_path.rglob("*.result")) - before) == 1


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("test-every", "test-evry", "line 4: Unknown key 'test-evry'. Did you mean 'test-every'?"),
        ("{ order", "{ ordre", "line 13: Unknown key 'ordre'. Did you mean 'order'?"),
        ("orders = 1", "delay = [\n0,\n-1]", "line 18: 'delay' cannot be [0, -1]"),
        ("[table]", "[tabel]", "line 20: Unknown key 'tabel'. Did you mean 'table'?"),
        ("columns", "colums", "line 21: Unknown key 'colums' of [table]. Did you mean 'columns'?"),
        ('"A_avg"', '"A_agv"', "Unknown column 'A_agv'. Did you mean 'A_avg'?"),
        ("report = false", 'tune = "false"', "line 5: 'tune' cannot be 'false'. It takes true or"),
        ("batch = 4", "batch = [4, 8]", "line 2: 'batch' cannot be [4, 8]. It takes one value"),
        ("batch = 4", "batch = 4\ntest_every = 9", "line 5: 'test-every' is given twice"),
        ('ER = "er"', 'order = "shuffle"', "line 9: 'order' stands among the heads"),
        ('ER = "er"', "ER = 3", "line 9: A head is a spec"),
        ('store = "a"\n', "", "line 12: The setting 'A, 2 tasks' has no store"),
        ("B: blurry", "a 2 TASKS", "line 15: The setting 'a 2 TASKS' needs a folder of its own"),
        ("B: blurry", "../tables", "would get 'tables'"),
        ('"er"', "er", "is not TOML: Invalid value (at line 9"),
        ('"b"', '"c"', "In the setting 'B: blurry': "),
    ],
)
def test_a_mistake_is_refused_before_any_work(study, replay_stream, old, new, message):
    edit(study, old, new)
    assert message in replay_stream.error(study, "--out=paper")
    assert not Path("paper").exists()


def test_only_the_machines_flags_go_with_a_study(study, replay_stream):
    assert "--batch cannot go with a study" in replay_stream.error(study, "--batch=4")
    with pytest.raises(InputError, match="Unknown option for a study's machine: 'batch'"):
        run_study(study, batch=4)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(study, encoding):
    text = STUDY.replace("B:", "é:")
    study.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert list(read_study(study).settings) == list(tomllib.loads(text)["settings"])


@pytest.mark.slow
def test_it_resumes_after_a_kill(study):
    edit(study, 'ER = "er"', 'ER = "er"\nslow = "mine.py:Means:keep=0.5"')
    edit(study, "orders = 2", "orders = 1")
    command = [Path(sys.executable).with_name("replay-stream"), study, "--out=paper", "--threads=1"]
    with subprocess.Popen(
        command, env=os.environ | {"STALL": "1"}, start_new_session=True
    ) as child:
        until(lambda: Path("work/stalled").exists() or child.poll(), "the slow head")
        os.killpg(child.pid, signal.SIGKILL)
    assert computed(study, out="paper") == {"slow", "rule"}


@pytest.mark.slow
def test_workers_tune_and_run_it(study, cluster, monkeypatch):  # noqa: F811
    monkeypatch.setattr("evaluators.tuning._MOST_REPEATS", 1)
    edit(study, "report = false", "tune = true\ntries = 2")
    edit(study, 'ER = "er"', 'ER = "er"\njoint = "joint"')
    edit(study, "keep=1", "keep=1|0.5")
    edit(study, "orders = 2", "orders = 1")  # Each trial of a user's starts an interpreter.
    remote, local = run_study(study, scheduler=cluster.address), run_study(study, cache=False)
    for name, run in local.items():
        for ours, theirs in zip(remote[name].results, run.results, strict=True):
            assert (ours.error, ours.tuned, ours.retention) == (
                None,
                theirs.tuned,
                theirs.retention,
            )
    assert not computed(study)


def test_the_shipped_study_is_read():
    settings = read_study(Path(__file__).parents[2] / "studies/cifar100.toml").settings
    assert all(own["order"] == "classes:tasks=10" for own in settings.values())
