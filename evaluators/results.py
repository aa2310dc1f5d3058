"""What a replay returns."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluators.captions import options_text, settings_line
from evaluators.counts import Counts
from evaluators.notebook import records_html

MEASURES = ("A_last", "A_avg", "A_auc", "forgetting", "backward_transfer")  # Of `retention`.
Curve = tuple[NDArray[np.int64], NDArray[np.float64]]
_RECORDED = "head", "kind", "delay", "batch", "cost", "seed", "order_seed", "capacity", "keep"


def as_json(value: object) -> Any:
    """An option of a user's head, as JSON can hold it."""
    if isinstance(value, dict):
        return {str(key): as_json(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_json, value))
    value = value.item() if isinstance(value, np.generic) else value
    finite = isinstance(value, float) and math.isfinite(value)
    return value if finite or value is None or isinstance(value, int | str) else repr(value)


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
    _folder: Path | None = field(default=None, repr=False)  # Where it was loaded from.

    def records(self) -> list[dict[str, Any]]:
        """A flat dict for each result, all with the same keys, as `pandas.DataFrame` takes them."""
        records = [_record(self, result) for result in self.results]
        blank = dict.fromkeys(key for record in records for key in record)
        return [blank | record for record in records]

    def _repr_html_(self) -> str:
        scores = [*(f"IR_{key}" for key in self.IR_spans), *MEASURES]
        notes = list(self.warnings)
        if self.data["class_ordered"]:
            notes.append("Rows come class by class, so judge heads by retention and not by a_T.")
        elif self.audit and self.audit["rivals_at"]:
            delay = self.audit["rivals_at"][0]
            notes.append(f"Bursts: at delay {delay}, a blind classifier rivals these heads.")
        return records_html(settings_line(self.data, self.protocol), self.records(), scores, notes)


def _with_interval(name: str, value: float | None, bounds: list[float] | None) -> dict[str, Any]:
    low, high = bounds or (None, None)
    return {name: value, f"{name}_low": low, f"{name}_high": high}


def _scores(run: Run, result: Result) -> dict[str, Any]:
    intervals, balanced = result.intervals or {"IR": {}}, result.balanced or {}
    scores = _with_interval("a_T", None if result.error else result.a_T, intervals.get("a_T"))
    for key in run.IR_spans:
        scores |= _with_interval(f"IR_{key}", result.IR.get(key), intervals["IR"].get(key))
    if "top" in run.protocol:
        scores["top_k"] = run.protocol["top"]
        scores |= {f"top_{name}": (result.top or {}).get(name) for name in ("a_T", "IR_all")}
    if result.retention:
        scores |= {name: result.retention[name] for name in MEASURES}
    return scores | {"balanced": balanced.get("online"), "balanced_test": balanced.get("test")}


def _record(run: Run, result: Result) -> dict[str, Any]:
    rules = run.protocol
    record = {"store": run.data["store"]} | {name: getattr(result, name) for name in _RECORDED}
    record |= {"metric": rules["metric"], "order": rules.get("order", "stored")}
    record |= {"rows": rules["rows"], "sample": rules.get("sample")} | _scores(run, result)
    record |= {name: getattr(result, name) for name in ("correct", "scored", "updates", "seconds")}
    record["tuned"] = options_text(as_json(result.tuned["chosen"])) if result.tuned else None
    record["error"] = result.error
    for key, value in as_json(result.options).items():
        record[f"option_{key}"] = str(value) if isinstance(value, list | dict) else value
    return record
