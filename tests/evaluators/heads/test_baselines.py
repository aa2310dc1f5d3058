import numpy as np
import pytest

from evaluators import Head, check_head, replay
from evaluators.heads.catalogue import BUILT_IN
from stream import InputError, from_arrays
from tests import reference
from tests.evaluators.heads import plain
from tests.streams import labelled, named, stored

HEADS = [
    ("ncm", plain.Ncm, {}),
    ("ncm", plain.Ncm, {"score": "cosine"}),
    ("slda", plain.Slda, {"refresh": 1, "shrinkage": 0.01}),
    ("slda", plain.Slda, {"refresh": 100}),
    ("slda", plain.Slda, {"refresh": 128}),
    ("ridge", plain.Ridge, {"penalty": 0.1}),
    ("ranpac", plain.RanPac, {"width": 30, "penalty": 5, "seed": 3}),
    ("randumb", plain.RanDumb, {"width": 30, "gamma": 0.2, "refresh": 70, "shrinkage": 0.001}),
    ("fecam", plain.Fecam, {}),
    ("fecam", plain.Fecam, {"diagonal": 0.3, "off_diagonal": 0.2, "power": 0.5, "growth": 0}),
    ("sgd", plain.Sgd, {"lr": 0.3, "weight_decay": 0.01}),
    ("sgd", plain.Sgd, {"loss": "hinge", "lr": 0.137}),
    ("er", plain.Er, {"lr": 0.2, "replay": 2, "seed": 1}),
    ("er", plain.Er, {"lr": 0.2, "loss": "ace", "weight_decay": 0.02}),
    ("er", plain.Er, {"lr": 0.2, "sampling": "mir", "weight_decay": 0.02}),
    ("er", plain.Er, {"lr": 0.2, "loss": "ace", "sampling": "mir", "pool": 3}),
    ("sgd", plain.Sgd, {"pace": 0.2, "weight_decay": 0.001}),
    ("er", plain.Er, {"pace": 0.1, "sampling": "mir", "pool": 2}),
]
SETTINGS = [  # batch, delay, cost, warm rows, metric, scale
    (1, 0, 1, 0, "cosine", "none"),
    (1, 300, 1, 30, "euclidean", "none"),
    (7, 3, 1, 270, "cosine", "online"),
    (5, 12, 2.5, 30, "euclidean", "none"),
    (4, 0, 3, 0, "euclidean", "online"),
    (260, 1, 1, 0, "cosine", "none"),
]


@pytest.fixture(autouse=True)
def _short_steps(monkeypatch):
    monkeypatch.setattr("evaluators.core.loop.STEP_ROWS", 90)
    monkeypatch.setattr("evaluators.core.reader.CHECKPOINT_ROWS", 64)
    monkeypatch.setattr("evaluators.core.reader._WINDOW_BYTES", 1)
    monkeypatch.setattr("evaluators.heads.fecam._STRIPE", 4)


def assert_best(predictions, scores, tolerance):
    """Each prediction is the plain rule's, unless another class is as good to within rounding."""
    clear = 0
    for row, (label, by_label) in enumerate(zip(predictions, scores, strict=True)):
        best = max(by_label.values(), default=0)
        close = [c for c, s in by_label.items() if s >= best - tolerance * max(1, abs(best))]
        assert label in (close or [None]), row
        clear += len(close) == 1
    assert clear > len(scores) / 2


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize(("name", "plain_head", "options"), HEADS, ids=[h[0] for h in HEADS])
def test_equals_its_published_rule(tmp_path, name, plain_head, options, settings):
    batch, delay, cost, warm, metric, scale = settings
    x, y = labelled(batch, warm + 630, classes=9)
    y = np.where(np.arange(len(y)) < warm + 350, y % 6, y) * -7  # Three classes come late.
    x = x.astype("f2")
    splits = {"train": (x[warm:-30], y[warm:-30]), "test": (x[-30:], y[-30:])}
    splits |= {"pretrain": (x[:warm], y[:warm])} if warm else {}
    head = Head(name, batch=batch, cost=cost, **options)
    store = stored(tmp_path / "s", 200, **splits)
    run = replay(
        store, head, delays=delay, warm_start=bool(warm), metric=metric, scale=scale, audit=False
    )
    seen = reference.scaled(x[:-30], x[-30:]) if scale == "online" else (x[:-30], x[-30:])
    seen = [rows.astype(float) for rows in seen]
    if metric == "cosine":
        seen = [rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-300) for rows in seen]
    rules = {"warm": warm, "batch": batch, "delay": delay, "cost": cost}
    scores = plain.scores_by_row(plain_head(**options), seen[0], y, seen[1], **rules)
    (result,) = run.results
    assert_best(named(run, [*result.online, *result.test]), scores, 1e-4)
    steps = sum(trains for _, trains in plain.batches(600, warm, batch, delay, cost))
    assert result.updates == (steps if name in ("sgd", "er") else None)


