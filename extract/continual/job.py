"""From a request to its runs: open and check everything, record it, and do this part's share."""

from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from extract.continual.evals import open_evals
from extract.continual.fitting import Trainer
from extract.continual.inputs import Decoding
from extract.continual.methods import REFERENCES, methods_named
from extract.continual.model import Backbone, backbone_for
from extract.continual.recipe import FOR_IMAGES, Recipe, recipe_for
from extract.continual.record import update_record
from extract.continual.request import TRAIN, USUAL_STEPS, Request
from extract.continual.runs import Experiment
from extract.continual.sets import is_stored, open_set, training_part
from extract.continual.steps import Steps, listed_steps, seeded_steps
from extract.network.devices import devices_named, memory_reported
from extract.settings import flag
from extract.sources.source import digest_of_texts
from stream.errors import InputError
from stream.runtime.machine import usable_memory
from stream.runtime.progress import log
from stream.store.columns import coded


def _recipe(request: Request) -> Recipe:
    stored = is_stored(request.source)
    preset = request.preset or ("projector" if stored else "person")
    if preset == "projector" and not stored:
        raise InputError("The preset 'projector' needs a store. For images, pass face or person.")
    unused = [flag(name) for name in FOR_IMAGES if request.overrides.get(name) is not None]
    if stored and unused:
        log.warning("%s holds features. Not used: %s.", request.source, ", ".join(unused))
    log.info("Preset: %s.", preset)
    return recipe_for(preset, request.overrides)


def _steps(request: Request, identities: NDArray[Any]) -> tuple[list[Steps], str]:
    """Each seed's steps, and what tells this way of dividing them from another."""
    count = request.steps or USUAL_STEPS
    usual = request.source / f"split_{count}_step.txt"
    if not (path := request.split or (usual if usual.is_file() else None)):
        return [seeded_steps(identities, count, seed) for seed in range(request.seeds)], "seeded"
    steps = listed_steps(identities, path)
    if len(steps) != count and (request.steps or not request.split):
        raise InputError(f"{path} lists {len(steps)} steps, not {count}. Change it or --steps.")
    log.info("Taking the steps from %s.", path)
    return [steps] * request.seeds, digest_of_texts(str(step.tolist()) for step in steps)


def _recorded(recipe: Recipe, backbone: Backbone, stored: bool) -> dict[str, Any]:
    """Files are known by their content, and not by their place."""
    fields = asdict(recipe)
    if backbone.file:
        fields["backbone"] = f"{recipe.backbone.rpartition(':')[2]} sha256:{backbone.digest}"
    elif backbone.digest:
        fields["weights"] = f"sha256:{backbone.digest}"
    return {name: v for name, v in fields.items() if not (stored and name in FOR_IMAGES)}


def _made(folder: Path) -> Path:
    if folder.is_file():
        raise InputError(f"{folder} is a file, but an experiment is a folder. Choose another name.")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _carry_out(request: Request, pool: Executor, reader: Executor) -> None:
    recipe, methods = _recipe(request), methods_named(request.methods)
    device = devices_named(request.device)[0]
    decoding = Decoding(recipe, pool, usable_memory() // 4)
    places = request.images.get(TRAIN), request.landmarks.get(TRAIN)
    source = open_set(request.source, decoding, *places, trained=True)
    training = training_part(source)
    names, identities = coded(training.columns["labels"])
    steps, division = _steps(request, names)
    evals, fingerprints = open_evals(request, source, decoding)
    for part in (training, *(part for parts in evals.values() for part in parts.values())):
        part.inputs.read(np.arange(0, len(part), -(-len(part) // 16)))  # Fail now, if at all.
    if source.width:
        backbone = Backbone(torch.nn.Identity, source.width)
    else:
        with TemporaryDirectory() as folder:
            backbone = backbone_for(recipe, Path(folder, "backbone"))
    record = {
        "steps": len(steps[0]),
        "runs": {method.name: request.seeds for method in methods},
        "references": REFERENCES,
        "separate_ids": list(request.separate_ids),
        "recipe": _recorded(recipe, backbone, bool(source.width)),
        "methods": {method.name: method.record for method in methods},
        "data": {"source": source.fingerprint, "--steps": len(steps[0]), "--split": division},
        "evals": fingerprints,
        "trained": names[np.sort(np.concatenate(steps[0]))].tolist(),
    }
    update_record(_made(request.out), record)
    log.info(
        "Training on %s: %s rows of %s identities.",
        device,
        *map("{:,}".format, (len(training), len(names))),
    )
    ahead = reader if request.threads > 1 or device != "cpu" else None
    trainer = Trainer(recipe, backbone, device, ahead)
    labels = identities.astype(np.int64)
    experiment = Experiment(request.out, trainer, training.inputs, labels, evals, methods)
    runs = [(method, seed) for method in methods for seed in range(request.seeds)]
    number, parts = request.part
    for method, seed in runs[number - 1 :: parts]:
        experiment.run(method, seed, steps[seed])


def carry_out(request: Request) -> None:
    threads = torch.get_num_threads()
    torch.set_num_threads(request.threads)
    try:
        with (
            ThreadPoolExecutor(request.threads) as pool,
            ThreadPoolExecutor(1) as reader,
            torch.random.fork_rng(devices=[]),
            memory_reported(),
        ):
            _carry_out(request, pool, reader)
    finally:
        torch.set_num_threads(threads)
