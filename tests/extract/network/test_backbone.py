"""Backbones from the user's own code and from timm's repositories."""

import json
import runpy
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
from huggingface_hub.errors import LocalEntryNotFoundError
from PIL import Image
from torchvision import transforms

from extract import Settings
from extract.images import fitted
from extract.network.backbone import timm_preprocessing
from extract.plan import read_plan, write_plan
from stream import InputError, open_store
from tests.extract.pictures import (
    WHOLE,
    assert_same,
    cosines,
    origin,
    picture,
    timms_steps,
    usual_steps,
)

OWN = """
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.drop = nn.Conv2d(3, 4, 5, 4), nn.Dropout()

    def forward(self, x):
        return self.drop(self.conv(x).view(len(x), -1))  # It needs the usual layout in memory.

class Halves(Net):
    input_mean, input_std = 0.5, (0.5, 0.5, 0.5)

class Failing(Net):
    def forward(self, x):
        return 1 / 0

maps, number, sized = lambda: Net().conv, lambda: 3, lambda width: Net()
"""
JOB = "list.csv", "s", "--size=16", "--device=cpu", "--precision=float32", *WHOLE
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def assert_features_of(network, listing, colours):
    steps = [*usual_steps(16), transforms.ToTensor(), transforms.Normalize(*colours)]
    images = torch.stack([transforms.Compose(steps)(Image.open(path)) for path, _ in listing])
    wanted = network.eval()(images).detach()
    assert cosines(open_store("s")["train"].features, wanted).min() > 0.99999


@pytest.mark.parametrize(("name", "colours"), [("Net", IMAGENET), ("Halves", (0.5, 0.5))])
def test_own_code_with_one_network_of_a_checkpoint(command, listing, name, colours):
    Path("own.py").write_text(OWN)
    query, key = (runpy.run_path("own.py")[name]() for _ in range(2))
    torch.save({"q": query.state_dict(), "k": key.state_dict()}, "w.pth")
    job = *JOB, f"--backbone=own.py:{name}"
    assert "--weights w.pth:q" in command.error(*job, "--weights=w.pth")
    command(*job, "--weights=w.pth:q")
    assert_features_of(query, listing, colours)
    assert "was made with --weights" in command.error(*job, "--weights=w.pth:k")


def test_own_code_may_move_between_parts_but_not_change(command, listing):
    Path("own.py").write_text(OWN)
    job = *JOB, "--shard-rows=30", "--seed=4"
    command(*job, "--backbone=own.py:Net", "--part=1/2")
    Path("own.py").write_text(OWN + "# Edited.")
    assert "was begun with --backbone" in command.error(*job, "--backbone=own.py:Net")
    Path("moved.py").write_text(OWN)
    command(*job, "--backbone=moved.py:Net")
    torch.manual_seed(4)  # Both parts ran the random weights that were drawn when it was prepared.
    assert_features_of(runpy.run_path("moved.py")["Net"](), listing, IMAGENET)
    assert origin("s")["backbone"]["name"] == "own.py:Net"


@pytest.mark.parametrize(
    ("backbone", "message"),
    [
        ("own.py", "needs a name"),
        ("own.py:net", "Did you mean 'Net'"),
        ("gone.py:Net", "gone.py does not exist"),
        ("own.py:Failing", "ZeroDivisionError"),
        ("own.py:maps", "returns (2, 4, 3, 3)"),
        ("own.py:number", "Return a torch.nn.Module"),
        ("own.py:sized", "must need no arguments"),
        ("./list.csv", "is a file, not a model"),
        ("./models/gone", "does not exist"),
        ("d0", "is not a transformers model. It has no config.json"),
        ("own.py:Net --pooling=cls", "--pooling is for transformers models"),
    ],
)
def test_a_wrong_backbone_gets_one_message(command, listing, backbone, message):
    Path("own.py").write_text(OWN)
    assert message in command.error(*JOB, "--backbone", *backbone.split())
    assert not Path("s").exists()


