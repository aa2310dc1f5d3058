"""Scoring every step of an experiment's folder, and summing up over seeds."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from evaluators.identity.centres import centres
from evaluators.identity.distractors import distractors
from evaluators.identity.embeddings import Comparison, Embeddings, Scores
from evaluators.identity.loading import TRAINED, open_sets, query_and_gallery
from evaluators.identity.pairing import has_pairs, pairs_of
from evaluators.identity.pairs import verification
from evaluators.identity.retrieval import retrieval
from stream.errors import InputError
from stream.importers.experiment import RECORD, read_record
from stream.importers.identities import JUNK, check_unseen, identity_key
from stream.progress import progress

USUAL_SEEDS = 5
_SUFFIXES = (".npz", ".mat")
Steps = dict[int, dict[str, Path]]  # Each step's sets.


@dataclass(frozen=True)
class Rules:
    how: Comparison
    ap: str
    cameras: bool
    trained: Collection[object] | None
    separate_ids: Collection[str]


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


class _Scorer:
    """Checks that a set is the same in every run, and that it is unseen."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._seen: dict[str, tuple[Path, bytes]] = {}
        self.warnings: dict[tuple[str, str], str] = {}  # The first of each kind for a set.

    def _check(
        self, name: str, path: Path, sets: dict[str, Embeddings], sides: list[Embeddings]
    ) -> None:
        labels = [side.labels.tolist() for side in sides if side.labels is not None]
        content = [len(side) for side in sides], [sorted(map(str, own)) for own in labels]
        digest = hashlib.sha256(repr(content).encode()).digest()
        if (first := self._seen.setdefault(name, (path, digest)))[1] != digest:
            raise InputError(
                f"{path} and {first[0]} hold different rows or labels, so their scores cannot be "
                "compared. Embed the same images in both."
            )
        own = [
            sets[n].identities.tolist() for n in TRAINED if n in sets and sets[n] is not sides[0]
        ]
        if self._rules.trained is None and not own:
            self.warnings["", "unchecked"] = (
                "Nothing says which identities were trained on, so it is not checked that these "
                f"are unseen. List them in {RECORD}, or pass --trained FILE."
            )
        elif name not in self._rules.separate_ids and (own or first[0] == path):
            trained = set(self._rules.trained or ()).union(*own)
            check_unseen(trained, set().union(*labels), str(path), f"--separate-ids {name}")

    def __call__(self, name: str, path: Path) -> dict[str, float]:
        rules, sets = self._rules, open_sets(str(path))
        query, gallery = query_and_gallery(sets)
        self._check(name, path, sets, [query, *([gallery] if gallery else [])])
        others = set(gallery.labels.tolist()) if gallery and gallery.labels is not None else set()
        if has_pairs(query):
            scores = verification(query, pairs_of(query, None), [0.001])
            values = {"accuracy": scores["accuracy"], "TAR@0.001": scores["at_far"]["0.001"]["TAR"]}
        elif gallery and set(map(identity_key, others)) <= {str(JUNK)}:
            scores = distractors(query, gallery, rules.how)
            values = {"top1": scores["rank1"]}
        else:
            scores = retrieval(query, gallery, rules.how, rules.ap, rules.cameras)
            values = {key: scores[key] for key in ("top1", "mAP")}
            values["centre_top1"] = centres(query, gallery, rules.how)["top1"]
        for warning in scores["warnings"]:
            kind = re.sub(r"[^A-Za-z]", "", warning)[:24]
            self.warnings.setdefault((name, kind), f"{path}: {warning}")
        return {key: value for key, value in values.items() if value is not None}


def _summary(by_seed: dict[int, float]) -> Scores:
    values = list(by_seed.values())
    deviation = float(np.std(values, ddof=1)) if len(values) > 1 else None
    return {"mean": float(np.mean(values)), "deviation": deviation, "seeds": by_seed}


def _finished(
    found: dict[str, dict[int, Steps]], record: dict[str, Any], warnings: list[str]
) -> Iterator[tuple[str, int, dict[int, Steps]]]:
    """Each method, its last step, and the seeds that have every set there."""
    runs = record.get("runs", {})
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


def score_experiment(folder: Path, record: dict[str, Any], rules: Rules) -> Scores:
    warnings: list[str] = []
    if not (methods := list(_finished(_found(folder), record, warnings))):
        raise InputError(f"{warnings[0]} No run in {folder} has: let the training finish.")
    scorer, results = _Scorer(rules), []
    with progress("Scoring", sum(len(s) for *_, seeds in methods for s in seeds.values())) as task:
        for method, last, seeds in methods:
            values: dict[tuple[str, str], dict[int, dict[int, float]]] = defaultdict(dict)
            for seed, steps in seeds.items():
                for step, sets in steps.items():
                    for name, path in sets.items():
                        for score, value in scorer(name, path).items():
                            values[name, score].setdefault(step, {})[seed] = value
                    task.advance(0, 1)
            curves: dict[str, Scores] = defaultdict(dict)
            for (name, score), by_step in values.items():
                curves[name][score] = [{"step": n} | _summary(by_step[n]) for n in sorted(by_step)]
            reference = method in record.get("references", ()) and record.get("steps") != 1
            marks = [f"fewer than {USUAL_SEEDS} seeds"] * (len(seeds) < USUAL_SEEDS)
            marks += ["reference, trained once" if reference else "single step"] * (last == 1)
            final = {
                name: {s: curve[-1] for s, curve in own.items()} for name, own in curves.items()
            }
            about = {"method": method, "steps": last, "seeds": list(seeds), "marks": marks}
            results.append(about | {"final": final, "curves": dict(curves)})
    warnings += scorer.warnings.values()
    return {"results": results, "metric": rules.how.metric, "ap": rules.ap, "warnings": warnings}


def open_experiment(folder: Path) -> dict[str, Any]:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Name the one that train-continual wrote.")
    return read_record(folder)
