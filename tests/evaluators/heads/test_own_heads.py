"""Users' own heads, and what a replay promises them."""

import json
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from evaluators import Head, replay
from evaluators.core import loop, neighbourhood
from stream import from_arrays
from stream.rows import Segment
from tests import reference
from tests.evaluators.heads import examples as e
from tests.evaluators.heads.plain import batches
from tests.streams import labelled, named, stored

X, Y = labelled(0, 300)
NAMES = np.array(list("edcba"))[Y]
STORE = from_arrays(
    X[20:280], NAMES[20:280], pretrain=(X[:20], NAMES[:20]), test=(X[280:], NAMES[280:])
)
CODES = np.array([list(dict.fromkeys(Y)).index(label) for label in Y])


@pytest.mark.parametrize(
    ("batch", "delay", "cost"), [(1, 0, 1), (8, 3, 1), (8, 16, 3), (50, 300, 1.5)]
)
def test_a_learner_is_handed_what_the_horizon_allows_and_owns_it(batch, delay, cost):
    calls = []

    class Spy:
        def learn(self, x, y):
            assert x.base is None
            assert y.base is None
            calls.append((x.copy(), y.copy()))
            x[:], y[:] = np.nan, 99

        def predict(self, x):
            assert x.base is None
            calls.append((x.copy(), None))
            x[:] = np.nan
            return np.zeros(len(x))

    settings = {"delays": delay, "warm_start": True, "metric": "euclidean", "batch": batch}
    spied, after = replay(STORE, [Head(Spy, cost=cost), "ncm"], debug=True, **settings).results
    assert spied.error is None
    np.testing.assert_array_equal(after.online, replay(STORE, "ncm", **settings).results[0].online)
    trained = [list(rows) for rows, trains in batches(260, 20, batch, delay, cost) if trains]
    learned, predicted = [], []
    for x, y in calls:
        rows = [int(np.flatnonzero((row == X).all(axis=1))[0]) for row in x]
        if y is None:
            for row in rows:
                limit = 280 if row >= 280 else 20 + reference.horizon(row - 20, batch, delay)
                assert learned == [rows for rows in trained if rows[-1] < limit]
            predicted += rows
        else:
            learned.append(rows)
            order = list(dict.fromkeys(Y[np.concatenate(learned)]))
            assert y.tolist() == [order.index(label) for label in Y[rows]]
    assert predicted == list(range(20, 280))  # The test rows go to a copy, with its own list.


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
def test_a_rule_is_handed_labels_similarities_and_ages(metric):
    log = SimpleNamespace(calls=[])  # A plain list would be put back after each test.

    def spy(*arrays):
        log.calls.append(arrays)
        return arrays[0][:, 0]

    options = {"metric": metric, "delays": 4, "warm_start": True, "debug": True}
    run = replay(STORE, [Head(spy, k=25), "knn"], **options)
    np.testing.assert_array_equal(run.results[0].online, run.results[1].online)
    np.testing.assert_array_equal(run.results[0].test, run.results[1].test)
    *_, online, tested, _again = log.calls  # The others are the checks for leaks.
    labels, similarities, ages = map(np.concatenate, zip(online, tested, strict=True))
    limits = [20 + reference.horizon(i, 1, 4) for i in range(260)] + [280] * 20
    rows, apart = reference.graph(X[20:], X, limits, 25, metric)
    now = np.arange(20, 300).clip(max=280)[:, None]
    np.testing.assert_array_equal(labels, np.where(rows < 0, -1, CODES[rows]))
    np.testing.assert_array_equal(ages, np.where(rows < 0, -1, now - rows))
    np.testing.assert_allclose(similarities, (metric == "cosine") - apart.astype(float), 1e-6)


@pytest.mark.usefixtures("small_blocks")
def test_candidates_are_chosen_from_released_labels():
    heads = [Head(e.first_three, period=30, window=12), *(Head(e.nth, n=n) for n in range(3))]
    run = replay(STORE, heads, delays=7)
    chosen, *own = (np.array(named(run, result.online)) for result in run.results)
    picks = set()
    for row in range(260):
        moment = max(0, row - 7) // 30 * 30
        hits = [(each == NAMES[20:280])[:moment][-12:].sum() for each in own]
        picks.add(best := np.argmax(hits))
        assert chosen[row] == own[best][row]
    assert len(picks) > 1


