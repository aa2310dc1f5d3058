"""--capacity, --keep and --labelled, against plain loops."""

from collections import Counter

import numpy as np
import pytest

from evaluators import Head, replay
from evaluators.core.schedule import Storage
from evaluators.options import KEEPS
from stream import InputError, from_arrays
from stream.kernels.cpu import KERNEL_VARIABLE, kernel_names
from tests import reference
from tests.evaluators.heads import examples as e
from tests.evaluators.heads import plain
from tests.evaluators.test_replay import random_case, spec
from tests.streams import KINDS, features, labelled, named, stored

pytestmark = pytest.mark.usefixtures("small_blocks")


@pytest.fixture(autouse=True)
def _short_runs_and_tiles(monkeypatch):
    monkeypatch.setattr("stream.neighbours.exact.lifetimes._LEAST_ARRIVALS", 40)
    monkeypatch.setattr("stream.neighbours.exact.lifetimes._LEAST_TILE", 64)


def memory_of(storage, y, warm=0):
    """Which rows get a label, and which are held after each count of rows."""
    codes = np.unique(y, return_inverse=True)[1].astype(np.int32)
    given = np.full(len(y), True)
    given[warm:] = np.random.default_rng([storage.seed, 1]).random(len(y) - warm) < storage.labelled
    return {"labelled": given, "held": reference.held(storage.slots(codes[given]), given)}


def test_recent_holds_the_last_rows():
    held = memory_of(Storage(capacity=7), np.zeros(30))["held"]
    assert held == [list(range(max(0, n - 7), n)) for n in range(31)]


def test_a_reservoir_holds_each_row_with_the_same_chance_whatever_the_labels():
    storages = [Storage(capacity=5, keep="reservoir", seed=seed) for seed in range(2000)]
    kept = [memory_of(storage, np.zeros(20))["held"][-1] for storage in storages]
    assert {len(rows) for rows in kept} == {5}
    assert abs(np.bincount(np.ravel(kept)) / 2000 - 0.25).max() < 0.035  # 3.6 deviations.
    assert memory_of(storages[0], np.arange(20))["held"][-1] == kept[0]


@pytest.mark.parametrize("seed", range(6))
def test_balanced_displaces_a_row_of_the_largest_class(seed):
    y = np.sort(labelled(seed, 400, classes=9)[1]) if seed % 2 else labelled(seed, 400)[1] ** 2
    capacity = (1, 4, 30)[seed % 3]
    held = memory_of(Storage(capacity=capacity, keep="balanced", seed=seed), y)["held"]
    for row in range(capacity, 400):
        sizes = Counter(y[held[row]])
        (left,) = set(held[row]) - set(held[row + 1])
        assert held[row + 1][-1] == row
        assert sizes[y[left]] == max(sizes.values())


def test_balanced_picks_any_row_of_the_largest_classes_alike():
    y = np.array([0, 1, 0, 2, 1, 3], np.int32)
    slots = [Storage(capacity=5, keep="balanced", seed=seed).slots(y)[-1] for seed in range(1000)]
    assert abs(np.bincount(slots) / 1000 - [0.25, 0.25, 0.25, 0, 0.25]).max() < 0.05


