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
    assert (named.head, named.IR) == ("k=1", knn.IR)
    assert named.intervals == {"a_T": knn.intervals["a_T"], "IR": {"all": None}}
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
    shuffled = replay("named", [], predictions="p.csv", order="shuffle")
    assert shuffled.results[0].a_T == (guesses == Y).mean()
    Path("p.csv").write_text("id;label;mine\n" + rows)
    assert "Name it 'prediction'" in replay_stream.error("named", "--predictions=p.csv")


@pytest.mark.parametrize("rows", [None, 100])
def test_under_an_order_a_file_without_ids_must_say_which_it_is_in(replay_stream, rows):
    options = {"order": "shuffle", "rows": rows}
    np.save("stored.npy", Y[:400])
    np.save("replayed.npy", Y[replay("s", "blind", **options).results[0].order])
    refusal = replay_stream.error("s", "--order=shuffle", "--predictions=stored.npy")
    assert "--predictions-order stored, or --predictions-order replayed" in refusal
    for order in "stored", "replayed":
        run = replay("s", [], predictions=f"{order}.npy", predictions_order=order, **options)
        assert run.results[0].a_T == 1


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


def as_acm_saves(delay, first_class=0):
    """Its online files at that delay. `first_class` is the one that it numbers 0."""
    for kind, values in ("preds", GUESSES), ("labels", CODES):
        values = (values - first_class) % 5
        np.save(ACM.format("test", kind), values[400:].astype("u2"))
        values[256 : 256 + 2 * delay] = 0
        np.save(ACM.format("online", kind), values[256:400].astype("u2"))


@pytest.mark.parametrize("first_class", range(5))
@pytest.mark.parametrize("delay", [0, 1, 6])
def test_acms_filler_is_not_scored(delay, first_class, caplog):
    as_acm_saves(delay, first_class)
    given = {"predictions": ACM.format("online", "preds"), "protocol": "cglm"}
    (result,) = replay("s", [], delays=delay, **given).results
    hits = (GUESSES == CODES)[256 + 2 * delay : 400]
    assert (result.correct, result.scored, result.delay) == (hits.sum(), len(hits), delay)
    assert "made at delay" not in caplog.text


def test_acms_files_at_another_delay_say_so(caplog):
    as_acm_saves(1, first_class=CODES[257] + 1)
    ours, theirs = replay(
        "s", "knn", predictions=ACM.format("online", "preds"), unscored=256
    ).results
    assert (ours.delay, ours.scored, theirs.delay, theirs.scored) == (0, 144, 1, 142)
    assert "was made at delay 1, and this run's is 0" in caplog.text


@pytest.mark.parametrize(("name", "delay", "right"), [("default", 1, 1219), ("d0", 0, 1677)])
def test_what_acms_own_code_wrote(name, delay, right, shared_cases):
    (file,) = (shared_cases / "acm/logs").glob(f"*online_preds_{name}.npy")
    options = {"delays": delay, "unscored": 256 + 2 * delay, "cache": False}
    run = replay(
        shared_cases / "acm/features", "knn:k=2,ties=smallest", predictions=file, **options
    )
    ours, theirs = run.results
    assert (
        (theirs.correct, theirs.scored) == (ours.correct, ours.scored) == (right, 2744 - 2 * delay)
    )
    np.testing.assert_array_equal(ours.online[256 + 2 * delay :], theirs.online[256 + 2 * delay :])
    (usual,) = replay(
        shared_cases / "acm/features", [], predictions=file, protocol="cglm", cache=False
    ).results
    assert (usual.correct, usual.scored, usual.delay) == (right, theirs.scored, delay)
