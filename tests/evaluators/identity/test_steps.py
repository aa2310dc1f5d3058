"""Experiments laid out by hand, as a user's own model would write them."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.evaluators.identity import plain

ODD = "=<script>$_%"


def embedded(seed, step):
    arrays, rng = plain.people(0, 20, 80), np.random.default_rng([seed, step])
    noisy = {k: v + rng.normal(0, 1 / step, v.shape) for k, v in arrays.items() if "_f" in k}
    return arrays | {key: value.astype(np.float32) for key, value in noisy.items()}


def write(method, seeds, steps, /, **record):
    for seed in range(seeds):
        for step in range(1, steps + 1):
            (folder := Path(f"x/{method}/seed-{seed}/step-{step}")).mkdir(parents=True)
            np.savez(folder / "people.npz", **embedded(seed, step))
    if record:
        Path("x/experiment.json").write_text(json.dumps({"format": 1} | record))


def write_untrained(seeds, step):
    """Embeddings as good as those of `step`."""
    for seed in range(seeds):
        (folder := Path(f"x/untrained/seed-{seed}")).mkdir(parents=True, exist_ok=True)
        np.savez(folder / "people.npz", **embedded(seed, step))


@pytest.fixture
def no_page(monkeypatch):
    """Plots take most of the time."""
    monkeypatch.setattr(
        "evaluators.identity.report.write_report", lambda out, *_: out.mkdir(exist_ok=True)
    )


def test_means_curves_marks_and_files(score):
    write("mine", 5, 3)
    write(ODD, 2, 1)
    write_untrained(2, 1)
    result = score("steps", "x")
    assert "not checked" in result.stderr
    odd, mine = json.loads(Path("x/report/scores.json").read_text())["results"]
    for step, point in enumerate(mine["curves"]["people"]["mAP"], 1):
        values = [plain.retrieval(embedded(seed, step))["mAP"] for seed in range(5)]
        expected = np.mean(values), np.std(values, ddof=1)
        assert (point["mean"], point["deviation"]) == pytest.approx(expected)
    assert mine["final"]["people"]["mAP"] == point
    assert (mine["marks"], odd["marks"]) == ([], ["fewer than 5 seeds", "single step"])
    assert "{:.2f} ± {:.2f}".format(*expected) in result.stdout
    assert "fewer than 5 seeds; single step" in result.stdout
    rows = list(csv.DictReader(Path("x/report/tables/final.csv").read_text().splitlines()))
    assert (rows[0]["Method"], float(rows[1]["people mAP"])) == (f"'{ODD}", point["mean"])
    assert "single step" in Path("x/report/tables/final.tex").read_text()
    page = Path("x/report/report.html").read_text()
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    assert Path("x/report/figures/people-top1.pdf").exists()
    level = np.mean([plain.retrieval(embedded(seed, 1))["mAP"] for seed in range(2)])
    assert (rows[2]["Method"], rows[2]["Steps"]) == ("untrained", "0")
    assert float(rows[2]["people mAP"]) == pytest.approx(level)
    assert page.count("</svg>untrained</li>") == 3
    assert "No method beats" not in result.stderr


def test_it_is_said_when_no_method_beats_the_untrained_backbone(score, no_page):
    write("mine", 2, 2, trained=["other"])
    assert "untrained" not in score.json("steps", "x")
    write_untrained(1, 50)
    scores = score.json("steps", "x")
    level = plain.retrieval(embedded(0, 50))["mAP"]
    assert [result["method"] for result in scores["results"]] == ["mine"]
    assert scores["untrained"]["scores"]["people"]["mAP"]["mean"] == pytest.approx(level)
    (warning,) = scores["warnings"]
    assert warning.startswith("No method beats the untrained backbone on 'people'")
    assert f"mAP {level:.2f} against" in warning
    np.savez("x/untrained/seed-0/people.npz", **plain.people(1))
    assert "different rows" in score.error("steps", "x")


def test_a_method_may_be_called_untrained(score, no_page):
    write("untrained", 1, 2)
    scores = score.json("steps", "x")
    assert (scores["results"][0]["steps"], "untrained" in scores) == (2, False)


@pytest.mark.parametrize("name", ["figures/people-mAP.pdf", "tables/final.tex"])
def test_a_users_file_in_the_report_is_named_before_any_scoring(score, no_page, name):
    write("mine", 1, 1)
    (mine := Path("x/report", name)).parent.mkdir(parents=True)
    mine.write_text("mine")
    message = score.error("steps", "x")
    assert f"{mine} is not from" in message
    assert "Scoring" not in message
    mine.rename(mine.with_stem("other-mAP"))
    score("steps", "x")


def test_unfinished_runs_are_left_out_and_named(score, no_page):
    write("mine", 3, 2, steps=2, runs={"mine": 4, "later": 1}, trained=["other"])
    shutil.rmtree("x/mine/seed-1/step-2")
    scores = score.json("steps", "x")
    assert [result["seeds"] for result in scores["results"]] == [[0, 2]]
    assert [w.split(":")[0] for w in scores["warnings"]] == [
        "mine has not finished step 2 for seed 1, 3",
        "later has not finished step 2 for seed 0",
    ]
    Path("x/experiment.json").write_text('{"format": 1, "steps": 3}')
    assert "let the training finish" in score.error("steps", "x")


def test_guards(score, no_page):
    write("mine", 1, 2, trained=[3, 500])
    assert "--separate-ids people" in score.error("steps", "x")
    assert score.json("steps", "x", "--separate-ids=people")["results"][0]["steps"] == 2
    np.savez("x/mine/seed-0/step-2/people.npz", **plain.people(1))
    assert "different rows" in score.error("steps", "x", "--separate-ids=people")
    Path("x/mine/seed-0/step-2").rename("x/mine/seed-0/step-0")
    assert "count from 1" in score.error("steps", "x")
    for text, message in (('{"format": 2}', "newer"), ("[]", "JSON object"), ("{", "is damaged")):
        Path("x/experiment.json").write_text(text)
        assert message in score.error("steps", "x")
    assert "holds no embeddings" in score.error("steps", "x/mine")
