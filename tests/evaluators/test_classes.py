"""Rows and splits that cannot be scored: the label -1, a test split of other classes, one class."""

import numpy as np
import pytest

from evaluators import load_run, replay
from stream import InputError, from_arrays
from tests.streams import labelled, named, stored

HEADS = ["knn:k=3", "ncm", "sgd", "blind"]


def with_and_without(seed):
    """Splits in which a third of the rows have the label -1, and the same without those rows."""
    x, y = labelled(seed, 400)
    y = np.where(np.random.default_rng(seed).random(400) < 1 / 3, -1, y)
    rows = {"pretrain": slice(40), "train": slice(40, 340), "test": slice(340, 400)}
    whole = {name: (x[own], y[own]) for name, own in rows.items()}
    return whole, {name: (x[y >= 0], y[y >= 0]) for name, (x, y) in whole.items()}


def arrays(splits):
    return from_arrays(*splits["train"], test=splits["test"], pretrain=splits["pretrain"])


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"delays": [0, 7], "batch": 4, "warm_start": True},
        {"order": "classes:tasks=2", "test_every": "task", "capacity": 30},
        {"order": "shuffle", "orders": 2, "rows": 150, "scale": "online"},
    ],
)
def test_unlabelled_rows_are_as_if_they_were_not_there(tmp_path, on_disk, options):
    whole, left = with_and_without(0)
    store = stored(tmp_path / "s", 70, **whole) if on_disk else arrays(whole)
    run, plain = replay(store, HEADS, **options), replay(arrays(left), HEADS, **options)
    assert run.classes == plain.classes == [0, 1, 2, 3, 4]
    kept = np.flatnonzero(whole["train"][1] >= 0)
    for ours, theirs in zip(run.results, plain.results, strict=True):
        assert (ours.a_T, ours.IR, ours.retention) == (theirs.a_T, theirs.IR, theirs.retention)
        assert np.array_equal(ours.online, theirs.online)
        assert np.array_equal(ours.order, kept if theirs.order is None else kept[theirs.order])
    assert f"{300 - len(kept)} of 300 in 'train'" in run.warnings[0]


def test_an_order_file_and_a_saved_run_count_among_the_stored_rows(tmp_path):
    whole, _ = with_and_without(1)
    np.save(tmp_path / "order.npy", order := np.random.default_rng(0).permutation(300))
    store = stored(tmp_path / "s", **whole)
    replay(store, "ncm", order=tmp_path / "order.npy", out=tmp_path / "run", report=False)
    run, labels = load_run(tmp_path / "run"), whole["train"][1]
    (result,) = run.results
    assert result.order.tolist() == [row for row in order if labels[row] >= 0]
    assert result.a_T == np.mean(named(run, result.online) == labels[result.order])


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        ([-1, 0, 1, 2], [0, 1, 2]),
        ([-1, 3, 700], [3, 700]),
        ([-1, 1], [-1, 1]),
        ([-2, -1, 0, 1], [-2, -1, 0, 1]),
        ([-1, 0, 1], None),
        ([-1, 0], None),
        (["-1", "cat", "dog"], None),
    ],
)
def test_what_minus_one_means(labels, classes):
    store = from_arrays(labelled(0, 60)[0], np.resize(labels, 60))
    assert replay(store, "ncm", minus_one="class").classes == labels
    if classes:
        assert replay(store, "ncm").classes == classes
        return
    with pytest.raises(InputError, match="--minus-one class, or --minus-one unlabelled"):
        replay(store, "ncm")
    if len(labels) > 2:
        assert replay(store, "ncm", minus_one="unlabelled").classes == labels[1:]


def test_a_test_split_of_other_classes_gives_no_ir(replay_stream, tmp_path):
    x, y = labelled(0, 100)
    names = np.array(["ant", "bee", "cat", "dog", "eel"])[y]
    splits = {"train": (x[:80], names[:80]), "test": (x[80:], np.char.title(names[80:]))}
    run = replay(from_arrays(*splits["train"], test=splits["test"]), "ncm")
    assert (run.results[0].IR, len(run.classes)) == ({}, 5)
    assert "So there is no IR" in run.warnings[0]
    stored(tmp_path / "s", **splits)
    assert "IR_all" not in replay_stream("s").stdout
    assert "occurs in the stream" in replay_stream.error("s", "--ir=5")


@pytest.mark.parametrize(
    ("labels", "message"), [([7], "has the label 7, so any head"), ([-1], "is -1")]
)
def test_one_class_is_refused(labels, message):
    with pytest.raises(InputError, match=message):
        replay(from_arrays(labelled(0, 20)[0], labels * 20), "ncm")
