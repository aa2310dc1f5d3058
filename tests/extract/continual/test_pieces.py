"""Losses, steps, augmentation and alignment, each against its formula."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.special import log_softmax, softmax
from scipy.stats import entropy

from extract.continual.alignment import TEMPLATE, aligned, read_landmarks
from extract.continual.augmenting import augmented
from extract.continual.losses import Finetune, Fkd, Lfl, Lwf
from extract.continual.recipe import PRESETS, recipe_for
from extract.continual.steps import listed_steps, seeded_steps
from stream import InputError


def test_losses():
    rng = np.random.default_rng(0)
    names = "logits", "earlier_logits", "old_logits", "embeddings", "old_embeddings"
    given = SimpleNamespace(**{name: rng.normal(0, 3, (6, 9)) for name in names})
    given.earlier_logits[:2] = given.old_logits[:2] + rng.normal(0, 0.01, (2, 9))
    tensors = {name: torch.tensor(values) for name, values in vars(given).items()}
    batch = SimpleNamespace(**tensors, labels=torch.arange(6), step=2)
    usual = -log_softmax(given.logits, 1).diagonal().mean()
    whole, relaxed = [], []
    for old, new in zip(given.old_logits / 3, given.earlier_logits / 3, strict=True):
        whole.append(entropy(softmax(old), softmax(new)))
        top = np.argsort(-old)[:4]
        p, q = softmax(old[top]), softmax(new[top])
        relaxed.append(max(0, entropy(p, q) - 0.1 * entropy(p)))
    assert 0 < np.count_nonzero(relaxed) < 6
    for loss, penalty in (
        (Finetune(), 0),
        (Lfl(2), np.square(given.embeddings - given.old_embeddings)),
        (Lwf(2, temperature=3), whole),
        (Fkd(2, temperature=3, top=4, margin=0.1), relaxed),
        (Fkd(2, temperature=3, margin=0), whole),
    ):
        assert float(loss(batch)) == pytest.approx(usual + 2 * np.mean(penalty))


def test_seeded_steps_are_disjoint_even_and_without_junk():
    steps = seeded_steps(np.arange(-1, 23), 5, seed=0)
    assert sorted(np.concatenate(steps)) == list(range(1, 24))
    assert list(map(len, steps)) == [5, 5, 5, 4, 4]
    assert steps[0].tolist() != seeded_steps(np.arange(-1, 23), 5, seed=1)[0].tolist()
    with pytest.raises(InputError, match="9 training identities cannot fill 5 steps"):
        seeded_steps(np.arange(9), 5, 0)


def test_split_files(tmp_path):
    def steps(text):
        (tmp_path / "split.txt").write_text(text, "utf-8-sig")
        return [step.tolist() for step in listed_steps(np.arange(10, 16), tmp_path / "split.txt")]

    assert steps("0: [15, 10]\r\n\r\n1: ['0011', '0012', '0013']") == [[0, 5], [1, 2, 3]]
    for text, message in (
        ("0: [10, 11]\n1: [11, 12]", "line 2: '11' is listed twice"),
        ("0: [10, 99]", "'99' is not a training identity"),
        ("10, 11", "lists no step"),
        ("", "is empty"),
    ):
        with pytest.raises(InputError, match=message):
            steps(text)


def test_augmentation():
    torch.manual_seed(0)
    image = np.arange(1, 145, dtype=np.float32).reshape(8, 6, 3)
    batch, recipe = torch.tensor(np.array([image] * 200)), replace(PRESETS["face"], shift=1)
    padded = np.pad(image, ((1, 1), (1, 1), (0, 0)), "edge")
    crops = (padded[y : y + 8, x : x + 6] for y in range(3) for x in range(3))
    expected = {crop[:, ::way].tobytes() for crop in crops for way in (1, -1)}
    assert {out.tobytes() for out in augmented(batch, recipe).numpy()} == expected
    erased = augmented(batch, replace(recipe, flip=False, shift=0, erase=0.5))
    assert ((erased == batch) | (erased == 0)).all()
    assert 80 < (erased == 0).flatten(1).any(1).sum() < 120


def test_a_turned_face_comes_to_the_template(tmp_path):
    points = TEMPLATE * 1.7 * np.exp(0.4j) + 70 - 20j
    ys, xs = np.mgrid[:250, :250]
    spots = sum(np.exp(-(abs(xs + 1j * ys - point) ** 2) / 18) for point in points)
    numbers = ",".join(map(str, [*points.real, *points.imag]))
    header = ",".join(f"{axis}{n}" for axis in "xy" for n in range(1, 6))
    (file := tmp_path / "points.csv").write_text(f"path,{header}\nann/1.jpg,{numbers}\n")
    image = Image.fromarray((255 * spots).astype(np.uint8))
    pixels = np.asarray(aligned(image, read_landmarks(file).of("lfw/ann/1.jpg"), (112, 112)), float)
    places = (xs + 1j * ys)[:112, :112]
    for target in TEMPLATE:
        centre = np.average(places, weights=pixels * (abs(places - target) < 8))
        assert abs(centre - target) < 0.1
    with pytest.raises(InputError, match="no landmarks for 'bob"):
        read_landmarks(file).of("bob/1.jpg")
    file.write_text(f"path,score,{header}\nann/1.jpg,0.9,{numbers}\n")
    assert read_landmarks(file).of("ann/1.jpg") == pytest.approx(points)
    file.write_text(f"path,{header}\nann/1.jpg,{numbers}x\n")
    with pytest.raises(InputError, match=r"column y5 is not a plain number\. Correct it\.$"):
        read_landmarks(file)
    file.write_text("ann/1.jpg 1 2 3 4\n")
    with pytest.raises(InputError, match="ten numbers"):
        read_landmarks(file)


def test_overrides():
    assert recipe_for("face", {"lr": 0.5, "size": 64, "dim": None}) == replace(
        PRESETS["face"], lr=0.5, later_lr=0.05, size=(64, 64)
    )
    with pytest.raises(InputError, match="Did you mean 'epochs'"):
        recipe_for("face", {"epoch": 3})
