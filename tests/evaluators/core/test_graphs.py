"""Approximate replays as a user meets them: the audit, the cache, memory, parts and plans."""

import json
import os
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from evaluators import replay
from evaluators.audit.recall import paired_change
from stream import InputError, from_arrays
from stream.neighbours import cache, engines, join
from stream.neighbours.budget import Budget
from stream.neighbours.interface import recalls
from stream.runtime.scratch import Scratch
from tests import reference
from tests.stream.neighbours.joining import graphs, manifold, steer_to
from tests.streams import named, stored

pytestmark = pytest.mark.usefixtures("short_epochs")
RNG = np.random.default_rng(0)
ALL = manifold(RNG, 2600, 24)
LABELS = (ALL[:, :4] + 2 * RNG.normal(size=(2600, 4))).argmax(axis=1)
X, Y, TEST = ALL[:1900], LABELS[:1900], (ALL[2300:], LABELS[2300:])
ROUGH = {"search": "approx", "recall": 0.7}


@pytest.fixture
def store(tmp_path):
    return stored(tmp_path / "s", train=(X, Y), test=TEST)


@pytest.fixture
def searched(monkeypatch):
    spans, real = [], join.Join.searched

    def recording(self, graphs, run, task):
        spans.extend((gap.start, gap.stop, len(gap.lacking)) for gap in run)
        return real(self, graphs, run, task)

    monkeypatch.setattr(join.Join, "searched", recording)
    return spans


def assert_same_predictions(run, other):
    for a, b in zip(run.results, other.results, strict=True):
        np.testing.assert_array_equal(a.online, b.online)
        np.testing.assert_array_equal(a.test, b.test)


def nearest_label(labels, similarities, ages):
    return np.where(ages[:, 0] % 2, labels[:, 0], labels[:, 1])


def test_an_audit_of_every_row_gives_the_true_recall_and_change(store):
    heads, options = ["knn:k=5", nearest_label, "ncm"], {"delays": [0, 200], "unscored": 100}
    rough, exact = replay(store, heads, **options, **ROUGH), replay(store, heads, **options)
    audit, both = rough.search["audit"], {"delays": (0, 200), "test": TEST[0]}
    pairs = zip(
        graphs(X, 16, mode="approx", recall=0.7, **both), graphs(X, 16, **both), strict=True
    )
    true = [np.nanmean(recalls(*pair)) for pair in pairs]
    assert rough.search["recall"] == audit["recall"] == pytest.approx(min(true[:2]))
    assert audit["interval"][0] < audit["recall"] < audit["interval"][1] < 1
    assert audit["test"]["recall"] == pytest.approx(true[2])
    assert audit["over_time"][0]["recall"] == 1 > audit["over_time"][-1]["recall"]
    assert any(head["change"] for head in audit["heads"])
    for head, ours, theirs in zip(audit["heads"], rough.results[:4], exact.results, strict=False):
        assert (head["head"], head["delay"]) == (ours.head, ours.delay)
        assert head["change"] == pytest.approx(ours.a_T - theirs.a_T)
        assert head["test"]["change"] == pytest.approx(ours.IR["all"] - theirs.IR["all"])
    assert len(audit["heads"]) == 4


def test_the_audit_follows_acms_choice_of_k(store):
    run = replay(store, "acm:period=20,window=20", rows=500, **ROUGH)  # All searched exactly.
    assert run.search["recall"] == 1
    assert run.search["audit"]["heads"][0]["change"] == 0
    assert run.search["audit"]["heads"][0]["test"]["change"] == 0


def test_the_interval_of_a_change_covers_it():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(500):
        outcome = rng.choice(3, 2000, p=[0.002, 0.005, 0.993])
        low, high = paired_change(outcome == 0, outcome == 1)["interval"]
        covered += low <= -0.003 <= high
    assert 0.93 <= covered / 500 <= 0.985


def test_a_missed_recall_is_warned_of(store, replay_stream, monkeypatch):
    steer_to(0.8, monkeypatch)
    monkeypatch.setattr(engines, "AFFORDABLE", 1000)
    result = replay_stream(store.path, "--out=run", "--no-report")
    assert "--search auto takes approx" in result.stderr
    assert "Warning: The search missed its recall of 0.98 on the stream" in result.stderr
    search = json.loads(Path("run/summary.json").read_text())["search"]
    assert (search["mode"], search["engine"]) == ("approx", "cpu")
    assert f"Recall@16 is {search['recall']:.4f}" in result.stdout
    assert "Accuracy of acm at delay 0, minus that with exact search" in result.stdout


