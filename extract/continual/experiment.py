"""A whole experiment, in `run_experiment`: open and check everything, record it, and train.

Its record, experiment.json, says what was trained and how, so that a rerun continues the same one.
"""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from extract.continual.methods import REFERENCES, methods_named
from extract.continual.model import TrainableBackbone, backbone_for
from extract.continual.options import (
    FOR_IMAGES,
    TRAIN,
    USUAL_STEPS,
    Recipe,
    TrainingOptions,
    recipe_for,
)
from extract.continual.readers import Decoder
from extract.continual.runs import ExperimentRuns
from extract.continual.sets import (
    IdentitySet,
    hold_out,
    is_stored,
    open_evals,
    open_set,
    training_split,
)
from extract.continual.steps import Steps, listed_steps, seeded_steps
from extract.continual.trainer import Trainer
from extract.network.devices import devices_named, full_float32, memory_reported
from extract.settings import changes, flag
from extract.sources.source import digest_of_texts
from stream.errors import InputError
from stream.importers.experiment import FORMAT, RECORD, read_record
from stream.runtime.atomic import discard_partials, locked, replacing
from stream.runtime.machine import usable_memory
from stream.runtime.progress import log
from stream.store.columns import coded

_CHANGED = {
    "recipe": "another --{option}",
    "data": "another {name}",
    "methods": "other code or options for the method '{name}'",
    "evals": "another set as '{name}'",
}


def _recipe(options: TrainingOptions) -> Recipe:
    stored = is_stored(options.source)
    preset = options.preset or ("projector" if stored else "person")
    if preset == "projector" and not stored:
        raise InputError("The preset 'projector' needs a store. For images, pass face or person.")
    unused = [flag(name) for name in FOR_IMAGES if options.hyperparameters.get(name) is not None]
    if stored and unused:
        log.warning("%s holds features. Not used: %s.", options.source, ", ".join(unused))
    log.info("Preset: %s.", preset)
    return recipe_for(preset, options.hyperparameters)


def _steps(options: TrainingOptions, identities: NDArray[Any]) -> tuple[list[Steps], str]:
    """Each seed's steps, and what tells this way of dividing them from another."""
    count = options.steps or USUAL_STEPS
    usual = options.source / f"split_{count}_step.txt"
    path = options.split
    if path is None and options.unseen_share is None and usual.is_file():
        path = usual
    if path is None:
        return [seeded_steps(identities, count, seed) for seed in range(options.seeds)], "seeded"
    steps = listed_steps(identities, path)
    if len(steps) != count and (options.steps or not options.split):
        raise InputError(f"{path} lists {len(steps)} steps, not {count}. Change it or --steps.")
    log.info("Taking the steps from %s.", path)
    return [steps] * options.seeds, digest_of_texts(str(step.tolist()) for step in steps)


def _backbone(recipe: Recipe, source: IdentitySet) -> TrainableBackbone:
    if source.width:
        return TrainableBackbone(torch.nn.Identity, source.width)
    with TemporaryDirectory() as folder:
        return backbone_for(recipe, Path(folder, "backbone"))


def _recorded(recipe: Recipe, backbone: TrainableBackbone, source: IdentitySet) -> dict[str, Any]:
    """The recipe as the record holds it. Files are known by their content, not by their place."""
    fields = asdict(recipe)
    if source.width:
        return {name: value for name, value in fields.items() if name not in FOR_IMAGES}
    if backbone.file:
        fields["backbone"] = f"{recipe.backbone.rpartition(':')[2]} sha256:{backbone.digest}"
    elif backbone.digest:
        fields["weights"] = f"sha256:{backbone.digest}"
    return fields


