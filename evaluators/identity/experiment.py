"""Scoring every step of an experiment's folder, and summing up over seeds."""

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
from evaluators.identity.embeddings import Comparison, Embeddings, Scores
from evaluators.identity.layout import finished_runs
from evaluators.identity.loading import TRAINED, open_sets, query_and_gallery
from evaluators.identity.pairing import has_pairs, pairs_of
from evaluators.identity.pairs import verification
from evaluators.identity.retrieval import retrieval
from stream.errors import InputError
from stream.importers.experiment import RECORD
from stream.importers.identities import JUNK, check_unseen, identity_key
from stream.runtime.progress import progress

USUAL_SEEDS = 5


@dataclass(frozen=True)
class Rules:
    how: Comparison
    ap: str
    cameras: bool
    trained: Collection[object] | None
    separate_ids: Collection[str]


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


def score_experiment(folder: Path, record: dict[str, Any], rules: Rules) -> Scores:
    warnings: list[str] = []
    if not (methods := list(finished_runs(folder, record, warnings))):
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
