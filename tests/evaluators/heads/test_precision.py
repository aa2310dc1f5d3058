"""On outliers, offsets, scales and collinear columns, a learner equals float64 or says why."""

import numpy as np
import pytest

from evaluators import Head, replay
from stream import from_arrays
from tests.evaluators.heads import plain
from tests.streams import KINDS, features, labelled, named


def with_value(place, value, offset=0):
    def spoil(x):
        x = x + offset
        x[place] = value
        return x

    return spoil


def repeated(x):
    return np.hstack([x, x[:, :3]])


DATA = {
    "cell in row 0": with_value((0, 2), -9999),
    "cell in row 1": with_value((1, 2), -9999),
    "large cell": with_value((90, 2), 1e9),
    "huge cell": with_value((0, 2), 1e25),
    "huge row": with_value(90, 1e25),
    "constant column": with_value((slice(None), 1), 1e9),
    "zero row among 1000s": with_value(0, 0, offset=1000),
    "offset": lambda x: x + 3000,
    "times 1e5": lambda x: x * 1e5,
    "times 1e19": lambda x: x * 1e19,
    "times 1e-5": lambda x: x * 1e-5,
    "times 1e-25": lambda x: x * 1e-25,
    "uneven columns": lambda x: x * 10.0 ** np.linspace(-6, 4, 6),
    "collinear": repeated,
    "collinear times 1e3": lambda x: repeated(x) * 1e3,
    "collinear times 1e9": lambda x: repeated(x) * 1e9,
}
HUGE = {"huge cell", "huge row", "times 1e19"}
BEYOND_RIDGE = {*HUGE, "collinear times 1e9"}
HEADS = [  # With its reference, its options, and the data that it refuses, with the remedy.
    ("ncm", plain.Ncm, {}, set(), ""),
    ("ncm", plain.Ncm, {"score": "cosine"}, set(), ""),
    ("slda", plain.Slda, {"refresh": 70}, {"huge row", "collinear times 1e9"}, "the shrinkage"),
    ("ridge", plain.Ridge, {}, BEYOND_RIDGE, "Raise the penalty"),
    (
        "ranpac",
        plain.RanPac,
        {"width": 12, "penalty": 5},
        {*BEYOND_RIDGE, "large cell", "constant column"},
        "Raise the penalty",
    ),
    ("randumb", plain.RanDumb, {"width": 12, "gamma": 0.1, "refresh": 70}, HUGE, "Lower gamma"),
    ("fecam", plain.Fecam, {}, set(), ""),
    ("sgd", plain.Sgd, {"lr": 0.1}, set(), ""),
    ("sgd", plain.Sgd, {"pace": 0.1}, set(), ""),
    ("er", plain.Er, {"lr": 0.1, "sampling": "mir", "pool": 2}, set(), ""),
]
BATCHES = {"sgd": (1, 10), "er": (10,)}
ROWS = 300


def assert_equals_float64(run, head, x, y, batch=1):
    """Unless the best two scores are within rounding, or a ten-thousandth of the usual gap."""
    rules = {"warm": 0, "batch": batch, "delay": 0, "cost": 1}
    scores = plain.scores_by_row(head, x[:ROWS], y[:ROWS], x[ROWS:], **rules)
    (result,) = run.results
    assert result.error is None
    gap = np.median([np.diff(sorted(s.values())[-2:])[0] for s in scores if len(s) > 1])
    found = named(run, [*result.online, *result.test])
    for row, (label, by_label) in enumerate(zip(found, scores, strict=True)):
        if by_label:
            best = max(by_label.values())
            assert best - by_label[label] <= 1e-4 * gap + 1e-13 * abs(best), row


def replayed(x, y, head, metric="euclidean", **options):
    store = from_arrays(x[:ROWS], y[:ROWS], test=(x[ROWS:], y[ROWS:]))
    return replay(store, head, metric=metric, audit=False, **options)


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize(
    ("name", "reference", "options", "refused", "remedy", "batch"),
    [
        pytest.param(*head, batch, id=f"{head[0]}-{batch}")
        for head in HEADS
        for batch in BATCHES.get(head[0], (1, 70))  # In blocks, and merged.
    ],
)
def test_hard_data(data, name, reference, options, refused, remedy, batch):
    x, y = labelled(0, ROWS + 20)
    x = DATA[data](x).astype(np.float32)
    run = replayed(x, y, Head(name, **options), batch=batch)
    if data in refused:
        assert remedy in run.results[0].error
    else:
        assert_equals_float64(run, reference(**options), x.astype(float), y, batch)


@pytest.mark.parametrize("score", ["euclidean", "cosine"])
@pytest.mark.parametrize("kind", KINDS)
def test_ncm_on_the_streams_that_break_a_search(kind, score):
    x, y = features(kind, np.random.default_rng(0), ROWS + 20, 9), labelled(0, ROWS + 20)[1]
    run = replayed(x, y, Head("ncm", score=score))
    assert_equals_float64(run, plain.Ncm(score), x.astype(float), y)


@pytest.mark.parametrize(("name", "reference"), [("ncm", plain.Ncm), ("slda", plain.Slda)])
def test_a_zero_first_row_under_cosine(name, reference):
    x, y = labelled(0, ROWS + 20)
    x = DATA["zero row among 1000s"](x).astype(float)
    unit = x / np.linalg.norm(x, axis=1, keepdims=True).clip(1e-300)
    assert_equals_float64(replayed(x, y, name, "cosine"), reference(), unit, y)


@pytest.mark.parametrize(
    "head", ["ncm", "ncm:score=cosine", "slda:refresh=70", "ridge", "fecam", "sgd"]
)
def test_a_later_outlier_changes_no_earlier_prediction_even_among_ties(head):
    x, y = features("ties", np.random.default_rng(0), ROWS + 20, 3), labelled(0, ROWS + 20)[1]
    clean = replayed(x, y, head).results[0].online
    for first in 5, 100:
        spoiled = x.copy()
        spoiled[first:, 0] += 1e5
        found = replayed(spoiled, y, head).results[0].online
        np.testing.assert_array_equal(found[:first], clean[:first])


@pytest.mark.slow
def test_ridge_does_not_drift_on_a_long_collinear_stream():
    x, y = labelled(0, 200_500, dim=16, classes=8)
    x = np.hstack([x, x[:, :5]]) * np.float32(1e5)
    train, test = x[:200_000].astype(float), x[200_000:]
    weights = np.linalg.lstsq(train[:, :16], np.eye(8)[y[:200_000]])[
        0
    ]  # The penalty is as nothing.
    store = from_arrays(x[:200_000], y[:200_000], test=(test, y[200_000:]))
    run = replay(store, "ridge", metric="euclidean", audit=False)
    assert named(run, run.results[0].test) == (test[:, :16] @ weights).argmax(axis=1).tolist()


def test_a_rate_beyond_float64_is_explained():
    x, y = labelled(0, ROWS + 20)
    assert "Lower lr" in replayed(x * 1e25, y, "sgd:lr=1e270").results[0].error
