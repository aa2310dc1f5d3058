"""What each release stored opens whole, and gives the numbers that it gave then."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from evaluators import load_run, replay
from evaluators.identity.cli import main as score_main
from evaluators.report.cli import main as report_main
from extract.cli import main as extract_main
from extract.continual.cli import main as train_main
from stream import from_arrays, import_split, open_store
from stream.neighbours.cache import BLOCK_NAME, GraphCache
from tests.compatibility.making import RELEASES, REPLAY, ROWS, TRAINING
from tests.conftest import Command
from tests.extract.pictures import assert_same, contents

NOT_KEPT = {"intervals", "differences"}  # Some of the released intervals were wrong.
NOT_KEPT |= {"seconds", "version", "versions", "cached", "kernel", "engine", "threads"}


@pytest.fixture(autouse=True, params=["0.1.0", "6ece7f3"])
def release(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASES / request.param, tmp_path, dirs_exist_ok=True))
    return request.param


def read(path):
    return json.loads(Path(path).read_text())


def assert_holds(now, then, where="JSON"):
    """Fields may have been added since."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert key in now, f"{where}.{key}"
            if key not in NOT_KEPT:
                assert_holds(now[key], value, f"{where}.{key}")
    elif isinstance(then, list):
        for at, pair in enumerate(zip(now, then, strict=True)):
            assert_holds(*pair, f"{where}[{at}]")
    else:
        assert now == (pytest.approx(then, abs=1e-6) if isinstance(then, float) else then), where


def test_a_store_holds_what_was_imported(feature_store):
    found = {"/".join(key): values for key, values in contents("store").items()}
    with np.load("given.npz") as given:
        assert found.keys() == set(given)
        for key, values in found.items():
            assert values.tolist() == given[key].tolist(), key
    feature_store("verify", "store")
    assert_holds(json.loads(feature_store("info", "store", "--json").stdout), read("info.json"))


def test_a_store_takes_more_rows(feature_store):
    train = open_store("store")["train"]
    last = {name: train.column(name)[-1:].tolist() for name in train.columns} | {"ids": ["new"]}
    np.savez("more.npz", features=train.features[-1:], **last)
    import_split("store", "more.npz", mode="append", **{name: f"more.npz:{name}" for name in last})
    ids = open_store("store")["train"].column("ids").tolist()
    assert ids[ROWS["train"] - 1 :] == ["train119", "new"]
    feature_store("verify", "store")


def test_a_cached_exact_graph_is_used_and_the_run_comes_out_the_same(replay_stream):
    replay_stream("store", *REPLAY, "--out=again", "--no-report")
    now, then = read("again/summary.json"), read("run/summary.json")
    assert now["search"]["cached"]
    assert_holds(now, then)
    for ours, theirs in zip(now["results"], then["results"], strict=True):
        for split in ("online", "test"):
            saved = np.load(f"again/{ours[split]}"), np.load(f"run/{theirs[split]}")
            np.testing.assert_array_equal(*saved)
    for name in ("a_t.csv", "ir_h.csv"):
        assert Path("again", name).read_text() == Path("run", name).read_text()


def test_every_cached_graph_opens_and_holds_earlier_rows():
    files = sorted(Path().glob("*/graphs/train-*.graph"))
    assert {"exact" in file.name for file in files} == {True, False}
    for file in files:
        rows, name = len(open_store(file.parts[0])["train"]), BLOCK_NAME.fullmatch(file.name)
        found = GraphCache([file.parent]).load(name["key"], rows, 16).rows
        learned = np.maximum(np.arange(rows) - (5 if "delay5" in file.name else 0), 0)
        assert (found < learned[:, None]).all()
        assert (found >= 0).sum(axis=1).tolist() == np.minimum(learned, 16).tolist()


def test_every_run_opens_with_all_that_it_saved():
    summaries = sorted(Path().glob("*/summary.json"))
    assert summaries
    for path in summaries:
        run, then = load_run(path.parent), read(path)
        assert (run.classes, run.protocol) == (then["classes"], then["protocol"])
        for result, saved in zip(run.results, then["results"], strict=True):
            for name, value in saved.items():
                if str(value).endswith(".npy"):
                    value = np.load(path.parent / value)
                np.testing.assert_equal(getattr(result, name), value, f"{path}: {name}")


@pytest.mark.parametrize("release", ["6ece7f3"], indirect=True)
def test_a_run_in_tasks_is_reported_with_its_retention():
    Command(report_main)("tasks", "--out=page")
    table = Path("page/tables/retention.csv").read_text()
    first, second = (own["retention"]["A_avg"] for own in read("tasks/summary.json")["results"][:2])
    assert str((first + second) / 2) in table


def test_a_run_is_reported_beside_a_new_one(replay_stream):
    replay_stream("store", "--head=knn:k=7", "--ir=10", "--out=new", "--no-report")
    result = Command(report_main)("run", "new", "--out=both")
    assert "Warning" not in result.stderr  # As there would be, were the fingerprints to differ.
    page = Path("both/report.html").read_text()
    assert "knn:k=7" in page
    for saved in read("run/summary.json")["results"]:
        assert f"{saved['a_T']:.4f}" in page


@pytest.mark.parametrize("release", ["0.1.0"], indirect=True)
def test_the_fingerprint_of_a_stream_of_several_blocks_is_the_released_one():
    def digest(content):
        plain = content if isinstance(content, bytes) else json.dumps(content).encode()
        return hashlib.sha256(plain).hexdigest()[:32]

    x, chain = np.arange(70_000, dtype=np.float32)[:, None], ""
    for block in np.split(x, [65_536]):
        chain = digest([chain, [digest(b"float32 1 " + block.tobytes())]])
    replay(from_arrays(x, np.arange(len(x)) % 2), "blind", out="long", report=False)
    assert read("long/summary.json")["data"]["fingerprints"]["features"] == digest(
        [["train"], [chain]]
    )


def test_a_projector_gives_the_same_features():
    projector = "--projector=projected/projector.safetensors"
    Command(extract_main)("store", "again", projector, "--device=cpu")
    assert_same("again", "projected", rounding=2e-3)


def test_an_experiment_is_scored_and_its_weights_embed_a_new_set():
    scores = Command(score_main)("steps", "experiment", "--json").stdout
    assert_holds(json.loads(scores), read("scores.json"))
    Command(train_main)(*TRAINING, "--eval=again=unseen")
    steps = sorted(Path("experiment").glob("lwf/seed-0/step-*"))
    assert len(steps) == 2
    for step in steps:
        assert_same(step / "again", step / "unseen", rounding=2e-3)
