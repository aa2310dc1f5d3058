"""Every step of an experiment's folder: which runs have finished, and their scores over seeds."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from evaluators.identity.centres import centres
from evaluators.identity.distractors import distractors
from evaluators.identity.embeddings import Comparison, RetrievalRules, Scores
from evaluators.identity.files import Sides, open_sides
from evaluators.identity.pairs import has_pairs, pairs_of, verification
from evaluators.identity.retrieval import retrieval
from stream.errors import InputError
from stream.importers.experiment import RECORD, UNTRAINED, read_record
from stream.importers.identities import check_unseen, is_junk
from stream.runtime.progress import Task, progress

USUAL_SEEDS = 5
_SUFFIXES = (".npz", ".mat")
SetPaths = dict[str, Path]  # By the set's name.
StepPaths = dict[int, SetPaths]  # By step.


@dataclass(frozen=True, kw_only=True)
class StepOptions:
    """The options of `score-identities steps`."""

    how: Comparison
    rules: RetrievalRules
    trained: Collection[object] | None  # In place of the record's list.
    separate_ids: Collection[str]  # Besides the record's.


@dataclass(frozen=True)
class FinishedRuns:
    """One method's seeds that have every set at its last step."""

    method: str
    last_step: int
    seeds: dict[int, StepPaths]


@dataclass(frozen=True)
class ExperimentFiles:
    """What an experiment's folder holds, before any of it is scored."""

    record: dict[str, Any]
    methods: list[FinishedRuns]
    untrained: dict[int, SetPaths]  # By seed.
    warnings: list[str]

    def sets(self) -> list[str]:
        """The name of each set, once for every time that it was embedded."""
        steps = (steps for runs in self.methods for steps in runs.seeds.values())
        folders = [*(sets for own in steps for sets in own.values()), *self.untrained.values()]
        return [name for sets in folders for name in sets]


def _numbered(folder: Path, word: str) -> dict[int, Path]:
    found: dict[int, Path] = {}
    for path in sorted(folder.iterdir()):
        match = re.fullmatch(rf"{word}[-_]?([0-9]{{1,9}})", path.name)
        if match and path.is_dir() and (other := found.setdefault(int(match[1]), path)) != path:
            raise InputError(f"{other} and {path} are the same {word}. Remove one.")
    return dict(sorted(found.items()))


def _sets(folder: Path) -> SetPaths:
    paths = sorted(folder.glob("[!.]*"))
    files = {path.stem: path for path in paths if path.suffix in _SUFFIXES}
    return files | {
        p.name: p for p in paths if any(p.glob("manifest.json")) or any(p.glob("*_features.npy"))
    }


def _begun_runs(folder: Path) -> dict[str, dict[int, StepPaths]]:
    """The sets that the folder holds, by method and seed."""
    found: dict[str, dict[int, StepPaths]] = defaultdict(dict)
    for method in filter(Path.is_dir, sorted(folder.glob("[!.]*"))):
        for seed, home in _numbered(method, "seed").items():
            steps = _numbered(home, "step")
            if 0 in steps:
                raise InputError(f"{steps[0]}: steps count from 1. Rename the folders.")
            if steps or method.name != UNTRAINED:
                found[method.name][seed] = {n: own for n, p in steps.items() if (own := _sets(p))}
    if not any(steps for seeds in found.values() for steps in seeds.values()):
        raise InputError(
            f"{folder} holds no embeddings like METHOD/seed-0/step-01/NAME.npz. Name a folder "
            "that train-continual wrote with --eval, or one laid out the same way."
        )
    return found


def _untrained(folder: Path, methods: list[FinishedRuns]) -> dict[int, SetPaths]:
    """The sets that were embedded before any training, of those that a method has too."""
    if not (folder / UNTRAINED).is_dir():
        return {}
    finals = (steps[runs.last_step] for runs in methods for steps in runs.seeds.values())
    names = {name for sets in finals for name in sets}
    seeds = {
        seed: {name: path for name, path in _sets(home).items() if name in names}
        for seed, home in _numbered(folder / UNTRAINED, "seed").items()
    }
    return {seed: sets for seed, sets in seeds.items() if sets}


def open_experiment(folder: Path) -> ExperimentFiles:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Name the one that train-continual wrote.")
    record = read_record(folder)
    found, runs = _begun_runs(folder), record.get("runs", {})
    methods, warnings = [], []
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
            methods.append(FinishedRuns(method, last, done))
    if not methods:
        raise InputError(f"{warnings[0]} No run in {folder} has: let the training finish.")
    return ExperimentFiles(record, methods, _untrained(folder, methods), warnings)


