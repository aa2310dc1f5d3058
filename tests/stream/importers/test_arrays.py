import os
import resource
import tracemalloc

import h5py
import numpy as np
import pytest

from stream import InputError, import_split, open_store
from tests.streams import labelled, snapshot

X, Y = labelled(0, 50)


def save_hdf5(path, **arrays):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, compression="gzip")


def assert_imported(features, labels):
    train = open_store("s")["train"]
    assert train.features.dtype == features.dtype
    assert train.features[:].tobytes() == features.tobytes()
    assert train.column("labels").tolist() == list(labels)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed, save_hdf5])
@pytest.mark.parametrize("x", [X, X.astype("f2"), np.asfortranarray(X), X.astype(">f8")])
@pytest.mark.parametrize("names", [("X", "y"), ("arr_0", "arr_1")])
def test_containers(feature_store, monkeypatch, save, x, names):
    monkeypatch.setattr("stream.importers.arrays.CHUNK_VALUES", 40)
    save("data.npz", **dict(zip(names, (x, Y), strict=True)))
    feature_store(
        "import", "s", "--features", "data.npz", "--labels", "data.npz", "--shard-rows", 16
    )
    assert_imported(x if x.dtype == "f2" else X, Y)


@pytest.mark.parametrize(
    ("saved", "expected"),
    [
        (Y[:, None], Y),
        (Y[None], Y),
        (Y.astype("f"), Y),
        (Y + 2**40, Y + 2**40),
        (Y > 1, (Y > 1).astype(int)),
        (Y.astype("S"), Y.astype(str)),
        (np.array(["ñ", "=1+1"] * 25), ["ñ", "=1+1"] * 25),
    ],
)
def test_kinds_of_label(feature_store, saved, expected):
    np.save("x.npy", X)
    np.save("y.npy", saved)
    feature_store("import", "s", "--features", "x.npy", "--labels", "y.npy")
    assert_imported(X, expected)


def test_named_parts_and_optional_columns(feature_store):
    ids = np.array([f"img{i}.jpg" for i in range(50)], h5py.string_dtype())
    save_hdf5("d.h5", **{"a/emb": X, "a/other": -X, "a/city": Y, "file": ids})
    np.save("t.npy", np.datetime64("1970-01-01") + np.arange(50))
    assert "d.h5:NAME" in feature_store.error(
        "import", "s", "--features", "d.h5", "--labels", "a/city"
    )
    options = "--labels", "a/city", "--ids", "d.h5:/file", "--times", "t.npy", "--groups", "a/city"
    feature_store("import", "s", "--features", "d.h5:a/emb", *options)
    assert_imported(X, Y)
    train = open_store("s")["train"]
    assert (train.column("ids")[49], train.column("times")[2]) == ("img49.jpg", 2 * 86_400)


def test_files_numbered_1_2_and_10_come_in_that_order(feature_store):
    for number, rows in ((1, slice(20)), (2, slice(20, 25)), (10, slice(25, 50))):
        np.save(f"x{number}.npy", X[rows])
        np.save(f"y{number}.npy", Y[rows])
    feature_store("import", "s", "--features", "x*.npy", "--labels", "y*.npy")
    assert_imported(X, Y)


@pytest.mark.parametrize("suffix", ["npy", "npz", "h5", "csv"])
@pytest.mark.slow
def test_memory_does_not_follow_the_size_of_the_file(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr("stream.importers.arrays.CHUNK_VALUES", 2**13)
    monkeypatch.setattr("stream.store.giveaways._SAMPLED_VALUES", 2**13)
    monkeypatch.setattr("stream.importers.cells.CHUNK_CHARACTERS", 2**16)
    x, path = np.ones((8000, 128), "f"), tmp_path / f"x.{suffix}"
    savers = {"npy": np.save, "npz": np.savez, "h5": lambda path, x: save_hdf5(path, x=x)}
    savers.get(suffix, lambda path, x: np.savetxt(path, x, "%.1f", ","))(path, x)
    np.save(tmp_path / "y.npy", np.zeros(8000))
    tracemalloc.start()
    import_split(tmp_path / "s", path, tmp_path / "y.npy", shard_rows=200)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 2


@pytest.mark.parametrize("shape", [(50, 6, 1, 1), (50, 1, 6)])
def test_a_pooled_map_is_a_row(feature_store, shape):
    np.savez("d.npz", X.reshape(shape), Y)
    feature_store("import", "s", "--features=d.npz")
    assert_imported(X, Y)


def test_a_shard_of_float16_and_float32_files_is_float32(feature_store):
    np.savez("d1.npz", X[:20].astype("f2"), Y[:20])
    np.savez("d2.npz", X[20:], Y[20:])
    feature_store("import", "s", "--features=d*.npz")
    assert_imported(np.r_[X[:20].astype("f2"), X[20:]], Y)


@pytest.mark.parametrize(("suffix", "shard_rows"), [("npy", 1), ("npy", 50), ("csv", 50)])
def test_more_files_and_shards_than_may_be_open(feature_store, suffix, shard_rows):
    save = np.save if suffix == "npy" else np.savetxt
    for row in range(50):
        save(f"x{row}.{suffix}", X[[row]])
        save(f"y{row}.{suffix}", Y[[row]])
    options = f"--features=x*.{suffix}", f"--labels=y*.{suffix}", f"--shard-rows={shard_rows}"
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 20, limits[1]))  # noqa: PTH208
    try:
        feature_store("import", "s", *options)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert_imported(X, Y)


