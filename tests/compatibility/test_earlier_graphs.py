"""A whole approximate graph of an earlier method serves if it passes its audit.

It is never mixed with new blocks.
"""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from evaluators import replay
from stream import from_arrays, open_store
from stream.errors import InputError
from stream.neighbours import join
from stream.neighbours.graph import GraphKeys
from tests.compatibility.making import LONG, RELEASES, REPLAY
from tests.stream.neighbours.joining import manifold, steer_to

ROWS = 3000
NAME = "train-batch1-delay0-approx0.98-seed0-cosine"
_RNG = np.random.default_rng(0)
X, Y = manifold(_RNG, ROWS + 500, 48), _RNG.integers(50, size=ROWS + 500)


def test_the_released_graphs_are_used_and_the_run_says_so(replay_stream, tmp_path):
    store = shutil.copytree(RELEASES / "0.1.0" / "store", tmp_path / "store")
    before = sorted(store.glob("graphs/*.graph"))
    result = replay_stream(store, *REPLAY, "--search=approx", "--out", tmp_path, "--no-report")
    facts = json.loads((tmp_path / "summary.json").read_text())["search"]
    assert facts["cached"]
    assert len(facts["earlier_graphs"]) == 3
    assert NAME in facts["earlier_graphs"]
    assert result.stderr.count(f"An earlier version cached {NAME}-k16") == 1
    assert sorted(store.glob("graphs/*.graph")) == before
    assert "earlier_graphs" not in replay(open_store(store), "knn", search="exact").search


def test_a_released_graph_that_misses_neighbours_gives_the_released_run(replay_stream, tmp_path):
    store = shutil.copytree(RELEASES / "6ece7f3" / "long", tmp_path / "long")
    replay_stream(store, *LONG, "--out", tmp_path, "--no-report")
    now, then = (
        json.loads((folder / "summary.json").read_text())
        for folder in (tmp_path, RELEASES / "6ece7f3" / "long-run")
    )
    assert now["search"]["cached"]
    assert now["search"]["recall"] == then["search"]["recall"] < 0.98
    assert now["results"][0]["a_T"] == then["results"][0]["a_T"]


def run(cache, length=ROWS, **options):
    """Each delay's predictions, and what the run says of its search."""
    store = from_arrays(X[:length], Y[:length])
    done = replay(store, "knn:k=16", search="approx", cache=cache, audit=False, **options)
    return [result.online.tolist() for result in done.results], done.search


def cache_by_another_method(cache, recall, monkeypatch):
    """Five blocks under method 1's keys, at about this recall."""
    with monkeypatch.context() as patch:
        patch.setattr(join, "GraphKeys", partial(GraphKeys, version=1))
        steer_to(recall, patch)
        predictions = run(cache)[0]
    assert len(blocks(cache)) == 5
    assert predictions != run(False)[0]
    return predictions


@pytest.fixture
def earlier(short_epochs, tmp_path, monkeypatch):
    return cache_by_another_method(tmp_path, 0.993, monkeypatch)


@pytest.mark.usefixtures("short_epochs")
def test_a_graph_that_fails_its_audit_is_searched_again(tmp_path, monkeypatch):
    cache_by_another_method(tmp_path, 0.9, monkeypatch)
    predictions, facts = run(tmp_path)
    assert predictions == run(False)[0]
    assert facts["recall"] >= 0.98
    assert not facts["cached"]
    assert "earlier_graphs" not in facts


def blocks(cache: Path):
    return sorted(cache.glob(f"{NAME}.*.graph"))


def test_a_whole_graph_serves_its_stream_and_a_shorter_one(earlier, tmp_path):
    for rows in (ROWS, 2000):
        (predictions,), facts = run(tmp_path, rows=rows)
        assert predictions == earlier[0][:rows]
        assert (facts["cached"], facts["earlier_graphs"]) == (True, [NAME])


def test_a_further_delay_is_searched_by_the_new_method(earlier, tmp_path):
    assert run(tmp_path, delays=[0, 9])[0] == earlier + run(False, delays=[9])[0]


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(b"torn")])
def test_a_graph_that_lacks_a_block_is_passed_over(earlier, tmp_path, harm):
    harm(blocks(tmp_path)[2])
    predictions, facts = run(tmp_path)
    assert predictions == run(False)[0]
    assert "earlier_graphs" not in facts


def test_a_longer_stream_is_searched_anew_and_its_graph_then_comes_first(earlier, tmp_path):
    assert run(tmp_path, len(X))[0] == run(False, len(X))[0]
    assert "earlier_graphs" not in run(tmp_path, rows=2800)[1]


def test_a_block_that_is_lost_in_mid_run_stops_it(earlier, tmp_path, monkeypatch):
    real, lost = join.Join.reserve, blocks(tmp_path)[2]
    with monkeypatch.context() as patch:
        patch.setattr(join.Join, "reserve", lambda *a: (real(*a), lost.unlink()))
        with pytest.raises(InputError, match="Run the command again"):
            run(tmp_path)
    assert run(tmp_path)[0] == run(False)[0]
