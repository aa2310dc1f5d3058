import errno
import json
from pathlib import Path

import h5py
import numpy as np
import pytest

from evaluators import replay
from stream import InputError, from_arrays, open_store
from stream.store import writer
from tests.streams import labelled, snapshot, stored

X, Y = labelled(0, 120)


@pytest.fixture
def store(tmp_path):
    return stored(tmp_path / "s", 10, train=(X, Y), test=(X[:7], Y[:7]))


def shard(store, number):
    return next((store.path / "shards").glob(f"train-{number:05d}-*"))


def test_shards_are_plain_hdf5_and_are_read_in_order(store):
    features = store["train"].features
    np.testing.assert_array_equal(features, X)
    np.testing.assert_array_equal(features[15:111], X[15:111])
    assert features[5:5].shape == (0, 6)
    rows = features[21:29]
    assert not rows.flags.writeable
    with h5py.File(shard(store, 10)) as file:
        assert file["features"].id.get_offset() % 4096 == 0
        np.testing.assert_array_equal(file["features"], X[100:110])
        np.testing.assert_array_equal(file["labels"], Y[100:110])


def test_info(store, feature_store):
    info = json.loads(feature_store("info", "s", "--json").stdout)
    assert (info["format"], info["dim"], info["classes"], info["synthetic"]) == (1, 6, 5, False)
    assert [(s["rows"], s["shards"]) for s in info["splits"].values()] == [(120, 12), (7, 1)]
    assert "120" in feature_store("info", "s").stdout


def test_verify_names_a_flipped_bit(store, feature_store):
    assert "OK, 127 rows" in feature_store("verify", "s").stdout
    content = bytearray(shard(store, 2).read_bytes())
    content[len(content) // 2] ^= 4
    shard(store, 2).write_bytes(content)
    assert shard(store, 2).name in feature_store.error("verify", "s")


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"HDF")])
def test_a_missing_or_cut_shard_is_named_on_opening(store, damage):
    damage(path := shard(store, 10))
    with pytest.raises(InputError, match=path.name):
        open_store(store.path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 2', "format 2.*Upgrade"),
        ('"file": "', '"file": "../', "bad shard name"),
        ('"rows": 10', '"rows": 99999', "do not fit"),
        ('"dim"', '"width"', "damaged"),
        ("{", "[", "damaged"),
    ],
)
def test_a_bad_manifest_is_refused(store, old, new, message):
    path = store.path / "manifest.json"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        open_store(store.path)


def test_replacing_removes_old_shards_and_appending_keeps_rows(store):
    stored(store.path, mode="replace", train=(X[:30], Y[:30]))
    assert len(list((store.path / "shards").iterdir())) == 2
    train = stored(store.path, mode="append", train=(X[30:32].astype("f2"), ["cat", "2"]))["train"]
    np.testing.assert_array_equal(train.features[29:], [X[29], *X[30:32].astype("f2")])
    assert train.column("labels").tolist() == [*map(str, Y[:30]), "cat", "2"]
    with pytest.raises(InputError, match="same columns"):
        stored(store.path, mode="append", train={"features": X, "labels": Y, "times": np.sort(Y)})


@pytest.mark.parametrize("step", ["write_shard", "write_manifest"])
@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_store_untouched(store, monkeypatch, step, failure):
    before, real, calls = snapshot(store.path), getattr(writer, step), []

    def failing(*arguments):
        calls.append(arguments)
        if step == "write_manifest" or len(calls) == 3:
            raise failure
        return real(*arguments)

    monkeypatch.setattr(writer, step, failing)
    with pytest.raises(type(failure)):
        stored(store.path, 10, "replace", train=(np.r_[X[:10], -X[10:]], Y))
    assert snapshot(store.path) == before


def test_a_second_writer_is_refused(store):
    with writer.editing(store.path), pytest.raises(InputError, match="Another process"):
        stored(store.path, mode="replace", train=(X, Y))


def test_an_export_opens_in_place_with_every_column(tmp_path, feature_store):
    train = {"features": X.astype("f2"), "labels": np.array(["é", "b c", "a"] * 40)}
    train |= {"ids": np.arange(120), "times": np.arange(120.0), "groups": Y, "norms": Y + 0.5}
    stored(tmp_path / "s", 50, train=train)
    feature_store("export", "s", "out")
    assert np.load("out/train_features.npy").tobytes() == train["features"].tobytes()
    exported = open_store("out")["train"]
    assert exported.columns == ("labels", "ids", "times", "groups", "norms")
    for name in exported.columns:
        assert exported.column(name).tolist() == train[name].tolist()
    assert "OK" in feature_store("verify", "out").stdout
    assert "--replace" in feature_store.error("export", "s", "out")


def save_acm(folder, prefix, x=X):
    for split, rows in (("train", slice(100)), ("test", slice(100, None))):
        np.save(folder / f"{prefix}_{split}_features.npy", x[rows])
        np.save(folder / f"{prefix}_{split}_labels.npy", Y[rows].astype(np.uint16))


@pytest.mark.parametrize("x", [X, np.asfortranarray(X), X.astype(">f4"), X.astype("f8")])
def test_a_folder_of_acm_files_replays_in_place(tmp_path, x):
    save_acm(tmp_path, "resnet50_i1b_cloc", x)
    found = replay(tmp_path).results[0]
    expected = replay(from_arrays(X[:100], Y[:100], test=(X[100:], Y[100:]))).results[0]
    np.testing.assert_array_equal(found.online, expected.online)
    assert found.IR == expected.IR


def test_one_of_several_sets_in_a_folder_is_chosen_by_prefix(tmp_path):
    save_acm(tmp_path, "r50_cloc")
    save_acm(tmp_path, "xcit_cloc", -X)
    with pytest.raises(InputError, match=r"r50_cloc, .*xcit_cloc"):
        open_store(tmp_path)
    np.testing.assert_array_equal(open_store(tmp_path / "xcit_cloc")["test"].features, -X[100:])


def test_near_future_files_and_their_faults(tmp_path):
    x = X.copy()
    x[77, 2] = np.nan
    np.save(tmp_path / "full_features.npy", x)
    with pytest.raises(InputError, match=r"labels\.npy is missing"):
        open_store(tmp_path)
    np.save(tmp_path / "labels.npy", Y)
    with pytest.raises(InputError, match=r"full_features\.npy, row 77: column 2 is NaN"):
        replay(tmp_path, scale="online")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"labels": Y[1:]}, "Unequal row counts"),
        ({"features": X * np.inf}, "row 0: column 0 is infinity"),
        ({"features": [[1, 2], [3]]}, "numpy array"),
        ({"test": (X[:, :2], Y)}, "Different widths"),
        ({"test": X}, "as a pair"),
    ],
)
def test_bad_arrays(arguments, message):
    with pytest.raises(InputError, match=message):
        from_arrays(**{"features": X, "labels": Y} | arguments)
