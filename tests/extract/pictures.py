"""Synthetic images, and the plain loop that features are compared with."""

import io
import json
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from torchvision import transforms

from stream import open_store

SMALL = "test_resnet"
WHOLE = "--projector=none", "--pretrain-share=0", "--test-share=0"


def origin(store, split="train"):
    return json.loads(Path(store, "manifest.json").read_text())["splits"][split]["origins"][0]


def picture(seed, size=(48, 40)):
    """Smooth random colours, tinted by `seed % 3`."""
    coarse = np.random.default_rng(seed).integers(0, 150, (5, 6, 3), np.uint8)
    coarse[..., seed % 3] += 100
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def write_pictures(root, count):
    """Returns each image's path and label. No sorting of the paths gives their order."""
    rows = [(f"d{n % 4}/{n * 37 % 1009}.png", n % 3) for n in range(count)]
    for n, (path, _) in enumerate(rows):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        picture(n).save(root / path)
    return rows


def usual_steps(size, **options):
    return [transforms.Resize(int(size / 0.875), **options), transforms.CenterCrop(size)]


def timms_steps(name, size=None):
    """Its evaluation transform, up to the pixels."""
    config = timm.data.resolve_data_config({"img_size": size}, vars(timm.get_pretrained_cfg(name)))
    return timm.data.create_transform(**config).transforms[:-2]


def plain_features(images, name, steps, weights=None):
    """The usual script, one image at a time."""
    network = timm.create_model(name, pretrained=weights is None, checkpoint_path=weights).eval()
    network.reset_classifier(0)
    colour = transforms.Normalize(network.pretrained_cfg["mean"], network.pretrained_cfg["std"])
    transform = transforms.Compose([*steps, transforms.ToTensor(), colour])
    with torch.no_grad():
        return np.concatenate([network(transform(i.convert("RGB"))[None]).numpy() for i in images])


def cosines(a, b):
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


def contents(path):
    """Everything in a store, by split and column."""
    return {
        (name, column): np.array(split.features) if column == "features" else split.column(column)
        for name, split in open_store(path).splits.items()
        for column in ("features", *split.columns)
    }


def assert_same(ours, theirs, rounding=0.0):
    ours, theirs = contents(ours), contents(theirs)
    assert ours.keys() == theirs.keys()
    for key, values in ours.items():
        if key[1] in ("features", "norms"):
            np.testing.assert_allclose(values, theirs[key], rtol=rounding, atol=rounding)
        else:
            assert values.tolist() == theirs[key].tolist(), key