def spoiled(value):
    x = X.astype(float)
    x[41, 3] = value
    return x


@pytest.mark.parametrize("existing", [False, True])
@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (spoiled(np.nan), Y, "x.npy, row 41: column 3 is NaN"),
        (spoiled(-np.inf).astype("f2"), Y, "x.npy, row 41: column 3 is infinity"),
        (spoiled(1e300), Y, "x.npy, row 41: column 3 is 1e+300"),
        (X, Y[:40], "x.npy has 50 rows, but y.npy has 40 labels"),
        (X[:0], Y[:0], "x.npy is empty"),
        (X[:, 0], Y, "x.npy is 1-D"),
        (X.reshape(50, 2, 3), Y, "x.npy is 3-D"),
        (X.astype(complex), Y, "real numbers"),
        (X.astype(object), Y, "pickled"),
        (X, np.eye(5)[Y], "argmax"),
        (X, np.r_[Y[:-1], 0.5], "y.npy, row 49: 0.5"),
        (X, np.r_[Y[:-1], np.nan], "y.npy, row 49: nan"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(feature_store, tmp_path, existing, x, y, message):
    if existing:
        feature_store("synth", "s", "--rows", 9, "--dim", 6)
    np.save("x.npy", x)
    np.save("y.npy", y)
    before = snapshot(tmp_path)
    options = "--features", "x.npy", "--labels", "y.npy", "--replace", "--shard-rows", 8
    assert message in feature_store.error("import", "s", *options)
    assert snapshot(tmp_path) == before


def test_a_split_is_not_overwritten_or_joined_by_another_width(feature_store, tmp_path):
    np.savez("a.npz", features=X, labels=Y)
    np.savez("b.npz", features=X[:, :4], labels=Y)
    feature_store("import", "s", "--features", "a.npz")
    before = snapshot(tmp_path)
    assert "--replace to replace it, or --append" in feature_store.error(
        "import", "s", "--features", "a.npz"
    )
    for option in ("--split=test", "--append"):
        message = feature_store.error("import", "s", "--features", "b.npz", option)
        assert "has 4 columns, but 'train' in s has 6" in message
    assert snapshot(tmp_path) == before
    feature_store("import", "s", "--features", "a.npz", "--append")
    assert_imported(np.r_[X, X], np.r_[Y, Y])


@pytest.mark.slow
def test_a_damaged_archive_is_refused_or_read_right(tmp_path):
    np.savez_compressed(path := tmp_path / "x.npz", features=X[:3], labels=Y[:3])
    content, refused = path.read_bytes(), 0
    for at in range(0, len(content), 2):
        path.write_bytes(content[:at] + bytes([content[at] ^ 0xA1]) + content[at + 1 :])
        try:
            import_split(tmp_path / "s", path, mode="replace")
        except InputError:
            refused += 1
        else:
            np.testing.assert_array_equal(open_store(tmp_path / "s")["train"].features, X[:3])
    assert refused > len(content) / 4


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.h5"])
@pytest.mark.parametrize("kept", [0, 0.05, 0.5, 0.95])
def test_a_cut_file_is_named(feature_store, tmp_path, name, kept):
    np.save("x.npy", X)
    np.savez("x.npz", X)
    save_hdf5("x.h5", x=X)
    np.save("y.npy", Y)
    content = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(content[: int(len(content) * kept)])
    assert name in feature_store.error("import", "s", "--features", name, "--labels", "y.npy")
