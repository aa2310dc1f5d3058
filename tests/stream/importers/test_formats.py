"""Each array format gives the same store, and keeps within its file and the limits."""

import gzip
import json
import pickle
import struct
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
import torch
from safetensors.torch import save_file

from evaluators import replay
from tests.conftest import DATA
from tests.evaluators.identity.test_formats import save_v73
from tests.stream.importers.test_arrays import X, Y, assert_imported, save_hdf5
from tests.streams import stored

TX, TY = torch.from_numpy(X), torch.from_numpy(Y)


CASES = DATA.with_name("cases") / "features"


@pytest.mark.skipif(not CASES.is_dir(), reason="the cases are not in ../shared/cases")
@pytest.mark.parametrize(
    "name",
    [
        *("list-in-a-cell.csv", "rows.csv.gz", "rows.jsonl", "rows.safetensors", "rows.arff"),
        *("rows.libsvm", "numpy-inside.pt", "unsqueezed.npz", "x.npy"),
    ],
)
def test_files_from_other_programs_hold_the_clean_rows(feature_store, name):
    labels = ["--labels", CASES / "labels-from-pandas.csv"] if name == "x.npy" else []
    feature_store("import", "s", "--features", CASES / name, *labels)
    with np.load(CASES / "clean.npz") as clean:
        assert_imported(clean["features"], clean["labels"])


@pytest.mark.parametrize("kind", [torch.float32, torch.float16, torch.bfloat16])
def test_safetensors(feature_store, monkeypatch, kind):
    monkeypatch.setattr("stream.importers.arrays.CHUNK_VALUES", 40)
    save_file({"emb": TX.to(kind), "cls": TY, "step": torch.tensor(1)}, "d.bin")
    feature_store("import", "s", "--features=d.bin", "--labels=cls")
    assert_imported(TX.to(kind).float().numpy().astype("f2" if kind == torch.half else "f4"), Y)


def test_a_missing_extra_is_named(feature_store, monkeypatch):
    monkeypatch.setattr("stream.runtime.extras.find_spec", lambda name: None)
    Path("d.txt").write_text("1 1:0.5 2:3\n")
    assert "install 'replay-stream[libsvm]'" in feature_store.error(
        "import", "s", "--features=d.txt"
    )
    save_file({"features": TX.bfloat16(), "labels": TY}, "d.safetensors")
    assert "[extract]" in feature_store.error("import", "s", "--features=d.safetensors")
    torch.save(TX, "x.pt")
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "[extract]" in feature_store.error("import", "s", "--features=x.pt")


@pytest.mark.slow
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
    save_hdf5("x.h5", x=X)
    Path("x.h5.gz").write_bytes(gzip.compress(Path("x.h5").read_bytes()))
    Path("x.json").write_text(json.dumps([{"label": 1, "embedding": [1, 2]}], indent=1))
    Path("columns.json").write_text(json.dumps({"label": [1, 2], "features": [[1], [2]]}))
    Path("lfs.parquet").write_text("version https://git-lfs.github.com/spec/v1\n")
    Path("page.csv").write_text("<!DOCTYPE html>\n<html>Sign in</html>\n")
    X.tofile("x.raw")
    Path("x.pkl").write_bytes(pickle.dumps(X))
    with Path("twice.npy").open("wb") as file:
        np.save(file, X[:25])
        np.save(file, X[25:])
    Path("long.npy").write_bytes(b"\x93NUMPY\2\0\xff\xff\xff\xff{")
    Path("long.csv").write_text("1" * (2**24 + 1))
    for name, message in {
        "x.h5.gz": "Unpack it",
        "x.json": "Save it as JSON Lines",
        "columns.json": "Save it as JSON Lines",
        "lfs.parquet": "git lfs pull",
        "page.csv": "is a web page",
        "x.raw": "binary data of no format that is read",
        "x.pkl": "is a pickle",
        "twice.npy": "too long for its shape",
        "long.npy": "is not a .npy array",
        "long.csv": "passes the limit",
    }.items():
        assert message in feature_store.error("import", "s", "--features", name)


def test_a_damaged_mat_file_gets_one_message_however_scipy_fails(feature_store):
    """Types 0 and 1 make it crash and raise. Far past its table, it does either by chance."""
    scipy.io.savemat("x.mat", {"features": X, "labels": Y})
    whole, tag = Path("x.mat").read_bytes(), struct.Struct("<II")
    retyped = (whole.replace(tag.pack(7, X.nbytes), tag.pack(n, X.nbytes)) for n in (0, 1, 0x7007))
    for content in (*retyped, whole[:140], whole[:900]):
        Path("x.mat").write_bytes(content)
        assert "a variable is damaged" in feature_store.error("import", "s", "--features", "x.mat")
