"""How far an approximate graph is from the exact one on sampled rows, in recall and accuracy."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluators.core.graphs import Audited, Searched, audit_name
from evaluators.core.trial import Answers, Trial
from stream.runtime.progress import log

_Z = 1.96
_STRETCHES = 10
Facts = dict[str, Any]


def _recall(shares: NDArray[np.float64]) -> dict[str, Any]:
    """Rows are far apart, and count as independent. With no miss seen, the rule of three."""
    if not len(shares := shares[~np.isnan(shares)]):
        return {"rows": 0, "recall": 1.0, "interval": [1.0, 1.0]}
    mean, count = float(shares.mean()), len(shares)
    half = _Z * float(shares.std()) / count**0.5 if mean < 1 else 3 / count
    return {"rows": count, "recall": mean, "interval": [max(mean - half, 0), min(mean + half, 1)]}


def paired_change(ours: NDArray[np.bool_], exact: NDArray[np.bool_]) -> dict[str, Any]:
    """Of accuracy, with the interval of Agresti and Min, which adds half a row to each outcome."""
    gained, lost, count = int((ours & ~exact).sum()), int((exact & ~ours).sum()), len(ours) + 2
    middle = (gained - lost) / count
    half = _Z * (((gained + lost + 1) / count - middle**2) / count) ** 0.5
    return {
        "change": (gained - lost) / max(len(ours), 1),
        "interval": [max(middle - half, -1), min(middle + half, 1)],
    }


def _change(trial: Trial, answers: Answers, audited: list[Audited], split: str) -> Any:
    """What exact search would have changed for one head. None if that was not asked."""
    asked = [answers.arrays.get(audit_name(split, which)) for which in ("found", "exact")]
    if asked[-1] is None:
        return None
    rows, schedule = next(one.rows for one in audited if one.split == split), trial.schedule
    hits = np.array(asked) == trial.stream.labels.of(split)[rows]
    if split == "train":
        hits = hits[:, trial.stream.scored.of_rows(rows, schedule.batch, schedule.delay)]
    return paired_change(*hits)


def _audit(
    wanted: float, audited: list[Audited], answers: Mapping[Trial, Answers]
) -> dict[str, Any] | None:
    """For `summary.json`. Of several delays' recalls it gives the lowest."""
    if not (online := [one for one in audited if one.split == "train"]):
        return None
    rows, shares = min(((o.rows, o.recalls) for o in online), key=lambda o: _recall(o[1])["recall"])
    stretches = [s for s in np.array_split(np.arange(len(rows)), _STRETCHES) if len(s)]
    audit = {"wanted": wanted, **_recall(shares)}
    audit["over_time"] = [
        {"first": int(rows[s[0]]), "last": int(rows[s[-1]]), "recall": _recall(shares[s])["recall"]}
        for s in stretches
    ]
    audit["test"] = next((_recall(one.recalls) for one in audited if one.split == "test"), None)
    audit["heads"] = [
        {
            "head": trial.head.name,
            "delay": trial.schedule.delay,
            "batch": trial.schedule.batch,
            "seed": trial.seed,
            **change,
            "test": _change(trial, own, audited, "test"),
        }
        for trial, own in answers.items()
        if not own.error and (change := _change(trial, own, audited, "train"))
    ]
    for name, found in (("stream", audit), ("test split", audit["test"])):
        if found and found["recall"] < wanted:
            log.warning(
                "The search missed its recall of %g on the %s: it found %.4f (%.4f to %.4f) "
                "of the true neighbours. Raise --recall, or pass --search exact.",
                *(wanted, name, found["recall"], *found["interval"]),
            )
    return audit


def search_summary(searches: list[Searched], answers: Mapping[Trial, Answers]) -> list[Facts]:
    """What `summary.json` says of each search."""
    every = []
    for facts, audited, trials in searches:
        if facts["mode"] == "approx":
            audit = _audit(facts["recall"], audited, {t: answers[t] for t in trials})
            facts = facts | {"recall": audit and audit["recall"], "audit": audit}
        every.append(facts)
    return every


def of_all(searches: list[Facts]) -> Facts:
    """What it says of a run's searches together. The least recall stands for all."""
    if not searches:
        return {"mode": "exact", "recall": 1.0, "cached": False, "seconds": 0.0}
    worst = min(searches, key=lambda search: (search["mode"] == "exact", search["recall"] or 0))
    kernels = (name for search in searches for name in (search["kernel"] or "").split("+") if name)
    return worst | {
        "cached": all(search["cached"] for search in searches),
        "seconds": sum(search["seconds"] for search in searches),
        "kernel": "+".join(dict.fromkeys(kernels)) or None,
    }