SMALL = {
    "ranpac": "width=40",
    "randumb": "width=40,refresh=50",
    "slda": "refresh=50",
    "acm": "period=20",
}
OTHERS = [
    "knn:k=5,weights=distance",
    "blind:window=5",
    "sgd:loss=hinge",
    "er:loss=ace,sampling=mir",
]


@pytest.mark.parametrize("spec", [*(f"{name}:{SMALL.get(name, '')}" for name in BUILT_IN), *OTHERS])
@pytest.mark.slow
def test_every_built_in_passes_check_head(spec):
    assert check_head(spec) is None


@pytest.mark.parametrize(
    "name", ["ncm", "slda", "ridge", "ranpac:width=9", "randumb:width=9", "fecam", "sgd", "er"]
)
def test_one_row_and_a_delay_beyond_the_stream(name):
    one = replay(from_arrays([[1, 2]], ["a"], test=([[3, 1]] * 2, ["a", "b"])), name).results[0]
    assert (one.online.tolist(), one.IR) == ([-1], {"all": 0.5})
    x, y = labelled(0, 40)
    late, soon = replay(from_arrays(x, y, test=(x, y)), name, delays=[10**12, 0]).results
    assert (late.online == -1).all()
    assert late.IR == soon.IR


def learner(name, options):
    head = BUILT_IN[name](**options)
    if name == "er":
        head.use_past(lambda rows: (X[rows], Y[rows]), capacity=None)
    return head


X, Y = labelled(0, 400)
Y = np.argsort(list(dict.fromkeys(Y)))[Y]  # Numbered as they are met.


@pytest.mark.parametrize(("name", "_plain", "options"), HEADS, ids=[h[0] for h in HEADS])
def test_predicting_other_rows_changes_nothing(name, _plain, options):
    left_alone, asked = learner(name, options), learner(name, options)
    for first in range(0, 400, 40):
        rows = slice(first, first + 40)
        if first:
            np.testing.assert_array_equal(asked.predict(X[rows]), left_alone.predict(X[rows]))
            asked.predict(X[::-7] * np.float32(1e6))
        for head in left_alone, asked:
            head.learn(X[rows], Y[rows])
    np.testing.assert_equal(asked.state_dict(), left_alone.state_dict())


@pytest.mark.parametrize(("name", "options"), [("slda", {}), ("randumb", {"width": 9})])
def test_shrinkage_is_idle_until_a_prediction_follows_an_inversion(name, options):
    idle = {"shrinkage": "the covariance is first inverted after 100 rows"}
    for seen, expected in (99, idle), (100, {}):
        in_turn, in_a_block = (learner(name, options | {"refresh": 100}) for _ in range(2))
        in_turn.learn(X[:seen], Y[:seen])
        in_a_block.learn_between(X[:120], Y[:120], X[:2], np.array([5, seen]))
        assert in_turn.idle_options() == in_a_block.idle_options() == expected


def test_a_pool_is_idle_without_mir():
    assert list(learner("er", {"pool": 3}).idle_options()) == ["pool"]
    assert not learner("er", {"pool": 3, "sampling": "mir"}).idle_options()
    assert not learner("er", {}).idle_options()


MERGING = [head for head in HEADS if head[0] not in ("sgd", "er")]


@pytest.mark.parametrize(("name", "plain_head", "options"), MERGING, ids=[h[0] for h in MERGING])
def test_blocks_of_any_size_and_kind_may_follow_each_other(name, plain_head, options):
    ours, theirs, first = learner(name, options), plain_head(**options), 0
    for turn, size in enumerate([1, 2, 90, 1, 40, 3, 130, 1, 60, 2, 70]):
        x, y, first = X[first : first + size], Y[first : first + size], first + size
        theirs.learn(x.astype(float), y)
        if turn % 4 == 1:
            ours.learn_between(x, y, X[:1], np.array([size]))
        else:
            ours.learn(x, y)
        if turn % 3 != 1:
            found, expected = ours.scores(X[:9]), theirs.scores(X[:9].astype(float))
            expected *= 0.5 if (name, options) == ("ncm", {}) else 1
            np.testing.assert_allclose(
                found - found[:, :1], expected - expected[:, :1], rtol=1e-4, atol=1e-4
            )


