"""The public entry to step-wise training. It checks its arguments before it imports torch."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from extract.continual.options import TRAIN, UNSEEN, USUAL_SEEDS, TrainingOptions
from stream.errors import InputError, checked_part, one_of, real_number, whole_number
from stream.runtime.extras import require
from stream.runtime.machine import checked_threads

Place = str | os.PathLike[str]


def _paths(given: Mapping[str, Place] | None, known: Collection[str]) -> dict[str, Path]:
    paths = (given or {}).items()
    return {one_of("set", name, known): Path(path).expanduser() for name, path in paths}


def _check_unseen_share(share: float, names: Collection[str], split: Place | None) -> None:
    if not 0 < real_number("unseen_share", share, 0) < 1:
        raise InputError(f"--unseen-share must be above 0 and below 1, such as 0.2, not {share}.")
    if UNSEEN in names:
        raise InputError(f"--unseen-share makes the set '{UNSEEN}'. Give your --eval another name.")
    if split is not None:
        raise InputError(
            "--split lists the identities to train on, so none can be drawn from them. Leave out "
            "--split or --unseen-share."
        )


def train_continual(
    source: Place,
    out: Place,
    *,
    evals: Mapping[str, Place] | None = None,
    distractors: Mapping[str, Place] | None = None,
    images: Mapping[str, Place] | None = None,
    landmarks: Mapping[str, Place] | None = None,
    layouts: Mapping[str, str] | None = None,
    separate_ids: Collection[str] = (),
    unseen_share: float | None = None,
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

    The mappings go by the names in `evals`; in `images`, `landmarks` and `layouts`, "train" is
    `source`. `hyperparameters` override the preset, as in `epochs=10`.
    """
    names = list(evals or {})
    for name in names:
        if not re.fullmatch(r"\w[\w-]{0,63}", name) or name == TRAIN:
            raise InputError(
                f"'{name}' cannot name a set. Use letters, digits, - and _, and not '{TRAIN}'."
            )
    for name in separate_ids:
        one_of("set", name, names or ["test"])
    if unseen_share is not None:
        _check_unseen_share(unseen_share, names, split)
    sets = [TRAIN, *names, *(f"{name}.distractors" for name in distractors or {})]
    options = TrainingOptions(
        source=Path(source),
        out=Path(out),
        evals=_paths(evals, names),
        distractors=_paths(distractors, names),
        images=_paths(images, sets),
        landmarks=_paths(landmarks, sets),
        layouts={one_of("set", name, sets): own for name, own in (layouts or {}).items()},
        separate_ids=separate_ids,
        unseen_share=None if unseen_share is None else float(unseen_share),
        methods=[methods] if isinstance(methods, str) else methods,
        steps=None if steps is None else whole_number("steps", steps, 1),
        split=None if split is None else Path(split),
        seeds=whole_number("seeds", seeds, 1),
        preset=preset,
        hyperparameters=hyperparameters,
        part=checked_part(part or (1, 1)),
        device=device,
        threads=checked_threads(threads),
    )
    require("extract", "Training")
    from extract.continual.experiment import run_experiment

    run_experiment(options)
