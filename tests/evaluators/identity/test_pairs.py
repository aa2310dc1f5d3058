from pathlib import Path

import numpy as np
import pytest

from tests.evaluators.identity import plain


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
