"""Parquet and Arrow files, and a Hugging Face data set's folder of them."""

from pathlib import Path

import numpy as np
import pyarrow as arrow
import pytest
from pyarrow.parquet import write_table

from stream import open_store
from tests.stream.importers.test_arrays import X, Y, assert_imported


def write(kind, path, **columns):
    table = arrow.table(columns)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if kind == "parquet":
        write_table(table, path, row_group_size=16)
        return
    new = arrow.ipc.new_file if kind == "feather" else arrow.ipc.new_stream
    options = arrow.ipc.IpcWriteOptions(compression="zstd" if kind == "feather" else None)
    with new(path, table.schema, options=options) as file:
        file.write_table(table, 16)


@pytest.fixture(params=["parquet", "feather", "stream"])
def save(request):
    return lambda path, **columns: write(request.param, path, **columns)


def test_tables(feature_store, save, monkeypatch):
    monkeypatch.setattr("stream.importers.arrays.CHUNK_VALUES", 40)
    wide = {str(n): column.astype("f8") for n, column in enumerate(X.T)}
    fixed = arrow.FixedSizeListArray.from_arrays(X.astype("f2").ravel(), 6)
    names = arrow.array(Y.astype(str)).dictionary_encode()
    for columns, x, y in (
        (wide | {"Label": Y.astype(float), "__index_level_0__": np.arange(50)}, X, Y),
        ({"vector": X.tolist(), "label": names}, X, Y.astype(str)),
        ({"embedding": fixed, "class": Y.astype("S").tolist()}, X.astype("f2"), Y.astype(str)),
    ):
        days = arrow.array(np.arange(50) * 86_400_000, arrow.timestamp("ms", "Asia/Tokyo"))
        save("d.data", **columns, time=days)
        feature_store("import", "s", "--features=d.data", "--replace")
        assert_imported(x, y)
        assert open_store("s")["train"].column("times")[2] == 2 * 86_400
    save("x.data", id=np.arange(50), **wide)
    save("y.data", id=np.arange(50)[::-1], species=Y[::-1])
    feature_store("import", "s", "--features=x.data", "--labels=y.data", "--replace")
    assert_imported(X, Y)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"x": [[1.0, 2], [3], [4, 5, 6]], "label": [1, 2, 3]}, "row 1 has 1 values"),
        ({"x": [[1.0, 2], [3, None]], "label": [1, 2]}, "row 1: column 1 is NaN"),
        ({"x": [[1.0, 2], [3, 4]], "label": [1, None]}, "label, row 1 has no value"),
        ({"a": [1, 2], "b": [3, 4], "url": ["x", "y"], "label": [1, 2]}, "--ids url"),
    ],
)
def test_faults(feature_store, save, columns, message):
    save("d.data", **columns)
    assert message in feature_store.error("import", "s", "--features=d.data")


@pytest.mark.parametrize("save", ["parquet", "feather"], indirect=True)
def test_a_file_that_expands_past_the_limit(feature_store, save, monkeypatch):
    monkeypatch.setattr("stream.importers.arrays.ALWAYS_UNPACKED", 2**20)
    save("d.data", x=[np.zeros(2**20)], label=[1])
    assert "the limit is 200 times" in feature_store.error("import", "s", "--features=d.data")


def test_nested_lists_and_tensors(feature_store, save):
    for column in (X[:, None].tolist(), arrow.FixedShapeTensorArray.from_numpy_ndarray(X)):
        save("d.data", pooled=column, caption=[None] * 50, label=Y)
        feature_store("import", "s", "--features=d.data", "--replace")
        assert_imported(X, Y)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("stream", "set/{split}/data-0000{n}-of-00002.arrow"),
        ("parquet", "set/data/{split}-0000{n}-of-00002-{n}fa9.parquet"),
        ("parquet", "set/default/{split}/000{n}.parquet"),
    ],
)
def test_a_data_sets_folder(feature_store, kind, name):
    for split, x in (("train", X), ("test", -X)):
        for n, rows in enumerate((slice(20), slice(20, 50))):
            write(kind, name.format(split=split, n=n), embedding=x[rows].tolist(), label=Y[rows])
    write("stream", "set/train/cache-0a1b.arrow", embedding=[[0.0] * 6], label=[9])
    feature_store("import", "s", "--features=set")
    feature_store("import", "s", "--features=set:embedding", "--labels=label", "--split=test")
    assert_imported(X, Y)
    np.testing.assert_array_equal(open_store("s")["test"].features, -X)
    message = feature_store.error("import", "s", "--features=set", "--split=query")
    offered = message.split("'")[-2]
    feature_store("import", "s", "--features", offered, "--split=query")
    np.testing.assert_array_equal(open_store("s")["query"].features, X)


def test_a_folder_with_one_split_serves_as_any(feature_store):
    write("stream", "set/data-00000-of-00001.arrow", embedding=X.tolist(), species=Y)
    feature_store("import", "s", "--features=set", "--labels=set")
    assert_imported(X, Y)
