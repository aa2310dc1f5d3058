"""What a replay returns."""

from dataclasses import dataclass, field
from statistics import fmean, stdev
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluators.counts import Counts
from evaluators.intervals import difference

Curve = tuple[NDArray[np.int64], NDArray[np.float64]]


@dataclass(frozen=True, eq=False, kw_only=True)
class Result:
    """One head at one delay and seed. Predictions are indices into `Run.classes`, or -1 for none.

    A head that failed has an `error`, NaN for a_T, and no IR or curves.
    """

    head: str
    delay: int
    batch: int
    seed: int
    a_T: float
    correct: int
    scored: int
    IR: dict[str, float]
    seconds: float
    error: str | None
    intervals: dict[str, Any] | None = field(repr=False)
    balanced: dict[str, float | None] | None = field(repr=False)
    kind: str = field(repr=False)
    options: dict[str, Any] = field(repr=False)
    cost: float = field(repr=False)
    updates: int | None = field(repr=False)  # For a head that counts gradient updates.
    tuned: dict[str, Any] | None = field(repr=False)
    reused: bool = field(repr=False)
    online: NDArray[np.int32] = field(repr=False)
    test: NDArray[np.int32] | None = field(repr=False)
    a_t: Curve | None = field(repr=False)  # t, and a_t there.
    IR_h: Curve | None = field(repr=False)  # h in test rows, and IR_h there.
    _counts: Counts | None = field(repr=False)


@dataclass(frozen=True, eq=False, kw_only=True)
class Run:
    """A result for each head, delay and seed, heads outermost. The rest is as in `summary.json`."""

    results: list[Result]
    over_seeds: list[dict[str, Any]] = field(repr=False)
    differences: list[dict[str, Any]] = field(repr=False)
    audit: dict[str, Any] | None = field(repr=False)
    baselines: list[Result] = field(repr=False)
    classes: list[int] | list[str] = field(repr=False)
    protocol: dict[str, Any]
    search: dict[str, Any]
    data: dict[str, Any] = field(repr=False)
    IR_spans: dict[str, dict[str, Any]] = field(repr=False)
    command: str = field(repr=False)
    versions: dict[str, str] = field(repr=False)


def over_seeds(results: list[Result], first: int) -> dict[str, Any]:
    """Mean and sample deviation of one head at one delay. `first` is where its results start."""

    def spread(values: list[float]) -> dict[str, float]:
        return {"mean": fmean(values), "deviation": stdev(values)}

    return {
        "head": results[0].head,
        "delay": results[0].delay,
        "results": list(range(first, first + len(results))),
        "a_T": spread([result.a_T for result in results]),
        "IR": {key: spread([result.IR[key] for result in results]) for key in results[0].IR},
    }


def differences(results: list[Result]) -> list[dict[str, Any]]:
    """Each result minus the one with the best a_T at its delay, with paired intervals."""
    counts = {at: r._counts for at, r in enumerate(results) if r._counts}
    best = {results[at].delay: at for at in sorted(counts, key=lambda i: (results[i].a_T, -i))}

    def paired(ours: Any, theirs: Any) -> dict[str, Any]:
        return dict(zip(("change", "interval"), difference(ours, theirs), strict=True))

    found = []
    for at, ours in counts.items():
        if (leader := best[results[at].delay]) != at:
            theirs = counts[leader]
            spans = {
                k: paired(b, theirs.spans[k]) for k, b in ours.spans.items() if k in theirs.spans
            }
            a_T = paired(ours.scores["a_T"], theirs.scores["a_T"])
            found.append({"result": at, "minus": leader, "a_T": a_T, "IR": spans})
    return found
