"""The folder that `train-continual` writes and `score-identities steps` reads.

experiment.json
METHOD/seed-0/step-01/NAME     embeddings of the set NAME: a store, NAME.npz or NAME.mat
"""

from pathlib import Path
from typing import Any

from stream.errors import InputError
from stream.importers.text import read_json
from stream.limits import check_limit

FORMAT = 1
RECORD = "experiment.json"
_MAX_SEEDS = 1_000_000
_KINDS = {"steps": int, "trained": list, "references": list, "separate_ids": list, "runs": dict}


def step_folder(experiment: Path, method: str, seed: int, step: int) -> Path:
    """Steps count from 1."""
    return experiment / method / f"seed-{seed}" / f"step-{step:02d}"


def read_record(experiment: Path) -> dict[str, Any]:
    """Empty if there is none."""
    path = experiment / RECORD
    if not path.is_file():
        return {}
    record = read_json(path, "Correct or restore it.")
    if not isinstance(record, dict) or not isinstance(record.get("format"), int):
        raise InputError(f'{path} names no format. Make it an object with "format": {FORMAT}.')
    if record["format"] > FORMAT:
        raise InputError(f"{path} was written by a newer version. Upgrade replay-stream.")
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
