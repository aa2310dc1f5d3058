"""Loading, keeping and sharing: what decides the speed, by counts and not by clocks."""

import threading
from dataclasses import replace

import numpy as np
import pytest
import torch

from stream import InputError
from stream.neighbours.cuda import share, tiles
from stream.neighbours.cuda.devices import Room
from stream.neighbours.cuda.probe import CardFault
from stream.neighbours.cuda.search import dealt
from stream.neighbours.cuda.share import Share
from stream.rows import OnlineScaled
from tests.gpu import ON_A_GPU
from tests.stream.neighbours.cuda.cases import (
    ROOMY,
    assert_is_the_cpus,
    in_blocks,
    on_the_cpu,
    searching,
    view_of,
)
from tests.streams import features

TILED = replace(ROOMY, tile_rows=256)


@pytest.fixture(params=["torch cpu", pytest.param("triton cuda:0", marks=ON_A_GPU)])
def where(request):
    return request.param.split()


class Watched:
    def __init__(self, x, on_read=lambda start: None):
        self.x, self.reads, self.on_read = x, np.zeros(len(x), int), on_read

    def __len__(self):
        return len(self.x)

    def read(self, start, stop):
        self.on_read(start)
        self.reads[start:stop] += 1
        return self.x[start:stop]


def stream(kind="clusters", rows=1000, dim=32):
    return features(kind, np.random.default_rng(0), rows, dim)


@pytest.mark.parametrize(("kept_tiles", "most_reads"), [(9, 1), (1, 8), (0, 10)])
def test_rows_are_read_once_for_all_devices_while_they_fit(where, kept_tiles, most_reads):
    view, room = Watched(x := stream()), replace(TILED, kept_bytes=kept_tiles * 256 * 212)
    with searching(view, 4, "cosine", *where, room, copies=3) as search:
        found = in_blocks(search, x[:-99], range(901), 100)
        assert search.swept == 0
    assert_is_the_cpus(found, x[:-99], range(901), 4, "cosine")
    assert view.reads.max() == most_reads
    assert not view.reads[900:].any()  # Beyond every horizon.


def test_the_next_tile_loads_during_a_search(where, monkeypatch):
    reading, original = {first: threading.Event() for first in (0, 256, 512)}, Share.search

    def search_once_the_next_is_read(share, tile):
        assert tile.first == 0 or reading[tile.first - 256].wait(20)
        original(share, tile)

    monkeypatch.setattr(Share, "search", search_once_the_next_is_read)
    view = Watched(x := stream(), lambda start: start in reading and reading[start].set())
    with searching(view, 4, "euclidean", *where, TILED) as search:
        assert_is_the_cpus(in_blocks(search, x, range(1000), 1000), x, range(1000), 4, "euclidean")


@pytest.mark.parametrize("hands", [2, 3, 8])
def test_devices_get_equal_shares_of_the_triangle(hands):
    shares = dealt(65_536, hands)
    assert sorted(np.concatenate(shares)) == list(range(65_536))
    pairs = [share.sum() for share in shares]
    assert max(pairs) < 1.01 * min(pairs)


def test_a_sample_with_horizons_all_over_a_scaled_stream(where):
    view, sample = OnlineScaled(view_of(stream("drifting"))), np.arange(0, 1000, 37)
    x = view.read(0, 1000)
    with searching(view, 16, "cosine", *where, TILED, copies=2) as search:
        whole = in_blocks(search, x, range(1000), 400)
        some = in_blocks(search, x[sample], sample, 99)
    assert_is_the_cpus(whole, x, range(1000), 16, "cosine")
    np.testing.assert_array_equal(some, [column[sample] for column in whole])


def test_copies_and_a_sudden_shift_need_no_sweep(where):
    x = stream()
    x[::2] = x[0]
    x[500:] = 1e5 + 1e4 * x[500:]
    with searching(view_of(x), 16, "euclidean", *where) as search:
        assert_is_the_cpus(in_blocks(search, x, range(1000), 250), x, range(1000), 16, "euclidean")
        assert search.swept <= 20  # Just after the shift, all earlier rows look alike.


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
def test_copies_under_online_scaling_cost_a_few_distances_each(where, metric, monkeypatch):
    """Scaling makes near copies of them, which float16 cannot tell apart."""
    raw = stream(rows=60_000, dim=16)
    raw[-2000::2] = raw[0]
    x = OnlineScaled(view_of(raw)).read(len(raw) - 2000, len(raw))
    pairs, distances = [], share.distances
    monkeypatch.setattr(share, "distances", lambda *a: pairs.append(len(a[2])) or distances(*a))
    with searching(view_of(x), 4, metric, *where) as search:
        found = search(x[-100:], np.arange(1900, 2000), lambda _: None)
        assert search.swept >= 50
    with on_the_cpu(x, metric) as cpu:
        expected = cpu(x[-100:], np.arange(1900, 2000), 4)
    np.testing.assert_array_equal(found, expected)
    assert sum(pairs) < 100 * 30  # Half of the queries see over 950 copies each.


def test_zero_rows_are_not_taken_for_near_ones(where):
    x = stream("isotropic", dim=256)
    x[::3] = 0
    with searching(view_of(x), 16, "cosine", *where) as search:
        assert_is_the_cpus(in_blocks(search, x, range(1000), 1000), x, range(1000), 16, "cosine")
        assert search.swept < 10


def test_float16_rows_take_less_room_until_a_row_needs_more(where, monkeypatch):
    made, grown = [], tiles.grown

    def noting(*arguments):
        made.append(grown(*arguments))
        return made[-1]

    monkeypatch.setattr(tiles, "grown", noting)
    x = stream(rows=300)
    x[:200] = x[:200].astype(np.float16)
    with searching(view_of(x), 2, "cosine", *where) as search:
        assert_is_the_cpus(in_blocks(search, x, range(300), 100), x, range(300), 2, "cosine")
    assert [tile.rows.values.dtype for tile in made] == [torch.half, torch.half, torch.float]


def test_a_bad_row_and_a_full_device_are_messages_and_the_search_recovers(where, monkeypatch):
    def refuse(start):
        if start == 256:
            raise InputError("Row 256 is bad.")

    def overflow(*_):
        raise torch.OutOfMemoryError

    view = Watched(x := stream(), refuse)
    with searching(view, 4, "cosine", *where, TILED) as search:
        with pytest.raises(InputError, match="Row 256"):
            in_blocks(search, x, range(1000), 1000)
        view.on_read = lambda start: None
        with monkeypatch.context() as patch:
            patch.setattr(Share, "search", overflow)
            with pytest.raises(CardFault, match="out of memory"):
                in_blocks(search, x, range(1000), 1000)
        assert_is_the_cpus(in_blocks(search, x, range(1000), 1000), x, range(1000), 4, "cosine")


@pytest.mark.parametrize("gigabytes", [2, 24, 80, 190])
@pytest.mark.parametrize("dim", [1, 256, 2048, 65_536])
def test_tiles_under_way_fit_beside_the_kept_ones(gigabytes, dim):
    class Card:
        def free_bytes(self):
            return gigabytes * 10**9

    room = Room.fitting([Card()], dim)
    values = room.tile_rows * max(dim, 32)
    assert 0 < values <= 2**28
    assert room.kept_bytes + 4 * 6 * values + 6 * 8 * room.slab_values < gigabytes * 10**9
