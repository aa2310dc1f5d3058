import numpy as np
import pytest

from evaluators import Head, check_head, replay
from evaluators.heads.catalogue import BUILT_IN
from stream import from_arrays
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
    ("sgd", plain.Sgd, {"lr": 0.3, "weight_decay": 0.01}),
    ("sgd", plain.Sgd, {"loss": "hinge", "lr": 0.137}),
    ("er", plain.Er, {"lr": 0.2, "replay": 2, "seed": 1}),
    ("er", plain.Er, {"lr": 0.2, "loss": "ace", "weight_decay": 0.02}),
    ("er", plain.Er, {"lr": 0.2, "sampling": "mir", "weight_decay": 0.02}),
    ("er", plain.Er, {"lr": 0.2, "loss": "ace", "sampling": "mir", "pool": 3}),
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
    monkeypatch.setattr("evaluators.driver.learner_pass.STEP_ROWS", 90)
    monkeypatch.setattr("evaluators.driver.reader.CHECKPOINT_ROWS", 64)
    monkeypatch.setattr("evaluators.driver.reader._WINDOW_BYTES", 1)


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
    run = replay(store, head, delays=delay, warm_start=bool(warm), metric=metric, scale=scale)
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


@pytest.mark.parametrize(("name", "plain_head"), [("ncm", plain.Ncm), ("ridge", plain.Ridge)])
def test_rows_far_from_the_origin_keep_their_precision(name, plain_head):
    x, y = labelled(0, 700)
    x += 3000
    run = replay(from_arrays(x, y), name, metric="euclidean")
    scores = plain.scores_by_row(
        plain_head(), x.astype(float), y, [], warm=0, batch=1, delay=0, cost=1
    )
    assert_best(named(run, run.results[0].online), scores, 1e-4)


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
def test_every_built_in_passes_check_head(spec):
    assert check_head(spec) is None


@pytest.mark.parametrize(
    "name", ["ncm", "slda", "ridge", "ranpac:width=9", "randumb:width=9", "sgd", "er"]
)
def test_one_row_and_a_delay_beyond_the_stream(name):
    one = replay(from_arrays([[1, 2]], ["a"], test=([[3, 1]], ["a"])), name).results[0]
    assert (one.online.tolist(), one.IR) == ([-1], {"all": 1})
    x, y = labelled(0, 40)
    late, soon = replay(from_arrays(x, y, test=(x, y)), name, delays=[10**12, 0]).results
    assert (late.online == -1).all()
    assert late.IR == soon.IR


@pytest.mark.parametrize(("head", "remedy"), [("ridge", "Raise the penalty"), ("sgd", "Lower lr")])
def test_features_too_large_for_a_head_are_explained(head, remedy):
    x, y = labelled(0, 300)
    assert remedy in replay(from_arrays(x * 1e25, y), head, metric="euclidean").results[0].error
