"""An experiment's runs, each one method under one seed: its steps' weights and embeddings.

What the folder already holds is not made again.
"""

import os
import shutil
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from extract.continual.methods import Method
from extract.continual.model import Model, check_weights
from extract.continual.readers import Numbers, RowReader
from extract.continual.sets import SetSplit
from extract.continual.steps import Steps
from extract.continual.trainer import StepRows, Trainer, read_checkpoint
from extract.network.devices import Mismatch
from extract.own_code import blamed
from stream.errors import InputError
from stream.importers.experiment import step_folder, untrained_folder
from stream.runtime.atomic import discard_partials, locked, remove, replacing, sync
from stream.runtime.limits import MAX_DIM
from stream.runtime.progress import log, progress
from stream.store.checks import checked_features, rows_of
from stream.store.manifest import MANIFEST
from stream.store.shards import ShardRows
from stream.store.writer import editing, usual_shard_rows

WEIGHTS, CHECKPOINT = "weights.safetensors", "checkpoint.pt"


def _link_or_copy(source: Path, target: Path) -> None:
    if source.is_dir():
        target.mkdir()
        for path in source.iterdir():
            _link_or_copy(path, target / path.name)
        return
    try:
        os.link(source, target)
    except OSError:  # This file system has no hard links.
        shutil.copyfile(source, target)
        sync(target)


@contextmanager
def _undone_on_mismatch(
    folder: Path, names: Iterable[str], rewritten: Iterable[str] = ()
) -> Iterator[None]:
    """If a GPU fails its check, removes the `names` that the block made, and any `rewritten`."""
    new = [folder / name for name in names if not (folder / name).exists()]
    new += [folder / name for name in rewritten]
    try:
        yield
    except Mismatch as mismatch:
        for path in filter(Path.exists, reversed(new)):
            remove(path)
        raise InputError(
            f"{mismatch} What this run added to {folder} is removed. Run the command again with "
            "another --device, or with --device cpu."
        ) from None


def _same_weights(first: Model, second: Model) -> bool:
    pairs = zip(
        first.backbone.state_dict().values(), second.backbone.state_dict().values(), strict=True
    )
    return all(torch.equal(ours, theirs) for ours, theirs in pairs)


