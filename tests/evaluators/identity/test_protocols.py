"""Centres, pairs and distractors."""

from pathlib import Path

import numpy as np
import pytest

from tests.evaluators.identity import plain

METRICS = pytest.mark.parametrize("metric", ["euclidean", "cosine"])


@METRICS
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


@METRICS
def test_distractors(score, metric, monkeypatch):
    monkeypatch.setattr("evaluators.identity.matches.BLOCK_MATCHES", 100)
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


def faces(same, noise=0.9):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(2 * len(same), 16))
    features[1::2][same] = features[0::2][same] + noise * rng.normal(size=(same.sum(), 16))
    return features.astype(np.float32)


def write_pairs(same, header):
    names, lines = [], [header]
    for n, flag in enumerate(same):
        names += [f"lfw/A_{n}/A_{n}_0001.jpg", f"{'A' if flag else 'B.J.'}_{n}_0012.png"]
        lines.append(f"A_{n}\t1\t12" if flag else f"A_{n}\t1\tB.J._{n}\t12")
    Path("pairs.txt").write_text("\n".join(lines) + "\n")
    return np.array(names)


def test_pairs_by_name_in_turn_and_by_flags(score):
    same = np.tile(np.repeat([True, False], 30), 10)
    features, names = faces(same), write_pairs(same, "10\t30")
    order = np.random.default_rng(0).permutation(len(names))
    np.savez("named.npz", features=features[order], paths=names[order])
    np.savez("flagged.npz", features=features, issame=same)
    np.save("x.npy", features)
    Path("same.txt").write_text("".join(f"{flag}\n" for flag in same))
    scores = score.json("pairs", "named.npz", "--pairs=pairs.txt", "--out=out")
    assert (scores["accuracy"], scores["deviation"]) == pytest.approx(plain.lfw(features, same)[:2])
    assert 80 < scores["accuracy"] < 99
    assert Path("out/figures/roc.pdf").exists()
    for other in (["x.npy", "--pairs=pairs.txt"], ["flagged.npz"], ["x.npy", "--same=same.txt"]):
        assert score.json("pairs", *other) == scores
    Path("seen.txt").write_text("a 3\nc 4\n")
    assert "'A_3'" in score.error("pairs", "x.npy", "--pairs=pairs.txt", "--trained=seen.txt")
    assert "Which rows" in score.error("pairs", "x.npy")
    np.savez("named.npz", features=features[1:], paths=names[1:])
    assert "such as 'A_0_0001'" in score.error("pairs", "named.npz", "--pairs=pairs.txt")
    assert "1,199 rows for the 600" in score.error("pairs", "named.npz", "--same=same.txt")


@pytest.mark.parametrize("rounded", [False, True])
def test_the_far_is_never_exceeded_and_no_threshold_does_better(score, rounded):
    same = np.arange(200) % 2 == 0
    features = np.sign(faces(same)) if rounded else faces(same)
    np.savez("x.npz", features=features, same=same)
    fars, far = (0, 0.001, 0.015, 0.29, 0.5, 1), plain.lfw(features, same)[2]
    rates = score.json("pairs", "x.npz", *(f"--far={f}" for f in fars))["at_far"]
    for wanted, rate in zip(fars, rates.values(), strict=True):
        allowed = [t for t in (*far, 5) if (far[~same] < t).mean() <= wanted]
        assert rate["TAR"] == pytest.approx(100 * (far[same] < max(allowed)).mean())
        assert rate["FAR"] <= 100 * wanted + 1e-9


def test_separable_identical_and_one_sided_pairs(score):
    same = np.arange(40) < 20
    np.savez("x.npz", features=faces(same, noise=0), same=same)
    scores = score.json("pairs", "x.npz")
    assert (scores["accuracy"], scores["deviation"]) == (100, 0)
    assert scores["at_far"]["0.01"] == {"TAR": 100, "FAR": 0}
    assert "Only one class of pair" in scores["warnings"][0]
    assert "too few to measure" in scores["warnings"][1]
    np.savez("x.npz", features=np.ones((80, 4)), same=np.arange(40) % 2)
    scores = score.json("pairs", "x.npz", "--far=0.5", "--out=out")
    assert (scores["accuracy"], scores["at_far"]["0.5"]) == (50, {"TAR": 0, "FAR": 0})
    np.savez("x.npz", features=faces(same), same=np.ones(40))
    assert "needs both classes" in score.error("pairs", "x.npz")


def test_lists_of_pairs(score):
    same = np.arange(40) < 20
    np.save("x.npy", faces(same))
    write_pairs(same, "20")
    assert "one fold" in score("pairs", "x.npy", "--pairs=pairs.txt").stderr
    write_pairs(same, "10\t2")
    clean, text = score.json("pairs", "x.npy", "--pairs=pairs.txt"), Path("pairs.txt").read_text()
    for variant in (text.replace("\t", "  "), text.replace("\t", ";").replace("\n", ";\r\n\r\n")):
        Path("pairs.txt").write_text(variant, "utf-16")
        assert score.json("pairs", "x.npy", "--pairs=pairs.txt") == clean
    write_pairs(same, "10 300")
    assert "promises 10 folds of 2 x 300" in score.error("pairs", "x.npy", "--pairs=pairs.txt")
    write_pairs(same, "10 2\nA one 2")
    assert "line 2: 'A one 2'" in score.error("pairs", "x.npy", "--pairs=pairs.txt")
