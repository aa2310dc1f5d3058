import errno
import os
import time

import numpy as np
import pytest

from evaluators import replay
from stream import InputError, from_arrays
from stream.neighbours import cache, digests, join
from stream.runtime.progress import Task
from tests.streams import labelled, stored

pytestmark = pytest.mark.usefixtures("small_blocks")
X, Y = labelled(0, 350)
TEST = labelled(1, 40)


@pytest.fixture
def computed(monkeypatch):
    """Replays, checks the answer against an uncached run, and lists the blocks computed."""
    spans, searched = [], join.Join.searched

    def recording(self, graphs, run, task):
        spans.extend((gap.start, gap.stop) for gap in run)
        return searched(self, graphs, run, task)

    monkeypatch.setattr(join.Join, "searched", recording)

    def run(store, head="knn:k=5", **options):
        fresh = replay(store, head, **options | {"cache": False}).results[0]
        spans.clear()
        run = replay(store, head, **options)
        np.testing.assert_array_equal(run.results[0].online, fresh.online)
        np.testing.assert_array_equal(run.results[0].test, fresh.test)
        assert run.search["cached"] == (not spans)
        return spans.copy()

    return run


@pytest.fixture
def store(tmp_path, computed):
    store = stored(tmp_path / "s", train=(X, Y), test=TEST, pretrain=labelled(2, 30))
    assert len(computed(store)) == 5
    return store


def test_other_heads_and_new_labels_and_other_shards_reuse_it(store, computed):
    assert computed(store, "acm") == computed(store, "knn:k=2", graph_k=2) == []
    assert computed(stored(store.path, 64, "replace", train=(X, Y[::-1]))) == []


def test_a_wider_graph_is_computed_once_and_serves_narrower_ones(store, computed):
    assert len(computed(store, "knn:k=40")) == 5
    assert computed(store, "knn:k=20") == []


@pytest.mark.parametrize(
    ("options", "blocks"),
    [
        ({"metric": "euclidean"}, 5),
        ({"scale": "online"}, 5),
        ({"warm_start": True}, 5),
        ({"delays": 3}, 4),
        ({"batch": 3}, 4),
    ],
)
def test_other_settings_do_not_reuse_it(store, computed, options, blocks):
    assert len(computed(store, **options)) == blocks


def test_changed_features_are_searched_again_from_their_block_on(store, computed):
    x = X.copy()
    x[210, 0] = np.nextafter(x[210, 0], np.float32(9))
    changed = stored(store.path, mode="replace", train=(x, Y))
    assert computed(changed) == [(200, 300), (300, 350), (0, 40)]
    assert computed(stored(store.path, mode="replace", test=(X[:40], Y[:40]))) == [(0, 40)]


def test_changed_pretrain_rows_or_norms_are_noticed(tmp_path, computed):
    for seed in (0, 1):
        store = from_arrays(X, Y, pretrain=labelled(seed, 30))
        assert len(computed(store, warm_start=True, cache=tmp_path)) == 4
        train = {"features": X, "labels": Y, "norms": np.random.default_rng(seed).random(350)}
        store = stored(tmp_path / "s", mode="replace", train=train)
        assert len(computed(store, restore_norms=True, metric="euclidean")) == 4


def test_a_prefix_and_appended_rows_reuse_blocks(store, computed):
    assert computed(store, rows=150) == [(0, 40)]
    longer = stored(store.path, mode="append", train=labelled(3, 100))
    assert computed(longer) == [(300, 400), (400, 450), (0, 40)]


def test_progress_is_paced_anew_where_the_cached_blocks_end(store, monkeypatch):
    resumed = []
    monkeypatch.setattr(Task, "resume", lambda task: resumed.append(task._rows))
    replay(store, "knn", cache=False)
    replay(store, "knn")
    assert not resumed
    replay(stored(store.path, mode="append", train=labelled(3, 100)), "knn")
    assert resumed == [300]


def test_a_file_edited_in_place_is_noticed_even_with_its_time_restored(
    tmp_path, computed, monkeypatch
):
    monkeypatch.setattr(digests, "SETTLED_NANOSECONDS", 0)
    monkeypatch.setattr(digests, "ALWAYS_HASHED_BYTES", 0)
    np.save(path := tmp_path / "m_d_train_features.npy", X)
    np.save(tmp_path / "m_d_train_labels.npy", Y)
    assert len(computed(tmp_path)) == 4
    with monkeypatch.context() as patch:
        patch.delattr(digests, "_hash")  # An unchanged file is not read at all.
        assert computed(tmp_path) == []
    before = path.stat()
    time.sleep(0.05)
    np.save(path, X[::-1])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert len(computed(tmp_path)) == 4


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-1], lambda b: b"", lambda b: b[:99] + bytes([b[99] ^ 1]) + b[100:]]
)
def test_a_damaged_block_is_computed_again(store, computed, damage, caplog):
    block = min((store.path / "graphs").glob("*.graph"))
    block.write_bytes(damage(block.read_bytes()))
    assert len(computed(store)) == 1
    assert "damaged" in caplog.text
    assert computed(store) == []


def test_a_read_only_store_caches_small_graphs_for_the_user(store, computed, monkeypatch):
    can_write = cache._can_write
    monkeypatch.setattr(cache, "_can_write", lambda f: store.path not in f.parents and can_write(f))
    assert len(computed(store, delays=1)) == 4
    assert len(list(cache.user_cache_folder().rglob("*.graph"))) == 4
    monkeypatch.setattr(cache, "LARGEST_FOR_USER_CACHE", 1000)
    assert computed(store) == computed(store, delays=1) == []
    with pytest.raises(InputError, match="--cache DIR"):
        replay(store, delays=2)


def test_a_full_disk_costs_the_cache_and_not_the_run(store, computed, monkeypatch, caplog):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(cache, "replacing", full)
    assert len(computed(store, delays=1)) == 4
    assert caplog.text.count("No space") == 1


def test_a_run_withdraws_its_own_blocks_and_no_others(tmp_path):
    block = cache.Block(np.zeros((3, 2), np.int32), np.zeros((3, 2), np.float32))
    cache.GraphCache([tmp_path]).save("earlier", "a" * 32, block)
    run = cache.GraphCache([tmp_path])
    run.save("doubtful", "b" * 32, block)
    run.withdraw()
    assert [held["name"] for held in cache.holdings(tmp_path)] == ["earlier-k2"]
    assert (run.holds("a" * 32, 2), run.holds("b" * 32, 2)) == (True, False)
