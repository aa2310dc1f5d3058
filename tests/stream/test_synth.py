import json

import numpy as np
import pytest

from evaluators import replay
from stream import open_store, synthesise


def test_the_stream_is_seeded(tmp_path):
    manifests = []
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        synthesise(tmp_path / name, 300, seed=seed)
        manifests.append(json.loads((tmp_path / name / "manifest.json").read_text()))
    a, b, c = (manifest["splits"]["train"]["shards"] for manifest in manifests)
    assert a == b != c


@pytest.mark.slow
def test_it_is_skewed_bursty_drifting_and_tells_heads_apart(tmp_path):
    synthesise(tmp_path, 20_000)
    store = open_store(tmp_path)
    assert {name: split.features.shape for name, split in store.splits.items()} == {
        "pretrain": (1000, 256),
        "train": (20_000, 256),
        "test": (200, 256),
    }
    labels = store["train"].column("labels")
    counts = np.bincount(labels, minlength=712)
    assert len(counts) == 712
    assert counts.max() > 20 * np.median(counts)
    assert (np.diff(store["train"].column("times")) > 0).all()
    early, late = (np.bincount(half, minlength=712) for half in np.split(labels, 2))
    common = counts > 300
    assert np.abs(np.log(early[common] / late[common])).max() > 0.7
    run = replay(store, ["knn:k=1", "knn:k=16", "blind"], delays=[0, 100])
    one, one_later, sixteen, _, blind, blind_later = (result.a_T for result in run.results)
    assert blind > 0.5 > 0.1 > blind_later
    assert 0.9 > one > sixteen + 0.03
    assert one > one_later > blind_later + 0.1


def test_one_row_and_replacing(feature_store):
    assert "synthetic" in feature_store("synth", "s", "--rows", 1).stdout
    assert "--replace" in feature_store.error("synth", "s", "--rows", 5)
    feature_store("synth", "s", "--rows", 5, "--dim", 8, "--replace")
    assert open_store("s")["train"].features.shape == (5, 8)
