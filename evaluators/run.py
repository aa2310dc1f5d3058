"""A run as its user meets it: as records, and as the leaderboard in a terminal or a notebook."""

from collections.abc import Iterator
from typing import Any

from evaluators.alerts import cautions, failures, missing_intervals
from evaluators.boards import boards_of
from evaluators.captions import options_text, search_lines, settings_line
from evaluators.leaderboards import leaderboard, over_time
from evaluators.options import Location
from evaluators.results import CALIBRATION, MEASURES, Result, RunRecord, as_json
from evaluators.tables import Table, as_html
from stream import Store
from stream.runtime.terminal import printable, table_text

_RECORDED = "head", "kind", "delay", "batch", "cost", "seed", "order_seed", "capacity", "keep"


class Run(RunRecord):
    """The results by head, delay, capacity, order and seed. The rest is as in `summary.json`."""

    def records(self) -> list[dict[str, Any]]:
        """A flat dict for each result, all with the same keys, as `pandas.DataFrame` takes them."""
        records = [_record(self, result) for result in self.results]
        blank = dict.fromkeys(key for record in records for key in record)
        return [blank | record for record in records]

    def frame(self, split: str = "train", *, store: Store | Location | None = None) -> Any:
        """A pandas frame with a line for each row of `split` in each order, and each prediction.

        Labels and ids come from the run's store, or from `store` if that has moved.
        """
        from evaluators.frames import frame_of  # It imports numba.

        return frame_of(self, split, store)

    def _repr_html_(self) -> str:
        parts = [*_overview(self), *self.warnings]
        page = "\n".join(p.html() if isinstance(p, Table) else _paragraphs(p) for p in parts)
        return page.replace("$", "<span>$</span>")  # Or a notebook typesets what lies between two.


def _paragraphs(text: str) -> str:
    return "".join(f"<p>{as_html(line)}</p>" for line in text.splitlines())


def _overview(run: Run) -> Iterator[str | Table]:
    (board,) = boards_of({"this run": run})
    yield "\n".join([settings_line(run.data, run.protocol), *search_lines(run.search)])
    yield from (table for table in (leaderboard(board, brief=True), over_time(board)) if table.rows)
    if notes := [*failures(run), *cautions(board), *missing_intervals(board, [board.ranked_by])]:
        yield "\n".join(notes)


def run_text(run: Run) -> str:
    """For a terminal, where the warnings have been logged already."""
    parts = _overview(run)
    return "\n\n".join(
        table_text(*p.plain()) if isinstance(p, Table) else printable(p) for p in parts
    )


def _with_interval(name: str, value: float | None, bounds: list[float] | None) -> dict[str, Any]:
    low, high = bounds or (None, None)
    return {name: value, f"{name}_low": low, f"{name}_high": high}


def _scores(run: Run, result: Result) -> dict[str, Any]:
    intervals, balanced = result.intervals or {"IR": {}}, result.balanced or {}
    scores = _with_interval("a_T", result.a_T if result.scored else None, intervals.get("a_T"))
    for key in run.IR_spans:
        scores |= _with_interval(f"IR_{key}", result.IR.get(key), intervals["IR"].get(key))
    if "top" in run.protocol:
        scores["top_k"] = run.protocol["top"]
        scores |= {f"top_{name}": (result.top or {}).get(name) for name in ("a_T", "IR_all")}
    if "test_scores" in run.protocol:
        scores[CALIBRATION] = result.calibration_error
    if result.retention:
        scores |= {name: result.retention.get(name) for name in MEASURES}
    return scores | {"balanced": balanced.get("online"), "balanced_test": balanced.get("test")}


def _record(run: Run, result: Result) -> dict[str, Any]:
    rules = run.protocol
    record = {"store": run.data["store"]} | {name: getattr(result, name) for name in _RECORDED}
    record |= {"metric": rules["metric"], "order": rules.get("order", "stored")}
    record |= {"rows": rules["rows"], "sample": rules.get("sample")} | _scores(run, result)
    record |= {name: getattr(result, name) for name in ("correct", "scored", "updates", "seconds")}
    record["tuned"] = options_text(as_json(result.tuned["chosen"])) if result.tuned else None
    record["tuned_on"] = result.tuned["on"] if result.tuned else None
    record |= {f"{key}_bytes": (result.bytes or {}).get(key) for key in ("rows", "state")}
    record["error"] = result.error
    for key, value in as_json(result.options).items():
        record[f"option_{key}"] = str(value) if isinstance(value, list | dict) else value
    return record
