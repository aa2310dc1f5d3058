import doctest
import json
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from evaluators.identity import api as public
from evaluators.identity import score_retrieval
from stream import InputError
from stream.kernels.cpu import KERNEL_VARIABLE
from stream.neighbours.exact.filters import available_kernels
from tests.evaluators.identity import plain


def assert_plain(arrays, threads=2, **options):
    scores, expected = (
        score_retrieval(**arrays, threads=threads, **options),
        plain.retrieval(arrays, **options),
    )
    assert {key: scores[key] for key in expected} == pytest.approx(expected, abs=1e-9)
    return scores


def changed(arrays, change):
    return {k: change(v).astype(np.float32) if k.endswith("_f") else v for k, v in arrays.items()}


def uneven(features):
    return features * 10.0 ** np.random.default_rng(0).integers(-25, 25, (len(features), 1))


SHAPES = {
    "usual": lambda f: f,
    "narrow cone": lambda f: 1000 + f,
    "huge": lambda f: f * 1e28,
    "tiny": lambda f: f * 1e-30,
    "one column leads": lambda f: f * np.where(np.arange(f.shape[1]), 1, 1e5),
    "zero rows": lambda f: f * (np.arange(len(f)) % 5 > 0)[:, None],
    "copies": lambda f: f[np.arange(len(f)) % 17],
}


@pytest.mark.parametrize("kernel", available_kernels())
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_equal_to_a_plain_loop(kernel, metric, monkeypatch):
    monkeypatch.setenv(KERNEL_VARIABLE, kernel)
    monkeypatch.setattr("evaluators.identity.ranks.TILE_BYTES", 1)
    monkeypatch.setattr("evaluators.identity.ranks.BLOCK_MATCHES", 250)
    for seed, (name, change) in enumerate(SHAPES.items()):
        arrays = changed(plain.people(seed, 37, 301, dim=(3, 12, 33, 130)[seed % 4]), change)
        if name == "zero rows" and metric == "euclidean":
            arrays = {key: value for key, value in arrays.items() if "cam" not in key}
        assert_plain(arrays, 1 + seed % 3, metric=metric, ap=("plain", "trapezoid")[seed % 2])


def test_rows_within_the_bound_of_a_match_are_measured_exactly():
    """All rows are one of two points, but for far less than int16 resolves."""
    arrays, rng = plain.people(0, dim=64), np.random.default_rng(1)
    points = rng.normal(size=(2, 64))
    assert_plain(changed(arrays, lambda f: points[rng.integers(2, size=len(f))] + 1e-5 * f))
    assert_plain(changed(arrays, uneven), metric="cosine")
    assert_plain(plain.people(2, 12, 3000, dim=2048, identities=3, noise=30))


def test_ties_go_to_the_earlier_row_and_their_range_is_given():
    arrays = changed(plain.people(3, dim=4), np.round)
    ties = assert_plain(arrays)["ties"]
    worst, best = (plain.retrieval(arrays, tie=lambda m, s=s: s * int(m)) for s in (1, -1))
    assert {"top1", "mAP", "mINP"} <= ties.keys()
    for key, bounds in ties.items():
        assert bounds == pytest.approx([worst[key], best[key]])
    assert assert_plain(plain.people(3))["warnings"] == []


@pytest.mark.parametrize(
    ("people", "metric", "expected"),
    [
        ((0, 60, 400, 8, 15, 2, 1), "euclidean", [40.0, 81.6667, 100.0, 27.4169]),
        ((1, 60, 400, 32, 90, 3, 2), "euclidean", [6.8966, 15.5172, 72.4138, 9.5163]),
        ((2, 60, 400, 128, 15, 4, 3), "cosine", [45.0, 86.6667, 100.0, 24.7415]),
        ((3, 60, 400, 515, 90, 5, 4), "cosine", [10.0, 40.0, 88.3333, 14.3929]),
    ],
)
def test_equal_to_torchreid(people, metric, expected):
    """Ranks 1, 5 and 50 and mAP from torchreid 0.2.5's eval_market1501, with the junk removed."""
    scores = score_retrieval(**plain.people(*people), metric=metric)
    found = [*(scores["cmc"][rank - 1] for rank in (1, 5, 50)), scores["mAP"]]
    assert found == pytest.approx(expected, abs=1e-4)


def test_known_answers():
    assert doctest.testmod(public) == (0, 3)
    one = {"query_f": [[0]], "query_label": [0], "gallery_f": [[1], [2], [3]]}
    assert score_retrieval(**one, gallery_label=[1, 0, 1], ap="trapezoid")["mAP"] == 25
    assert score_retrieval(**one, gallery_label=[-1, 0, 1])["mAP"] == 100
    assert score_retrieval(**one, gallery_label=[0, 1, 0])["mINP"] == pytest.approx(200 / 3)


def test_a_gallery_of_five_where_the_camera_rule_drops_a_different_number_for_each_query():
    scores = score_retrieval(
        *([[0]] * 4, [1, 1, 2, 2], [[1], [2], [3], [4], [5]], [1, 1, 2, 1, 2]),
        query_cam=[0, 1, 0, 1],
        gallery_cam=[0, 0, 0, 1, 0],
    )
    assert (scores["queries"], scores["skipped"]) == (3, 1)
    assert scores["cmc"] == pytest.approx([100 / 3, 200 / 3, 100, 100, 100])
    assert scores["mAP"] == pytest.approx(100 * (1 / 2 + 1 + (1 / 3 + 2 / 5) / 2) / 3)


def test_identical_embeddings(score):
    np.savez("x.npz", **(arrays := changed(plain.people(0), np.ones_like)))
    result = score("retrieval", "x.npz", "--json")
    assert json.loads(result.stdout)["mAP"] == pytest.approx(plain.retrieval(arrays)["mAP"])
    assert "top1 from 0.0000 to 100.0000" in result.stderr


