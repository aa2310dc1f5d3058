"""Retrieval from a matrix of distances."""

from pathlib import Path

import numpy as np
import pytest
import scipy.io

from evaluators.identity import score_retrieval
from stream import InputError
from tests.evaluators.identity import plain
from tests.evaluators.identity.test_formats import save_v73

PEOPLE = plain.people(0, 12, 60, identities=6)
COLUMNS = {key: value for key, value in PEOPLE.items() if not key.endswith("_f")}
MATRIX = np.array([plain.distances(q, PEOPLE["gallery_f"], "euclidean") for q in PEOPLE["query_f"]])
CASE = Path(__file__).parents[3].with_name("shared") / "cases/distances.mat"
NAMED = "--labels=query_label.txt", "--gallery-labels=gallery_label.txt"
NAMED += "--cameras=query_cam.txt", "--gallery-cameras=gallery_cam.txt"


def from_python(matrix, columns=COLUMNS, **options):
    return score_retrieval(query_f=None, gallery_f=None, **columns, distances=matrix, **options)


@pytest.fixture
def column_files(score):
    for name, values in COLUMNS.items():
        np.savetxt(f"{name}.txt", values, "%d")


@pytest.mark.parametrize("seed", range(12))
def test_equal_to_a_plain_loop_with_ties_junk_and_infinity(seed, monkeypatch):
    monkeypatch.setattr("stream.importers.arrays.CHUNK_VALUES", 500)
    rng, ap = np.random.default_rng(seed), ("plain", "trapezoid")[seed % 2]
    columns = {k: v for k, v in plain.people(seed, 20, 70).items() if not k.endswith("_f")}
    columns["query_label"][:2] = -1, 99
    if seed % 3 == 0:
        del columns["query_cam"], columns["gallery_cam"]
    levels = rng.integers(-4, 5, (20, 70))
    matrix = [
        levels,
        np.where(levels > 2, np.inf, levels).astype(np.float16),
        1 + 1e-12 * rng.random(levels.shape),  # In float32 these would all tie.
        rng.random(levels.shape, np.float32),
    ][seed // 3]
    scores, arrays = from_python(matrix, columns, ap=ap), columns | {"distmat": matrix}
    expected = plain.retrieval(arrays, ap=ap)
    assert {key: scores[key] for key in expected} == pytest.approx(expected, abs=1e-9)
    worst, best = (plain.retrieval(arrays, ap=ap, tie=lambda m, s=s: s * int(m)) for s in (1, -1))
    moved = {key: pytest.approx([worst[key], best[key]]) for key in best if best[key] != worst[key]}
    assert scores["ties"] == moved
    assert bool(moved) == (seed < 6)


@pytest.mark.usefixtures("column_files")
def test_every_way_of_saving_the_matrix_gives_the_embeddings_scores(score):
    scipy.io.savemat("old.mat", COLUMNS | {"distmat": MATRIX})
    save_v73("new.mat", COLUMNS | {"distmat": MATRIX})
    np.savez("x.npz", **COLUMNS, distmat=np.asfortranarray(MATRIX))
    np.savez("named.npz", **COLUMNS, before=-MATRIX, after=MATRIX)
    np.savez("embedded.npz", **PEOPLE)
    np.savez("queries.npz", features=np.ones((12, 2)), labels=COLUMNS["query_label"])
    np.savez("gallery.npz", features=np.ones((60, 3)), labels=COLUMNS["gallery_label"])
    np.save("x.npy", MATRIX)
    np.savetxt("x.txt", MATRIX)
    rows = [["", *range(60)], *([n, *row] for n, row in enumerate(MATRIX))]
    Path("pandas.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    expected = score.json("retrieval", "embedded.npz") | {"metric": "given"}
    for arguments in (
        ["old.mat"],
        ["new.mat"],
        ["x.npz"],
        ["--distances=x.npz"],
        ["--distances=named.npz:after"],
        ["named.npz", "--distances=named.npz:after"],
        ["embedded.npz", "--distances", "x.npy"],
        ["queries.npz", "gallery.npz", "--distances=x.npy", *NAMED[2:]],
        ["--distances", "x.npy", *NAMED],
        ["--distances=x.txt", *NAMED],
        ["--distances=pandas.csv", *NAMED],
    ):
        assert score.json("retrieval", *arguments) == expected, arguments
    assert "named.npz:NAME" in score.error("retrieval", "--distances=named.npz")
    assert "similarities" in score("retrieval", "--distances=named.npz:before").stderr


def test_a_file_with_embeddings_too_is_scored_by_them_and_says_so(score):
    np.savez("x.npz", **PEOPLE, distmat=-MATRIX)
    assert "--distances x.npz:distmat" in score("retrieval", "x.npz").stderr
    assert score.json("retrieval", "x.npz")["mAP"] == from_python(MATRIX)["mAP"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"distmat": MATRIX.T}, "is 60 x 12, but the labels are of 12 queries and 60 gallery"),
        ({"distmat": MATRIX.T}, "It is transposed"),
        ({"distmat": MATRIX[:, 1:]}, "junk included"),
        ({"distmat": np.where(MATRIX[3, 7] == MATRIX, np.nan, MATRIX)}, "row 3: column 7 is NaN"),
        ({"distmat": MATRIX[0]}, "Save distances as a matrix"),
        ({"distmat": MATRIX + 0j}, "complex128"),
        ({"gallery_label": None}, "--gallery-labels"),
        ({"query_cam": [1, 2]}, "12 rows, but its list of cameras has 2"),
        ({"train_label": [3]}, "were trained on"),
    ],
)
def test_refusals(score, change, message):
    arrays = COLUMNS | {"distmat": MATRIX} | change
    np.savez("x.npz", **{key: value for key, value in arrays.items() if value is not None})
    assert message in score.error("retrieval", "x.npz")


@pytest.mark.usefixtures("column_files")
def test_options_that_do_not_fit_a_matrix(score):
    np.save("x.npy", MATRIX)
    assert "--distances FILE" in score.error("retrieval", "x.npy", *NAMED)
    assert "cannot be cosine" in score.error("retrieval", "--distances=x.npy", "--metric=cosine")
    assert "Missing argument 'FILE'" in score.error("retrieval", *NAMED)
    with pytest.raises(InputError, match="rows of different lengths"):
        from_python([[1, 2], [3]])
    with pytest.raises(InputError, match="features of both sides"):
        from_python(None)


@pytest.mark.skipif(not CASE.exists(), reason="needs ../shared/cases")
def test_a_file_with_stated_scores(score):
    usual, trapezoid = (
        score.json("retrieval", CASE, f"--ap={ap}") for ap in ("plain", "trapezoid")
    )
    found = usual["top1"], usual["mAP"], trapezoid["mAP"], usual["mINP"]
    assert found == pytest.approx((50, 57.682, 52.144, 44.834), abs=5e-4)