def test_a_timm_repository_is_not_needed_once_the_job_is_prepared(command, listing, monkeypatch):
    def download(repo_id, filename, **_):
        if not Path(repo_id, filename).exists():
            raise LocalEntryNotFoundError("offline")
        return f"{repo_id}/{filename}"

    for module in (huggingface_hub, timm.models._hub):
        monkeypatch.setattr(module, "hf_hub_download", download)
    Path("owner/model").mkdir(parents=True)
    network = timm.create_model("test_resnet", num_classes=0, layers=[1, 2, 1, 1])
    about = {"mean": IMAGENET[0], "std": IMAGENET[1], "input_size": [3, 16, 16]}
    about |= {"crop_pct": 0.875, "interpolation": "bilinear"}
    config = {"architecture": "test_resnet", "model_args": {"layers": [1, 2, 1, 1]}}
    Path("owner/model/config.json").write_text(json.dumps(config | {"pretrained_cfg": about}))
    torch.save(network.state_dict(), "w.pth")
    assert "It is a timm model" in command.error(*JOB, "--backbone=owner/model")
    job = *JOB, "--backbone=hf-hub:owner/model", "--weights=w.pth"
    command(*job, "--prepare")
    shutil.rmtree("owner")
    command(*job)
    assert_features_of(network, listing, IMAGENET)
    for name in ("hf-hub:owner/model", "owner/model"):
        assert "could not be fetched (offline)" in command.error(
            *JOB, f"--backbone={name}", "--fetch"
        )


def test_an_edit_to_a_module_that_own_code_imports_stops_the_job(command, listing):
    Path("layers.py").write_text(OWN)
    Path("own.py").write_text("from layers import Net")
    command(*JOB, "--backbone=own.py:Net", "--prepare")
    Path("layers.py").write_text(OWN.replace("self.conv(x)", "self.conv(-x)"))
    assert "a module that it imports, has changed" in command.error(*JOB, "--backbone=own.py:Net")


@pytest.mark.parametrize(
    ("options", "colours"),
    [
        ("--mean=0 --std=1", (0, 1)),
        ("--mean 0.1 0.5 0.9", ((0.1, 0.5, 0.9), IMAGENET[1])),
        ("--std=0.1,0.5,0.9", (IMAGENET[0], (0.1, 0.5, 0.9))),
    ],
)
def test_mean_and_std_replace_the_backbones_own(command, listing, options, colours):
    Path("own.py").write_text(OWN)
    job = *JOB, "--backbone=own.py:Net"
    command(*job, *options.split())
    torch.manual_seed(0)
    assert_features_of(runpy.run_path("own.py")["Net"](), listing, colours)
    assert "was made with --" in command.error(*job)
    for wrong in ("--mean=124,116,104", "--std=0", "--std=1,1"):
        assert "must be one number or three" in command.error(*job, wrong)


def test_every_timm_tag_gets_timms_own_pixels():
    keys = "input_size", "crop_pct", "crop_mode", "interpolation"
    configs = {name: vars(timm.get_pretrained_cfg(name)) for name in timm.list_pretrained()}
    distinct = {str([config[key] for key in keys]): name for name, config in configs.items()}
    assert len(distinct) > 50
    for n, name in enumerate(distinct.values()):
        if configs[name]["crop_mode"] == "border":
            with pytest.raises(InputError, match="pads images"):
                timm_preprocessing(configs[name], Settings(backbone=name))
            continue
        image = picture(n, [(333, 250), (101, 640)][n % 2])
        ours = fitted(image, timm_preprocessing(configs[name], Settings(backbone=name)))
        assert np.array_equal(ours, transforms.Compose(timms_steps(name))(image)), name


def test_with_no_backbone_named_the_steps_are_the_papers():
    about, image = vars(timm.get_pretrained_cfg("resnet50.a1_in1k")), picture(0, (333, 250))
    ours = fitted(image, timm_preprocessing(about, Settings()))
    assert np.array_equal(ours, transforms.Compose(usual_steps(224))(image))


def test_a_job_that_recorded_the_papers_steps_resumes_with_them(extract, listing):
    paper = "--crop=0.875", "--interpolation=bilinear"
    extract("list.csv", "whole", *WHOLE, *paper)
    extract("list.csv", "s", *WHOLE, *paper, "--prepare")
    plan = read_plan(Path("s"))
    for name in ("layout", "mean", "std"):  # A plan of version 1 may lack them.
        del plan.settings[name]
    write_plan(Path("s"), plan)
    extract("list.csv", "s", *WHOLE)
    assert_same("s", "whole")
    assert "already complete" in extract("list.csv", "s", *WHOLE).stderr
