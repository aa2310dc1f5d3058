"""What a replay leaves: a `Result` for each trial, and the record of the run that holds them."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluators.counts import Counts
from stream.errors import InputError

# Of `retention`.
MEASURES = ("A_last", "A_avg", "A_auc", "forgetting", "class_forgetting", "backward_transfer")
CALIBRATION = "ECE"
LOWER_IS_BETTER = ("forgetting", "class_forgetting", CALIBRATION)
Curve = tuple[NDArray[np.int64], NDArray[np.float64]]


def as_json(value: object) -> Any:
    """An option of a user's head, as JSON can hold it."""
    if isinstance(value, dict):
        return {str(key): as_json(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_json, value))
    value = value.item() if isinstance(value, np.generic) else value
    finite = isinstance(value, float) and math.isfinite(value)
    return value if finite or value is None or isinstance(value, int | str) else repr(value)


@dataclass(frozen=True)
class Local:
    """A value that stays in this process: a pickle or a deep copy has None in its place."""

    value: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Local, ()


_NOTHING = Local()


def _unshown(default: Any = None) -> Any:
    return field(default=default, repr=False)


@dataclass(frozen=True, eq=False, kw_only=True)
class Result:
    """One head at one delay, capacity, order and seed. `summary.json` has the same fields.

    Predictions are indices into `Run.classes`, or -1 for none, and `online` is in replay order.
    In a sampled run it has one for each place in `Run.sample`.
    A head that failed has an `error`, NaN for a_T, and no IR or curves. One that is scored on the
    test split alone has NaN for a_T too.
    """

    head: str
    delay: int
    batch: int
    seed: int
    a_T: float = math.nan
    correct: int = 0
    scored: int = 0
    IR: dict[str, float] = field(default_factory=dict)
    seconds: float
    error: str | None
    kind: str = field(repr=False)
    options: dict[str, Any] = field(repr=False)
    cost: float = field(repr=False)
    reused: bool = field(repr=False)
    named: bool = _unshown(False)  # Whether `head` is a name that the user gave.
    source: str | None = _unshown()  # A built-in head's name, or a digest of a user's code.
    imports: dict[str, str] | None = _unshown()  # The versions that a user's head imported.
    intervals: dict[str, Any] | None = _unshown()
    balanced: dict[str, float | None] | None = _unshown()
    updates: int | None = _unshown()  # For a head that counts gradient updates.
    tuned: dict[str, Any] | None = _unshown()
    search_seconds: float | None = _unshown()  # What its graphs took when they were made.
    capacity: int | None = _unshown()  # This and `keep` are None without a bound.
    keep: str | None = _unshown()
    order_seed: int | None = _unshown()
    retention: dict[str, Any] | None = _unshown()  # Over time, under `test_every`.
    top: dict[str, Any] | None = _unshown()  # Under `top`, for a head with scores.
    bytes: dict[str, int | None] | None = _unshown()  # At the end: of its `rows` and its `state`.
    calibration_error: float | None = _unshown()
    task_ends: list[int] | None = _unshown()  # In places of the stream.
    test_tasks: NDArray[np.int64] | None = _unshown()  # From 0, or -1 for a row with none.
    test_scores: NDArray[np.float32] | None = _unshown()  # (test rows, classes)
    order: NDArray[np.int64] | None = _unshown()  # The stored row at each place.
    online: NDArray[np.int32] = field(default_factory=lambda: np.empty(0, np.int32), repr=False)
    test: NDArray[np.int32] | None = _unshown()
    _counts: Counts | None = _unshown()
    _train: Local = _unshown(_NOTHING)

    def trained(self) -> Any:
        """The head after the whole stream, whose `predict(x)` gives labels as the store has them.

        It is replayed for this, in the calling process, with the same options, order and seed.
        """
        if self._train.value is None or self.error:
            raise InputError(
                f"'{self.head}' failed, was imported, or comes from a saved run, which holds no "
                "head. Call replay again, and ask its result."
            )
        return self._train.value()

    @property
    def a_t(self) -> Curve | None:
        """t, and a_t there."""
        if self._counts is None or not self.scored:
            return None
        correct, scored = self._counts.online
        return self._counts.t[scored > 0], correct[scored > 0] / scored[scored > 0]

    @property
    def IR_h(self) -> Curve | None:
        """h in test rows, and IR_h there."""
        if self._counts is None or (test := self._counts.test) is None:
            return None
        return test[1], test[0] / test[1]


def scores_of(result: Result) -> dict[str, float]:
    """Every score that it has, by the heading of its column in a table."""
    top, retention = result.top or {}, result.retention or {}
    scores = {"a_T": result.a_T} if result.scored else {}
    scores |= {f"IR_{key}": value for key, value in result.IR.items()}
    scores |= {f"top-{top['k']} {name}": value for name, value in top.items() if name != "k"}
    if result.calibration_error is not None:
        scores[CALIBRATION] = result.calibration_error
    return scores | {name: retention[name] for name in MEASURES if retention.get(name) is not None}


@dataclass(frozen=True, eq=False, kw_only=True)
class RunRecord:
    """The fields of a `Run`, which are those of `summary.json`."""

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
    _folder: Path | None = _unshown()  # Where it was loaded from.
    _store: Local = _unshown(_NOTHING)
    _edited: bool = _unshown(False)  # Whether its summary there is not as it was saved.
