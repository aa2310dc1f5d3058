"""Retention: which test rows are scored and at which points, and the field's measures of them."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluators.options import Options
from stream import InputError, Store
from stream.orders import Order, class_by_class
from stream.runtime.limits import check_limit
from stream.store.codes import NONE, arrival_codes
from stream.store.model import where

_MOST_POINTS, _MOST_TASKS = 10_000, 1000
_EVERY = re.compile(r"0*([1-9][0-9]{0,17})|([0-9]{1,3}(?:\.[0-9]{1,9})?)%")
_IR = re.compile(r"([0-9]{1,18})|([0-9]{1,9}(?:\.[0-9]{1,9})?)%|stream:([0-9]{1,18})")
Numbers = NDArray[np.int64]
Labels = NDArray[np.int32]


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


def _class_forgetting(by_class: NDArray[np.float64]) -> float | None:
    """Si-Blurry's, from accuracies (tasks, classes). It leaves out a class that was never right."""
    best = by_class[:-1].max(axis=0, initial=0)
    return _mean((best - by_class[-1])[best > 0].tolist())


@dataclass(frozen=True, eq=False)
class RetentionPoints:
    """When the test split is scored, and how its rows are grouped.

    A point's tally counts the right rows: of all, of the classes seen by then, of each task, and
    at a task's end of each class.
    """

    asked: Numbers  # Values of t, the last being T.
    task_ends: Numbers  # Empty without tasks.
    every: Numbers  # Those two together.
    truth: NDArray[np.int32]  # The rest have a value for each test row.
    first_seen: Numbers  # The first row of the stream with its class, or T.
    tasks: Numbers  # Its task, or NONE.

    def learned(self, batch: int) -> Numbers:
        """The rows learned at each point but the last: whole batches, or else the whole task."""
        points = self.every[:-1]
        return np.where(np.isin(points, self.task_ends), points, points // batch * batch)

    def tally(self, point: int, start: int, predictions: NDArray[np.int32]) -> Numbers:
        """Of the predictions for the test rows from `start` on."""
        rows = slice(start, start + len(predictions))
        hits = predictions == self.truth[rows]
        seen = np.count_nonzero(hits & (self.first_seen[rows] < self.every[point]))
        by_task = np.bincount(self.tasks[rows][hits] + 1, minlength=len(self.task_ends) + 1)[1:]
        by_class = np.bincount(predictions[hits], minlength=self.truth.max() + 1)
        by_class = by_class[: None if self.every[point] in self.task_ends else 0]
        return np.concatenate([[np.count_nonzero(hits), seen], by_task, by_class])

    def at_the_end(self, final: Labels) -> dict[str, Any]:
        """As `scores`, for a head that was not tested along the way."""
        end = self.every[-1:]
        alone = replace(self, asked=end, every=end, task_ends=end[:0], tasks=0 * self.tasks + NONE)
        return alone.scores([], final) | {"A_auc": None}

    def scores(self, tallies: list[Numbers | None], final: Labels) -> dict[str, Any]:
        """As `summary.json` has them. A point that came before any learning has no tally."""
        last, width = self.tally(-1, 0, final), 2 + len(self.task_ends)
        every = [*(0 * last if tally is None else tally for tally in tallies), last]
        right = np.array([tally[:width] for tally in every])
        seen = _shares(right[:, 1], np.sort(self.first_seen).searchsorted(self.every))
        asked, ends = self.every.searchsorted(self.asked), self.every.searchsorted(self.task_ends)
        sizes = self.tally(-1, 0, self.truth)
        matrix = [_shares(right[end, 2:], sizes[2:width]) for end in ends]
        by_class = np.array([every[end][width:] for end in ends]) / sizes[width:].clip(1)
        scores = {
            "rows": self.asked.tolist(),
            "all": (right[asked, 0] / len(self.truth)).tolist(),
            "seen": [seen[point] for point in asked],
            "tasks": matrix or None,
            "A_last": seen[-1],
            "A_avg": _mean([seen[end] for end in ends]),
            "A_auc": _mean([seen[point] for point in asked]),
            "class_forgetting": _class_forgetting(by_class) if matrix else None,
        }
        return scores | _task_measures(matrix or [[None]])


def _by_class(labels: Labels, truth: Labels, count: int) -> tuple[Numbers, Numbers]:
    """Each class joins the stretch in which its rows lie on average, and a task is its classes."""
    sizes = np.bincount(labels, minlength=truth.max() + 1)
    middles = np.bincount(labels, np.arange(len(labels)) + 0.5, len(sizes)) / sizes.clip(1)
    task_of_class = np.where(sizes, (middles * count / len(labels)).astype(np.int64), NONE)
    rows = np.bincount(task_of_class[labels], minlength=count)
    if not rows.all():
        raise InputError(
            f"The rows come class by class, and task {rows.argmin() + 1} of --tasks {count} would "
            "have no class of its own. Ask for fewer tasks."
        )
    if 2 * sum(map(class_by_class, np.split(labels, rows.cumsum()[:-1]))) > count:
        raise InputError(
            f"Within each of --tasks {count}, the rows still come class by class. A head would "
            "forget before a task's end, where no test sees it. Give the stream's own number of "
            f"tasks, or mix each task's classes with --order classes:tasks={count}."
        )
    return rows.cumsum(), task_of_class[truth]


def _stretches(store: Store, order: Order, rows: int, count: int) -> tuple[Numbers, Numbers]:
    """The ends of `count` equal stretches of the stream, and each test row's stretch."""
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


def _check_tasks(options: Options, order: Order, rows: int, count: int) -> None:
    if order.seed is not None:
        own = "has no stretches to compare" if order.task_ends is None else "has its own tasks"
        raise InputError(f"--order {options.order} {own}. Leave out --tasks.")
    if count > rows:
        raise InputError(
            f"--tasks is {count:,}, but only {rows:,} rows are replayed. Ask for fewer."
        )
    check_limit("--tasks", count, "tasks", _MOST_TASKS, "Ask for fewer.")


def _of_order(store: Store, options: Options, order: Order, rows: int) -> tuple[Numbers, Numbers]:
    """The ends of an order's own tasks, and each test row's task."""
    if not (tasks := order.tasks_within(rows)):
        return np.zeros(0, np.int64), np.full(len(store["test"]), NONE)
    if tasks[1] is None:
        raise InputError(
            f"--order groups tests each group apart, and {where(store['test'])} has no groups. "
            "Import it again with --groups."
        )
    check_limit(f"--order {options.order}", len(tasks[0]), "tasks", _MOST_TASKS, "Use fewer.")
    return tasks[0], tasks[1]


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
    options: Options,
    order: Order,
    labels: Labels,
    truth: Labels | None,
) -> RetentionPoints:
    """`labels` are the stream's, in its order, and `truth` the test split's."""
    if truth is None:
        raise InputError(
            f"--test-every and --tasks score the 'test' split, and {store.path or 'the stream'} "
            "has none. Add one with: feature-store import STORE --split test"
        )
    rows = len(labels)
    if count := options.tasks:
        _check_tasks(options, order, rows, count)
        ends, tasks = (
            _by_class(labels, truth, count)
            if class_by_class(labels)
            else _stretches(store, order, rows, count)
        )
    else:
        ends, tasks = _of_order(store, options, order, rows)
    asked = _asked(str(options.test_every), rows, ends)
    first_rows = arrival_codes(labels, max(labels.max(), truth.max()) + 1).first_rows()
    return RetentionPoints(asked, ends, np.union1d(asked, ends), truth, first_rows[truth], tasks)


