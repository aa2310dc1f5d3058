"""What is more often a mistake is imported as it is, with a warning."""

import numpy as np
import pytest

from stream import open_store

ROWS = 3000
X = np.random.default_rng(0).normal(size=(ROWS, 2)).round(3)
Y = np.arange(ROWS) // 600  # A shard may hold just one class.


def warnings(feature_store, columns, labels=Y, *options):
    values = np.column_stack(list(columns.values()))
    np.savetxt("x.csv", values, "%g", ",", header=",".join(columns), comments="")
    np.save("y.npy", labels)
    command = "import", "s", "--features=x.csv", "--labels=y.npy", "--shard-rows=500", *options
    said = feature_store(*command).stderr.splitlines()
    assert [split.features.shape for split in open_store("s").splits.values()] == [values.shape]
    return [line for line in said if line.startswith("Warning")]


@pytest.mark.parametrize(
    ("name", "column", "labels", "fault"),
    [
        ("y", Y, Y, "gives the label away"),
        ("code", 9 - Y, np.array(list("abcde"))[Y], "gives the label away"),
        ("y", Y % 2, Y, "usually means the label"),
        ("frame", np.arange(ROWS) + 1, Y, "counts the rows"),
    ],
)
def test_a_feature_that_is_the_label_or_the_row(feature_store, name, column, labels, fault):
    (warning,) = warnings(feature_store, {"a": X[:, 0], name: column}, labels)
    assert f"Column {name} of x.csv" in warning
    assert fault in warning


def test_plain_features_raise_no_doubt(feature_store):
    columns = {"x": X[:, 0], "y": X[:, 1], "bias": np.ones(ROWS), "even": Y % 2}
    assert not warnings(feature_store, columns)


def test_a_label_left_in_an_array(feature_store):
    np.savez("d.npz", features=np.c_[X, Y], labels=Y)
    assert "Column 2 of d.npz:features" in feature_store("import", "s", "--features=d.npz").stderr


@pytest.mark.parametrize(
    ("labels", "split", "expected"),
    [
        (np.where(np.arange(ROWS) < 300, Y + np.arange(ROWS) % 3, -1), "train", ["90%"]),
        (np.where(np.arange(ROWS) % 100, Y, -1), "train", []),
        (np.where(Y % 2, 1, -1), "train", []),
        (Y - 2, "train", []),
        (Y - 1, "gallery", []),
    ],
)
def test_minus_one_may_mean_unlabelled(feature_store, labels, split, expected):
    said = warnings(feature_store, {"a": X[:, 0]}, labels, f"--split={split}")
    assert [line.split()[1] for line in said] == expected
