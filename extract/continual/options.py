"""The options of `train-continual`: what to train on, every hyperparameter, and the presets."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from extract.settings import Settings
from stream.errors import InputError, one_of, real_number, whole_number

USUAL_STEPS, USUAL_SEEDS = 5, 5
TRAIN = "train"  # Names SOURCE where the other sets go by their names.
UNSEEN = "unseen"  # Names the identities that `unseen_share` holds out of SOURCE.
OPTIMISERS = ("sgd", "adam")
SCHEDULES = ("cosine", "constant")
PRECISIONS = ("float32", "bfloat16")
FOR_IMAGES = ("backbone", "weights", "size", "flip", "shift", "erase", "mirror", "aligned")


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """The checked arguments of `train_continual`."""

    source: Path
    out: Path
    evals: dict[str, Path]
    distractors: dict[str, Path]
    images: dict[str, Path]
    landmarks: dict[str, Path]
    layouts: dict[str, str]
    separate_ids: Collection[str]
    unseen_share: float | None
    methods: Sequence[str]
    steps: int | None
    split: Path | None
    seeds: int
    preset: str | None
    hyperparameters: dict[str, Any]  # Those of the preset's `Recipe` that are overridden.
    part: tuple[int, int]
    device: str
    threads: int


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The hyperparameters. Each field is the `train-continual` option of the same name."""

    backbone: str  # A timm model, or FILE.py:NAME.
    weights: str  # "hub", "none" or a file.
    size: tuple[int, int]  # Height and width. Images are stretched to it, never cropped.
    dim: int
    epochs: int  # In each step.
    batch: int
    optimiser: str
    lr: float  # In the first step.
    later_lr: float
    momentum: float
    weight_decay: float
    schedule: str
    warmup: float  # The share of a step's updates over which the rate rises.
    flip: bool
    shift: int  # Pixels.
    erase: float  # The chance that a random rectangle is blanked.
    mirror: bool  # Embed an image and its mirror, and add the two.
    aligned: bool  # If not, a face of another size needs landmarks.
    precision: str

    def __post_init__(self) -> None:
        Settings(size=self.size, dim=self.dim)
        one_of("optimiser", self.optimiser, OPTIMISERS)
        one_of("schedule", self.schedule, SCHEDULES)
        one_of("precision", self.precision, PRECISIONS)
        for name, least in (("epochs", 1), ("batch", 2), ("shift", 0)):
            whole_number(name, getattr(self, name), least)
        for name in ("lr", "later_lr", "weight_decay"):
            real_number(name, getattr(self, name), 0)
        for name, most in (("momentum", 0.999), ("warmup", 1), ("erase", 1)):
            if real_number(name, getattr(self, name), 0) > most:
                raise InputError(f"{name} must be from 0 to {most}, not {getattr(self, name)}.")


_FACE = Recipe(
    backbone="resnet18",
    weights="none",
    size=(112, 112),
    dim=256,
    epochs=20,
    batch=256,
    optimiser="sgd",
    lr=0.1,
    later_lr=0.01,
    momentum=0.9,
    weight_decay=5e-4,
    schedule="cosine",
    warmup=0.05,
    flip=True,
    shift=0,
    erase=0.0,
    mirror=True,
    aligned=False,
    precision="float32",
)
PRESETS = {
    "face": _FACE,
    "person": replace(
        _FACE,
        backbone="resnet50.tv2_in1k",
        weights="hub",
        size=(256, 128),
        dim=2048,
        epochs=50,
        batch=64,
        optimiser="adam",
        lr=3.5e-4,
        later_lr=3.5e-4,
        shift=10,
        erase=0.5,
        mirror=False,
        aligned=True,
    ),
    "projector": replace(_FACE, later_lr=0.1, flip=False, mirror=False),
}


def recipe_for(preset: str, overrides: dict[str, Any]) -> Recipe:
    """The preset with `overrides`. `lr` alone keeps the preset's ratio between the two rates."""
    usual = PRESETS[one_of("preset", preset, PRESETS)]
    given = {name: value for name, value in overrides.items() if value is not None}
    for name in given:
        one_of("hyperparameter", name, [field.name for field in fields(Recipe)])
    if "lr" in given:
        lr = real_number("lr", given["lr"], 0)
        given.setdefault("later_lr", float(f"{lr * usual.later_lr / usual.lr:.12g}"))
    if "size" in given:
        given["size"] = Settings(size=given["size"]).size
    if "weights" in given:
        given["weights"] = str(given["weights"])
    backbone = given.get("backbone", "")
    if "." in backbone:  # A tag, as in resnet18.a1_in1k, or a file.
        given.setdefault("weights", "none" if ".py:" in backbone else "hub")
    return replace(usual, **given)
