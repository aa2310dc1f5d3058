"""What a replay returns."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Curve = tuple[NDArray[np.int64], NDArray[np.float64]]


@dataclass(frozen=True, eq=False, kw_only=True)
class Result:
    """One head at one delay. Predictions are indices into `Run.classes`, or -1 for none."""

    head: str
    delay: int
    batch: int
    a_T: float
    correct: int
    scored: int
    IR: dict[str, float]
    seconds: float
    options: dict[str, Any] = field(repr=False)
    online: NDArray[np.int32] = field(repr=False)
    test: NDArray[np.int32] | None = field(repr=False)
    a_t: Curve = field(repr=False)  # t, and a_t there.
    IR_h: Curve | None = field(repr=False)  # h in test rows, and IR_h there.


@dataclass(frozen=True, eq=False, kw_only=True)
class Run:
    """A result for each head and delay, heads outermost. The rest is as in `summary.json`."""

    results: list[Result]
    classes: list[int] | list[str] = field(repr=False)
    protocol: dict[str, Any]
    search: dict[str, Any]
    data: dict[str, Any] = field(repr=False)
    IR_spans: dict[str, dict[str, Any]] = field(repr=False)
