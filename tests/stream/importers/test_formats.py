"""Each array format gives the same store, and keeps within its file and the limits."""

import gzip
import os
import pickle
import struct
import sys
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
import torch

from evaluators import replay
from stream import open_store
from tests.evaluators.identity.test_formats import save_v73
from tests.stream.importers.test_arrays import X, Y, assert_imported, save_hdf5
from tests.streams import stored

TX, TY = torch.from_numpy(X), torch.from_numpy(Y)


@pytest.fixture
def save_parquet():
    arrow = pytest.importorskip("pyarrow", reason="the parquet extra is not installed")
    from pyarrow.parquet import write_table

    return lambda path, **columns: write_table(arrow.table(columns), path, row_group_size=16)


@pytest.mark.parametrize(
    "content",
    [
        {"features": TX.clone().requires_grad_(), "labels": TY},
        {"emb": TX.double().T.contiguous().T, "y": TY[:, None].float()},
        {"train": {"x": list(TX), "y": Y.tolist()}},
        {"features": TX.split(16), "labels": list(TY)},
        {"features": TX, "labels": TY.split(16)},
        {"features": TX, "labels": TY.split(25)},
        (TX, TY),
    ],
)
@pytest.mark.parametrize("zipped", [True, False])
def test_pytorch_files(feature_store, content, zipped):
    torch.save(content, "d.pt", _use_new_zipfile_serialization=zipped)
    feature_store("import", "s", "--features=d.pt")
    assert_imported(X, Y)


@pytest.mark.parametrize(("kind", "stored_as"), [(torch.half, "f2"), (torch.bfloat16, "f4")])
def test_short_floats_in_pytorch_files(feature_store, kind, stored_as):
    torch.save(TX.to(kind), "x.pt")
    torch.save([f"c{n}" for n in Y], "y.pt")
    feature_store("import", "s", "--features=x.pt", "--labels=y.pt")
    assert_imported(TX.to(kind).float().numpy().astype(stored_as), [f"c{n}" for n in Y])


def test_a_pytorch_file_never_runs_code(feature_store):
    class Maker:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save({"features": TX, "labels": TY, "more": Maker()}, "d.pt")
    assert "never loaded" in feature_store.error("import", "s", "--features=d.pt")
    assert not Path("ran").exists()


def test_parquet_files(feature_store, save_parquet, monkeypatch):
    import pyarrow as arrow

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
        save_parquet("d.parquet", **columns, time=days)
        feature_store("import", "s", "--features=d.parquet", "--replace")
        assert_imported(x, y)
        assert open_store("s")["train"].column("times")[2] == 2 * 86_400
    save_parquet("x.parquet", id=np.arange(50), **wide)
    save_parquet("y.parquet", id=np.arange(50)[::-1], species=Y[::-1])
    feature_store("import", "s", "--features=x.parquet", "--labels=y.parquet", "--replace")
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
def test_parquet_faults(feature_store, save_parquet, columns, message):
    save_parquet("d.parquet", **columns)
    assert message in feature_store.error("import", "s", "--features=d.parquet")


def test_a_parquet_file_that_expands_past_the_limit(feature_store, save_parquet, monkeypatch):
    monkeypatch.setattr("stream.importers.arrays.ALWAYS_UNPACKED", 2**20)
    save_parquet("d.parquet", x=[np.zeros(2**20)], label=[1])
    assert "the limit is 200 times" in feature_store.error("import", "s", "--features=d.parquet")


def test_a_missing_extra_is_named(feature_store, monkeypatch):
    monkeypatch.setattr("stream.runtime.extras.find_spec", lambda name: None)
    Path("d.parquet").write_bytes(b"PAR1")
    assert "[parquet]" in feature_store.error("import", "s", "--features=d.parquet")
    torch.save(TX, "x.pt")
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "[extract]" in feature_store.error("import", "s", "--features=x.pt")


