import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

from evaluators.identity.cli import main as score_main
from extract.continual import model, runs
from extract.continual import trainer as fitting
from extract.continual.alignment import TEMPLATE
from extract.continual.cli import main
from extract.continual.methods import methods_named
from extract.continual.runs import WEIGHTS
from stream import import_split, open_store
from tests.conftest import Command, WithUsual
from tests.evaluators.identity.test_guard import extract, imported
from tests.extract.people import photo, save, write_folders, write_lfw, write_reid
from tests.extract.pictures import SMALL

OWN = """
import torch
from torch import nn

def network():
    return nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten())

class Mine:
    def __init__(self, weight=1.0):
        self.weight = weight

    def __call__(self, batch):
        loss = nn.functional.cross_entropy(batch.logits, batch.labels)
        if batch.step == 1:
            return loss
        moved = (batch.embeddings - batch.old_embeddings).square().mean(1)
        return loss + self.weight * moved.mean()

class Broken:
    def __call__(self, batch):
        return 1 / 0

class Unsummed:
    def __call__(self, batch):
        return batch.logits
"""
QUICK = "--size=16", "--dim=8", "--epochs=2", "--batch=8", "--shift=1", "--lr=0.01", "--steps=2"
USUAL = "--backbone=own.py:network", *QUICK, "--seeds=1", "--eval=unseen=unseen"


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "evaluators.identity.report.write_report", lambda out, *_: out.mkdir(exist_ok=True)
    )
    write_folders(tmp_path / "seen", range(8))
    write_folders(tmp_path / "unseen", range(8, 13))
    Path("own.py").write_text(OWN)
    return WithUsual(main, "--device=cpu", "--threads=1")


def scored(*arguments):
    return json.loads(Command(score_main)(*arguments, "--json").stdout)


def embedded(out, name="unseen"):
    stores = sorted(Path(out).glob(f"*/*/*/{name}"))
    assert stores
    return {
        "/".join(p.parts[1:4]): np.array(open_store(p)["test"].features).tolist() for p in stores
    }


def untrained(out, name="unseen"):
    stores = Path(out).glob(f"untrained/*/{name}")
    return {p.parent.name: np.array(open_store(p)["test"].features).tolist() for p in stores}


@pytest.mark.slow
def test_all_six_methods_then_parts_and_later_additions(train):
    train("seen", "whole", *USUAL, "--seeds=2")
    whole = embedded("whole")
    assert len(whole) == 2 * (4 * 2 + 2)
    finals = [whole[f"{m}/seed-{s}/step-02"] for m in ("finetune", "lfl", "lwf") for s in (0, 1)]
    assert len(set(map(str, finals))) == 6
    for run, rows in (("lwf/seed-0/step-02", [4, 4]), ("joint/seed-0/step-01", [0, 8])):
        weights = safetensors.torch.load_file(f"whole/{run}/{WEIGHTS}")
        assert [len(weights[name]) for name in ("earlier", "current")] == rows
    results = scored("steps", "whole")["results"]
    assert [(r["method"], r["steps"]) for r in results] == [
        *(("first-step", 1), ("finetune", 2), ("lfl", 2), ("lwf", 2), ("fkd", 2), ("joint", 1))
    ]
    assert results[0]["marks"] == ["fewer than 5 seeds", "reference, trained once"]
    train("seen", "parts", *USUAL[:-1], "--method=fkd")  # Its first step is its own.
    for part in ("3/3", "1/3", "2/3"):
        train("seen", "parts", *USUAL, "--seeds=2", "--part", part)
    assert embedded("parts") == whole
    assert untrained("parts") == untrained("whole")
    assert untrained("whole")["seed-0"] != untrained("whole")["seed-1"]
    again = train("seen", "parts", *USUAL, "--seeds=2").stderr
    assert "step 1 of" not in again
    assert "Embedding" not in again