def test_text_ids_and_cameras():
    arrays = plain.people(1)
    texts = {
        k: v if k.endswith("_f") else [f"é {n}" if n >= 0 else "-1" for n in v]
        for k, v in arrays.items()
    }
    assert score_retrieval(**texts) == score_retrieval(**arrays)


def test_every_row_on_one_camera(score):
    np.savez("x.npz", **(arrays := plain.people(0, cameras=1)))
    assert "Every row is on the same camera" in score.error("retrieval", "x.npz")
    expected = plain.retrieval({key: value for key, value in arrays.items() if "cam" not in key})
    assert score.json("retrieval", "x.npz", "--no-cameras")["mAP"] == pytest.approx(expected["mAP"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query_f": np.empty((0, 12)), "query_label": [], "query_cam": []}, "no queries"),
        ({"query_f": None}, "no queries"),
        ({"gallery_f": None}, "no gallery"),
        ({"gallery_cam": None}, "has cameras"),
        ({"query_label": None}, "has no labels"),
        ({"query_label": np.arange(100, 140)}, "No query's identity is in the gallery"),
        ({"query_label": np.arange(39)}, "40 rows, but its list of labels has 39"),
        ({"query_f": np.ones((40, 5))}, "Different widths"),
        ({"query_f": np.ones(40)}, "must be 2-D"),
        ({"query_f": np.full((40, 12), np.nan)}, "query_f, row 0: column 0 is NaN"),
        ({"query_label": np.array([{}] * 40)}, "pickled"),
        ({"train_label": [3, 77]}, "1 identities of x.npz:gallery_f were trained on, such as '3'"),
    ],
)
def test_refusals(score, change, message):
    np.savez("x.npz", **{k: v for k, v in (plain.people(0) | change).items() if v is not None})
    assert message in score.error("retrieval", "x.npz")


def test_refusals_from_python():
    with pytest.raises(InputError, match="no query rows"):
        score_retrieval([], [], [[1]], [1])
    with pytest.raises(InputError, match="the gallery features array, row 0"):
        score_retrieval([[1]], [1], [[np.inf]], [1])


def test_trained_identities_may_be_numbered_separately(score, tmp_path):
    np.savez("x.npz", **plain.people(0))
    (tmp_path / "seen.txt").write_text("0003\n0099\n")
    assert "--separate-ids" in score.error("retrieval", "x.npz", "--trained=seen.txt")
    assert score.json("retrieval", "x.npz", "--trained=seen.txt", "--separate-ids")["queries"]


def test_unmatched_queries_can_score_zero(score):
    arrays = plain.people(0)
    arrays["query_label"][:10] = 99
    np.savez("x.npz", **arrays)
    skipping, zero = (
        score.json("retrieval", "x.npz", f"--unmatched={u}") for u in ("skip", "zero")
    )
    assert (skipping["skipped"], zero["skipped"]) == (10, 0)
    assert zero["mAP"] == pytest.approx(0.75 * skipping["mAP"])


def test_one_set_against_itself(score):
    arrays = plain.people(0, gallery=120)
    features, labels, rows = arrays["gallery_f"], arrays["gallery_label"], np.arange(120)
    np.savez("x.npz", features=features, labels=labels)
    own = {"f": features, "label": labels, "cam": rows}
    expected = plain.retrieval(
        {f"{s}_{k}": v for s in ("query", "gallery") for k, v in own.items()}
    )
    scores = score.json("retrieval", "x.npz")
    assert {key: scores[key] for key in expected} == pytest.approx(expected)
    assert "at distance 0" in score("retrieval", "x.npz", "x.npz").stderr


def test_table_and_files(score, tmp_path):
    np.savez("x.npz", **(arrays := plain.people(0)))
    shown = score("retrieval", "x.npz", "--out=out").stdout
    assert f"{plain.retrieval(arrays)['mAP']:.2f}" in shown
    assert json.loads((tmp_path / "out/scores.json").read_text()) == score.json(
        "retrieval", "x.npz"
    )
    assert (tmp_path / "out/figures/cmc.pdf").read_bytes().startswith(b"%PDF")
    (tmp_path / "out/figures/roc.pdf").write_text("mine")
    score("centres", "x.npz", "--out=out")
    assert (tmp_path / "out/figures/roc.pdf").read_text() == "mine"


@pytest.mark.parametrize(
    ("protocol", "name"),
    [
        ("retrieval", "figures/cmc.pdf"),
        ("retrieval", "report.html"),
        ("centres", "tables/scores.tex"),
        ("centres", "scores.json"),
        ("pairs", "figures/roc.png"),
        ("distractors", "figures/distractors.png"),
    ],
)
def test_a_users_file_in_the_way_is_named_before_any_input_is_read(score, tmp_path, protocol, name):
    (mine := tmp_path / "out" / name).parent.mkdir(parents=True)
    mine.write_text("mine")
    assert f"out/{name} is not from" in score.error(protocol, "absent.npz", "--out=out")
    assert mine.read_text() == "mine"
    assert "is a file" in score.error(protocol, "absent.npz", f"--out={mine}")


def test_no_matrix_of_queries_by_gallery_is_made():
    arrays = plain.people(0, 3000, 12000, dim=8, identities=3000, noise=0.1)
    score_retrieval(**plain.people(0))
    tracemalloc.start()
    score_retrieval(**arrays, threads=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3000 * 12000 / 4


@pytest.mark.slow
@pytest.mark.parametrize("module", ["evaluators.identity.cli", "extract.continual.cli"])
def test_the_commands_start_without_heavy_imports(module):
    heavy = {"numba", "torch", "scipy", "matplotlib"}
    code = f"import sys, {module}; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