@pytest.mark.parametrize("seed", range(18))
def test_neighbour_heads_equal_a_plain_loop_over_the_rows_held(seed, tmp_path, monkeypatch):
    pick, heads, settings = random_case(seed)
    monkeypatch.setenv(KERNEL_VARIABLE, pick(*kernel_names()))
    x, y = labelled(seed, 290, dim=pick(2, 33))
    x = pick(x, x.round() if settings["scale"] == "none" else x)
    splits = {"pretrain": slice(20), "train": slice(20, -20), "test": slice(-20, None)}
    store = stored(tmp_path / "s", 100, **{name: (x[at], y[at]) for name, at in splits.items()})
    bound = {"capacity": pick(1, 9, 70, 150), "keep": KEEPS[seed % 3], "labelled": pick(1, 0.4)}
    if seed >= 15:
        bound = {"labelled": pick(0.02, 0.5)}
    run = replay(store, [spec(*head) for head in heads], **bound, **settings)

    warm = 20 if settings["warm_start"] else 0
    seen, labels, test = x[20 - warm : -20], y[20 - warm : -20].tolist(), x[-20:]
    if settings["scale"] == "online":
        seen, test = reference.scaled(seen, test)
    memory = memory_of(Storage(**bound), labels, warm)
    cases = [(head, delay) for head in heads for delay in settings["delays"]]
    for result, (head, delay) in zip(run.results, cases, strict=True):
        rules = {"metric": settings["metric"], "batch": settings["batch"], "delay": delay}
        expected = reference.replay(*head, seen, labels, test, warm=warm, **rules, **memory)
        assert (named(run, result.online), named(run, result.test)) == expected, head
        assert result.capacity == (None if head[0] == "blind" else bound.get("capacity"))


@pytest.mark.parametrize("kind", KINDS)
def test_a_rule_gets_the_nearest_held_rows_of_any_kind_of_features(kind):
    seed, calls = list(KINDS).index(kind), []
    x, y = features(kind, np.random.default_rng(seed), 400, 12), labelled(seed, 400)[1]
    bound = {"capacity": 130, "keep": KEEPS[seed % 3]}

    def spy(labels, similarities, ages):
        calls.append(ages)  # What the checks for leaks add here is undone.
        return labels[:, 0]

    # Rows far from the origin differ in direction by no more than float64 rounds.
    for metric in ("euclidean",) if kind == "far" else ("cosine", "euclidean"):
        calls.clear()
        options = {"graph_k": 4, "metric": metric, "delays": 3, "debug": True}
        replay(from_arrays(x, y), Head(spy, k=4), **options, **bound)
        held = memory_of(Storage(**bound), y)["held"]
        for row, ages in enumerate(np.concatenate(calls)):
            rows = np.array(held[max(row - 3, 0)], int)
            nearest = rows[reference.nearest(x[row], x[rows], 4, metric)[0]]
            assert (row - ages[ages >= 0]).tolist() == nearest.tolist()