def test_labels_beyond_the_horizon_change_no_prediction():
    usual = replay(from_arrays(X, Y), "acm", delays=9, **ROUGH).results[0].online
    changed = np.append(Y[:1500], RNG.permutation(Y[1500:]))
    other = replay(from_arrays(X, changed), "acm", delays=9, **ROUGH).results[0].online
    np.testing.assert_array_equal(other[:1510], usual[:1510])
    assert (other != usual).any()


def test_a_cached_run_searches_nothing_and_other_settings_do(store, searched, monkeypatch):
    first = replay(store, "acm", **ROUGH)
    with monkeypatch.context() as patch:
        patch.delattr("stream.neighbours.sample._searched")
        again = replay(store, "acm", **ROUGH)
    assert again.search["cached"]
    assert again.search["audit"] == first.search["audit"]
    assert_same_predictions(again, first)
    others = {"recall": 0.8}, {"search_seed": 1}, {"graph_k": 8}, {"search": "exact"}
    for options in others:
        assert not replay(store, "knn:k=3", **ROUGH | options).search["cached"]
    for options in (ROUGH, {"search": "exact"}):
        assert replay(store, "acm", engine="faiss", **options).search["cached"]
    searched.clear()
    replay(store, "acm", delays=[5, 0, 9], **ROUGH)
    assert searched == [(0, 700, 2), (700, 1400, 2), (1400, 1900, 2)]


def test_a_stopped_damaged_or_extended_join_goes_on_from_its_blocks(store, searched, monkeypatch):
    fresh, save = replay(store, cache=False, **ROUGH), cache.GraphCache.save

    def stopping(self, name, key, block, *more):
        if len(block.rows) == 500:
            raise KeyboardInterrupt
        save(self, name, key, block, *more)

    with monkeypatch.context() as patch:
        patch.setattr(cache.GraphCache, "save", stopping)
        with pytest.raises(KeyboardInterrupt):
            replay(store, **ROUGH)
    searched.clear()
    assert_same_predictions(replay(store, **ROUGH), fresh)
    assert searched == [(1400, 1900, 1), (0, 300, 1)]
    for block in (store.path / "graphs").glob("train*"):
        block.write_bytes(block.read_bytes()[:-9] + b"123456789")
        searched.clear()
        assert_same_predictions(replay(store, **ROUGH), fresh)
        assert len(searched) == 1
    longer = stored(store.path, mode="append", train=(ALL[1900:2300], LABELS[1900:2300]))
    fresh = replay(longer, cache=False, **ROUGH)
    searched.clear()
    assert_same_predictions(replay(longer, **ROUGH), fresh)
    assert searched == [(1400, 2100, 1), (2100, 2300, 1), (0, 300, 1)]


def test_runs_at_once_share_a_cache(store, caplog):
    fresh = replay(store, cache=False, **ROUGH)
    with ThreadPoolExecutor(3) as pool:
        runs = list(pool.map(lambda _: replay(store, threads=1, **ROUGH), range(3)))
    for run in [*runs, last := replay(store, **ROUGH)]:
        assert_same_predictions(run, fresh)
    assert last.search["cached"]
    assert "damaged" not in caplog.text


@pytest.mark.parametrize("search", ["exact", "approx"])
def test_parts_share_out_the_graph(store, replay_stream, searched, search):
    options = store.path, f"--search={search}", "--delay=0", "--delay=30"
    fresh = replay(store, search=search, delays=[0, 30], cache=False)
    whole, shares = sorted(searched), []
    for part in (0, 1, 2):
        searched.clear()
        assert f"Part {part or 3} of 3" in replay_stream(*options, f"--part={part}/3").stdout
        shares.append(searched.copy())
    assert all(shares)
    assert sorted(span for share in shares for span in share) == whole
    joined = replay(store, search=search, delays=[0, 30])
    assert joined.search["cached"]
    assert_same_predictions(joined, fresh)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--part=3/2"], "Count from 1"),
        (["--part=two"], "Write 2/8"),
        (["--part=1/2", "--no-cache"], "cannot go with"),
        (["--plan", "--head=ncm"], "none of these heads needs one"),
        (["--memory=12"], "such as 12G"),
        (["--memory=lots"], "not understood"),
        (["--recall=1"], "--search exact"),
        (["--recall=nan"], "recall"),
        (["--scratch=s/manifest.json/x"], "Change --scratch"),
        (["--scheduler=tcp://127.0.0.1:1", "--no-cache"], "Drop --no-cache"),
    ],
)
def test_bad_options(store, replay_stream, options, message):
    assert message in replay_stream.error(store.path, *options)


