"""A run reads one version of its input or says why not, and a cached run equals a fresh one."""

import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest

from evaluators import replay
from stream import InputError, from_arrays, open_store
from stream.neighbours import digests
from stream.store.features import (
    Features,
    FileVersion,
    InputChanged,
    RandomAccess,
    check_unchanged,
)
from stream.store.model import check_version, store_version
from stream.store.npy import mapped_npy
from tests.streams import labelled, stored

X, Y = labelled(0, 1200)
OTHER = labelled(1, 1200)[0]
CAUSE = "was changed or replaced while it was in use"


@pytest.fixture
def path(tmp_path):
    np.save(tmp_path / "train_labels.npy", Y)
    np.save(path := tmp_path / "train_features.npy", X)
    time.sleep(0.01)  # A tick of the file system's clock.
    return path


@pytest.fixture
def frozen_times(monkeypatch):
    """As for writes through a memory map, on a file system that records none of them."""
    real = FileVersion.of
    monkeypatch.setattr(FileVersion, "of", lambda file: real(file)._replace(modified=0, changed=0))


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(digests, "ALWAYS_HASHED_BYTES", 0)
    monkeypatch.setattr(digests, "SETTLED_NANOSECONDS", -(10**18))


def moved_over(path, values):
    np.save(other := path.with_name("other.npy"), values)
    other.replace(path)


def rewritten_with_its_time_restored(path, values):
    before = path.stat()
    np.save(path, values)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def cut(path, _values):
    os.truncate(path, 0)


def removed(path, _values):
    path.unlink()


CHANGES = [moved_over, np.save, rewritten_with_its_time_restored, cut, removed]