@pytest.mark.parametrize("x", [np.asfortranarray(X), X.astype(">f4"), X.astype(">f8", order="F")])
@pytest.mark.parametrize("y", [Y[:, None].astype(">i2"), Y.astype(">f8"), Y.astype("S")])
def test_npy_files_replay_in_place_as_their_store_does(feature_store, tmp_path, x, y):
    np.save("train_features.npy", x)
    np.save("train_labels.npy", y)
    feature_store("import", "s", "--features=train_features.npy", "--labels=train_labels.npy")
    assert_imported(X, Y.astype(str) if y.dtype.kind == "S" else Y)
    stored(tmp_path / "clean", train=(X, Y))
    ours, clean = (replay(path, "knn").results[0] for path in (".", "clean"))
    assert ours.online.tolist() == clean.online.tolist()


def test_arrays_that_expand_past_the_limit(feature_store, monkeypatch):
    monkeypatch.setattr("stream.importers.arrays.ALWAYS_UNPACKED", 2**20)
    arrays = {"features": np.zeros((2, 2**19)), "labels": np.ones(2)}
    np.savez_compressed("d.npz", **arrays)
    save_hdf5("d.h5", **arrays)
    scipy.io.savemat("d.mat", arrays, do_compression=True)
    save_v73("new.mat", arrays)
    torch.save({"features": torch.zeros(1).expand(2**30, 8), "labels": TY}, "d.pt")
    for name in ("d.npz", "d.h5", "d.mat", "new.mat", "d.pt"):
        assert "the limit is 200 times" in feature_store.error("import", "s", "--features", name)


def test_hdf5_data_must_lie_whole_in_its_file(feature_store):
    X.tofile("other.raw")
    save_hdf5("other.h5", x=X)
    with h5py.File("d.h5", "w") as file:
        file["label"] = Y
        file.create_dataset("blank", X.shape, "f")
        file.create_dataset("begun", X.shape, "f", chunks=(10, 6))[:40] = X[:40]
        file.create_dataset("raw", X.shape, "f", external=[("other.raw", 0, X.nbytes)])
        file["link"] = h5py.ExternalLink("other.h5", "x")
    Path("d.mat").write_bytes(Path("d.h5").read_bytes())
    for name, message in (
        ("d.h5:blank", "never written"),
        ("d.h5:begun", "never written"),
        ("d.h5:raw", "other files"),
        ("d.h5:link", "has no array 'link'"),
        ("d.mat:link", "has no array 'link'"),
    ):
        assert message in feature_store.error("import", "s", "--features", name)


def test_other_files_are_named_for_what_they_are(feature_store):
    Path("x.csv.gz").write_bytes(gzip.compress(b"1,2\n"))
    Path("x.pkl").write_bytes(pickle.dumps(X))
    with zipfile.ZipFile("x.xlsx", "w") as archive:
        archive.writestr("xl/workbook.xml", "")
    with Path("twice.npy").open("wb") as file:
        np.save(file, X[:25])
        np.save(file, X[25:])
    Path("long.npy").write_bytes(b"\x93NUMPY\2\0\xff\xff\xff\xff{")
    Path("long.csv").write_text("1" * (2**24 + 1))
    scipy.io.savemat("x.mat", {"features": X, "labels": Y})
    values = struct.pack("<II", 7, X.nbytes)  # With an unknown type here, scipy crashes.
    Path("x.mat").write_bytes(Path("x.mat").read_bytes().replace(values, b"\7\x70" + values[2:]))
    for name, message in {
        "x.csv.gz": "is compressed",
        "x.pkl": "is a pickle",
        "x.xlsx": "Save it as CSV",
        "twice.npy": "too long for its shape",
        "long.npy": "is not a .npy array",
        "long.csv": "passes the limit",
        "x.mat": "a variable is damaged",
    }.items():
        assert message in feature_store.error("import", "s", "--features", name)
