"""--sample: each sampled prediction equals the whole run's."""

import json
import logging

import numpy as np
import pytest
from click.testing import CliRunner

from evaluators import Head, replay
from evaluators.cli import main
from evaluators.core.queries import drawn_places
from evaluators.heads.catalogue import BUILT_IN
from stream import InputError, from_arrays
from stream.neighbours.cache import holdings
from tests.evaluators.heads import examples as e
from tests.streams import labelled, stored

pytestmark = pytest.mark.usefixtures("small_blocks")

OPTIONS = {
    "knn": {"k": 5, "weights": "distance"},
    "acm": {"period": 70, "window": 9},
    "blind": {"window": 7},
    "slda": {"refresh": 90},
    "ranpac": {"width": 20},
    "randumb": {"width": 20, "refresh": 130},
}
HEADS = [Head(name, **OPTIONS.get(name, {})) for name in BUILT_IN]
HEADS += [e.Mergeable, e.Sums(0.9), e.Mixed, e.nearest, Head(e.first_three, period=60, window=4)]
HEADS += [Head("ncm", cost=2), Head(e.Mergeable, cost=1.5)]


@pytest.fixture(autouse=True)
def _short_steps(monkeypatch):
    monkeypatch.setattr("evaluators.core.loop.STEP_ROWS", 90)
    monkeypatch.setattr("evaluators.core.asking.MERGED_AT_ONCE", 110)
    monkeypatch.setattr("evaluators.core.reader.CHECKPOINT_ROWS", 64)
    monkeypatch.setattr("evaluators.core.choice._RECORDED_AT_ONCE", 50)


@pytest.fixture
def store(tmp_path):
    x, y = labelled(1, 760, classes=8)
    train = {"features": x[30:-30], "labels": y[30:-30], "groups": np.arange(700) // 3}
    return stored(
        tmp_path / "s", 200, pretrain=(x[:30], y[:30]), train=train, test=(x[-30:], y[-30:])
    )


def assert_sample_of(whole, run):
    for ours, theirs in zip(run.results, whole.results, strict=True):
        assert not ours.error
        sample = run.sample[: 0 if ours.kind == "offline" else None]
        assert ours.online.tolist() == theirs.online[sample].tolist(), ours
        assert (ours.IR, ours.retention, ours.tuned) == (theirs.IR, theirs.retention, theirs.tuned)
        assert ours.test is None or ours.test.tolist() == theirs.test.tolist()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"delays": [3, 150], "metric": "euclidean", "warm_start": True, "top": 2},
        {"batch": 7, "delays": 10, "scale": "online", "test_every": 200, "unscored": 40},
        {"order": "classes:tasks=4", "test_every": "task", "capacity": [40, "all"], "batch": 100},
        {"order": "shuffle", "capacity": 90, "keep": "balanced", "delays": [0, 20], "rows": 555},
        {"labelled": 0.4, "warm_start": True, "batch": 2, "delays": 5},
    ],
    ids=str,
)
def test_each_sampled_prediction_equals_the_whole_runs(store, settings, monkeypatch):
    monkeypatch.setattr("stream.neighbours.sample._MOST_ROWS", 40)  # Searched at once.
    monkeypatch.setattr("stream.neighbours.sample._VALUES_AT_ONCE", 1)
    settings |= {"cache": False, "audit": False}
    whole = replay(store, HEADS, **settings)
    for count in (3, 25, 400):  # Merged and in blocks; some rows searched, and all.
        run = replay(store, HEADS, sample=count, **settings)
        assert len(run.sample) == count
        assert_sample_of(whole, run)


def test_the_scores_are_those_of_the_sampled_rows(store):
    labels, groups = (store["train"].column(name) for name in ("labels", "groups"))
    run = replay(store, ["knn", "blind"], sample=90, score="other-group", unscored=50, top=1)
    assert run.sample[0] >= 50
    counted = groups[run.sample] != groups[run.sample - 1]
    for result in run.results + run.baselines:
        hits = (result.online == labels[run.sample])[counted]
        assert (result.correct, result.scored) == (hits.sum(), len(hits))
        assert result.top["a_T"] == result.a_T
        t, a_t = result.a_t
        assert t[-1] == 700
        assert a_t.tolist() == [hits[run.sample[counted] < at].mean() for at in t]


def test_tuning_chooses_as_the_whole_run_does(store):
    heads = ["knn:k=1|3|9", "ridge:penalty=0.1|10"]
    assert_sample_of(replay(store, heads), replay(store, heads, sample=4))


def test_a_mergeable_learner_gets_large_blocks_and_only_the_sampled_rows():
    learned, asked = [], []

    class Counting(e.Mergeable):
        def learn(self, x, y):
            learned.append(len(x))
            super().learn(x, y)

        def predict(self, x):
            asked.append(len(x))
            return super().predict(x)

    run = replay(from_arrays(*labelled(0, 1000)), Counting, sample=20, audit=False, debug=True)
    assert asked == [1] * np.count_nonzero(run.sample)  # Row 0 comes before any label.
    assert len(learned) <= 21