def _update_record(folder: Path, now: dict[str, Any]) -> None:
    """Write the record. A rerun may add methods, seeds and scored sets, and change nothing else."""
    if folder.is_file():
        raise InputError(f"{folder} is a file, but an experiment is a folder. Choose another name.")
    folder.mkdir(parents=True, exist_ok=True)
    now = json.loads(json.dumps({"format": FORMAT} | now))
    with locked(folder, wait=True):
        before = read_record(folder)
        if "recipe" not in before and (others := sorted(folder.glob("[!.]*"))):
            raise InputError(
                f"{folder} holds other files, such as {others[0]}. Choose a new or an empty folder."
            )
        if "data" in before:  # Version 0.1.0 had no such option, and held nothing out.
            before["data"] = {"--unseen-share": None} | before["data"]
        for part, described in _CHANGED.items():
            earlier = before.get(part, {})
            if changed := [name for name in changes(earlier, now[part]) if name in earlier]:
                other = described.format(name=changed[0], option=changed[0].replace("_", "-"))
                raise InputError(
                    f"{folder} was begun with {other}. Run it as it was begun "
                    f"(see {RECORD} there), or choose another folder."
                )
            now[part] = earlier | now[part]
        runs = before.get("runs", {})
        now["runs"] = runs | {n: max(count, runs.get(n, 0)) for n, count in now["runs"].items()}
        now["separate_ids"] = sorted({*before.get("separate_ids", []), *now["separate_ids"]})
        discard_partials(folder / RECORD)
        if now != before:
            with replacing(folder / RECORD) as temporary:
                temporary.write_text(json.dumps(now, indent=1) + "\n")


@contextmanager
def _torch_borrowed(threads: int) -> Iterator[None]:
    """Sets torch up for training, and gives the caller its threads and random state back."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with torch.random.fork_rng(devices=[]), memory_reported():
            yield
    finally:
        torch.set_num_threads(before)


def run_experiment(options: TrainingOptions) -> None:
    """Do this part's share of the methods x seeds, skipping what the folder already holds."""
    device = devices_named(options.device)[0]
    with (
        _torch_borrowed(options.threads),
        nullcontext() if device == "cpu" else full_float32(),
        ThreadPoolExecutor(options.threads) as pool,
        ThreadPoolExecutor(1) as background,
    ):
        recipe, methods = _recipe(options), methods_named(options.methods)

        decoder = Decoder(recipe, pool, usable_memory() // 4)
        places = options.images.get(TRAIN), options.landmarks.get(TRAIN), options.layouts.get(TRAIN)
        source = open_set(options.source, decoder, *places, trained=True)
        unseen = None
        if options.unseen_share is not None:
            source, unseen = hold_out(source, options.unseen_share)
        training = training_split(source)
        names, identities = coded(training.columns["labels"])
        steps, division = _steps(options, names)
        evals, fingerprints = open_evals(options, source, unseen, decoder)
        for split in (training, *(split for own in evals.values() for split in own.values())):
            split.reader.read(np.arange(0, len(split), -(-len(split) // 16)))  # Fail now, if ever.
        backbone = _backbone(recipe, source)

        record = {
            "steps": len(steps[0]),
            "runs": {method.name: options.seeds for method in methods},
            "references": REFERENCES,
            "separate_ids": list(options.separate_ids),
            "recipe": _recorded(recipe, backbone, source),
            "methods": {method.name: method.record for method in methods},
            "data": {
                "source": source.fingerprint,
                "--steps": len(steps[0]),
                "--split": division,
                "--unseen-share": options.unseen_share,
            },
            "evals": fingerprints,
            "trained": names[np.sort(np.concatenate(steps[0]))].tolist(),
        }
        has_spare_core = options.threads > 1 or device != "cpu"
        trainer = Trainer(recipe, backbone, device, background if has_spare_core else None)
        labels = identities.astype(np.int64)
        runs = ExperimentRuns(options.out, trainer, training.reader, labels, evals, methods)
        number, parts = options.part
        every_run = [(method, seed) for method in methods for seed in range(options.seeds)]
        share = every_run[number - 1 :: parts]
        for method, seed in share:
            runs.check_files(method, seed, len(steps[seed]))
        _update_record(options.out, record)

        sizes = f"{len(training):,} rows of {len(names):,} identities"
        log.info("Training on %s: %s.", device, sizes)
        for method, seed in share:
            if method is methods[0]:  # So each seed falls to one part.
                runs.embed_untrained(seed)
        for method, seed in share:
            runs.run(method, seed, steps[seed])
