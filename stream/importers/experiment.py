"""The folder that `train-continual` writes and `score-identities steps` reads.

experiment.json
METHOD/seed-0/step-01/NAME     embeddings of the set NAME: a store, NAME.npz or NAME.mat
untrained/seed-0/NAME          the same set before any training, if it was embedded
"""

from pathlib import Path
from typing import Any

from stream.errors import InputError
from stream.runtime.formats import read_json, reading
from stream.runtime.limits import check_limit

FORMAT = 1
RECORD = "experiment.json"
UNTRAINED = "untrained"
_MAX_SEEDS = 1_000_000
_KINDS = {"steps": int, "trained": list, "references": list, "separate_ids": list, "runs": dict}


def step_folder(experiment: Path, method: str, seed: int, step: int) -> Path:
    """Where one step's files lie. Steps count from 1."""
    return experiment / method / f"seed-{seed}" / f"step-{step:02d}"


def untrained_folder(experiment: Path, seed: int) -> Path:
    """Where the sets lie as the backbone embeds them before any training."""
    return experiment / UNTRAINED / f"seed-{seed}"


def read_record(experiment: Path) -> dict[str, Any]:
    """The experiment's record, which is empty if it has none."""
    path = experiment / RECORD
    if not path.is_file():
        return {}
    with reading(path, f'Restore it, or make it a JSON object with "format": {FORMAT}.'):
        record = read_json(path, FORMAT)
    for name, kind in _KINDS.items():
        if not isinstance(record.get(name, kind()), kind):
            raise InputError(
                f"In {path}, '{name}' must be of the type {kind.__name__}. Correct it."
            )
    if any(isinstance(label, list | dict) for label in record.get("trained", ())):
        raise InputError(f"In {path}, 'trained' must list numbers or texts. Correct it.")
    for method, seeds in record.get("runs", {}).items():
        if isinstance(seeds, int):
            check_limit(f"In {path}, '{method}'", seeds, "seeds", _MAX_SEEDS, "Correct it.")
    return record
