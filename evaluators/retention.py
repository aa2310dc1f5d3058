"""Retention over time: the points at which `test` is scored, and the field's measures of them."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluators.protocol import Protocol
from stream import InputError, Store
from stream.orders import Order
from stream.runtime.limits import check_limit
from stream.store.codes import NONE
from stream.store.model import where

_MOST_POINTS, _MOST_TASKS = 10_000, 1000
_EVERY = re.compile(r"0*([1-9][0-9]{0,17})|([0-9]{1,3}(?:\.[0-9]{1,9})?)%")
Numbers = NDArray[np.int64]


def _shares(right: NDArray[Any], rows: NDArray[Any]) -> list[float | None]:
    """None where there are no rows."""
    return [a / b if b else None for a, b in zip(right.tolist(), rows.tolist(), strict=True)]


def _mean(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _task_measures(matrix: list[list[Any]]) -> dict[str, float | None]:
    """From R[j][i]. The last task, and any without test rows, are left out of the means."""
    last = matrix[-1]
    earlier = [i for i in range(len(last) - 1) if last[i] is not None]
    return {
        "forgetting": _mean([max(row[i] for row in matrix[i:-1]) - last[i] for i in earlier]),
        "backward_transfer": _mean([last[i] - matrix[i][i] for i in earlier]),
    }


@dataclass(frozen=True, eq=False)
class RetentionPoints:
    """When the test split is scored, and how its rows are grouped.

    A point's tally counts the right rows: of all, of the classes seen by then, and of each task.
    """

    asked: Numbers  # Values of t, the last being T.
    task_ends: Numbers  # Empty without tasks.
    every: Numbers  # Those two together.
    truth: NDArray[np.int32]  # The rest have a value for each test row.
    first_seen: Numbers  # The first row of the stream with its class, or T.
    tasks: Numbers  # Its task, or NONE.

    def learned(self, batch: int) -> Numbers:
        """The rows learned at each point but the last, at which all are."""
        return self.every[:-1] // batch * batch

    def blank_tallies(self) -> Numbers:
        """For each point but the last, which is tallied from the final predictions."""
        return np.zeros((len(self.every) - 1, 2 + len(self.task_ends)), np.int64)

    def tally(self, point: int, start: int, predictions: NDArray[np.int32]) -> Numbers:
        """Of the predictions for the test rows from `start` on."""
        rows = slice(start, start + len(predictions))
        hits = predictions == self.truth[rows]
        seen = np.count_nonzero(hits & (self.first_seen[rows] < self.every[point]))
        by_task = np.bincount(self.tasks[rows][hits] + 1, minlength=len(self.task_ends) + 1)[1:]
        return np.append([np.count_nonzero(hits), seen], by_task)

    def scores(self, tallies: Numbers, final: NDArray[np.int32]) -> dict[str, Any]:
        """As `summary.json` has them."""
        right = np.vstack([tallies, self.tally(-1, 0, final)])
        seen = _shares(right[:, 1], np.sort(self.first_seen).searchsorted(self.every))
        asked, ends = self.every.searchsorted(self.asked), self.every.searchsorted(self.task_ends)
        task_sizes = self.tally(-1, 0, self.truth)[2:]
        matrix = [_shares(right[end, 2:], task_sizes) for end in ends]
        scores = {
            "rows": self.asked.tolist(),
            "all": (right[asked, 0] / len(self.truth)).tolist(),
            "seen": [seen[point] for point in asked],
            "tasks": matrix or None,
            "A_last": seen[-1],
            "A_avg": _mean([seen[end] for end in ends]),
            "A_auc": _mean([seen[point] for point in asked]),
        }
        return scores | _task_measures(matrix or [[None]])


def _stretches(store: Store, order: Order, rows: int, count: int) -> tuple[Numbers, Numbers]:
    """The ends of `count` equal stretches of the stream, and each test row's stretch."""
    if count > rows:
        raise InputError(
            f"--tasks is {count:,}, but only {rows:,} rows are replayed. Ask for fewer."
        )
    check_limit("--tasks", count, "tasks", _MOST_TASKS, "Ask for fewer.")
    ends, test = np.arange(1, count + 1) * rows // count, store["test"]
    if "times" not in store["train"].columns or "times" not in test.columns:
        return ends, np.arange(len(test)) * count // len(test)
    openings = order.arranged(store["train"].column("times"), rows)[ends[:-1]]
    if (np.diff(openings) < 0).any():
        raise InputError(
            "--tasks gives a test row to a stretch by its time, but the stream is not in time "
            "order. Sort it by time, or use --test-every N without --tasks."
        )
    return ends, openings.searchsorted(test.column("times"), "right")


def _tasks(store: Store, protocol: Protocol, order: Order) -> tuple[Numbers, Numbers]:
    """The tasks' ends, and each test row's task."""
    if protocol.tasks is not None:
        if order.seed is not None:
            own = "has no stretches to compare" if order.task_ends is None else "has its own tasks"
            raise InputError(f"--order {protocol.order} {own}. Leave out --tasks.")
        return _stretches(store, order, protocol.rows, protocol.tasks)
    if order.task_ends is None:
        return np.zeros(0, np.int64), np.full(len(store["test"]), NONE)
    if order.test_tasks is None:
        raise InputError(
            f"--order groups tests each group apart, and {where(store['test'])} has no groups. "
            "Import it again with --groups."
        )
    ends = np.append(order.task_ends[order.task_ends < protocol.rows], protocol.rows)
    check_limit(f"--order {protocol.order}", len(ends), "tasks", _MOST_TASKS, "Use fewer.")
    return ends, np.where(order.test_tasks < len(ends), order.test_tasks, NONE)


def _asked(text: str, rows: int, task_ends: Numbers) -> Numbers:
    if text == "task":
        if not len(task_ends):
            raise InputError(
                "--test-every task needs tasks. Add --tasks N, or an order such as "
                "--order classes:tasks=10."
            )
        return task_ends
    match = _EVERY.fullmatch(text)
    if not match or (match[2] and not 0 < float(match[2]) <= 100):
        raise InputError(
            f"--test-every {text} is not understood. Give rows (1000), a share of the stream "
            "(10%), or 'task'."
        )
    step = Fraction(match[1]) if match[1] else max(Fraction(match[2]) * rows / 100, Fraction(1))
    count = math.ceil(rows / step)
    check_limit(f"--test-every {text}", count, "points", _MOST_POINTS, "Test less often.")
    return np.unique([min(math.ceil(step * (i + 1)), rows) for i in range(count)])


def retention_points(
    store: Store,
    protocol: Protocol,
    order: Order,
    truth: NDArray[np.int32] | None,
    first_rows: Numbers,
) -> RetentionPoints:
    """`truth` has the test labels, and `first_rows` each class's first row in the stream."""
    assert protocol.test_every is not None
    if truth is None:
        raise InputError(
            f"--test-every and --tasks score the 'test' split, and {store.path or 'the stream'} "
            "has none. Add one with: feature-store import STORE --split test"
        )
    ends, tasks = _tasks(store, protocol, order)
    asked = _asked(protocol.test_every, protocol.rows, ends)
    return RetentionPoints(asked, ends, np.union1d(asked, ends), truth, first_rows[truth], tasks)