def test_a_plan_runs_and_saves_nothing(tmp_path, replay_stream):
    x = manifold(RNG, 17_000, 24)
    stored(tmp_path / "s", train=(x, x[:, 0] > 0))
    lines = replay_stream("s", "--plan", "--out=run").stdout.splitlines()
    for way in (["cpu", "exact"], ["cpu", "approx"], ["faiss", "exact"]):
        (line,) = [line for line in lines if line.split()[:2] == way]
        assert re.search(r"[0-9.]+ s +[0-9.]+ MB +2\.2 MB +0\.0 MB", line)
        assert ("take this one" in line) == (way == ["cpu", "exact"])
    assert not list(tmp_path.rglob("*.graph"))
    assert not Path("run").exists()


def test_a_lack_of_disk_or_memory_is_found_before_any_work(store, searched, monkeypatch):
    usage = shutil.disk_usage(store.path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=100_000))
    with pytest.raises(InputError, match=r"The graph will take 0\.3 MB.*0\.1 MB free.*--cache"):
        replay(store)
    monkeypatch.setattr(Budget, "index_bytes", 1000)
    with pytest.raises(InputError, match=r"Working files will take.*--scratch"):
        replay(store, cache=False, **ROUGH)
    monkeypatch.setattr(Budget, "block_bytes", 1000)
    with pytest.raises(InputError, match="Raise --memory"):
        replay(store)
    assert not searched


def test_with_little_memory_rows_go_to_scratch_and_results_stay(tmp_path, monkeypatch):
    train = {"features": X, "labels": Y, "norms": 1 + RNG.random(len(X))}
    store = stored(tmp_path / "s", 500, train=train)
    options = {"delays": [0, 4, 300], "restore_norms": True, "cache": False} | ROUGH
    heads = ["acm", "blind:window=25", "ncm"]
    usual, folders, file = replay(store, heads, **options), set(), Scratch.file
    monkeypatch.setattr(Scratch, "file", lambda s: folders.add(s.folder) or file(s))
    monkeypatch.setattr("evaluators.core.machine.LEAST_MEMORY", 0)
    monkeypatch.setattr("evaluators.core.loop.LABELS_AT_ONCE", 111)
    monkeypatch.setattr(Budget, "block_bytes", 800_000)  # Two delays a pass.
    monkeypatch.setattr(Budget, "batch_bytes", 800_000)
    monkeypatch.setattr(Budget, "task_bytes", 200_000)
    run = replay(store, heads, memory=50_000, scratch=tmp_path / "local", **options)
    assert_same_predictions(run, usual)
    blind = [reference.blind(Y[: max(i - 4, 0)].tolist(), 25) for i in range(len(Y))]
    assert named(run, run.results[4].online) == blind
    assert folders == {tmp_path / "local"}
    assert not list((tmp_path / "local").iterdir())


def test_the_cache_is_listed_and_cleared(store, feature_store):
    replay(store, ["acm", "ncm"], delays=[0, 5], audit=False)
    replay(store, "acm", scale="online", audit=False, **ROUGH)
    folder = store.path / "graphs"
    (folder / "notes.txt").touch()
    (left := folder / ".a.graph.0123456789ab.partial").write_bytes(b"half")
    held = {
        one["name"]: one for one in json.loads(feature_store("info", "s", "--json").stdout)["cache"]
    }
    name = "train-batch1-delay5-exact-cosine-k16"
    assert held[name] == {"name": name, "files": 3, "bytes": 3 * 32 + 1900 * 16 * 8}
    assert {"train-batch1-delay0-approx0.7-seed0-cosine-scaled-k16", "results", "unfinished"} < set(
        held
    )
    assert re.search(f"{name} +3 +0.2 MB", feature_store("info", "s").stdout)
    assert f"Did you mean '{name}'" in feature_store.error(
        "clear-cache", "s", "results", name + "x"
    )
    assert "freed 0.2 MB" in feature_store("clear-cache", "s", name).stdout
    assert replay(store, "acm").search["cached"]
    os.utime(left, (time.time() - 10**6,) * 2)
    assert not replay(store, "acm", delays=5).search["cached"]
    assert not left.exists()
    feature_store("clear-cache", "s", "--cache", folder)
    assert {path.name for path in folder.iterdir()} - {"digests.json"} == {"notes.txt"}