@pytest.mark.parametrize("keep", KEEPS)
@pytest.mark.parametrize("seed", range(4))
def test_the_future_changes_no_prediction(keep, seed):
    pick, heads, settings = random_case(seed)
    settings["delays"] = delay = settings["delays"][seed % 2]
    heads = [*(spec(*head) for head in heads), "er", "ncm", e.nearest]
    (x, y), row = labelled(seed, 300), pick(99, 131, 200, 260)
    horizon = reference.horizon(row, settings["batch"], delay)

    def predictions(x, y):
        store = from_arrays(x, y, pretrain=labelled(99, 10))
        run = replay(store, heads, capacity=25, keep=keep, labelled=(1, 0.6)[seed // 2], **settings)
        assert not any(result.error for result in run.results)
        return [named(run, result.online[: row + 1]) for result in run.results]

    other_x, other_y = labelled(seed + 100, 300, classes=9)
    changed_x = np.r_[x[: row + 1], 30 * other_x[row + 1 :]]
    changed_y = np.r_[y[:horizon], other_y[horizon:] - 3]
    assert predictions(changed_x, changed_y) == predictions(x, y)
    assert predictions(x[: row + 1], y[: row + 1]) == predictions(x, y)


def test_a_label_that_is_never_given_changes_nothing():
    x, y = labelled(0, 300)
    given = memory_of(Storage(labelled=0.3), y)["labelled"]
    heads = ["acm:period=10", "blind:window=3", "ncm", "slda:refresh=20", "er", e.Sums, e.nth]
    runs = [
        replay(from_arrays(x, labels), heads, labelled=0.3, capacity=20, keep="balanced")
        for labels in (y, np.where(given, y, 9 - y))
    ]
    for ours, theirs in zip(*(run.results for run in runs), strict=True):
        assert named(runs[0], ours.online) == named(runs[1], theirs.online)
        assert ours.scored == 300


class _BoundedEr(plain.Er):
    """Its memory is a table of slots."""

    def __init__(self, slots):
        super().__init__()
        self.slots, self.table = iter(slots), {}

    def learn(self, x, y):
        super().learn(x, y)
        for row in zip(x, y, strict=True):
            if (slot := next(self.slots)) >= 0:
                self.table[slot] = row
        self.memory = [self.table[slot] for slot in sorted(self.table)]


@pytest.mark.parametrize("seed", range(6))
def test_learners_equal_plain_loops_over_the_labelled_and_held_rows(seed):
    x, y = labelled(seed, 320)
    batch, delay, cost = ((1, 0, 1), (8, 3, 1), (5, 12, 2))[seed // 2]
    bound = {"capacity": 30, "keep": KEEPS[seed % 3], "labelled": (1, 0.4)[seed % 2]}
    heads = [Head(head, cost=cost) for head in ("ncm", "ridge", "er")]
    rules = {"metric": "euclidean", "batch": batch, "delays": delay}
    run = replay(from_arrays(x[:300], y[:300], test=(x[300:], y[300:])), heads, **rules, **bound)

    given = memory_of(Storage(**bound), y[:300])["labelled"]
    steps = plain.batches(300, 0, batch, delay, cost)
    steps = [(rows.stop, [r for r in rows if given[r]]) for rows, trains in steps if trains]
    trained = y[[row for _, rows in steps for row in rows]]
    models = plain.Ncm(), plain.Ridge(), _BoundedEr(Storage(**bound).slots(trained.astype("i4")))
    order, x = list(dict.fromkeys(trained)), x.astype(float)
    for model, result in zip(models, run.results, strict=True):
        waiting, expected = [step for step in steps if step[1]], []
        for row in range(320):
            while waiting and waiting[0][0] <= (
                reference.horizon(row, batch, delay) if row < 300 else 300
            ):
                rows = waiting.pop(0)[1]
                model.learn(x[rows], [order.index(label) for label in y[rows]])
            started = len(waiting) < sum(bool(rows) for _, rows in steps)
            expected.append(order[model.scores(x[row : row + 1])[0].argmax()] if started else None)
        assert named(run, [*result.online, *result.test]) == expected, result.head


def test_each_capacity_and_seed_is_a_result_and_its_graph_is_cached(tmp_path):
    store = stored(tmp_path / "s", train=labelled(0, 250), test=labelled(1, 30))
    options = {"capacity": [20, "all", 250], "keep": "reservoir", "seeds": 2}
    first, again = (replay(store, ["knn", "er", "ncm"], **options) for _ in range(2))
    assert [(r.head, r.capacity, r.seed) for r in first.results] == [
        *(("knn", 20, 0), ("knn", 20, 1), ("knn", None, 0), ("knn", 250, 0), ("knn", 250, 1)),
        *(("er", capacity, seed) for capacity in (20, None, 250) for seed in (0, 1)),
        ("ncm", None, 0),
    ]
    online = [result.online.tolist() for result in first.results]
    assert online[0] != online[1] != online[2] == online[3]
    assert online[5] != online[7] == online[9]
    assert (first.search["cached"], again.search["cached"]) == (False, True)
    assert [result.online.tolist() for result in again.results] == online
    for changed in ({"keep": "balanced"}, {"capacity": 21}, {"labelled": 0.9}):
        other = replay(store, ["knn", "er"], **options | {"capacity": 20} | changed)
        assert not other.search["cached"]
        assert not other.results[-1].reused


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capacity": 0}, "at least 1"),
        ({"capacity": "most"}, "whole number"),
        ({"keep": "balanced"}, "Add --capacity"),
        ({"capacity": 5, "keep": "resevoir"}, "Did you mean 'reservoir'"),
        ({"labelled": 0}, "above 0"),
        ({"labelled": 10}, "such as 0.1"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(InputError, match=message):
        replay(from_arrays(*labelled(0, 20)), **options)
