from pathlib import Path

import numpy as np
import pytest

from tests.evaluators.identity import plain


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_distractors(score, metric, monkeypatch):
    monkeypatch.setattr("evaluators.identity.ranks.BLOCK_MATCHES", 100)
    arrays = plain.people(0, 50, identities=7, noise=0.7)
    probes, labels = arrays["query_f"], arrays["query_label"]
    others = np.random.default_rng(0).normal(0, 1.2, (1234, 12)).astype(np.float32)
    others[3:40:4] = probes[:10]  # As near as the mate.
    np.savez("probes.npz", features=probes, labels=labels)
    np.save("others.npy", others)
    options = "--metric", metric, "--rank=1", "--rank=13", "--out=out"
    scores = score.json("distractors", "probes.npz", "others.npy", *options)
    assert list(scores["by_distractors"]) == ["10", "100", "1000", "1234"]
    for size, found in scores["by_distractors"].items():
        own = others[: int(size)]
        expected = {f"rank{k}": plain.megaface(probes, labels, own, k, metric) for k in (1, 13)}
        assert found == pytest.approx(expected)
    assert "The mate goes first" in scores["warnings"][0]
    assert Path("out/figures/cmc.png").exists()


def test_distractors_refusals(score):
    np.savez("x.npz", **plain.people(0))
    assert "no distractors" in score.error("distractors", "x.npz")
    np.savez("one.npz", features=np.eye(3), labels=[1, 2, 3])
    assert "holds no distractors" in score.error("distractors", "one.npz")
    assert "no mate" in score.error("distractors", "one.npz", "one.npz")
    assert "at least 1" in score.error("distractors", "one.npz", "one.npz", "--rank=0")
