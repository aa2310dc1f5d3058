"""a_t and IR_h: the integer counts behind them, from predictions and labels."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluators.counts import Counts, by_class
from evaluators.driver.labels import Labels
from evaluators.driver.ordered_stream import OrderedStream
from evaluators.driver.trial import Predictions, Trial
from evaluators.intervals import BLOCKS, SAMPLED_BLOCKS, in_blocks
from stream import InputError, Store
from stream.horizon import horizon
from stream.orders import Order

CURVE_POINTS = 10_000
_ROWS_AT_ONCE = 2**18
_FEW_CLOSED_ROWS = 20  # So few rows before the first label are no more than noise themselves.
Mask = NDArray[np.bool_]
_IR = re.compile(r"([0-9]{1,18})|([0-9]{1,9}(?:\.[0-9]{1,9})?)%|stream:([0-9]{1,18})")


def curve_points(first: int, last: int) -> NDArray[np.int64]:
    """Every count from `first` to `last`, or as many evenly spread ones as a curve holds."""
    points = min(last - first + 1, CURVE_POINTS)
    return first + np.arange(points) * (last - first) // max(points - 1, 1)


class _RunningCount:
    """How many of the first t predicted rows have some property, at each of the points t."""

    def __init__(self, t: NDArray[np.int64]) -> None:
        self._t, self.at, self._total = t, np.zeros(len(t), np.int64), 0

    def add(self, span: slice, which: Mask | None) -> None:
        """The next rows, and which have the property; None if all do."""
        start, stop = span.start, span.stop
        inside = slice(*np.searchsorted(self._t, [start, stop], side="right"))
        lengths = self._t[inside] - start
        if which is None:
            self.at[inside] = self._total + lengths
            self._total += stop - start
        else:
            running = which.cumsum(dtype=np.int32)
            self.at[inside] = self._total + running[lengths - 1]
            self._total += int(running[-1])


def _both(ours: Mask | None, theirs: Mask | None) -> Mask | None:
    """None stands for all rows."""
    if ours is None or theirs is None:
        return theirs if ours is None else ours
    return ours & theirs


def _open_rows(stream: OrderedStream, trial: Trial, rows: NDArray[np.int64]) -> Mask | None:
    """Which of these rows a head could get right, as far as the protocol alone decides that."""
    warm = stream.labels.warm_rows
    if stream.class_ordered:
        first_rows = stream.first_rows[stream.labels.stream[rows]]
        return np.asarray(first_rows < warm + horizon(rows, *trial.timing))
    if warm or horizon(int(rows[0]), *trial.timing):
        return None
    return horizon(rows, *trial.timing) > 0


def _pieces(
    stream: OrderedStream, trial: Trial, made: Predictions
) -> Iterator[tuple[slice, NDArray[np.int32], Mask | None]]:
    """Spans of the online predictions, each with its labels and which of its rows are scored."""
    scored = replace(stream.scored, unscored=max(stream.scored.unscored, made.unscored))
    places, labels = stream.places, stream.labels.stream
    for start in range(0, len(places), _ROWS_AT_ONCE):
        span = slice(start, min(start + _ROWS_AT_ONCE, len(places)))
        if places.sample is None:
            yield span, labels[span], scored.of_range(start, span.stop, *trial.timing)
        else:
            yield span, labels[places.at(span)], scored.of_rows(places.at(span), *trial.timing)


def top_scores(stream: OrderedStream, trial: Trial, made: Predictions) -> dict[str, Any] | None:
    """The `top` of a result: a_T and IR_all, counting the rows whose class is among the highest."""
    if made.top_online is None:
        return None
    correct = scored = 0
    for span, _, counted in _pieces(stream, trial, made):
        hits = made.top_online[span] if counted is None else made.top_online[span][counted]
        correct, scored = correct + int(np.count_nonzero(hits)), scored + len(hits)
    found = {"k": stream.protocol.top, "a_T": correct / scored}
    return found if made.top_test is None else found | {"IR_all": float(made.top_test.mean())}


def a_T_without(
    stream: OrderedStream, trial: Trial, made: Predictions, places: NDArray[np.int64]
) -> float | None:
    """a_T of the scored rows that are at none of these places. None if there are no others."""
    correct = scored = 0
    for span, truth, counted in _pieces(stream, trial, made):
        others = ~np.isin(stream.places.at(span), places)
        hits = (made.online[span] == truth)[others if counted is None else others & counted]
        correct, scored = correct + int(np.count_nonzero(hits)), scored + len(hits)
    return correct / scored if scored else None


def online_counts(stream: OrderedStream, trial: Trial, made: Predictions) -> Counts:
    """The counts behind a_t, its interval, and each class's accuracy."""
    labels, rows = stream.labels, stream.protocol.rows
    t = curve_points(stream.protocol.unscored + 1, rows)
    correct, scored, opened = (_RunningCount(stream.places.before(t)) for _ in range(3))
    classes = np.zeros((2, len(labels.classes)), np.int64)
    some_closed = stream.class_ordered or sum(trial.timing) > _FEW_CLOSED_ROWS
    for span, truth, counted in _pieces(stream, trial, made):
        hits = made.online[span] == truth
        correct.add(span, _both(hits, counted))
        scored.add(span, counted)
        if some_closed:
            could = _open_rows(stream, trial, stream.places.at(span))
            opened.add(span, _both(None if could is None else could | hits, counted))
        which = slice(None) if counted is None else counted
        classes += by_class(truth[which], hits[which], len(labels.classes))
    blocks, count = None, BLOCKS if stream.places.sample is None else SAMPLED_BLOCKS
    if 0 < opened.at[-1] < scored.at[-1]:  # The blocks are cut from where the first labels come.
        late = t > (0 if labels.warm_rows else min(trial.delay, rows - 1))
        blocks = in_blocks(np.stack([correct.at, scored.at, opened.at])[:, late], count)
    elif count != BLOCKS:
        blocks = in_blocks(np.stack([correct.at, scored.at]), count)
    return Counts(t, np.stack([correct.at, scored.at]), classes, None, None, {}, blocks)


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
    store: Store, order: Order, asked: list[str], replayed: int
) -> list[RetentionSpan]:
    """What was asked for, then `all`. Nothing, for a store with no test split."""
    if not asked and "test" not in store:
        return []
    return [_span(store, order, text, replayed) for text in dict.fromkeys([*asked, "all"])]


def with_test_counts(
    counts: Counts, labels: Labels, predictions: NDArray[np.int32], spans: list[RetentionSpan]
) -> Counts:
    """`counts`, with those behind IR_h and each span's interval."""
    assert labels.test is not None
    hits, h = predictions == labels.test, curve_points(1, len(labels.test))
    blocks = {
        span.key: in_blocks(np.cumsum([hits[span.rows], np.full(len(span.rows), True)], axis=1))
        for span in spans
    }
    last_h = np.stack([hits[::-1].cumsum()[h - 1], h])
    classes = by_class(labels.test, hits, len(labels.classes))
    return replace(counts, test=last_h, test_classes=classes, spans=blocks)
