"""What a run gives beyond its scores: frames, test scores, trained heads, confusion and bytes."""

import pickle

import numpy as np
import pytest

from evaluators import Head, load_run, make_report, replay
from evaluators.heads.joint import Joint
from evaluators.scores import calibration_error
from stream import InputError, from_arrays
from tests.evaluators.heads import examples as e
from tests.evaluators.report.reading import table
from tests.streams import labelled, named, stored

X, CODES = labelled(0, 400, classes=6)
Y = np.array(["f", "e", "d", "c", "b", "a"])[CODES]
STORE = from_arrays(X[:300], Y[:300], test=(X[300:], Y[300:]))
TASKS = {"order": "classes:tasks=3", "test_every": "task"}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch, plots):
    monkeypatch.chdir(tmp_path)


def task_of(seed=1993):
    permuted = np.random.RandomState(seed).permutation(sorted(set(Y)))
    return {label: at // 2 + 1 for at, label in enumerate(permuted)}


@pytest.mark.parametrize("sample", [None, 40])
def test_the_frame_has_each_rows_place_id_label_task_and_predictions(tmp_path, sample):
    y = np.where(np.arange(400) % 9, Y, "-1")
    columns = {"features": X, "labels": y, "ids": np.array([f"id{n}" for n in range(400)])}
    splits = {"train": slice(300), "test": slice(300, None)}
    stored(
        tmp_path / "s", **{s: {k: v[at] for k, v in columns.items()} for s, at in splits.items()}
    )
    options = {"orders": 2, "delays": [0, 5], "sample": sample, "minus_one": "unlabelled"}
    run = replay("s", ["label=ncm", "joint"], order=TASKS["order"], out="run", **options)
    for split, offset in ("train", 0), ("test", 300):
        frame = load_run("run").frame(split)
        assert frame.equals(run.frame(split))
        assert frame.id.tolist() == [f"id{offset + row}" for row in frame.row]
        assert frame.label.tolist() == y[offset + frame.row].tolist()
        for result in run.results[:4]:
            own = frame[frame.order_seed == result.order_seed]
            assert own.task.tolist() == [task_of(result.order_seed)[label] for label in own.label]
            right = (own[f"label (delay {result.delay})"] == own.label).mean()
            assert right == (result.a_T if split == "train" else result.IR["all"])
        assert ("joint (delay 0)" in frame) == (split == "test")


def test_a_frame_needs_the_runs_own_labels():
    replay(STORE, "ncm", out="run", report=False, rows=100)
    with pytest.raises(InputError, match="made on arrays"):
        load_run("run").frame()
    with pytest.raises(InputError, match="does not have the labels of this run"):
        load_run("run").frame(store=from_arrays(X[:300], Y[1:301], test=(X[300:], Y[300:])))
    frame = load_run("run").frame(store=STORE)
    assert (list(frame), len(frame)) == (["place", "row", "label", "ncm"], 100)
    assert frame.ncm.isna().tolist() == [True] + [False] * 99


def voted(labels, similarities, ages):
    return labels[:, 0]


voted.scores = lambda labels, *_: np.eye(labels.max() + 1)[labels[:, 0]]
SCORING = [
    "knn:k=5,weights=distance",
    "acm:period=20",
    "slda",
    "sgd",
    "er",
    "joint",
    e.Mixed,
    voted,
]


@pytest.mark.parametrize(
    "options",
    [{}, {"scale": "online", "capacity": 50, "keep": "reservoir", "batch": 7, **TASKS}],
    ids=["plain", "bounded"],
)
def test_a_trained_head_answers_new_rows_as_it_did_the_test_rows(options):
    heads = [*SCORING, "blind", e.Noisy]
    run = replay(STORE, heads, test_scores=True, seeds=2, **options)
    for result in {result.head: result for result in run.results}.values():
        trained = result.trained()
        assert trained.predict(X[300:].tolist()) == named(run, result.test), result.head
        assert trained.predict(X[305:306]) == named(run, result.test[5:6])
        if result.test_scores is None:
            assert result.head in ("blind", "Noisy")
            assert f"'{result.head}' gives no scores" in " ".join(run.warnings)
            continue
        best = result.test_scores[np.arange(100), result.test]
        assert (best == result.test_scores.max(axis=1)).all()
        np.testing.assert_allclose(trained.scores(X[300:]), result.test_scores, atol=1e-4)
    assert isinstance(trained.head, e.Noisy)
    with pytest.raises(InputError, match="has 2 columns"):
        trained.predict(X[:3, :2])


def test_a_trained_head_needs_no_test_split_and_a_run_can_still_be_pickled():
    run = replay(from_arrays(X[:300], Y[:300]), ["ncm", "knn"], delays=9)
    for ours, tested in zip(run.results, replay(STORE, ["ncm", "knn"]).results, strict=True):
        assert ours.trained().predict(X[300:]) == named(run, tested.test)
    with pytest.raises(InputError, match="Call replay again"):
        pickle.loads(pickle.dumps(run)).results[0].trained()


def test_scores_are_saved_and_calibration_equals_a_plain_loop():
    replay(STORE, ["knn:k=5", "sgd"], test_scores=True, out="run")
    run = load_run("run")
    truth = np.searchsorted(run.classes, Y[300:])
    for result, row in zip(run.results, table("run", "leaderboard"), strict=False):
        chances = result.test_scores.astype(float)
        if result.head == "sgd":
            chances = np.exp(chances) / np.exp(chances).sum(axis=1, keepdims=True)
        sure, right = chances[np.arange(100), result.test], result.test == truth
        bins = [(low / 15 < sure) & (sure <= (low + 1) / 15) for low in range(15)]
        expected = sum(b.mean() * abs(sure[b].mean() - right[b].mean()) for b in bins if b.any())
        assert result.calibration_error == pytest.approx(expected)
        assert "ECE" in row
    nothing = np.full((2, 3), [[-np.inf], [np.nan]], np.float32)
    assert calibration_error(nothing, np.array([-1, -1]), np.array([0, 1])) == 0


def test_confusion_shows_the_bias_towards_the_last_task(plots):
    run = replay(STORE, ["sgd:lr=10", "ncm"], order=TASKS["order"], out="run")
    rows, tasks = {row["head"]: row for row in table("run", "confusion")}, task_of()
    true = np.array([tasks[label] for label in Y[300:]])
    for result in run.results:
        said = np.array([tasks[label] for label in named(run, result.test)])
        expected = [[np.mean(said[true == i] == j) for j in (1, 2, 3)] for i in (1, 2, 3)]
        np.testing.assert_allclose(plots["confusion"].panels[result.head], expected)
        bias = float(rows[result.head]["earlier rows given to the last task"])
        assert bias == np.mean(said[true < 3] == 3)
        assert (bias > 0.5) == (result.head != "ncm")


class Heavy(e.Mixed):
    def __init__(self):
        super().__init__()
        self.covariances = np.ones((30, 100, 100), np.float32)
        self.again = self.covariances


class Recent:
    """It keeps its own rows."""

    def __init__(self, capacity=1000):
        self.capacity, self.x, self.y = capacity, np.zeros((0, 6), np.float32), np.zeros(0, int)

    def learn(self, x, y):
        self.x, self.y = np.r_[self.x, x][-self.capacity :], np.r_[self.y, y][-self.capacity :]

    def predict(self, x):
        return self.y[(x @ self.x.T).argmax(axis=1)]


class FromOurRows:
    def use_past(self, past, capacity):
        self.past = past

    def learn(self, x, y):
        pass

    def predict(self, x):
        rows, classes = self.past()
        return classes[(x @ rows.T).argmax(axis=1)]


def test_a_heads_bytes_are_its_rows_and_its_state():
    heads = ["knn", Heavy, Recent, FromOurRows, "ncm"]
    run = replay(STORE, heads, capacity=[40, "all"], batch=10, out="run")
    knn, _, heavy, _, recent, _, ours, _, ncm = run.results
    assert knn.bytes == {"rows": 40 * 28, "state": 0}
    assert ncm.bytes == {"rows": 0, "state": 6 * 7 * 8}
    assert heavy.bytes == {"rows": 40 * 28, "state": pytest.approx(1_200_000, abs=1000)}
    assert recent.bytes == {"rows": 0, "state": pytest.approx(40 * 32, abs=200)}
    assert recent.online.tolist() == ours.online.tolist() == knn.online.tolist()
    assert int(table("run", "storage")[2]["bytes"]) == sum(heavy.bytes.values())
    reservoir = replay(STORE, ["knn", FromOurRows], capacity=40, keep="reservoir").results
    assert reservoir[0].test.tolist() == reservoir[1].test.tolist() != knn.test.tolist()


def test_joint_is_tuned_and_fitted_once_for_all_delays(monkeypatch):
    fits, settle = [], Joint.settle
    monkeypatch.setattr(Joint, "settle", lambda self: fits.append(settle(self)))
    (alone,) = replay(STORE, "joint:penalty=0.1|9", delays=7).results
    count = len(fits)
    first, second = replay(STORE, "joint:penalty=0.1|9", delays=[0, 7]).results
    assert (first.delay, second.delay, len(fits)) == (0, 7, 2 * count)
    assert first.tuned == second.tuned == alone.tuned
    assert first.test.tolist() == second.test.tolist() == alone.test.tolist()


@pytest.mark.parametrize("heads", [[], ["ncm"], ["joint"], ["joint", "knn"]], ids=str)
@pytest.mark.parametrize("options", [{"audit": False}, {"orders": 2, "top": 2, **TASKS}], ids=str)
def test_yardsticks_are_scored_on_the_test_split_alone(heads, options):
    np.save("t.npy", np.where(np.arange(100) < 70, Y[300:], "zz"))
    replay(STORE, heads, predictions="theirs=,t.npy", ir=40, out="run", **options)
    run = load_run("run")
    theirs = run.results[-1]
    assert (theirs.head, theirs.IR, theirs.a_t) == ("theirs", {"40": 0.25, "all": 0.7}, None)
    assert [record["a_T"] is None for record in run.records()] == [
        result.head in ("joint", "theirs") for result in run.results
    ]
    assert (theirs.retention or {}).get("A_last") == (0.7 if "order" in options else None)
    make_report("run", "report", columns=["IR_all"])
    rows = {row["head"]: row for row in table("report", "paper")}
    assert (list(rows), rows["theirs"]["run IR_all"]) == ([*heads, "theirs"], "0.7")


def test_what_needs_a_test_split_says_so():
    np.save("t.npy", Y[300:])
    with pytest.raises(InputError, match="put a comma first"):
        replay(STORE, [], predictions="t.npy")
    for options in {"heads": "joint"}, {"test_scores": True}, {"predictions": ",t.npy"}:
        with pytest.raises(InputError, match="test"):
            replay(STORE, test=False, **options)


def test_a_users_head_may_settle_and_be_offline():
    class Late(FromOurRows):
        settled = 0

        def settle(self):
            self.settled += 1

        def predict(self, x):
            return super().predict(x) if self.settled == 1 else np.full(len(x), -1)

    offline = type("Offline", (Late,), {"offline": True})
    late, alone, knn = replay(STORE, [Late, Head(offline), "knn"], **TASKS).results
    assert (late.a_T, late.retention) == (0, knn.retention)
    assert (alone.kind, alone.scored, alone.IR) == ("offline", 0, knn.IR)
