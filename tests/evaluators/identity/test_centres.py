import numpy as np
import pytest

from tests.evaluators.identity import plain


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_centres(score, metric, monkeypatch):
    monkeypatch.setattr("evaluators.identity.centres.BLOCK_VALUES", 200)
    arrays = plain.people(0, 60, 90, identities=30, noise=1.3)
    gallery = arrays["gallery_f"], arrays["gallery_label"]
    arrays["query_f"][:20], arrays["query_label"][:20] = (part[5:25] for part in gallery)
    np.savez("two.npz", **arrays)
    np.savez("one.npz", features=gallery[0], labels=gallery[1])
    probes = arrays["query_f"], arrays["query_label"]
    for file, ours, rows in (
        ("two.npz", probes, [*range(5, 25), *[-1] * 40]),
        ("one.npz", gallery, range(90)),
    ):
        scores = score.json("centres", file, "--metric", metric)
        expected = plain.centre_top1(*ours, *gallery, rows, metric)
        assert (scores["top1"], scores["queries"]) == pytest.approx(expected)
        assert scores["top1"] < plain.centre_top1(*ours, *gallery, [-1] * len(rows), metric)[0]


def test_centres_of_identical_rows_and_of_single_rows(score):
    np.savez("x.npz", features=np.ones((8, 3)), labels=list("bbaaaacc"))
    scores = score.json("centres", "x.npz")
    assert (scores["top1"], scores["ties"]) == (25, {"top1": [0, 100]})
    np.savez("x.npz", features=np.eye(3), labels=list("abc"))
    assert "another row of its identity" in score.error("centres", "x.npz")
    assert "has two rows" in score.error("retrieval", "x.npz")
