"""Tiny transformers models with random weights, against a plain transformers loop."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from stream import open_store
from tests.extract.pictures import WHOLE, cosines, origin, picture

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow
LAYERS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION = LAYERS | {"intermediate_size": 16, "image_size": 32, "patch_size": 8}
TEXT = LAYERS | {"intermediate_size": 16, "vocab_size": 9, "bos_token_id": 1, "eos_token_id": 2}
TOWERS = {"vision_config": VISION, "text_config": TEXT}
SQUARE = {"height": 32, "width": 32}
STRETCHED = {"size": SQUARE}
CROPPED = {"size": {"shortest_edge": 37}, "crop_size": SQUARE}
MODELS = {  # The model's class and configuration, and its processor's.
    "dinov2": ("Dinov2Model", VISION, "Bit", CROPPED),
    "vit": ("ViTForImageClassification", VISION, "ViT", STRETCHED),
    "clip": ("CLIPModel", TOWERS | {"projection_dim": 12}, "CLIP", CROPPED),
    "siglip": ("SiglipModel", TOWERS, "Siglip", STRETCHED),
    "deit": (
        "DeiTModel",
        VISION,
        "DeiT",
        {"size": {"height": 39, "width": 39}, "crop_size": SQUARE},
    ),
    "resnet": (
        *("ResNetForImageClassification", {"hidden_sizes": [16, 16], "depths": [1, 1]}),
        *("ConvNext", {"size": {"shortest_edge": 32}}),
    ),
    "bare vit": ("ViTModel", VISION, "ViT", STRETCHED),
    "clip tower": ("CLIPVisionModel", VISION, "CLIP", CROPPED),
    "chinese clip": ("ChineseCLIPModel", TOWERS | {"projection_dim": 12}, "ChineseCLIP", CROPPED),
    "clip classifier": ("CLIPForImageClassification", TOWERS, "CLIP", CROPPED),
    "siglip classifier": ("SiglipForImageClassification", TOWERS, "Siglip", STRETCHED),
    "dinov2 classifier": ("Dinov2ForImageClassification", VISION, "Bit", CROPPED),
    "mobilevit": (
        "MobileViTForImageClassification",
        {"hidden_sizes": [8] * 3, "neck_hidden_sizes": [8] * 7, "image_size": 32},
        *("MobileViT", CROPPED),
    ),
    "efficientnet": (
        "EfficientNetForImageClassification",
        {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128, "image_size": 32},
        *("EfficientNet", STRETCHED),
    ),
}


def saved(name):
    model, config, processor, steps = MODELS[name]
    torch.manual_seed(0)
    model = getattr(transformers, model)
    model = model(model.config_class(**config)).eval()
    with torch.no_grad():
        for weight in model.parameters():  # So that the features depend much on the image.
            weight.add_(0.2 * torch.randn_like(weight))
        model.train()  # Batch norm's statistics keep a deep network's features apart too.
        for layer in model.modules():
            layer.momentum = 1.0
        if any(isinstance(layer, torch.nn.BatchNorm2d) for layer in model.modules()):
            model(torch.rand(16, 3, 32, 32))
        model.eval()
    processor = getattr(transformers, f"{processor}ImageProcessor")(**steps)
    model.save_pretrained(name)
    processor.save_pretrained(name)
    return model, processor


@pytest.fixture
def run(command):
    for n in range(8):
        picture(n, (40 + 3 * n, 61 - 4 * n)).save(f"{n}.png")
    Path("l.csv").write_text("path,label\n" + "".join(f"{n}.png,{n % 2}\n" for n in range(8)))
    usual = "l.csv", "s", "--device=cpu", "--precision=float32"

    def run(name, *options):
        return command(*usual, *WHOLE, f"--backbone={name}", *options)

    run.error = lambda name, *options: command.error(*usual, f"--backbone={name}", *options)
    return run


def pixels(processor, **options):
    images = [Image.open(f"{n}.png") for n in range(8)]
    return processor(images, return_tensors="pt", **options)["pixel_values"]


def assert_features(wanted):
    wanted = wanted.detach().flatten(1).numpy()
    train = open_store("s")["train"]
    assert cosines(train.features, wanted).min() > 0.9999
    assert cosines(train.features, np.roll(wanted, 1, 0)).max() < 0.9999
    np.testing.assert_allclose(train.column("norms"), np.linalg.norm(wanted, axis=1), rtol=0.01)


def classifiers_input(model, x):
    seen = []
    model.classifier.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    model(x)
    return seen[0]


def chinese_clip(model, x):
    return model.visual_projection(model.vision_model(x).pooler_output)


@pytest.mark.parametrize(
    ("name", "asked", "pooling", "plain"),
    [
        ("dinov2", None, "pooled", lambda m, x: m(x).pooler_output),
        ("vit", None, "cls", lambda m, x: m.vit(x).last_hidden_state[:, 0]),
        ("clip", None, "pooled", lambda m, x: m.visual_projection(m.vision_model(x).pooler_output)),
        ("siglip", None, "pooled", lambda m, x: m.vision_model(x).pooler_output),
        ("deit", "mean", "mean", lambda m, x: m(x).last_hidden_state[:, 2:].mean(1)),
        ("resnet", None, "pooled", lambda m, x: m.resnet(x).pooler_output),
        ("bare vit", None, "cls", lambda m, x: m(x).last_hidden_state[:, 0]),
        ("bare vit", "pooled", "pooled", lambda m, x: m(x).pooler_output),
        ("clip tower", None, "pooled", lambda m, x: m(x).pooler_output),
        ("chinese clip", None, "pooled", chinese_clip),
        ("clip classifier", None, "mean", classifiers_input),
        ("siglip classifier", None, "mean", classifiers_input),
        ("dinov2 classifier", None, "pooled", classifiers_input),
        ("mobilevit", None, "pooled", classifiers_input),
        ("efficientnet", None, "pooled", classifiers_input),
    ],
)
def test_features_are_a_plain_loops_and_a_worker_needs_only_the_store(
    run, name, asked, pooling, plain
):
    model, processor = saved(name)
    options = [f"--pooling={asked}"] if asked else []
    assert f"--pooling {pooling}" in run(name, *options, "--prepare").stderr
    shutil.rmtree(name)
    run(name, *options, "--part=1/1")
    run(name, *options, "--finish")
    assert_features(plain(model, pixels(processor)))
    assert origin("s")["backbone"]["pooling"] == pooling


def test_another_size_and_a_checkpoint(run):
    model, processor = saved("vit")
    with torch.no_grad():
        model.vit.embeddings.cls_token.normal_()
    torch.save({"epoch": 3, "net": model.state_dict()}, "tuned.pth")
    run("vit", "--weights=tuned.pth", "--size=48x24", "--no-crop")
    x = pixels(processor, size={"height": 48, "width": 24})
    assert_features(model.vit(x, interpolate_pos_encoding=True).last_hidden_state[:, 0])


def test_a_projector_belongs_to_its_weights_and_pooling(run, command):
    saved("vit")  # Its checkpoint has no pooler, which transformers draws anew at every load.
    job = "--backbone=vit", "--device=cpu", "--pretrain-share=0.5"
    command("l.csv", "first", *job, "--epochs=1")
    reused = "--projector=first/projector.safetensors"
    assert "fitted with --pooling cls" in run.error("vit", reused, "--pooling=mean")
    assert "--pooling unset, not mean" in command.error("l.csv", "first", *job, "--pooling=mean")


def test_each_fault_has_its_own_message(run, monkeypatch):
    saved("vit")
    transformers.AutoModel.from_pretrained("vit").save_pretrained("vit")  # With a random pooler.
    assert "no trained pooling layer. Pass --pooling cls or" in run.error("vit", "--pooling=pooled")
    assert "not a timm model. It is a transformers model" in run.error("local-dir:vit")
    transformers.BertConfig().save_pretrained("text")
    assert "'bert' model, which is not an encoder of images" in run.error("text")
    Path("text/config.json").write_text(json.dumps({"model_type": "unheard-of"}))
    assert "does not define" in run.error("text")
    transformers.ViTConfig(**VISION | {"num_hidden_layers": 2}).save_pretrained("vit")
    assert "has no weights for" in run.error("vit")
    transformers.DonutImageProcessor(size=SQUARE).save_pretrained("vit")  # It pads.
    assert "does more than resize" in run.error("vit")
    Path("vit/preprocessor_config.json").unlink()
    assert "could not be read" in run.error("vit")
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "'replay-stream[transformers]'" in run.error("vit")
