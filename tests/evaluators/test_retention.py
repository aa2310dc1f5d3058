"""Retention over time, against plain loops and against runs that are cut short."""

import threading

import numpy as np
import pytest

from evaluators import Head, replay
from stream import InputError, from_arrays
from tests import reference
from tests.evaluators.core.test_storage import KEEPS, Storage, memory_of
from tests.evaluators.heads import examples as e
from tests.evaluators.heads import plain
from tests.evaluators.test_replay import random_case, spec
from tests.streams import labelled, named, stored

pytestmark = pytest.mark.usefixtures("small_blocks")
X, Y = labelled(0, 400, classes=8)
STORE = from_arrays(X[:260], Y[:260], test=(X[260:], Y[260:]))


def assert_close(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, value in theirs.items():
        np.testing.assert_allclose(np.array(ours[name], float), np.array(value, float), atol=1e-12)


def class_tasks(classes, tasks, seed=1993):
    shares = np.array_split(np.random.RandomState(seed).permutation(classes), tasks)
    return {label: task for task, labels in enumerate(shares) for label in labels}


@pytest.mark.parametrize("seed", range(12))
def test_neighbour_heads_and_blind_equal_a_plain_loop(seed):
    pick, heads, settings = random_case(seed)
    settings |= {"scale": "none", "delays": settings["delays"][1]}
    x, y = labelled(seed, 300, classes=7)
    x[::17] = 0  # Under cosine these are equally near to all.
    splits = {"pretrain": (x[:20], y[:20]), "test": (x[190:], y[190:])}
    bound = pick({}, {}, {"capacity": 30, "keep": KEEPS[seed % 3]}, {"labelled": 0.5})
    options = {"order": "classes:tasks=3", "test_every": 70 if seed else 3}
    store = from_arrays(x[20:190], y[20:190], **splits)
    run = replay(store, [spec(*head) for head in heads], **options, **bound, **settings)

    warm, batch = 20 if settings["warm_start"] else 0, settings["batch"]
    rows = np.r_[:warm, 20 + run.results[0].order]
    task_of, labels = class_tasks(7, 3), y[rows].tolist()
    ends = np.bincount([task_of[label] for label in labels[warm:]]).cumsum().tolist()
    points = [*range(options["test_every"], 170, options["test_every"]), 170]
    every = sorted({*points, *ends})
    rules = {"metric": settings["metric"], "batch": batch, "delay": settings["delays"]}
    rules |= memory_of(Storage(**bound), labels, warm)
    rules["tested_at"] = [t if t in ends else t // batch * batch for t in every]
    for result, head in zip(run.results, heads, strict=True):
        _, tested = reference.replay(*head, x[rows], labels, x[190:], warm=warm, **rules)
        by_point, tasks = dict(zip(every, tested, strict=True)), map(task_of.get, y[190:])
        expected = reference.retention(by_point, labels[warm:], y[190:], points, ends, [*tasks])
        assert_close(result.retention, expected)


HEADS = ["ncm", "slda:refresh=50", "ridge", "sgd", "er", "sgd:cost=2", e.Sums, e.nearest, "knn:k=3"]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"batch": 8, "delays": 3, "scale": "online"},
        {"batch": 7, "delays": 90, "capacity": 40, "labelled": 0.6, "warm_start": True},
        {"batch": 100, "search": "approx"},
    ],
    ids=str,
)
def test_a_point_equals_the_stream_cut_there_and_changes_nothing(settings):
    store = from_arrays(
        X[:260], Y[:260], test=(X[260:360], Y[260:360]), pretrain=(X[360:], Y[360:])
    )
    options, batch = settings | {"audit": False}, settings.get("batch", 1)
    tested, untested = (replay(store, HEADS, test_every=n, **options) for n in (110, None))
    cuts = [replay(store, HEADS, rows=t // batch * batch, **options) for t in (110, 220)]
    for at, (ours, theirs) in enumerate(zip(tested.results, untested.results, strict=True)):
        expected = [run.results[at].IR["all"] for run in (*cuts, untested)]
        assert ours.retention["all"] == expected, ours.head
        assert theirs.retention is None
        assert (ours.online == theirs.online).all()
        assert (ours.test == theirs.test).all()
        assert ours.updates == theirs.updates


def test_a_learner_equals_a_plain_loop():
    run = replay(STORE, "ncm", order="classes:tasks=4", test_every="task", metric="euclidean")
    (result,), task_of = run.results, class_tasks(8, 4)
    x, y = X[result.order].astype(float), Y[result.order].tolist()
    ends, by_point = np.bincount([task_of[label] for label in y]).cumsum().tolist(), {}
    for end in ends:
        (model := plain.Ncm()).learn(x[:end], y[:end])
        by_point[end] = np.array(list(model.rows))[model.scores(X[260:]).argmax(axis=1)]
    tasks = [task_of[label] for label in Y[260:]]
    assert_close(result.retention, reference.retention(by_point, y, Y[260:], ends, ends, tasks))
    assert named(run, result.test) == by_point[260].tolist()
    assert result.retention["forgetting"] > 0


@pytest.mark.parametrize("timed", [True, False])
def test_stretches_take_test_rows_by_time_or_by_place(timed, tmp_path):
    times = np.random.default_rng(0).integers(-20, 300, 140)
    train, test = {"features": X[:260], "labels": Y[:260]}, {"features": X[260:], "labels": Y[260:]}
    if timed:
        train["times"], test["times"] = np.arange(260), times
    (result,) = replay(stored(tmp_path / "s", train=train, test=test), "knn", tasks=4).results
    tasks = (times // 65).clip(0, 3) if timed else np.arange(140) // 35
    ends = [65, 130, 195, 260]
    rules = {"metric": "cosine", "batch": 1, "delay": 0, "tested_at": ends}
    by_point = dict(
        zip(ends, reference.replay("knn", {}, X[:260], Y, X[260:], **rules)[1], strict=True)
    )
    assert_close(
        result.retention, reference.retention(by_point, Y[:260], Y[260:], ends, ends, tasks)
    )


def test_a_head_tested_at_a_tasks_end_has_learned_the_whole_task():
    options = {"order": "classes:tasks=4", "test_every": "task"}
    heads = ["ncm", "knn", e.Sums, e.Mixed, "blind"]
    small, large = (replay(STORE, heads, batch=batch, **options) for batch in (1, 100))
    assert [r.retention for r in large.results] == [r.retention for r in small.results]


def test_tasks_of_a_stream_that_comes_class_by_class_go_by_class(tmp_path):
    usual = replay(STORE, "sgd:lr=1", order="classes:tasks=4", test_every="task").results[0]
    np.save(tmp_path / "tasks.npy", usual.order)
    own = replay(STORE, "sgd:lr=1", order=tmp_path / "tasks.npy", tasks=4).results[0]
    assert own.retention == usual.retention
    assert own.retention["forgetting"] > 0.5
    np.save(tmp_path / "sorted.npy", Y[:260].argsort())
    assert replay(STORE, "sgd:lr=1", order=tmp_path / "sorted.npy", tasks=8).results[0].retention[
        "forgetting"
    ] == pytest.approx(0.9, abs=0.1)
    for tasks, cause in (4, "--order classes:tasks=4"), (20, "no class of its own"):
        with pytest.raises(InputError, match=cause):
            replay(STORE, "sgd:lr=1", order=tmp_path / "sorted.npy", tasks=tasks)


@pytest.mark.parametrize("order", ["classes:tasks=4", "blurry:tasks=3,uneven=true"])
@pytest.mark.parametrize("stranger", [-5, 99])
def test_the_class_order_depends_on_train_alone(order, stranger):
    store = from_arrays(X[:260], Y[:260], test=(X[260:], [stranger, *Y[261:]]))
    ours, theirs = (replay(s, "ncm", order=order, test_every="task") for s in (store, STORE))
    assert ours.results[0].order.tolist() == theirs.results[0].order.tolist()


def test_shares_are_rounded_up_and_a_partial_run_has_only_its_tasks():
    (result,) = replay(STORE, "blind", test_every="33%").results
    assert result.retention["rows"] == [86, 172, 258, 260]
    assert [result.retention[name] for name in ("tasks", "A_avg", "forgetting")] == [None] * 3
    whole, part = (
        replay(STORE, "knn", order="classes:tasks=4", test_every="task", rows=rows).results[0]
        for rows in (None, 100)
    )
    assert part.retention["rows"] == [whole.retention["rows"][0], 100]
    assert part.retention["tasks"][0] == whole.retention["tasks"][0][:2]


def test_points_are_cached(tmp_path):
    store = stored(tmp_path / "s", train=(X[:260], Y[:260]), test=(X[260:], Y[260:]))
    heads, options = ["acm", "ncm", e.SavedSums], {"test_every": 60, "batch": 4, "delays": 2}
    first, again = (replay(store, heads, **options) for _ in range(2))
    assert (again.search["cached"], again.results[1].reused) == (True, True)
    assert [r.retention for r in again.results] == [r.retention for r in first.results]
    other = replay(store, heads, **options | {"test_every": 40})
    assert (
        other.results[0].retention
        == replay(STORE, "acm", **options | {"test_every": 40}).results[0].retention
    )


def test_a_learner_that_cannot_be_copied_fails_only_where_it_must_be():
    class Locked(e.Sums):
        def __init__(self):
            super().__init__()
            self.lock = threading.Lock()

    fine, failed = replay(STORE, Head(Locked, batch=8), delays=[16, 3], test_every=50).results
    assert fine.retention["rows"][0] == 50
    assert "Give it a __deepcopy__" in failed.error


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"test_every": "task"}, "needs tasks"),
        ({"test_every": 0}, "not understood"),
        ({"test_every": "101%"}, "not understood"),
        ({"test_every": "often"}, "not understood"),
        ({"tasks": 261}, "only 260 rows"),
        ({"tasks": 2, "order": "shuffle"}, "Leave out --tasks"),
        ({"tasks": 2, "order": "classes:tasks=2"}, "its own tasks"),
        ({"test_every": 5, "store": from_arrays(X, Y)}, "--split test"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(InputError, match=message):
        replay(**{"store": STORE} | options)