def test_a_step_sees_only_its_own_identities(train):
    Path("split.txt").write_text("0: [P_0, P_1, P_2, P_3]\n1: [P_4, P_5, P_6, P_7]\n")
    options = *USUAL, "--split=split.txt", "--method=lwf"
    train("seen", "before", *options)
    shutil.copytree("before", "resumed")
    shutil.rmtree("resumed/lwf/seed-0/step-02")
    save(photo(50, 0), Path("seen/P_0/P_0_0001.png"))
    train("seen", "resumed", *options)
    assert embedded("resumed") == embedded("before")
    save(photo(0, 1), Path("seen/P_0/P_0_0001.png"))
    save(photo(50, 0), Path("seen/P_7/P_7_0001.png"))
    train("seen", "after", *options)
    pairs = zip(embedded("before").values(), embedded("after").values(), strict=True)
    assert [before == after for before, after in pairs] == [True, False]


@pytest.mark.parametrize("optimiser", ["sgd", "adam"])
def test_an_interrupted_step_resumes_from_its_last_epoch(train, monkeypatch, optimiser):
    options = *USUAL, "--method=lwf", "--epochs=3", "--optimiser", optimiser
    train("seen", "whole", *options)
    share, calls = fitting.rate_share, []

    def counted(*arguments):
        calls.append(arguments)
        if len(calls) == 10:  # Two updates an epoch: within the second epoch of step 2.
            raise KeyboardInterrupt
        return share(*arguments)

    monkeypatch.setattr(fitting, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(fitting, "rate_share", counted)
    assert train.run("seen", "cut", *options).exit_code
    train("seen", "cut", *options)
    assert len(calls) == 10 + 4
    assert embedded("cut") == embedded("whole")
    assert not list(Path("cut").rglob("*.pt"))


def test_ones_own_loss(train):
    train("seen", "x", *USUAL, "--method=own.py:Mine:weight=3", "--method=lfl:weight=3")
    found = embedded("x")
    assert found["Mine:weight=3/seed-0/step-02"] == found["lfl:weight=3/seed-0/step-02"]
    message = train.error("seen", "x", *USUAL, "--method=own.py:Broken")
    assert "return 1 / 0" in message
    assert "trainer.py" not in message
    assert "one number" in train.error("seen", "x", *USUAL, "--method=own.py:Unsummed")


def test_a_method_is_written_as_a_head_is(train):
    Path("v.py3").mkdir()
    Path("v.py3/own.py").write_text(OWN)
    (method,) = methods_named(["v.py3/own.py:Mine:weight=false"])
    assert method.loss().weight is False


def test_weights_and_checkpoints_of_another_format_are_refused(train, monkeypatch):
    options = "seen", "x", *USUAL, "--method=lwf"
    monkeypatch.setattr(fitting, "CHECKPOINT_SECONDS", 0)
    with monkeypatch.context() as later:
        later.setattr(fitting, "FORMAT", 2)
        later.setattr(model.Model, "save", Mock(side_effect=KeyboardInterrupt))
        assert train.run(*options).exit_code
    assert "checkpoint.pt was written by a newer version" in train.error(*options)
    shutil.rmtree("x")
    with monkeypatch.context() as later:
        later.setattr(model, "FORMAT", 2)
        train(*options)
    shutil.rmtree("x/lwf/seed-0/step-02")
    assert f"{WEIGHTS} was written by a newer version" in train.error(*options)


def test_the_loss_in_the_docs(train):
    page = (Path(__file__).parents[3] / "docs/identities.md").read_text()
    Path("mine.py").write_text(page.split("```python")[-1].split("```")[0])
    train("seen", "x", *USUAL, "--method=mine.py:KeepDirection:weight=3", "--method=finetune")
    ours_1, ours_2, plain_1, plain_2 = embedded("x").values()
    assert ours_1 == plain_1
    assert ours_2 != plain_2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--eval=again=seen"], "8 identities of 'again' were trained on"),
        (["--eval=again=seen", "--separate-ids=again"], "32 images of 'again' are trained on"),
        (["--method=lfw"], "Did you mean"),
        (["--method=fkd:k=3"], "Its options are: weight, temperature, top, margin"),
        (["--method=lwf:weight=much"], "weight must be a number"),
        (["--method=own.py:Absent"], "defines no 'Absent'"),
        (["--method=lwf:weight=1,weight=2"], "sets weight twice"),
        (["--steps=5"], "cannot fill 5 steps"),
        (["--eval=../x=unseen"], "cannot name a set"),
        (["--distractors=other=seen"], "Unknown set 'other'"),
        (["--part=3/2"], "no part 3 of 2"),
        (["--preset=face", "--size=20"], "may not be an aligned face"),
        (["--device=cuda:99"], "torch finds"),
        (["--unseen-share=0.5"], "Give your --eval another name"),
        (["--unseen-share=1"], "above 0 and below 1"),
    ],
)
def test_refusals_come_before_anything_is_written(train, options, message):
    assert message in train.error("seen", "x", *USUAL, *options)
    assert not Path("x").exists()