def online(run):
    return [result.online.tolist() for result in run.results]


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["f2", ">f4", "f8", "u1", "?"])
def test_any_range_and_any_rows_equal_numpys(tmp_path, dtype, order, monkeypatch):
    values = np.asarray(np.abs(X[:700]) * 9 // 2, dtype, order=order)
    for number, part in enumerate(np.split(values, [1, 300])):
        np.save(tmp_path / f"{number}.npy", np.asarray(part, order=order))
    features = Features([mapped_npy(tmp_path / f"{number}.npy") for number in range(3)])
    for start, stop in [(0, 700), (5, 6), (299, 302), (301, 700), (9, 9), (9, 2), (-5, 999)]:
        np.testing.assert_array_equal(features[start:stop], values[start:stop])
    rows = np.random.default_rng(0).integers(700, size=50)
    np.testing.assert_array_equal(RandomAccess(features)[rows], values[rows])
    check_unchanged(features)
    monkeypatch.setattr("stream.store.features._MOST_COPIED_ROWS", 9)
    monkeypatch.setattr("stream.store.features._MOST_COPIED_BYTES", 9)
    np.testing.assert_array_equal(features[3:650], values[3:650])


@pytest.mark.parametrize("change", CHANGES)
def test_every_way_of_reading_notices_and_earlier_rows_stay(path, change):
    features = open_store(path.parent)["train"].features
    by_number, earlier = RandomAccess(features), features[:1100]
    by_number[np.arange(3)]
    change(path, OTHER)
    np.testing.assert_array_equal(earlier, X[:1100])
    for read in (
        lambda: features[1101:1102],
        lambda: by_number[np.array([1199])],
        lambda: RandomAccess(features)[np.array([5])],
        lambda: check_unchanged(features),
    ):
        with pytest.raises(InputChanged, match=f"train_features.npy {CAUSE}"):
            read()


@pytest.mark.parametrize("change", CHANGES)
def test_changed_labels_are_noticed(path, change):
    split = open_store(path.parent)["train"]
    change(path.with_name("train_labels.npy"), Y[::-1])
    with pytest.raises(InputChanged, match=f"train_labels.npy {CAUSE}"):
        split.column("labels")


def test_replacing_a_split_gives_that_cause_and_spares_the_others(tmp_path):
    store = stored(tmp_path / "s", 500, train=(X, Y), test=(X[:9], Y[:9]))
    stored(store.path, mode="append", test=(X[9:20], Y[9:20]))
    stored(store.path, 500, "replace", train=(OTHER, Y))
    for read in lambda: store["train"].features[:], lambda: store["train"].column("labels"):
        with pytest.raises(InputChanged, match=CAUSE):
            read()
    np.testing.assert_array_equal(store["test"].features, X[:9])


@pytest.mark.usefixtures("frozen_times")
def test_a_write_that_leaves_no_time_is_noticed_by_the_sample(path):
    split = open_store(path.parent)["train"]
    split.features[:], split.column("labels")
    np.load(path, "r+")[700:710] = 0
    np.load(path.with_name("train_labels.npy"), "r+")[3] += 1
    np.testing.assert_array_equal(split.features[:700], X[:700])
    for read in (
        lambda: split.features[650:750],
        lambda: check_unchanged(split.features),
        lambda: split.column("labels"),
    ):
        with pytest.raises(InputChanged, match=CAUSE):
            read()


def through_a_map(path, values):
    np.load(path, "r+")[:] = values


@pytest.mark.parametrize("change", [moved_over, np.save, through_a_map])
def test_a_change_during_a_search_stops_the_run_and_spoils_no_cache(
    path, change, small_blocks, monkeypatch, request
):
    if change is through_a_map:
        request.getfixturevalue("frozen_times")
    expected, real = online(replay(from_arrays(X, Y), "knn:k=3")), digests.Digests.chain

    def changed_once_hashed(*arguments):
        links = real(*arguments)
        change(path, OTHER)
        return links

    with monkeypatch.context() as patch:
        patch.setattr(digests.Digests, "chain", changed_once_hashed)
        with pytest.raises(InputError, match=CAUSE):
            replay(path.parent, "knn:k=3", audit=False)
    change(path, X)
    assert online(replay(path.parent, "knn:k=3", audit=False)) == expected


def assert_cached_equals_fresh(path, edit):
    heads, features = ["knn:k=1", "ncm"], np.load(path, "r+")
    features[:] = X  # Its pages are now dirty, so further writes need not be recorded.
    before = online(replay(path.parent, heads, audit=False))
    edit(features)
    fresh = online(replay(path.parent, heads, audit=False, cache=False))
    assert online(replay(path.parent, heads, audit=False)) == fresh != before


def one_unsampled_row(features):
    features[501] = X[np.flatnonzero(Y[:500] != Y[501])[0]]


@pytest.mark.usefixtures("frozen_times")
def test_a_small_input_is_hashed_whole_in_every_run(path):
    assert_cached_equals_fresh(path, one_unsampled_row)


@pytest.mark.usefixtures("frozen_times", "as_if_large")
def test_a_large_input_is_sampled_in_every_run(path):
    assert_cached_equals_fresh(path, lambda features: np.negative(X[600:620], features[600:620]))


@pytest.mark.usefixtures("as_if_large")
def test_on_a_disk_any_write_through_an_open_map_is_noticed(path):
    np.save(probe := path.with_name("probe.npy"), X)
    (mapped := np.load(probe, "r+"))[0] = 1
    mapped.flush()
    before = FileVersion.of(probe)
    time.sleep(0.01)
    mapped[0] = 2
    if FileVersion.of(probe) == before:
        pytest.skip("this file system does not record writes through a map")
    assert_cached_equals_fresh(path, lambda rows: (time.sleep(0.01), one_unsampled_row(rows)))


def test_a_worker_can_tell_another_version_from_a_copy(path, tmp_path_factory):
    store = stored(tmp_path_factory.mktemp("stores") / "s", train=(X, Y))
    for folder, change in (
        (store.path, lambda: stored(store.path, mode="replace", train=(X, Y[::-1]))),
        (path.parent, lambda: moved_over(path.with_name("train_labels.npy"), Y[::-1])),
    ):
        version = store_version(open_store(folder))
        copy = Path(shutil.copytree(folder, tmp_path_factory.mktemp("copies") / "copy"))
        check_version(open_store(copy), version)
        change()
        with pytest.raises(InputChanged, match=CAUSE):
            check_version(open_store(folder), version)