class _SetScorer:
    """Scores each set by what it holds. Checks that it is unseen, and the same in every run."""

    def __init__(self, options: StepOptions, record: dict[str, Any], task: Task) -> None:
        self._how, self._rules, self._task = options.how, options.rules, task
        self._trained = record.get("trained") if options.trained is None else options.trained
        self._separate_ids = {*options.separate_ids, *record.get("separate_ids", ())}
        self._first_seen: dict[str, tuple[Path, bytes]] = {}
        self.warnings: dict[tuple[str, str], str] = {}  # The first of each kind for a set.

    def _check(self, name: str, path: Path, sides: Sides) -> None:
        labels = [side.labels.tolist() for side in sides.sets if side.labels is not None]
        content = [len(side) for side in sides.sets], [sorted(map(str, own)) for own in labels]
        digest = hashlib.sha256(repr(content).encode()).digest()
        first_path, first_digest = self._first_seen.setdefault(name, (path, digest))
        if first_digest != digest:
            raise InputError(
                f"{path} and {first_path} hold different rows or labels, so their scores cannot be "
                "compared. Embed the same images in both."
            )
        own = [column.tolist() for column in sides.trained]
        if self._trained is None and not own:
            self.warnings["", "unchecked"] = (
                "Nothing says which identities were trained on, so it is not checked that these "
                f"are unseen. List them in {RECORD}, or pass --trained FILE."
            )
        elif name not in self._separate_ids and (own or first_path == path):
            trained = set(self._trained or ()).union(*own)
            check_unseen(trained, set().union(*labels), str(path), f"--separate-ids {name}")

    def __call__(self, name: str, path: Path) -> dict[str, float]:
        sides = open_sides(str(path))
        self._check(name, path, sides)
        query, gallery = sides.query, sides.gallery
        others = set(gallery.labels.tolist()) if gallery and gallery.labels is not None else set()
        if has_pairs(query):
            scores = verification(query, pairs_of(query, None), [0.001])
            values = {"accuracy": scores["accuracy"], "TAR@0.001": scores["at_far"]["0.001"]["TAR"]}
        elif gallery and all(map(is_junk, others)):
            scores = distractors(query, gallery, self._how)
            values = {"top1": scores["rank1"]}
        else:
            scores = retrieval(query, gallery, self._how, self._rules)
            values = {key: scores[key] for key in ("top1", "mAP")}
            values["centre_top1"] = centres(query, gallery, self._how)["top1"]
        for warning in scores["warnings"]:
            kind = re.sub(r"[^A-Za-z]", "", warning)[:24]
            self.warnings.setdefault((name, kind), f"{path}: {warning}")
        self._task.advance(0, 1)
        return {key: value for key, value in values.items() if value is not None}


def _over_seeds(seeds: dict[int, SetPaths], scorer: _SetScorer) -> dict[str, Scores]:
    """Each score's mean and deviation, by set and score."""
    values: dict[tuple[str, str], dict[int, float]] = defaultdict(dict)
    for seed, sets in seeds.items():
        for name, path in sets.items():
            for score, value in scorer(name, path).items():
                values[name, score][seed] = value
    points: dict[str, Scores] = defaultdict(dict)
    for (name, score), by_seed in values.items():
        own = list(by_seed.values())
        deviation = float(np.std(own, ddof=1)) if len(own) > 1 else None
        points[name][score] = {
            "mean": float(np.mean(own)),
            "deviation": deviation,
            "seeds": by_seed,
        }
    return dict(points)


def _marks(runs: FinishedRuns, record: dict[str, Any]) -> list[str]:
    """The notes beside a method's scores."""
    marks = []
    if len(runs.seeds) < USUAL_SEEDS:
        marks.append(f"fewer than {USUAL_SEEDS} seeds")
    if runs.last_step == 1:
        reference = runs.method in record.get("references", ()) and record.get("steps") != 1
        marks.append("reference, trained once" if reference else "single step")
    return marks


def _result(runs: FinishedRuns, record: dict[str, Any], scorer: _SetScorer) -> Scores:
    curves: dict[str, Scores] = defaultdict(dict)
    for step in sorted({step for steps in runs.seeds.values() for step in steps}):
        seeds = {seed: steps[step] for seed, steps in runs.seeds.items() if step in steps}
        for name, points in _over_seeds(seeds, scorer).items():
            for score, point in points.items():
                curves[name].setdefault(score, []).append({"step": step} | point)
    return {
        "method": runs.method,
        "steps": runs.last_step,
        "seeds": list(runs.seeds),
        "marks": _marks(runs, record),
        "final": {name: {s: curve[-1] for s, curve in own.items()} for name, own in curves.items()},
        "curves": dict(curves),
    }


def _unbeaten(results: list[Scores], untrained: dict[str, Scores]) -> list[str]:
    """A warning for each set on which no method ends above the untrained backbone."""
    warnings = []
    for name, levels in untrained.items():
        finals = [result["final"].get(name, {}) for result in results]
        cases = []
        for score, level in levels.items():
            means = [final[score]["mean"] for final in finals if score in final]
            if means and max(means) <= level["mean"]:
                cases.append(f"{score} {level['mean']:.2f} against at most {max(means):.2f}")
        if cases:
            warnings.append(
                f"No method beats the untrained backbone on '{name}': {'; '.join(cases)}. "
                "Training did not help there."
            )
    return warnings


def score_experiment(experiment: ExperimentFiles, options: StepOptions) -> Scores:
    """Each method's curves over the steps, and the level before any training, over their seeds."""
    with progress("Scoring", len(experiment.sets())) as task:
        scorer = _SetScorer(options, experiment.record, task)
        results = [_result(runs, experiment.record, scorer) for runs in experiment.methods]
        untrained = _over_seeds(experiment.untrained, scorer)
    scores: Scores = {"results": results}
    if untrained:
        scores["untrained"] = {"seeds": list(experiment.untrained), "scores": untrained}
    warnings = [*experiment.warnings, *_unbeaten(results, untrained), *scorer.warnings.values()]
    return scores | {"metric": options.how.metric, "ap": options.rules.ap, "warnings": warnings}