def test_an_experiment_keeps_its_settings(train):
    train("seen", "x", *USUAL, "--method=joint")
    assert "another --epochs" in train.error("seen", "x", *USUAL, "--epochs=3")
    assert "another --steps" in train.error("seen", "x", *USUAL, "--steps=3")
    assert "holds other files, such as unseen/P_10" in train.error("seen", "unseen", *USUAL)
    assert "not finite" in train.error("seen", "y", *USUAL, "--lr=1e30")
    write_folders(Path("unseen"), [20])
    assert "another set as 'unseen'" in train.error("seen", "x", *USUAL)


def test_the_untrained_level_is_the_backbone_alone_and_an_older_experiment_gains_it(train):
    Path("pixels.py").write_text("from torch.nn import Flatten")
    options = "seen", "x", *USUAL, "--backbone=pixels.py:Flatten", "--method=lwf", "--seeds=2"
    train(*options)
    before, level = embedded("x"), untrained("x")
    assert list(level) == ["seed-0"]
    names = open_store("x/untrained/seed-0/unseen")["test"].column("ids")
    pixels = np.array([Image.open(Path("unseen", name)) for name in names]).transpose(0, 3, 1, 2)
    expected = pixels.reshape(len(names), -1) / 127.5 - 1
    np.testing.assert_allclose(level["seed-0"], expected, atol=1e-6)
    shutil.rmtree("x/untrained")
    assert "step 1 of" not in train(*options).stderr
    assert (embedded("x"), untrained("x")) == (before, level)


def test_a_share_of_the_identities_is_held_out_for_every_run(train):
    options = *USUAL[:-1], "--method=lwf", "--seeds=2"
    train("seen", "x", *options, "--unseen-share=0.4")
    trained = json.loads(Path("x/experiment.json").read_text())["trained"]
    held = open_store("x/lwf/seed-1/step-02/unseen")["test"].column("labels")
    assert (len(held), sorted([*trained, *set(held)])) == (12, [f"P_{n}" for n in range(8)])
    assert scored("steps", "x")["results"][0]["seeds"] == [0, 1]
    for other in (["--unseen-share=0.5"], []):
        assert "another --unseen-share" in train.error("seen", "x", *options, *other)
    assert "holds out 1 of the 8" in train.error("seen", "y", *options, "--unseen-share=0.1")
    Path("apart").mkdir()
    for name in set(held):
        Path("seen", name).rename(Path("apart", name))
    train("seen", "by-hand", *options, "--eval=unseen=apart")
    assert embedded("by-hand") == embedded("x")


def test_held_out_rows_of_a_store_keep_their_features(train):
    labels = np.arange(40) % 10
    np.savez("x.npz", features=np.c_[labels, np.arange(40)], labels=labels)
    import_split("store", "x.npz", keep=[0, 1])
    options = "store", "x", "--method=joint", "--seeds=1", "--steps=2", "--epochs=1", "--dim=2"
    train(*options, "--unseen-share=0.3")
    held = open_store("x/untrained/seed-0/unseen")["test"]
    assert held.features[:][:, 0].tolist() == held.column("labels").tolist()
    assert len(held) == 12
    record = json.loads(Path("x/experiment.json").read_text())
    del record["data"]["--unseen-share"]  # As the first release wrote it.
    Path("x/experiment.json").write_text(json.dumps(record))
    assert "another --unseen-share" in train.error(*options, "--unseen-share=0.3")


def test_identities_that_a_stores_projector_was_fitted_on_are_not_unseen(train):
    imported("raw", pretrain=[1, 2, 3], train=[4, 5, 6, 7], test=[3, 8])
    extract("raw", "fitted")
    assert "such as '3'" in train.error("fitted", "x", "--steps=2")


