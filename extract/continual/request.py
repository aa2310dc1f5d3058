"""The public entry to step-wise training. It checks its arguments before it imports torch."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stream.errors import InputError, checked_part, one_of, whole_number
from stream.runtime.extras import require
from stream.runtime.machine import usable_threads

Place = str | os.PathLike[str]
USUAL_STEPS, USUAL_SEEDS = 5, 5
TRAIN = "train"  # Names SOURCE where the other sets go by their names.


@dataclass(frozen=True)
class Request:
    """The arguments of `train_continual`."""

    source: Path
    out: Path
    evals: dict[str, Path]
    distractors: dict[str, Path]
    images: dict[str, Path]
    landmarks: dict[str, Path]
    separate_ids: Collection[str]
    methods: Sequence[str]
    steps: int | None
    split: Path | None
    seeds: int
    preset: str | None
    overrides: dict[str, Any]
    part: tuple[int, int]
    device: str
    threads: int


def _paths(given: Mapping[str, Place] | None, known: Collection[str]) -> dict[str, Path]:
    paths = (given or {}).items()
    return {one_of("set", name, known): Path(path).expanduser() for name, path in paths}


def train_continual(
    source: Place,
    out: Place,
    *,
    evals: Mapping[str, Place] | None = None,
    distractors: Mapping[str, Place] | None = None,
    images: Mapping[str, Place] | None = None,
    landmarks: Mapping[str, Place] | None = None,
    separate_ids: Collection[str] = (),
    methods: Sequence[str] = (),
    steps: int | None = None,
    split: Place | None = None,
    seeds: int = USUAL_SEEDS,
    preset: str | None = None,
    part: tuple[int, int] | None = None,
    device: str = "auto",
    threads: int | None = None,
    **hyperparameters: Any,
) -> None:
    """Train on `source` in steps and fill `out`, as `train-continual` does, or resume doing so.

    The mappings go by the names in `evals`; in `images` and `landmarks`, "train" is `source`.
    `hyperparameters` override the preset, as in `epochs=10`.
    """
    names = list(evals or {})
    for name in names:
        if not re.fullmatch(r"\w[\w-]{0,63}", name) or name == TRAIN:
            raise InputError(
                f"'{name}' cannot name a set. Use letters, digits, - and _, and not '{TRAIN}'."
            )
    for name in separate_ids:
        one_of("set", name, names or ["test"])
    sets = [TRAIN, *names, *(f"{name}.distractors" for name in distractors or {})]
    request = Request(
        Path(source),
        Path(out),
        _paths(evals, names),
        _paths(distractors, names),
        _paths(images, sets),
        _paths(landmarks, sets),
        separate_ids,
        [methods] if isinstance(methods, str) else methods,
        None if steps is None else whole_number("steps", steps, 1),
        None if split is None else Path(split),
        whole_number("seeds", seeds, 1),
        preset,
        hyperparameters,
        checked_part(part or (1, 1)),
        device,
        usable_threads() if threads is None else whole_number("threads", threads, 1),
    )
    require("extract", "Training")
    from extract.continual.job import carry_out

    carry_out(request)