@dataclass(frozen=True)
class ExperimentRuns:
    """Fills an experiment's folder, a run at a time."""

    folder: Path
    trainer: Trainer
    reader: RowReader  # Of the training rows.
    identities: Numbers  # Of each training row.
    evals: dict[str, dict[str, SetSplit]]
    methods: Sequence[Method]

    def _labels(self, learned: Numbers) -> Numbers:
        """Each training row's place among the identities `learned` in a step, or -1."""
        labels = np.full(self.identities.max() + 1, -1)
        labels[learned] = np.arange(len(learned))
        return labels[self.identities]

    def _borrow_first_step(self, seed: int, folder: Path) -> None:
        """Link another method's first step: with no old model, the built-in losses are the same."""
        usual = [method for method in self.methods if method.usual_start]
        for other in (step_folder(self.folder, method.name, seed, 1) for method in usual):
            for name in (WEIGHTS, *self.evals):
                if (folder / name).exists() or not (other / name).exists():
                    continue
                if name == WEIGHTS or (folder / WEIGHTS).samefile(other / WEIGHTS):
                    with replacing(folder / name, durable=False) as temporary:
                        _link_or_copy(other / name, temporary)

    def _shards(
        self, model: Model, width: int, split: SetSplit, place: Path
    ) -> Generator[ShardRows]:
        size = usual_shard_rows(width, itemsize=4)
        with progress(f"Embedding {place.name}", len(split)) as task:
            for first in range(0, len(split), size):
                rows, pieces = np.arange(first, min(first + size, len(split))), []
                for piece in self.trainer.embeddings(model, split.reader, rows, str(place)):
                    pieces.append(piece)
                    task.advance(len(piece))
                features = checked_features(np.concatenate(pieces), rows_of(str(place), first))
                yield {"features": features} | {n: c[rows] for n, c in split.columns.items()}

    def _embed(self, model: Model, width: int, name: str, folder: Path) -> None:
        with replacing(folder / name, durable=False) as temporary, editing(temporary) as edit:
            for stored_as, split in self.evals[name].items():
                shards = self._shards(model, width, split, folder / name)
                edit.write(stored_as, shards, {"by": "train-continual"}, "create", name)

    def _step(self, method: Method, step: StepRows, folder: Path) -> None:
        for name in (WEIGHTS, CHECKPOINT, *self.evals):
            discard_partials(folder / name)
        if step.number == 1 and method.usual_start:
            self._borrow_first_step(step.seed, folder)
        missing = [name for name in self.evals if not (folder / name).exists()]
        if missing or not (folder / WEIGHTS).exists():
            model = self.trainer.new_model(step.seed)
            if (folder / WEIGHTS).exists():
                model.load(folder / WEIGHTS)
            else:
                if step.number > 1:
                    before = step_folder(self.folder, method.name, step.seed, step.number - 1)
                    model.load(before / WEIGHTS)
                self.trainer.fit(model, method.loss, step, folder / CHECKPOINT)
                model.save(folder / WEIGHTS)
            for name in missing:
                self._embed(model, self.trainer.recipe.dim, name, folder)
        (folder / CHECKPOINT).unlink(missing_ok=True)

    def check_files(self, method: Method, seed: int, steps: int) -> None:
        """Before any work: raise if a file that this run would take for its own is another's."""
        folders = [step_folder(self.folder, method.name, seed, n) for n in range(1, steps + 1)]
        for folder in folders:
            if (folder / WEIGHTS).exists():
                check_weights(folder / WEIGHTS)
            if (folder / CHECKPOINT).exists():
                with suppress(FileNotFoundError):  # Another process has just finished that step.
                    read_checkpoint(folder / CHECKPOINT)
        for folder in (*folders, untrained_folder(self.folder, seed)):
            for path in (folder / name for name in self.evals):
                if path.exists() and not (path / MANIFEST).exists():
                    raise InputError(
                        f"{path} is not from train-continual. Move it, or rename the set."
                    )

    def embed_untrained(self, seed: int) -> None:
        """Embed each set with the backbone alone, as this seed's runs begin with it.

        A backbone that begins the same under every seed, as a pretrained one does, is embedded
        under seed 0 only.
        """
        folder, backbone = untrained_folder(self.folder, seed), self.trainer.backbone
        if all((folder / name).exists() for name in self.evals):
            return
        if backbone.width > MAX_DIM:
            log.warning(
                "The untrained backbone's features are too wide to store, and are left out."
            )
            return
        with blamed(backbone.file):
            model = self.trainer.new_model(seed)
            if seed and _same_weights(model, self.trainer.new_model(0)):
                return
            model.remove_neck()
            folder.mkdir(parents=True, exist_ok=True)
            with locked(folder, wait=True), _undone_on_mismatch(folder, self.evals):
                for name in self.evals:
                    discard_partials(folder / name)
                    if not (folder / name).exists():
                        self._embed(model, backbone.width, name, folder)

    def run(self, method: Method, seed: int, steps: Steps) -> None:
        once = {"first-step": steps[:1], "joint": [np.sort(np.concatenate(steps))]}
        steps = once.get(method.name, steps)
        home = step_folder(self.folder, method.name, seed, 1).parent
        home.mkdir(parents=True, exist_ok=True)
        with locked(home), blamed(self.trainer.backbone.file), blamed(method.file):
            for number, learned in enumerate(steps, 1):
                title = f"{method.name}, seed {seed}, step {number} of {len(steps)}"
                folder = step_folder(self.folder, method.name, seed, number)
                folder.mkdir(exist_ok=True)
                step = StepRows(self.reader, self._labels(learned), seed, number, title)
                with _undone_on_mismatch(folder, [WEIGHTS, *self.evals], [CHECKPOINT]):
                    self._step(method, step, folder)