@pytest.mark.parametrize(
    "name",
    [
        "lwf/seed-0/step-02/checkpoint.pt",
        f"lwf/seed-0/step-02/{WEIGHTS}",
        "lwf/seed-0/step-01/unseen",
        "joint/seed-0/step-01/checkpoint.pt",
    ],
)
def test_a_users_file_in_an_experiment_is_named_before_any_work(train, name):
    train("seen", "x", *USUAL, "--method=joint", "--epochs=1")
    (mine := Path("x", name)).parent.mkdir(parents=True, exist_ok=True)
    torch.save({"mine": 1}, mine)
    before = {path: path.read_bytes() for path in Path("x").rglob("*") if path.is_file()}
    assert f"{mine} is" in train.error("seen", "x", *USUAL, "--epochs=1")
    assert {path: path.read_bytes() for path in Path("x").rglob("*") if path.is_file()} == before


def test_unreadable_images(train):
    Path("seen/P_1/P_1_0002.png").write_bytes(b"")
    assert train("seen", "x", *USUAL, "--threads=2").stderr.count("is not trained on") == 1
    Path("unseen/P_9/P_9_0002.png").write_bytes(b"")
    assert "P_9_0002.png' in unseen cannot be read" in train.error("seen", "y", *USUAL)


def test_a_projector_from_stored_features_learns_to_ignore_noise(train):
    rng = np.random.default_rng(0)
    for split, labels in (("train", np.arange(1200) % 120), ("test", 200 + np.arange(200) % 40)):
        signal = rng.normal(size=(240, 8))[labels]
        features = np.hstack([signal, rng.normal(0, 3, (len(labels), 24))])
        np.savez("x.npz", features=features, labels=labels)
        import_split("store", "x.npz", split=split, keep=range(8))
    train("store", "x", "--method=joint", "--seeds=2", "--dim=8", "--epochs=30")
    level = scored("steps", "x")["untrained"]
    assert level["seeds"] == [0]
    assert level["scores"]["test"]["mAP"]["mean"] == scored("retrieval", "store")["mAP"] < 10
    assert scored("steps", "x")["results"][0]["final"]["test"]["mAP"]["mean"] > 70
    assert "holds images" in train.error("store", "y", "--eval=unseen=unseen")


@pytest.mark.slow
def test_the_face_preset_with_pairs_distractors_and_landmarks(train):
    write_folders(Path("faces"), range(4), 2, (112, 112))
    write_folders(Path("probes"), range(20, 22), 2, (112, 112))
    write_lfw(Path("wild"), (112, 112))
    for n in range(3):
        save(photo(30 + n, 0, (112, 112)), Path(f"crowd/{n}.jpg"))
    lines = []
    for path in sorted(Path("probes").glob("*/*")):  # The same faces, off the centre.
        (canvas := Image.new("RGB", (150, 130))).paste(Image.open(path), (30, 10))
        save(canvas, "loose" / path)
        points = " ".join(f"{p.real + 30} {p.imag + 10}" for p in TEMPLATE)
        lines.append(f"{path.relative_to('probes')} {points}\n")
    Path("points.txt").write_text("".join(lines))
    sets = "--eval=lfw=wild", "--eval=mega=probes", "--distractors=mega=crowd"
    sets += "--eval=loose=loose/probes", "--landmarks=loose=points.txt"
    train(
        "faces", "x", "--preset=face", "--epochs=1", "--steps=1", "--seeds=1", "--method=fkd", *sets
    )
    step = Path("x/fkd/seed-0/step-01")
    probes = np.array(open_store(step / "mega")["query"].features)
    assert probes.shape == (4, 256)
    np.testing.assert_allclose(
        open_store(step / "loose")["test"].features, probes, atol=0.01 * abs(probes).max()
    )
    (result,) = scored("steps", "x")["results"]
    assert "single step" in result["marks"]
    assert result["final"]["lfw"]["accuracy"]["mean"] == scored("pairs", step / "lfw")["accuracy"]
    assert scored("pairs", step / "lfw", "--pairs=wild/pairs.txt") == scored("pairs", step / "lfw")
    assert result["final"]["mega"]["top1"]["mean"] == scored("distractors", step / "mega")["rank1"]


