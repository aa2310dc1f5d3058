"""What a replay returns."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluators.counts import Counts

MEASURES = ("A_last", "A_avg", "A_auc", "forgetting", "backward_transfer")  # Of `retention`.
Curve = tuple[NDArray[np.int64], NDArray[np.float64]]


@dataclass(frozen=True, eq=False, kw_only=True)
class Result:
    """One head at one delay, capacity, order and seed.

    Predictions are indices into `Run.classes`, or -1 for none, and `online` is in replay order.
    In a sampled run it has one for each place in `Run.sample`.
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
    named: bool = field(repr=False)  # Whether `head` is a name that the user gave.
    options: dict[str, Any] = field(repr=False)
    cost: float = field(repr=False)
    updates: int | None = field(repr=False)  # For a head that counts gradient updates.
    tuned: dict[str, Any] | None = field(repr=False)
    reused: bool = field(repr=False)
    search_seconds: float | None = field(repr=False)  # What its graphs took when they were made.
    capacity: int | None = field(repr=False)  # This and `keep` are None without a bound.
    keep: str | None = field(repr=False)
    order: NDArray[np.int64] | None = field(repr=False)  # The stored row at each place.
    order_seed: int | None = field(repr=False)
    retention: dict[str, Any] | None = field(repr=False)  # Over time, under `test_every`.
    top: dict[str, Any] | None = field(repr=False)  # Under `top`, for a head with scores.
    online: NDArray[np.int32] = field(repr=False)
    test: NDArray[np.int32] | None = field(repr=False)
    a_t: Curve | None = field(repr=False)  # t, and a_t there.
    IR_h: Curve | None = field(repr=False)  # h in test rows, and IR_h there.
    _counts: Counts | None = field(repr=False)


@dataclass(frozen=True, eq=False, kw_only=True)
class Run:
    """The results by head, delay, capacity, order and seed. The rest is as in `summary.json`."""

    results: list[Result]
    over_seeds: list[dict[str, Any]] = field(repr=False)
    differences: list[dict[str, Any]] = field(repr=False)
    audit: dict[str, Any] | None = field(repr=False)
    baselines: list[Result] = field(repr=False)
    warnings: list[str] = field(repr=False)
    classes: list[int] | list[str] = field(repr=False)
    sample: NDArray[np.int64] | None = field(repr=False)  # The sampled places, ascending.
    protocol: dict[str, Any]
    search: dict[str, Any]
    data: dict[str, Any] = field(repr=False)
    IR_spans: dict[str, dict[str, Any]] = field(repr=False)
    command: str = field(repr=False)
    versions: dict[str, str] = field(repr=False)
