import numpy as np
import pytest

from evaluators import replay
from stream import InputError, from_arrays
from stream.kernels.cpu import KERNEL_VARIABLE, kernel_names
from tests import reference
from tests.streams import labelled, named, stored

pytestmark = pytest.mark.usefixtures("small_blocks")


def spec(name, options):
    return f"{name}:" + ",".join(f"{key}={value}" for key, value in options.items())


def random_case(seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    heads = [
        (
            "knn",
            {
                "k": pick(1, 2, 4, 9, 20, 40, 70),
                "weights": pick("uniform", "distance"),
                "ties": pick("nearest", "smallest"),
            },
        ),
        (
            "acm",
            {
                "max_k": pick(1, 6, 16, 64),
                "period": pick(1, 25, 130),
                "window": pick(5, 40, 999),
                "start_k": pick(1, 2, 8),
            },
        ),
        ("blind", {"window": pick(1, 2, 5, 25, 1000)}),
    ]
    settings = {
        "metric": pick("cosine", "euclidean"),
        "batch": pick(1, 1, 3, 64),
        "delays": [0, pick(1, 10, 150)],
    }
    settings |= {
        "scale": pick("none", "online"),
        "warm_start": pick(False, True),
        "threads": pick(1, 2, 5),
    }
    return pick, heads, settings


@pytest.mark.parametrize("seed", range(24))
def test_heads_equal_a_plain_loop(seed, tmp_path, monkeypatch):
    pick, heads, settings = random_case(seed)
    monkeypatch.setenv(KERNEL_VARIABLE, pick(*kernel_names()))
    x, y = labelled(seed, pick(60, 250, 351), dim=pick(2, 5, 33, 260))
    x = pick(x, x.astype("f2"), x.round() if settings["scale"] == "none" else x)
    y = pick(y, np.array(["b", "a", "B", "é", "10"])[y], y * 50_000 - 2)
    splits = {
        "pretrain": (x[:20], y[:20]),
        "train": (x[20:-30], y[20:-30]),
        "test": (x[-30:], y[-30:]),
    }
    store = stored(tmp_path / "s", pick(7, 100, None), **splits)
    run = replay(store, [spec(*head) for head in heads], ir=[7], **settings)

    warm = 20 * settings["warm_start"]
    seen, labels, test = x[20 - warm : -30], y[20 - warm : -30].tolist(), x[-30:]
    if settings["scale"] == "online":
        seen, test = reference.scaled(seen, test)
    cases = [(head, delay) for head in heads for delay in settings["delays"]]
    for result, (head, delay) in zip(run.results, cases, strict=True):
        rules = {"metric": settings["metric"], "batch": settings["batch"], "delay": delay}
        online, held_out = reference.replay(*head, seen, labels, test, warm=warm, **rules)
        assert (named(run, result.online), named(run, result.test)) == (online, held_out), head
        hits = np.array(online, object) == np.array(labels[warm:], object)
        assert result.a_t[1].tolist() == (hits.cumsum() / np.arange(1, len(hits) + 1)).tolist()
        assert result.a_T == hits.mean()
        hits = np.array(held_out, object) == y[-30:].astype(object)
        assert {"7": hits[-7:].mean(), "all": hits.mean()} == result.IR


@pytest.mark.parametrize("seed", range(24))
def test_the_future_changes_no_prediction(seed):
    pick, heads, settings = random_case(seed)
    settings["delays"] = delay = settings["delays"][seed % 2]
    x, y = labelled(seed, 300)
    row = pick(0, 1, 99, 100, 131, 200, 260)
    horizon = reference.horizon(row, settings["batch"], delay)

    def predictions(x, y):
        store = from_arrays(x, y, pretrain=labelled(99, 10), test=labelled(98, 30))
        run = replay(store, [spec(*head) for head in heads], **settings)
        return [named(run, result.online[: row + 1]) for result in run.results]

    other_x, other_y = labelled(seed + 100, 300, classes=9)
    changed_x = np.r_[x[: row + 1], 1e3 * other_x[row + 1 :]]
    changed_y = np.r_[y[:horizon], other_y[horizon:] - 3]
    expected = predictions(x, y)
    assert predictions(changed_x, changed_y) == expected
    assert predictions(x[: row + 1], y[: row + 1]) == expected


@pytest.mark.parametrize("classes", [2**15 - 1, 2**15, 2**15 + 3])
def test_votes_are_right_for_the_last_labels_that_fit_16_bits_and_beyond(classes):
    x, y = labelled(0, 120)
    y = np.array([0, *range(classes - 4, classes)])[y]
    store = from_arrays(np.resize(x, (120 + classes, x.shape[1])), np.r_[y, np.arange(classes)])
    heads = [("knn", {"k": 9}), ("knn", {"k": 40}), ("acm", {"period": 25})]
    run = replay(store, [spec(*head) for head in heads], rows=120, top=5, audit=False)
    for result, head in zip(run.results, heads, strict=True):
        plain, _ = reference.replay(*head, x, y.tolist(), x[:1], metric="cosine", batch=1, delay=0)
        assert named(run, result.online) == plain
        assert result.top["a_T"] > result.a_T


def online(x, y, head, **settings):
    run = replay(from_arrays(x, y), head, **settings)
    return named(run, run.results[0].online)


@pytest.mark.parametrize("head", ["knn:k=4", "acm", "blind"])
def test_nothing_learned_is_nothing_predicted(head):
    result = replay(from_arrays([[1, 2]], [7], test=([[3, 1]] * 2, [7, 8])), head).results[0]
    assert (result.online.tolist(), result.a_T, result.IR) == ([-1], 0, {"all": 0.5})
    assert online(*labelled(0, 30), head, delays=31) == [None] * 30


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
def test_identical_rows_go_to_the_earliest(metric):
    x, y = np.full((500, 9), 0.3), [4, 2, 2, *labelled(0, 497)[1]]
    assert online(x, y, "knn:k=1", metric=metric) == [None] + [4] * 499
    assert online(x, y, "knn:k=3,weights=distance", metric=metric) == [None, 4, 4] + [2] * 497
    assert online(x, y, "knn:k=2,ties=smallest", metric=metric) == [None, 4] + [2] * 498


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
def test_an_equal_row_votes_alone_under_distance_weights(metric):
    x = [[0.3, 0.70001], [0.30001, 0.7], [0.3, 0.7], [0.3, 0.7]]
    assert online(x, list("bbac"), "knn:k=3,weights=distance", metric=metric)[3] == "a"
    assert online(x, list("bbac"), "knn:k=3", metric=metric)[3] == "b"


def test_a_zero_row_has_similarity_zero():
    x = [[-1, 0], [0, 0], [1, 0], [0, 0], [1, 9], [0, -1]]
    assert online(x, list("abcdef"), "knn") == [None, "a", "b", "a", "c", "a"]


def test_near_duplicates_far_from_the_origin():
    x = 1e6 + np.array([[0, 0], [1, 0], [0, 0.5], [0.875, 0], [0, 0.375], [0.125, 0]])
    assert online(x, list("abcdef"), "knn", metric="euclidean") == [None, *"aabca"]


@pytest.mark.parametrize(
    ("small", "large"), [(-1, 1), (9, 70_000), (-(2**63), 2**63 - 1), ("Z", "a"), ("10", "9")]
)
def test_labels_come_back_as_given_and_order_ties(small, large):
    y = [large, small, small]
    assert online([[1, 0]] * 3, y, "knn:k=2,ties=smallest") == [None, large, small]


def test_a_prefix_is_the_stream_cut_short():
    x, y = labelled(0, 300)
    test = labelled(1, 20)
    part = replay(from_arrays(x, y, test=test), "acm:period=20", rows=130, scale="online")
    short = replay(from_arrays(x[:130], y[:130], test=test), "acm:period=20", scale="online")
    assert (part.protocol["partial"], short.protocol["partial"]) == (True, False)
    np.testing.assert_array_equal(part.results[0].online, short.results[0].online)
    np.testing.assert_array_equal(part.results[0].test, short.results[0].test)


def test_curves_of_long_streams_hold_exact_values(monkeypatch):
    monkeypatch.setattr("evaluators.scores.CURVE_POINTS", 11)
    (x, y), test = labelled(0, 350), labelled(1, 40)
    result = replay(from_arrays(x, y, test=test), "knn", unscored=120).results[0]
    t, a_t = result.a_t
    assert (len(t), t[0], t[-1], result.scored) == (11, 121, 350, 230)
    assert a_t.tolist() == [(result.online == y)[120:end].mean() for end in t]
    h, retention = result.IR_h
    assert retention.tolist() == [(result.test == test[1])[-last:].mean() for last in h]


@pytest.mark.parametrize(("name", "window"), [("cloc", 25), ("cglm", 1)])
def test_a_protocol_scales_the_restored_rows(tmp_path, name, window):
    x, y = labelled(0, 400)
    norms = np.linalg.norm(x, axis=1)
    unit = x / norms[:, None]
    run = replay(
        stored(tmp_path / "s", train={"features": unit, "labels": y, "norms": norms}), protocol=name
    )
    assert run.protocol["departures"] == []
    seen, _ = reference.scaled(unit * norms[:, None], x)
    for result, head in zip(run.results, [("acm", {}), ("blind", {"window": window})], strict=True):
        expected, _ = reference.replay(*head, seen, y, [], metric="cosine", batch=1, delay=0)
        assert named(run, result.online) == expected
        assert (result.scored, result.correct) == (144, (y[256:] == expected[256:]).sum())
    assert replay(from_arrays(x, y), protocol=name).protocol["departures"] == []
    (departure,) = replay(from_arrays(unit, y), protocol=name).protocol["departures"]
    assert "norms are not restored" in departure


def test_labels_that_look_like_ids_are_refused_past_the_limit():
    count = 1_000_001
    with pytest.raises(InputError, match="1,000,001 classes, and the limit is 1,000,000"):
        replay(from_arrays(np.ones((count, 1), np.float16), np.arange(count)), "knn")
