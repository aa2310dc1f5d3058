"""Predictions that other code made."""

from pathlib import Path

import numpy as np
import pytest

from evaluators import replay
from stream import import_split
from tests.streams import labelled, stored

X, CODES = labelled(0, 450)
Y = np.array([3, 10, 11, 40, 700])[CODES]
GUESSES = np.where(np.random.default_rng(0).random(450) < 0.3, 2, CODES)
ACM = "resnet50_cglm_HNSW_KNN_0.1_0.0_{}_{}_run.npy"


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stored(tmp_path / "s", train=(X[:400], Y[:400]), test=(X[400:], Y[400:]))
    for split, rows in ("online", slice(256, 400)), ("test", slice(400, None)):
        np.save(ACM.format(split, "preds"), GUESSES[rows].astype("u2"))
        np.save(ACM.format(split, "labels"), CODES[rows].astype("u2"))


def test_acms_files_are_renumbered_and_find_their_test_split():
    run = replay("s", "acm", predictions=ACM.format("online", "preds"), protocol="cglm", ir=10)
    ours, theirs = run.results
    hits = GUESSES == CODES
    assert (theirs.head, theirs.kind) == ("resnet50_cglm_HNSW_KNN_0.1_0.0_run", "imported")
    assert (theirs.a_T, theirs.scored) == (hits[256:400].mean(), ours.scored)
    assert {"10": hits[-10:].mean(), "all": hits[400:].mean()} == theirs.IR
    assert abs(run.differences[0]["a_T"]["change"]) == pytest.approx(abs(theirs.a_T - ours.a_T))
    cut = replay("s", [], predictions=ACM.format("online", "preds"), unscored=300, rows=350)
    assert cut.results[0].a_T == hits[300:350].mean()


@pytest.mark.parametrize("kind", [int, float, str])
def test_a_heads_own_predictions_score_as_it_did(kind, replay_stream):
    run = replay("s", "knn")
    labels, (knn,) = np.array([*run.classes, -1]).astype(kind), run.results
    np.save("a=b,c.npy", labels[knn.online])
    np.save("t.npy", labels[knn.test][:, None])
    alone, named = replay("s", [], predictions=["a=b,c.npy", "k=1=a=b,c.npy,t.npy"]).results
    assert (alone.head, alone.a_T, alone.IR) == ("a=b,c", knn.a_T, {})
    assert (named.head, named.intervals) == ("k=1", knn.intervals)
    output = replay_stream("s", "--predictions=a=b,c.npy")
    assert "imported" in output.stdout
    assert "1 of 400 values are no label" in output.stderr


def test_a_table_of_predictions_is_matched_by_id(replay_stream):
    np.savez("d.npz", features=X, labels=Y, ids=[f"i{n}" for n in range(450)])
    import_split("named", "d.npz")
    guesses = np.array([3, 10, 11, 40, 700])[GUESSES]
    rows = "".join(f"i{n};{Y[n]};{guesses[n]}\n" for n in reversed(range(450)))
    Path("p.csv").write_text("ID;label;Prediction\n" + rows, "utf-16")
    np.savetxt("p.txt", guesses)
    for result in replay("named", [], predictions=["p.csv", "a=p.txt"]).results:
        assert result.a_T == (guesses == Y).mean()
    Path("p.csv").write_text("id;label;mine\n" + rows)
    assert "Name it 'prediction'" in replay_stream.error("named", "--predictions=p.csv")


def test_files_that_do_not_fit_are_refused(replay_stream, tmp_path):
    def refusal(given, *options, store="s"):
        return replay_stream.error(store, "--predictions", given, "--out=run", *options)

    acm = ACM.format("online", "preds")
    arrays = {"short": Y[:399], "other": -Y[:400], "scores": X[:400], "good": Y[:400]}
    for name, array in (arrays | {"objects": Y[:400].astype(object)}).items():
        np.save(name, array)
    Path("text.npy").write_text("1\n2\n")
    stored(tmp_path / "plain", train=(X[:400], Y[:400]))
    assert "ACM leaves out the first 256" in refusal(acm)
    assert "399 predictions, and the stream 400 rows" in refusal("short.npy")
    assert "the test split 50 rows" in refusal("good.npy,short.npy")
    assert "no 'test' split" in refusal("good.npy,short.npy", store="plain")
    assert "No value in other.npy is a label" in refusal("other.npy")
    assert "does not exist" in refusal("good.npy,nothing.npy")
    assert "one delay" in refusal("good.npy", "--delay=0", "--delay=5")
    for name in "scores.npy", "objects.npy", "text.npy":
        assert name in refusal(name)
    replay_stream("plain", "--predictions", acm, "--unscored=256", "--no-audit")
    for wrong in CODES[255:399], np.arange(144):
        np.save(ACM.format("online", "labels"), wrong)
        assert "does not hold the labels of this store" in refusal(acm, "--unscored=256")
    np.save(ACM.format("online", "labels"), CODES)
    assert "differ in length" in refusal(acm, "--unscored=256")
    assert not Path("run").exists()