@pytest.mark.parametrize("delay", [0, 1])
@pytest.mark.parametrize("loss", ["ce", "hinge"])
def test_sgd_scores_the_same_bits_wherever_its_block_is_cut(loss, delay):
    x, y = labelled(1, 130, dim=70, classes=50)
    y = np.argsort(np.argsort(np.unique(y, return_index=True)[1]))[
        np.unique(y, return_inverse=True)[1]
    ]

    def scores(rows):
        head, table = learner("sgd", {"loss": loss}), np.full((rows, 50), -np.inf)
        head.learn_between(x[:63], y[:63], x[:0], y[:0])
        queries = x[64 + delay :][:rows]
        head.learn_between(x[63:][:rows], y[63:][:rows], queries, np.arange(rows) + 1, table)
        return table

    for rows in (1, 5, 31):
        np.testing.assert_array_equal(scores(rows), scores(63)[:rows])


@pytest.mark.parametrize("batch", [1, 16, 128])
@pytest.mark.parametrize("name", ["sgd", "er"])
def test_the_default_rate_is_the_same_at_any_scale_and_offset(name, batch):
    def predictions(x):
        rows = from_arrays(x, Y)
        return replay(rows, name, metric="euclidean", batch=batch, audit=False).results[0].online

    whole = np.round(8 * X)  # So that scaling by powers of two, and shifting, round nothing.
    usual = predictions(whole)
    for other in whole * 2.0**80, whole * 2.0**-80:
        assert predictions(other).tolist() == usual.tolist()
    assert np.mean(predictions(whole + 4096) == usual) > 0.99


@pytest.mark.parametrize("batch", [1, 16, 128])
def test_default_er_retains_at_any_batch(batch):
    x, y = labelled(0, 3500, dim=32, classes=20)
    rows = from_arrays(x[:3000] + 3, y[:3000], test=(x[3000:] + 3, y[3000:]))
    run = replay(rows, ["er", "ncm"], batch=batch, order="classes:tasks=5", audit=False)
    assert run.results[0].IR["all"] > run.results[1].IR["all"] - 0.05


@pytest.mark.parametrize("name", ["slda", "randumb:width=30"])
def test_a_test_gets_a_fresh_inverse_and_the_stream_does_not(name):
    x = X * np.float32([5, 1, 1, 1, 1, 0.2])
    rows, options = from_arrays(x[:300], Y[:300], test=(x[300:], Y[300:])), {"audit": False}
    fresh = replay(rows, Head(name, refresh=1), test_every=70, **options).results[0]
    tested, untested = (replay(rows, name, test_every=n, **options).results[0] for n in (70, None))
    assert (tested.retention, tested.test.tolist()) == (fresh.retention, fresh.test.tolist())
    assert tested.online.tolist() == untested.online.tolist() != fresh.online.tolist()


@pytest.mark.parametrize("kept", [0, 2**28])
@pytest.mark.parametrize("penalty", [0.01, 3])
def test_joint_equals_scikit_learns_logistic_regression(penalty, kept, monkeypatch):
    linear_model = pytest.importorskip("sklearn.linear_model")
    monkeypatch.setattr("evaluators.heads.joint._VALUES_KEPT", kept)
    monkeypatch.setattr("evaluators.heads.joint._ROWS_AT_ONCE", 128)
    x = 1000 * X.astype(float) + 50
    seen = (x - x[:300].mean(axis=0)) / x[:300].var(axis=0).sum() ** 0.5
    seen = np.c_[seen, np.ones(len(x))]
    model = linear_model.LogisticRegression(C=1 / penalty, fit_intercept=False, tol=1e-9)
    expected = model.set_params(max_iter=5000).fit(seen[:300], Y[:300]).predict_proba(seen[300:])
    rows = from_arrays(x[:300], Y[:300], test=(x[300:], Y[300:]))
    options = {"metric": "euclidean", "order": "classes:tasks=2", "capacity": 5, "batch": 7}
    (result,) = replay(rows, Head("joint", penalty=penalty), test_scores=True, **options).results
    chances = np.exp(result.test_scores) / np.exp(result.test_scores).sum(axis=1, keepdims=True)
    np.testing.assert_allclose(chances, expected, atol=0.02)


@pytest.mark.parametrize("spec", ["fecam:power=2", "fecam:power=0", "fecam:off_diagonal=3"])
def test_fecam_refuses_options_that_give_no_distance(spec):
    with pytest.raises(InputError, match="must be"):
        replay(from_arrays(X, Y), spec)


def test_fecam_takes_singular_correlations():
    x = np.array([[1, 1], [2, 2], [1, -1], [3, -3], [4, 4], [2, -2], [5, 4]] * 3, np.float32)
    y = np.array([0, 0, 1, 1, 0, 1, 0] * 3)
    ours, theirs = learner("fecam", {}), plain.Fecam()
    ours.learn(x[:6], y[:6])
    theirs.learn(x[:6].astype(float), y[:6])
    np.testing.assert_allclose(ours.scores(x), theirs.scores(x.astype(float)), atol=1e-9)