def graphs(store):
    return {held["name"].partition("-")[0] for held in holdings(store.path / "graphs")}


def test_only_the_sampled_rows_are_searched_and_only_once(store, monkeypatch):
    first = replay(store, "knn:k=3", sample=30, audit=False)
    assert graphs(store) == {"samples", "test"}
    assert not first.search["cached"]
    monkeypatch.delattr("stream.neighbours.sample._searched")
    again = replay(store, "knn:k=3", sample=30, audit=False)
    assert again.search["cached"]
    assert again.results[0].search_seconds == pytest.approx(first.results[0].search_seconds)
    whole = replay(store, "knn:k=3")
    from_graph = replay(store, "knn:k=3", sample=31)
    assert from_graph.search["cached"]
    for run in (first, again, from_graph):
        assert_sample_of(whole, run)


def test_a_long_search_names_the_flags_that_shorten_it(store, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr("stream.neighbours.engines.AFFORDABLE", 1)
    run = replay(store, "knn", sample=20, test=False)
    assert (run.results[0].IR, graphs(store)) == ({}, {"samples"})
    assert "--no-test" not in caplog.text
    assert replay(store, "knn", sample=20).results[0].a_T == run.results[0].a_T
    assert "3 times as long as the sample. If a_T is enough, pass --no-test" in caplog.text
    assert "--sample 20000" not in caplog.text
    replay(store, "knn", search="exact")
    assert "--sample 20000" in caplog.text
    with pytest.raises(InputError, match="Leave out --no-test"):
        replay(store, "knn", test=False, ir=5)


def test_acm_says_what_more_it_needs(store, caplog):
    caplog.set_level(logging.INFO)
    replay(store, "acm:period=100,window=10", sample=7, audit=False)
    assert "needs the neighbours of 77 rows" in caplog.text
    assert "train" not in graphs(store)


@pytest.mark.usefixtures("short_epochs")
@pytest.mark.slow
def test_on_a_long_stream_auto_is_exact_whatever_is_cached_unless_a_head_needs_more(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("stream.neighbours.engines.AFFORDABLE", 1)
    x, y = labelled(0, 4000, dim=40, classes=30)
    store, settings = stored(tmp_path / "s", train=(x, y)), {"recall": 0.6, "audit": False}
    heads = ["knn:k=9", "acm:period=300,window=50"]
    exact, approx = (replay(store, heads, search=s, **settings) for s in ("exact", "auto"))
    assert approx.search["recall"] < 0.99
    run = replay(store, heads, sample=500, **settings)
    assert run.results[0].online.tolist() == exact.results[0].online[run.sample].tolist()
    assert run.results[1].online.tolist() == approx.results[1].online[run.sample].tolist()
    run = replay(store, heads, sample=500, search="approx", **settings)
    assert_sample_of(approx, run)
    assert run.search["audit"] == approx.search["audit"]


def test_places_are_spread_and_each_row_is_as_likely():
    drawn = np.array([drawn_places(10, 40, 20, seed) for seed in range(3000)])
    assert (np.diff(drawn) > 0).all()
    assert (drawn.min(), drawn.max()) == (10, 39)
    assert abs(np.bincount(drawn.ravel())[13:-3] / 3000 - 2 / 3).max() < 0.04
    assert drawn_places(5, 9, 100).tolist() == [5, 6, 7, 8]


def test_intervals_hold_the_whole_runs_accuracy(monkeypatch):
    store, held = from_arrays(*labelled(3, 40_000)), 0
    whole = replay(store, "blind", audit=False).results[0].a_T
    for seed in range(200):
        monkeypatch.setattr(drawn_places, "__defaults__", (seed,))
        low, high = replay(store, "blind", sample=600, audit=False).results[0].intervals["a_T"]
        held += low <= whole <= high
        assert high - low < 0.2
    assert 183 <= held <= 197


def test_the_run_is_saved_and_a_second_replaces_it(store, tmp_path):
    out, labels = tmp_path / "run", store["train"].column("labels")
    np.save(theirs := tmp_path / "theirs.npy", np.where(np.arange(700) % 2, labels, labels[0]))
    command = [str(store.path), "--head", "ncm", "--out", str(out), "--no-report"]
    done = CliRunner().invoke(main, [*command, "--sample", "40", "--predictions", str(theirs)])
    assert done.exit_code == 0, done.output
    summary = json.loads((out / "summary.json").read_text())
    places = np.load(out / summary["sample"])
    assert "--sample 40" in summary["command"]
    assert [len(np.load(out / r["online"])) for r in summary["results"]] == [40, 40]
    assert summary["results"][1]["a_T"] == (np.load(theirs) == labels)[places].mean()
    assert CliRunner().invoke(main, command).exit_code == 0
    assert not (out / summary["sample"]).exists()
    assert "sample" not in json.loads((out / "summary.json").read_text())


@pytest.mark.parametrize("option", [{"sample": 0}, {"sample": 0.1}, {"top": 0}, {"top": "five"}])
def test_bad_counts_are_refused(store, option):
    with pytest.raises(InputError, match=next(iter(option))):
        replay(store, "ncm", **option)