@pytest.mark.slow
def test_the_person_preset_on_crl_persons_layout(train, small_weights):
    write_reid(Path("crl"), "{}_0_{}_{}.jpg", ("train", "query", "gallery"))
    Path("crl/split_2_step.txt").write_text("0: [1, 2, 3]\n1: [4, 5]\n")
    small = "--backbone", SMALL, "--weights", small_weights
    train(
        "crl",
        "x",
        "--preset=person",
        *small,
        "--epochs=1",
        "--steps=2",
        "--seeds=1",
        "--method=fkd",
    )
    assert open_store("x/fkd/seed-0/step-02/test")["gallery"].features.shape == (12, 2048)
    assert json.loads(Path("x/experiment.json").read_text())["trained"] == [1, 2, 3, 4, 5]
    assert scored("retrieval", "x/fkd/seed-0/step-02/test")["camera_rule"]
    before, after = map(
        safetensors.torch.load_file, (small_weights, f"x/fkd/seed-0/step-02/{WEIGHTS}")
    )
    assert 0 < (after["backbone.conv1.0.weight"] - before["conv1.0.weight"]).abs().max() < 0.01


FAULTY = """
import os
from torch import nn

class Network(nn.Linear):
    '''Stands in for a GPU that errs from its FAULT-th batch of embeddings on. Copies do not.'''

    batches = 0

    def __init__(self):
        super().__init__(3 * 16 * 16, 6)
        self.original = id(self)

    def forward(self, pixels):
        features = super().forward(pixels.flatten(1))
        if self.training or self.original != id(self):
            return features
        Network.batches += 1
        return features.roll(1, 0) if Network.batches >= int(os.environ["FAULT"]) else features
"""


# One batch measures the width. Each set takes three, and each trained step is checked with one.
@pytest.mark.parametrize(
    ("fault", "seconds", "kept"),
    [(2, 1e9, 0), (4, 1e9, 0), (5, 1e9, 1), (8, 1e9, 1), (9, 1e9, 2), (11, 0, 2)],
)
@pytest.mark.slow
def test_a_gpu_that_differs_from_the_cpu_leaves_nothing_doubtful(
    train, monkeypatch, fault, seconds, kept
):
    Path("faulty.py").write_text(FAULTY)
    options = *USUAL, "--backbone=faulty.py:Network", "--method=finetune"
    monkeypatch.setenv("FAULT", "1000")
    train("seen", "whole", *options)
    monkeypatch.setattr(fitting.Trainer, "on_gpu", True)
    monkeypatch.setattr(fitting, "COMPARISON_SECONDS", seconds)
    monkeypatch.setenv("FAULT", str(fault))
    message = train.error("seen", "x", *options)
    assert "are not the CPU's" in message
    assert "--device cpu" in message
    holders = {path.parts[1:4] for path in Path("x").glob("*/**/*") if path.is_file()}
    in_order = [("untrained", "seed-0", "unseen"), ("finetune", "seed-0", "step-01")]
    assert holders == set(in_order[:kept])
    monkeypatch.setenv("FAULT", "1000")
    train("seen", "x", *options)
    assert (embedded("x"), untrained("x")) == (embedded("whole"), untrained("whole"))


def test_tf32_is_off_while_a_gpu_trains(train, monkeypatch):
    seen = []
    monkeypatch.setattr("extract.continual.experiment.devices_named", lambda _: ["cuda:0"])
    monkeypatch.setattr(runs.ExperimentRuns, "embed_untrained", Mock())
    monkeypatch.setattr(
        runs.ExperimentRuns, "run", lambda *_: seen.append(torch.backends.cudnn.allow_tf32)
    )
    train("seen", "x", *USUAL, "--method=joint")
    assert (seen, torch.backends.cudnn.allow_tf32) == ([False], True)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("optimiser", ["sgd", "adam"])
def test_a_gpu_trains_as_the_cpu_does(train, optimiser):
    for device in ("cpu", "cuda"):
        train("seen", device, *USUAL, "--device", device, "--optimiser", optimiser, "--lr=0.001")
    ours, theirs = (np.array(list(embedded(out).values())) for out in ("cpu", "cuda"))
    assert np.linalg.norm(ours - theirs) < 0.1 * np.linalg.norm(ours)