def test_the_stream_and_the_graph_are_read_once_for_all(monkeypatch):
    reads, gathers = [], []
    read, gather = Segment.read, neighbourhood._labels_of
    monkeypatch.setattr(Segment, "read", lambda s, a, b: reads.append(b - a) or read(s, a, b))
    monkeypatch.setattr(
        neighbourhood, "_labels_of", lambda y, r: gathers.append(len(r)) or gather(y, r)
    )
    store = from_arrays(*labelled(0, 20_000), test=(X, Y))
    replay(store, ["ncm", "ridge", "sgd", "er"], batch=100, delays=[0, 5000], threads=1)
    assert sum(reads) == 20_300
    replay(store, ["acm", *(f"knn:k={k}" for k in range(1, 11))])
    assert sum(gathers) == 20_300


def test_a_rule_may_state_its_own_k():
    def last_of_thirty(labels, similarities, ages, k=30):
        return labels[:, k - 1]

    own, given = replay(STORE, [last_of_thirty, Head(e.nth, n=29, k=30)]).results
    assert own.a_T == given.a_T > 0


def test_an_unlearned_class_counts_as_no_prediction(caplog):
    run = replay(from_arrays(X, Y), e.always_three)
    first = np.argmax(CODES == 3)
    assert named(run, run.results[0].online) == [None] * (first + 1) + [Y[first]] * (299 - first)
    assert "unlearned classes" in caplog.text


def test_a_slow_head_is_announced_early(monkeypatch, caplog):
    monkeypatch.setattr(loop, "SECONDS_TO_JUDGE", 0.01)
    monkeypatch.setattr(loop, "LONG_SECONDS", 0.1)
    unwarned = []

    class Slow(e.Sums):
        def learn(self, x, y):
            if not caplog.text:
                time.sleep(0.005)
                unwarned.append(len(x))
            super().learn(x, y)

    replay(STORE, Slow, batch=100, debug=True)
    assert not caplog.text
    replay(STORE, Slow, debug=True)
    assert caplog.text.count("at batch 1") == 1
    assert "--sample 20000" in caplog.text
    assert "mergeable = True" in caplog.text
    assert len(unwarned) < 20


@pytest.fixture
def cli(replay_stream, tmp_path, plots):
    shutil.copy(e.__file__, tmp_path / "mine.py")
    stored(tmp_path / "s", train=(X, Y), test=labelled(1, 9))
    return replay_stream


def results():
    return json.loads(Path("run/summary.json").read_text())["results"]


def test_heads_from_a_file_take_options(cli):
    Path("factory.py").write_text(
        "from dataclasses import dataclass\nfrom mine import Sums\n"
        "def make(keep=1):\n    return Sums(keep)\n"
        "ready = Sums(0.5)\n"
        "@dataclass\nclass Rule:\n    n: 'int' = 0\n"
        "    def __call__(self, labels, *_):\n        return labels[:, self.n]\n"
    )
    specs = ["mine.py:Sums:keep=0.5", "factory.py:make,keep=.5", "factory.py:ready", "mine.py:Sums"]
    specs += ["mine.py:nth:n=3", "factory.py:Rule:n=3,k=4", "mine.py:nearest"]
    cli("s", *(f"--head={spec}" for spec in specs), "--out=run")
    assert [result["head"] for result in results()] == specs
    a_T = [result["a_T"] for result in results()]
    assert a_T[0] == a_T[1] == a_T[2] != a_T[3]
    assert a_T[4] == a_T[5] != a_T[6]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Raises", ["while predicting row", 'mine.py", line', "ZeroDivisionError"]),
        ("WrongShape", ["while predicting row 1:", "shape (1, 1)"]),
        ("CannotStart", ["while it was made", "no weights"]),
        ("Greedy", ["while learning row 0", "the budget is one"]),
        ("fractions", ["predicting rows 0 to 299", "whole class numbers"]),
        ("vandal", ["WRITEABLE"]),
    ],
)
def test_a_failing_head_is_reported_and_the_others_finish(cli, name, message):
    others = "--head=ncm", "--head=mine.py:nearest"
    cli("s", *others, "--out=run")
    expected = [(result["a_T"], result["IR"]) for result in results()]
    output = cli.run("s", f"--head=mine.py:{name}", *others, "--out=run")
    failed, *finished = results()
    assert output.exit_code == 1
    assert "failed" in output.stdout
    assert all(part in output.stderr and part in failed["error"] for part in message)
    assert "evaluators" not in failed["error"]
    assert (failed["a_T"], failed["online"]) == (None, None)
    assert [(result["a_T"], result["IR"]) for result in finished] == expected


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("absent.py:Head", "absent.py does not exist"),
        ("mine.py", "FILE.py:NAME"),
        ("mine.py:Summs", "Did you mean 'Sums'?"),
        ("mine.py:Sums:kep=1", "Did you mean 'keep'?"),
        ("mine.py:Sums:window=1", "Unknown option"),
        ("mine.py:nearest:n=1", "Unknown option"),
        ("mine.py:Sums:seed=1", "Unknown option"),
        ("mine.py:np", "is not a head"),
        ("broken.py:Head", 'broken.py", line 1'),
        ("knn:cost=2", "does not train"),
        ("sgd:cost=0.5", "at least 1"),
        ("sgd:lr=fast", "must be a number"),
        ("sgd:lr=0", "above 0"),
        ("ncm:batch=0", "at least 1"),
        ("ncm:seed=1", "Unknown ncm option"),
        ("sgd:batch=1|2", "not its to choose"),
    ],
)
def test_a_head_that_cannot_be_loaded(cli, spec, message):
    Path("broken.py").write_text("def (\n")
    assert message in cli.error("s", "--head", spec)


