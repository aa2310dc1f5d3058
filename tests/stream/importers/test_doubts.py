"""A column that gives the label away or counts the rows is refused until it is dropped or kept."""

import numpy as np
import pytest

from stream import InputError, from_arrays, open_store

ROWS = 3000
X = np.random.default_rng(0).normal(size=(ROWS, 2)).round(3)
Y = np.arange(ROWS) // 600  # A shard may hold just one class.
GIVEAWAYS = [
    (Y, Y, "gives the label away"),
    (9 - Y, np.array(list("abcde"))[Y], "gives the label away"),
    (np.arange(ROWS) + 1, Y, "counts the rows"),
]


def importing(columns, labels=Y):
    values = np.column_stack(list(columns.values()))
    np.savetxt("x.csv", values, "%g", ",", header=",".join(columns), comments="")
    np.save("y.npy", labels)
    return "import", "s", "--features=x.csv", "--labels=y.npy", "--shard-rows=500", "--replace"


def assert_features(wanted):
    np.testing.assert_array_equal(open_store("s")["train"].features, wanted.astype(np.float32))


@pytest.mark.parametrize(("column", "labels", "fault"), GIVEAWAYS)
def test_a_tables_column(feature_store, column, labels, fault):
    command = importing({"a": X[:, 0], "Left over": column, "b": X[:, 1]}, labels)
    said = feature_store.error(*command)
    assert f"Column 'Left over' of x.csv is among the features, but {fault}" in said
    assert "--drop 'Left over'" in said
    feature_store(*command, "--drop=left over")
    assert_features(X)
    feature_store(*command, "--keep=Left over")
    assert_features(np.c_[X[:, 0], column, X[:, 1]])
    assert "Did you mean 'Left over'" in feature_store.error(*command, "--drop=Leftover")


@pytest.mark.parametrize(("column", "labels", "fault"), GIVEAWAYS)
def test_an_arrays_column(feature_store, column, labels, fault):
    np.savez("d.npz", features=(x := np.c_[X, column]), labels=labels)
    command = "import", "s", "--features=d.npz"
    assert "Column 2 of d.npz:features" in feature_store.error(*command)
    feature_store(*command, "--drop=2")
    assert_features(X)
    with pytest.raises(InputError, match=rf"Column 2 .* {fault}.*keep=\[2\]"):
        from_arrays(x, labels)
    assert from_arrays(x, labels, keep=[2])["train"].features.shape == (ROWS, 3)


def test_a_column_of_text_may_be_dropped(feature_store, tmp_path):
    (tmp_path / "t.csv").write_text("a,note,b,label\n1,no,2,x\n3,yes,4,y\n")
    feature_store("import", "s", "--features=t.csv", "--drop=note")
    assert_features(np.array([[1, 2], [3, 4]]))
    assert "t.csv is empty" in feature_store.error(
        "import", "t", "--features=t.csv", "--drop=note", "--drop=a", "--drop=b"
    )


def test_a_column_that_is_only_named_like_the_label_gets_a_warning(feature_store):
    assert "usually means the label" in feature_store(*importing({"a": X[:, 0], "y": Y % 2})).stderr


def test_plain_features_raise_no_doubt(feature_store):
    columns = {"x": X[:, 0], "y": X[:, 1], "bias": np.ones(ROWS), "even": Y % 2}
    assert "Warning" not in feature_store(*importing(columns)).stderr


def test_the_sample_table_with_its_label_twice(feature_store, shared_cases):
    command = "import", "s", f"--features={shared_cases}/features/label-twice.csv"
    assert "--drop label_id" in feature_store.error(*command)


def test_a_sparse_column_may_mark_the_one_row_of_a_rare_class():
    x = np.c_[X[:100], np.eye(100)]
    assert len(from_arrays(x, np.arange(100) == 7)["train"]) == 100
