"""A learner's turns: learn what the horizon has released, then predict the next batch.

Rows count from the first warm-start row here, unless they are said to be the stream's.
"""

import copy
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluators.driver.ordered_stream import OrderedStream
from evaluators.driver.reader import Reader
from evaluators.driver.schedule import Buffer, Schedule
from evaluators.driver.trial import Predictions, Trial, checked_output, row_range
from evaluators.heads.interface import (
    BlockLearner,
    Codes,
    Replaying,
    Resumable,
    Rows,
    WithIdleOptions,
)
from stream import InputError
from stream.runtime.progress import log
from stream.store.codes import ArrivalCodes

PREDICTED_AT_ONCE = 2048
LONG_SECONDS = 600
SECONDS_TO_JUDGE = 1


class Turns:
    """A learner's trial, and how far it has come."""

    def __init__(self, trial: Trial, stream: OrderedStream, reader: Reader) -> None:
        self.trial, self.out = trial, Predictions.blank(stream)
        self._labels, self._points, self._reader = stream.labels, stream.points, reader
        self._released = stream.released(trial.storage)
        self._schedule = Schedule.of(trial, stream.labels)
        self._arrival = ArrivalCodes(len(stream.labels.classes))
        self.learned = self._predicted = self._tested = 0  # Rows, stream rows, and test points.
        self._test_after = [len(stream.labels.learned)]  # The rows learned at each test point.
        if stream.points is not None:
            self._test_after[:0] = self._schedule.warm + stream.points.learned(trial.head.batch)
        self._pace = _Pace(trial) if trial.head.batch == 1 else None
        self.head: Any = None
        with self.out.running():
            self.head = trial.build()
        if trial.head.built_in and isinstance(self.head, Replaying):
            self._use_past()
        exact = trial.head.built_in and trial.head.cost == 1 and isinstance(self.head, BlockLearner)
        self._in_blocks = exact and trial.head.batch <= (
            1 if trial.head.gradient else self.head.block_rows // 4
        )

    def _use_past(self) -> None:
        buffer = Buffer(self._schedule, self._released, self.trial.storage, self._labels.learned)

        def past(positions: Codes) -> tuple[Rows, Codes]:
            rows = buffer.rows_at(positions, self.learned)
            assert rows.max() < self.learned
            return self._reader.take(rows), self._arrival.code_of[self._labels.learned[rows]]

        self.head.use_past(past, self.trial.storage.capacity)

    def _labelled(self, stop: int) -> tuple[Rows, Codes]:
        """Those of the next rows up to `stop` that get a label. New classes are numbered."""
        x, labels = self._reader.rows(self.learned, stop), self._labels.learned[self.learned : stop]
        if self._released.rows is not None:
            labelled = self._released.among(self.learned, stop)
            x, labels = x[labelled], labels[labelled]
        return x, self._arrival.add(labels)

    def _learning_failure(self, error: BaseException, stop: int) -> Exception:
        start, warm = self.learned, self._schedule.warm
        what, first = ("pretrain row", start) if start < warm else ("row", start - warm)
        return self.trial.failure(error, f"while learning {row_range(what, first, stop - start)}")

    def _count_updates(self) -> None:
        updates = int(self.head.updates)
        if updates > (self.out.updates or 0) + 1:
            raise InputError(
                "It counts more than one update for this batch, and the budget is one."
            )
        self.out.updates = updates

    def _learn_batch(self) -> None:
        stop, met = self._schedule.batch_end(self.learned), self._arrival.met
        x, y = self._labelled(stop if self._schedule.trains_on(self.learned) else self.learned)
        if stop > self._test_after[self._tested]:
            self._test_points_before(stop, x, y, met)
        try:
            if len(y):
                self.head.learn(x, y)
            if self.trial.head.gradient:
                self._count_updates()
        except (Exception, SystemExit) as error:
            raise self._learning_failure(error, stop) from None
        self.learned = stop

    def _predictions(
        self, head: Any, met: int, x: Rows, what: str, start: int
    ) -> NDArray[np.int32]:
        rows = len(x)
        try:
            codes = checked_output(head.predict(x), rows, candidates=False)
        except (Exception, SystemExit) as error:
            doing = f"while predicting {row_range(what, start, rows)}"
            raise self.trial.failure(error, doing) from None
        return self.out.as_labels(codes, met, self._arrival.label_of)

    def _predict(self, rows: int) -> None:
        start, warm = self._predicted, self._schedule.warm
        stop = min(start + rows, self._schedule.rows)
        if met := self._arrival.met:
            x = self._reader.rows(warm + start, warm + stop)
            self.out.online[start:stop] = self._predictions(self.head, met, x, "row", start)
        self._predicted = stop

    def _turn(self) -> None:
        schedule = self._schedule
        if self._predicted == schedule.rows or self.learned < schedule.horizon(self._predicted):
            self._learn_batch()
        else:
            self._predict(min(schedule.batch - self._predicted % schedule.batch, PREDICTED_AT_ONCE))

    def _block_turn(self) -> None:
        """Learn a block, and predict the rows whose horizons fall within it."""
        start, schedule, released = self._predicted, self._schedule, self._released
        warm, size, met = schedule.warm, self.head.block_rows, self._arrival.met
        ahead = min(start + size + schedule.batch, schedule.rows)
        horizons = warm + self.trial.horizons(start, ahead)
        visible = released.before(horizons) - released.before(self.learned)
        if len(visible) and visible[0] <= 0:
            self._predict(int(visible.searchsorted(0, "right")))
            return
        stop = min(self.learned + size, warm if self.learned < warm else len(self._labels.learned))
        visible = visible[: horizons.searchsorted(stop, "right")]
        x, y = self._labelled(stop)
        if stop > self._test_after[self._tested]:
            self._test_points_before(stop, x, y, met)
        if len(y):
            queries = self._reader.rows(warm + start, warm + start + len(visible))
            try:
                codes = self.head.learn_between(x, y, queries, visible)
            except Exception as error:
                raise self._learning_failure(error, stop) from None
            met_by_row = np.maximum(met, np.maximum.accumulate(y) + 1)[visible - 1]
            self._predicted += len(visible)
            predictions = self.out.as_labels(codes, met_by_row, self._arrival.label_of)
            self.out.online[start : self._predicted] = predictions
        if self.trial.head.gradient:
            self.out.updates = int(self.head.updates)
        self.learned = stop

    def _head_after(self, x: Rows, y: Codes) -> Any:
        """A copy of the head that has learned these rows too."""
        try:
            head = copy.deepcopy(self.head)
        except Exception as error:
            raise self.trial.failure(
                InputError(
                    f"A test point falls within one of its batches, where a copy of it is tested, "
                    f"and it cannot be copied ({error}). Make the delay a multiple of the batch."
                ),
                "at a test point",
            ) from None
        try:
            if self._in_blocks:
                head.learn_between(x, y, x[:0], y[:0])
            else:
                head.learn(x.copy(), y.copy())
        except (Exception, SystemExit) as error:
            raise self._learning_failure(error, self.learned + len(y)) from None
        return head

    def _test_points_before(self, stop: int, x: Rows, y: Codes, met: int) -> None:
        """Test at the points that learning x and y, up to row `stop`, would pass.

        Cutting that step in two could change later predictions. So at a point within it, a copy of
        the head learns the first part.
        """
        assert self._points is not None
        assert self.out.tallies is not None
        unlearned, before = self.out.unlearned, self._released.before
        while (learned := int(self._test_after[self._tested])) < stop:
            count = min(before(learned) - before(self.learned), len(y))
            known = max(met, int(y[:count].max(initial=-1)) + 1)
            with self.out.off_the_clock():
                head = self._head_after(x[:count], y[:count]) if count else self.head
                for start, rows in self._reader.test(learned) if known else ():
                    predictions = self._predictions(head, known, rows, "test row", start)
                    self.out.tallies[self._tested] += self._points.tally(
                        self._tested, start, predictions
                    )
            self._tested += 1
        self.out.unlearned = unlearned

    @property
    def position(self) -> int:
        warm = self._schedule.warm
        return self.learned if self.learned < warm else warm + self._predicted

    def advance(self, position: int) -> None:
        """Take turns up to `position`; the last may pass it."""
        turn = self._block_turn if self._in_blocks else self._turn
        total = len(self._labels.learned)
        settled = 3 * self.head.block_rows if self._in_blocks else 3  # Earlier turns compile.
        with self.out.running():
            while (before := self.position) < position:
                started = time.perf_counter()
                turn()
                if self._pace and self.learned >= settled:
                    self._pace.add(self.position - before, time.perf_counter() - started)
                    if self._pace.warned(total - self.position, in_blocks=bool(self._in_blocks)):
                        self._pace = None

    def finish_stream(self) -> None:
        """After the last online prediction: learn the rest, if there is a test to come."""
        with self.out.running():
            if self.trial.head.built_in and isinstance(self.head, WithIdleOptions):
                self.out.idle_options = self.head.idle_options()
            while self.out.test is not None and self.learned < len(self._labels.learned):
                if self._in_blocks:
                    self._block_turn()
                else:
                    self._learn_batch()

    def predict_test(self, start: int, x: Rows) -> None:
        assert self.out.test is not None
        with self.out.running():
            if met := self._arrival.met:
                predictions = self._predictions(self.head, met, x.copy(), "test row", start)
                self.out.test[start : start + len(x)] = predictions

    @property
    def resumable(self) -> bool:
        return isinstance(self.head, Resumable)

    def state(self) -> dict[str, NDArray[Any]]:
        """All that `restore` needs to go on from here."""
        out = self.out
        counts = self.learned, self._predicted, self._tested, out.unlearned, out.updates or 0
        ours = {
            "counts": np.array(counts),
            "classes": self._arrival.label_of[: self._arrival.met],
            "seconds": np.array(out.seconds),
            "online": out.online[: self._predicted],
            "tallies": np.zeros(0) if out.tallies is None else out.tallies,
        }
        return ours | {f"head/{key}": np.asarray(v) for key, v in self.head.state_dict().items()}

    def restore(self, state: Mapping[str, NDArray[Any]]) -> None:
        out, counts = self.out, state["counts"].tolist()
        own = {key.removeprefix("head/"): v for key, v in state.items() if key.startswith("head/")}
        self.head.load_state_dict(own)
        self.learned, self._predicted, self._tested, out.unlearned, updates = counts
        out.updates = updates if self.trial.head.gradient else None
        out.seconds = float(state["seconds"])
        out.online[: self._predicted] = state["online"]
        out.tallies = None if out.tallies is None else state["tallies"]
        self._arrival.add(state["classes"])


class _Pace:
    """Says, as soon as a learner's first turns show it, that batch 1 will take long."""

    def __init__(self, trial: Trial) -> None:
        self._name, self._rows, self._seconds = trial.head.name, 0, 0.0

    def add(self, rows: int, seconds: float) -> None:
        self._rows += rows
        self._seconds += seconds

    def warned(self, rows_left: int, *, in_blocks: bool) -> bool:
        if self._seconds <= SECONDS_TO_JUDGE or not self._rows:
            return False
        if (left := rows_left * self._seconds / self._rows) <= LONG_SECONDS:
            return False
        remedy = "" if in_blocks else " A larger batch, such as batch=128, is quicker."
        taking = timedelta(seconds=round(left))
        log.warning("'%s' will take %s or more at batch 1.%s", self._name, taking, remedy)
        return True