def test_batches_are_shared_unless_a_protocol_or_the_head_says_otherwise(cli):
    heads = "--head=knn", "--head=sgd", "--head=ncm"
    assert "Mixed" not in cli("s", *heads, "--batch=4", "--out=run").stdout
    assert [result["batch"] for result in results()] == [4, 4, 4]
    shared = results()[0]["a_T"]
    assert "Mixed batches" in cli("s", "--head=knn:batch=4", "--head=knn", "--out=run").stdout
    assert results()[0]["a_T"] == shared != results()[1]["a_T"]
    output = cli("s", *heads, "--head=er:batch=10", "--protocol=cglm", "--out=run")
    assert [(r["batch"], r["updates"]) for r in results()] == [
        (1, None),
        (64, 5),
        (1, None),
        (10, 30),
    ]
    assert "er's batch is 10, not 64" in output.stderr
    assert "Mixed batches" in output.stdout


def test_seeds_repeat_random_heads_alone(cli):
    output = cli(
        "s", "--head=ncm", "--head=er:seed=5", "--head=mine.py:Noisy", "--seeds=3", "--out=run"
    )
    assert [result["seed"] for result in results()] == [0, 5, 6, 7, 0, 1, 2]
    for spread in json.loads(Path("run/summary.json").read_text())["over_seeds"]:
        values = [results()[index]["a_T"] for index in spread["results"]]
        assert spread["a_T"] == pytest.approx(
            {"mean": np.mean(values), "deviation": np.std(values, ddof=1)}
        )
        assert spread["a_T"]["deviation"] > 0
        assert f"{np.mean(values):.4f} ± {np.std(values, ddof=1):.4f}" in output.stdout
    assert output.stdout.count("3 seeds") == 2


def test_a_heads_own_seed_is_the_first():
    class Seeded(e.Sums):
        seed = 7

    heads = [lambda seed=42: e.Noisy(seed), Seeded(), Head(lambda: Seeded(), seed=3), e.Sums]
    assert [r.seed for r in replay(STORE, heads, seeds=2).results] == [42, 43, 7, 8, 3, 4, 0]


def test_the_list_of_heads_matches_the_docs(cli):
    entries = [line.split(": ") for line in cli("--list-heads").stdout.splitlines() if ": " in line]
    entries = [(name, options) for name, options, *_ in entries if name.isalpha()]
    table = (Path(__file__).parents[3] / "docs/heads.md").read_text().splitlines()
    assert len(entries) == 12
    for name, options in entries:
        row = next(line for line in table if line.startswith(f"| `{name}`"))
        assert all(f"`{option.split(' or ')[0]}`" in row for option in options.split(", ")), name


@pytest.mark.slow
def test_a_name_stays_text(tmp_path):
    replay(STORE, Head(e.Sums, name="=1+1", keep=np.float32(1)), out=tmp_path)
    assert (tmp_path / "a_t.csv").read_text().splitlines()[1].startswith("'=1+1,")


def test_tuning_reads_pretrain_alone():
    x, y = labelled(5, 300)
    heads = ["knn:k=1|5|15", Head(e.Sums, tune={"keep": [0.1, 1.0]})]
    runs = [
        replay(from_arrays(X, labels, pretrain=(x, y)), heads, delays=[0, 9])
        for labels in (Y, Y[::-1])
    ]
    assert [r.tuned for r in runs[0].results] == [r.tuned for r in runs[1].results]
    for result in runs[0].results[:2]:
        alone = replay(from_arrays(x, y), [f"knn:k={k}" for k in (1, 5, 15)], delays=result.delay)
        scores = [one.a_T for one in alone.results]
        assert [attempt["a_T"] for attempt in result.tuned["tried"]] == scores
        k = (1, 5, 15)[np.argmax(scores)]
        assert (result.tuned["on"], result.tuned["chosen"], result.options["k"]) == (
            "pretrain",
            {"k": k},
            k,
        )
        assert (
            result.a_T
            == replay(from_arrays(X, Y), f"knn:k={k}", delays=result.delay).results[0].a_T
        )
