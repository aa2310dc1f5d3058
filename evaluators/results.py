"""What a replay returns."""

from dataclasses import dataclass, field
from statistics import fmean, stdev
from typing import Any

import numpy as np
from numpy.typing import NDArray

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
    options: dict[str, Any] = field(repr=False)
    cost: float = field(repr=False)
    updates: int | None = field(repr=False)  # For a head that counts gradient updates.
    tuned: dict[str, Any] | None = field(repr=False)
    reused: bool = field(repr=False)
    online: NDArray[np.int32] = field(repr=False)
    test: NDArray[np.int32] | None = field(repr=False)
    a_t: Curve | None = field(repr=False)  # t, and a_t there.
    IR_h: Curve | None = field(repr=False)  # h in test rows, and IR_h there.


@dataclass(frozen=True, eq=False, kw_only=True)
class Run:
    """A result for each head, delay and seed, heads outermost. The rest is as in `summary.json`."""

    results: list[Result]
    over_seeds: list[dict[str, Any]] = field(repr=False)
    classes: list[int] | list[str] = field(repr=False)
    protocol: dict[str, Any]
    search: dict[str, Any]
    data: dict[str, Any] = field(repr=False)
    IR_spans: dict[str, dict[str, Any]] = field(repr=False)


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
