"""The burst audit, duplicates and scoring by group, against plain loops."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from evaluators import replay, scores
from evaluators.audit import bursts, duplicates
from evaluators.core.schedule import Given
from evaluators.core.scored_rows import ScoredRows
from stream import InputError, from_arrays, import_split
from tests.streams import labelled, stored

RNG = np.random.default_rng(0)
BURSTS = RNG.integers(20, size=400).repeat(10)


def horizon(row, batch, delay):
    return max(0, row // batch * batch - delay)


def plain_scored(rows, groups, unscored, batch, delay):
    def just_learned(row):
        return groups[max(0, (h := horizon(row, batch, delay)) - batch) : h]

    return np.array(
        [
            i >= unscored and (groups is None or groups[i] not in just_learned(i))
            for i in range(rows)
        ]
    )


def plain_mode(labels):
    sizes = Counter(labels)
    return max(reversed(labels), key=sizes.get, default=-1)


@pytest.mark.parametrize("seed", range(12))
def test_the_grid_equals_a_plain_loop(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(bursts, "STEP", int(rng.choice([7, 50, 1000])))
    rows, warm, unscored = int(rng.integers(20, 260)), 30 * (seed % 2), int(rng.choice([0, 13]))
    batch, delays = [1, 1, 3, 16, 64, 10**12][seed // 2], [0, 1, 5, 70, 10**15]
    learned = labelled(seed, warm + rows)[1].astype(np.int32)
    groups = labelled(seed + 1, rows, classes=40)[1].astype(np.int32) if seed % 3 else None
    given = np.flatnonzero(rng.random(warm + rows) < (0.4 if seed % 4 > 1 else 1))
    released = Given(learned[given], given if seed % 4 > 1 else None, 5)
    with ThreadPoolExecutor(2) as pool:
        scoring = ScoredRows(unscored, groups, 40)
        found = bursts.blind_counts(learned, warm, released, scoring, batch, delays, pool)
    for counts, delay in zip(found.tolist(), delays, strict=True):
        scored = np.flatnonzero(plain_scored(rows, groups, unscored, batch, delay))
        known = [learned[given[given < warm + horizon(i, batch, delay)]].tolist() for i in scored]
        guesses = [[plain_mode(past[-w:]) for past in known] for w in bursts.WINDOWS]
        assert counts == [*(np.sum(g == learned[warm + scored]) for g in guesses), len(scored)]


def of_labels(y):
    rng = np.random.default_rng(0)
    return from_arrays(rng.normal(size=(y.max() + 1, 4))[y] + rng.normal(size=(len(y), 4)) / 2, y)


def test_auto_outlasts_the_bursts_whatever_else_is_asked():
    run = replay(of_labels(BURSTS), ["knn", "blind"], delays=[0, "auto", 33])
    assert [result.delay for result in run.results] == [0, 9, 33] * 2
    assert run.audit["rivals_at"] == [0]
    assert run.audit["chance"] == np.bincount(BURSTS).max() / 4000
    for result in run.results[3:]:
        assert run.audit["blind"][0][run.audit["delays"].index(result.delay)] == result.a_T
    assert len(replay(of_labels(BURSTS), "blind", delays=["auto", 9], audit=False).results) == 1


@pytest.mark.parametrize("seed", range(20))
def test_shuffled_labels_need_no_delay_and_random_bursts_always_have_one(seed):
    rng = np.random.default_rng(seed)
    classes, rows = rng.choice([2, 5, 100]), rng.choice([2000, 20_000])
    y = rng.choice(classes, rows, p=rng.dirichlet(np.full(classes, 3)))
    assert replay(of_labels(y), "blind").audit["delay"] == 0
    bursts = y.repeat(rng.geometric(1 / 5, rows))[:rows]
    assert 3 <= replay(of_labels(bursts), "blind").audit["delay"] <= 30


@pytest.mark.parametrize(
    ("y", "reason"),
    [
        (np.arange(4000) % 10, "periodic, coming back after 10 rows"),
        (np.arange(4000) % 2, "periodic"),
        (np.arange(9000) // 10 % 37, "periodic, coming back after 370 rows"),
        (np.where(RNG.random(4000) < 0.2, 0, np.arange(4000) % 7), "periodic"),
        (np.arange(4000) // 2000, "drift"),
        (np.arange(4000) // 400, "drift"),
        (np.arange(4000) // 1000 * 2 + RNG.integers(2, size=4000), "drift"),
    ],
)
def test_auto_says_where_no_delay_will_do(y, reason):
    assert replay(of_labels(y), "blind").audit["delay"] is None
    with pytest.raises(InputError, match=reason):
        replay(of_labels(y), delays="auto")


def test_under_scoring_by_group_only_labels_of_other_groups_need_a_delay():
    def audit(y):
        store = from_arrays(np.ones((4000, 2)), y, groups=np.arange(4000) // 10)
        found = replay(store, "blind", score="other-group").audit
        return found["delay"], found["period"]

    assert audit(BURSTS) == (0, None)
    assert audit(np.arange(4000) // 10 % 37) == (None, 370)


def test_the_terminal_warns_in_one_line_and_only_of_a_rival(replay_stream, tmp_path):
    def warnings(*options):
        lines = replay_stream("s", "--head=knn", *options).stdout.splitlines()
        return [line for line in lines if line.startswith("Bursts")]

    stored(tmp_path / "s", train=(of_labels(BURSTS)["train"].features[:], BURSTS))
    (line,) = warnings("--delay=0", "--delay=1")
    assert f"a_T {np.sum(BURSTS[1:] == BURSTS[:-1]) / 4000:.4f}" in line
    assert "--delay 9" in line
    assert warnings("--delay=auto") == warnings("--no-audit") == []
    assert "'auto'" in replay_stream.error("s", "--delay=soon")


def test_the_outdoor_stream(real_data, tmp_path):
    files = (real_data / f"outdoor/outdoorStream.{end}" for end in ("data", "labels"))
    import_split(tmp_path / "s", *files)
    run = replay(tmp_path / "s", "knn:k=1", delays=[0, "auto"])
    assert (run.audit["chance"], run.audit["delay"], run.audit["rivals_at"]) == (0.025, 9, [0])
    assert run.audit["blind"][0][10] == 96 / 4000
    assert (run.baselines[0].head, run.baselines[0].correct) == ("blind:window=1", 3609)


@pytest.mark.parametrize(
    ("ours", "theirs"), [("f4", "f4"), ("f2", "f2"), ("f2", "f4"), ("f4", "f2")]
)
def test_duplicates_equal_a_plain_count(ours, theirs, monkeypatch):
    monkeypatch.setattr(duplicates, "_VALUES_AT_ONCE", 500)
    rng = np.random.default_rng(1)
    x = np.zeros((520, 21), np.float32)
    x[:, 14:] = rng.integers(-1, 2, (520, 7))
    x[::3] *= -1  # Negative zeros.
    x[::5, 20] += 1e-4  # Lost in float16, beside a 1.
    early, train, test, y = (
        x[:100].astype(ours),
        x[100:400].astype(ours),
        x[400:].astype(theirs),
        BURSTS,
    )
    store = from_arrays(train, y[:300], test=(test, y[:120]), pretrain=(early, y[:100]))
    counts = set()
    for learned, options in (
        (train, {}),
        (train[:99], {"rows": 99}),
        (x[:400], {"warm_start": True}),
    ):
        count = sum((learned.astype(ours) == row).all(axis=1).any() for row in test)
        assert replay(store, "blind", **options).audit["duplicates"] == {"rows": count, "of": 120}
        counts.add(count)
    assert len(counts) == 3


def test_duplicates_are_reported_and_counted_once(replay_stream, tmp_path, monkeypatch):
    x, y = labelled(0, 120)
    stored(tmp_path / "s", train=(x[:100], y[:100]), test=(x[97:], y[97:]))
    assert "3 of 23 test rows" in replay_stream("s").stderr
    assert replay_stream("s", "--rows=98").output.count("1 of 23 test rows") == 1
    assert "Duplicates" not in replay_stream("s", "--rows=97").output
    monkeypatch.setattr("evaluators.audit.run_audit.shared_rows", None)
    assert "3 of 23 test rows" in replay_stream("s").stderr


@pytest.mark.parametrize("options", [{}, {"order": "shuffle", "rows": 80, "unscored": 9}])
def test_scores_without_the_duplicates_stand_beside_those_with_them(options):
    x, y = labelled(0, 160)
    y = RNG.permutation(y)  # So that only a duplicate is easy.
    train, test = np.r_[30:130], np.r_[120:160]
    splits = {"pretrain": (x[:40], y[:40]), "test": (x[test], y[test])}
    run = replay(from_arrays(x[train], y[train], **splits), "knn:k=1", warm_start=True, **options)
    (result,) = run.results
    rows = train if result.order is None else train[result.order]
    new = (rows >= 40) & (np.arange(len(rows)) >= options.get("unscored", 0))
    a_T = (result.online == y[rows])[new].mean()
    IR = (result.test == y[test])[~np.isin(test, rows)].mean()
    assert (a_T < result.a_T, result.IR["all"] > IR) == (True, True)
    assert run.audit["without_duplicates"] == [{"a_T": a_T, "IR_all": IR}]
    assert run.audit["warm_start_duplicates"] == {"rows": (rows < 40).sum(), "of": len(rows)}
    assert f"'knn:k=1' {result.IR['all']:.4f} and {IR:.4f}" in run.warnings[0]
    assert f"'knn:k=1' {result.a_T:.4f} and {a_T:.4f}" in run.warnings[1]


@pytest.mark.parametrize(
    ("batch", "delay", "unscored"), [(1, 0, 0), (1, 3, 20), (8, 0, 5), (5, 7, 0)]
)
def test_scoring_by_group_changes_the_counts_and_no_prediction(batch, delay, unscored, monkeypatch):
    monkeypatch.setattr(scores, "_ROWS_AT_ONCE", 37)
    (x, y), groups = (
        labelled(0, 300),
        np.char.add("user ", labelled(1, 300, classes=30)[1].astype(str)),
    )
    store, heads = from_arrays(x, y, groups=groups), ["acm", "ncm", "blind"]
    options = {"batch": batch, "delays": delay, "unscored": unscored}
    run, usual = (
        replay(store, heads, score="other-group", **options),
        replay(store, heads, **options),
    )
    scored = plain_scored(300, groups, unscored, batch, delay)
    assert 50 < scored.sum() < 290
    for result, other in zip(run.results, usual.results, strict=True):
        assert np.array_equal(result.online, other.online)
        hits = (result.online == y) & scored
        assert (result.correct, result.scored) == (hits.sum(), scored.sum())
        t, a_t = result.a_t
        assert t[0] == scored.argmax() + 1
        assert np.array_equal(a_t, hits.cumsum()[t - 1] / scored.cumsum()[t - 1])
        each = [hits[scored & (y == label)].mean() for label in range(5)]
        assert result.balanced["online"] == pytest.approx(np.mean(each))
    rows = RNG.integers(300, size=500)
    scoring = ScoredRows(unscored, np.unique(groups, return_inverse=True)[1].astype(np.int32), 30)
    assert np.array_equal(scoring.of_rows(rows, batch, delay), scored[rows])


def test_scoring_by_group_is_recorded_and_needs_groups(replay_stream, tmp_path):
    x, y = labelled(0, 100)
    for name, groups in ("two", np.arange(100) % 2), ("one", np.zeros(100, int)):
        stored(tmp_path / name, train={"features": x, "labels": y, "groups": groups})
    stored(tmp_path / "none", train=(x, y))
    output = replay_stream("two", "--score=other-group", "--out=run", "--no-report")
    assert "another group" in output.stdout
    assert json.loads(Path("run/summary.json").read_text())["protocol"]["score"] == "other-group"
    assert "all of one group" in replay_stream.error("one", "--score=other-group")
    assert "--groups" in replay_stream.error("none", "--score=other-group")
    output = replay_stream.run("two", "--score=other-group", "--batch=2", "--unscored=2")
    assert output.exit_code == 1
    assert "no scored row" in output.stderr
