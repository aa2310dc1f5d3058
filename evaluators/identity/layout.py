"""An experiment's folder: its record, and which of its runs have finished."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stream.errors import InputError
from stream.importers.experiment import read_record

_SUFFIXES = (".npz", ".mat")
Steps = dict[int, dict[str, Path]]  # Each step's sets.


def open_experiment(folder: Path) -> dict[str, Any]:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Name the one that train-continual wrote.")
    return read_record(folder)


def _numbered(folder: Path, word: str) -> dict[int, Path]:
    found: dict[int, Path] = {}
    for path in sorted(folder.iterdir()):
        match = re.fullmatch(rf"{word}[-_]?([0-9]{{1,9}})", path.name)
        if match and path.is_dir() and (other := found.setdefault(int(match[1]), path)) != path:
            raise InputError(f"{other} and {path} are the same {word}. Remove one.")
    return dict(sorted(found.items()))


def _sets(step: Path) -> dict[str, Path]:
    paths = sorted(step.glob("[!.]*"))
    files = {path.stem: path for path in paths if path.suffix in _SUFFIXES}
    return files | {
        p.name: p for p in paths if any(p.glob("manifest.json")) or any(p.glob("*_features.npy"))
    }


def _found(folder: Path) -> dict[str, dict[int, Steps]]:
    """By method and seed."""
    found: dict[str, dict[int, Steps]] = defaultdict(dict)
    for method in filter(Path.is_dir, sorted(folder.glob("[!.]*"))):
        for seed, home in _numbered(method, "seed").items():
            if 0 in (steps := _numbered(home, "step")):
                raise InputError(f"{steps[0]}: steps count from 1. Rename the folders.")
            found[method.name][seed] = {n: own for n, p in steps.items() if (own := _sets(p))}
    if not any(steps for seeds in found.values() for steps in seeds.values()):
        raise InputError(
            f"{folder} holds no embeddings like METHOD/seed-0/step-01/NAME.npz. Name a folder "
            "that train-continual wrote with --eval, or one laid out the same way."
        )
    return found


def finished_runs(
    folder: Path, record: dict[str, Any], warnings: list[str]
) -> Iterator[tuple[str, int, dict[int, Steps]]]:
    """Each method, its last step, and the seeds that have every set there."""
    found, runs = _found(folder), record.get("runs", {})
    for method in dict.fromkeys([*runs, *found]):
        seeds = found.get(method, {})
        reached = max((step for steps in seeds.values() for step in steps), default=1)
        planned = 1 if method in record.get("references", ()) else record.get("steps", 1)
        last = max(reached, planned)
        names = {name for steps in seeds.values() for sets in steps.values() for name in sets}
        done = {
            s: steps for s, steps in seeds.items() if names and names <= set(steps.get(last, ()))
        }
        begun = {*seeds, *range(runs[method] if isinstance(runs.get(method), int) else 0)}
        if left := sorted(begun - set(done)):
            listed = ", ".join(map(str, left))
            warnings.append(f"{method} has not finished step {last} for seed {listed}: left out.")
        if done:
            yield method, last, done