@dataclass(frozen=True)
class RetentionSpan:
    """The test rows that one --ir stands for."""

    key: str
    unit: str
    rows: NDArray[np.int64]


def _in_period(
    store: Store, order: Order, text: str, last: int, replayed: int
) -> NDArray[np.int64]:
    if not 0 < last <= replayed:
        raise InputError(f"--ir {text} is beyond the stream: H runs from 1 to {replayed:,}.")
    period = order.arranged(store["train"].column("times"), replayed)[-last:]
    times = store["test"].column("times")
    rows = np.flatnonzero((times >= period.min()) & (times <= period.max()))
    if not len(rows):
        raise InputError(f"--ir {text}: no test row has a time in that period. Take a larger H.")
    return rows


def _span(store: Store, order: Order, text: str, replayed: int) -> RetentionSpan:
    total = len(store["test"])
    if text == "all":
        return RetentionSpan(text, "test rows", np.arange(total))
    if not (match := _IR.fullmatch(text)):
        raise InputError(
            f"--ir {text} is not understood. Give test rows (100), a share of them (10%), "
            "or the period of the stream's last H rows (stream:H)."
        )
    count, share, last = match.groups()
    if last:
        return RetentionSpan(
            text, "stream rows", _in_period(store, order, text, int(last), replayed)
        )
    h = int(count) if count else math.ceil(Fraction(share) * total / 100)
    if not 0 < h <= total:
        raise InputError(
            f"--ir {text} is outside the test split, which has {total:,} rows. "
            f"Give an h from 1 to {total}, or a share up to 100%."
        )
    return RetentionSpan(
        text, "test rows" if count else "share of test rows", np.arange(total - h, total)
    )


def retention_spans(
    store: Store, order: Order, asked: Sequence[str], replayed: int
) -> list[RetentionSpan]:
    """What was asked for, then `all`. Nothing, for a store with no test split."""
    if not asked and "test" not in store:
        return []
    return [_span(store, order, text, replayed) for text in dict.fromkeys([*asked, "all"])]
