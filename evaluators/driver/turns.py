"""A learner's turns: learn what the horizon has released, then predict the next batch.

Rows count from the first warm-start row here, unless they are said to be the stream's.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluators.driver.answers import Answers
from evaluators.driver.neighbourhood import HeldGraph, HybridNeighbours
from evaluators.driver.ordered_stream import OrderedStream
from evaluators.driver.pace import Pace, remedies
from evaluators.driver.reader import Reader
from evaluators.driver.schedule import Buffer, Schedule
from evaluators.driver.trial import Predictions, Trial, row_range
from evaluators.heads.interface import (
    BlockLearner,
    Codes,
    Replaying,
    Resumable,
    Rows,
    WithIdleOptions,
    is_mergeable,
)
from stream import InputError
from stream.horizon import horizon
from stream.runtime.compiler import work_clock
from stream.store.codes import ArrivalCodes

PREDICTED_AT_ONCE = 2048
MERGED_AT_ONCE = 8192
_FEW_ROWS = 32


class Turns:
    """A learner's trial, and how far it has come.

    It takes one of three kinds of turn, which all give the same predictions: a batch at a time, a
    block of many batches with their queries, or all the rows between two sampled ones.
    """

    def __init__(
        self, trial: Trial, stream: OrderedStream, reader: Reader, graph: HeldGraph | None
    ) -> None:
        self.trial, self.out = trial, Predictions.blank(stream)
        self._labels, self._points, self._reader = stream.labels, stream.points, reader
        self._places, self._released = stream.places, stream.released(trial.storage)
        self._schedule = Schedule.of(trial, stream.labels)
        self._arrival = ArrivalCodes(len(stream.labels.classes))
        self.neighbours = HybridNeighbours(graph, trial, stream) if graph else None
        self._answers = Answers(trial, stream, self.out, self._arrival, self.neighbours)
        self.learned = self._predicted = self._tested = 0  # Rows, stream rows, and test points.
        self._test_after = [len(stream.labels.learned)]  # The rows learned at each test point.
        if stream.points is not None:
            self._test_after[:0] = self._schedule.warm + stream.points.learned(trial.head.batch)
        self.head: Any = None
        with self.out.running():
            self.head = trial.build()
        self._answers.meet(self.head)
        if trial.head.built_in and isinstance(self.head, Replaying):
            self._use_past()
        self._turn = self._quickest_turn()
        self._in_blocks = self._turn is Turns._block_turn
        sampled, mergeable = self._places.sample is not None, is_mergeable(self.head)
        advice = remedies(trial, sampled=sampled, mergeable=mergeable, in_blocks=self._in_blocks)
        self._pace: Pace | None = Pace(trial, advice)

    def _quickest_turn(self) -> Callable[["Turns"], None]:
        head, places = self.trial.head, self._places
        if head.cost != 1:
            return Turns._batch_turn
        merges = places.sample is not None and is_mergeable(self.head)
        if head.built_in and isinstance(self.head, BlockLearner):
            size = self.head.block_rows
            sparse = 2 * places.rows >= size * len(places)  # Two queries a block, or fewer.
            if head.batch <= (1 if head.gradient else size // 4) and not (merges and sparse):
                return Turns._block_turn
        return Turns._merged_turn if merges else Turns._batch_turn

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

    def _learn(self, stop: int) -> None:
        """The rows up to `stop`, in one call."""
        met = self._arrival.met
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

    def _asked(self, stop: int) -> Codes:
        """Which of the stream's next rows up to `stop` the head is asked about.

        A built-in gradient head is asked about all or none. Its scores are float32, and BLAS may
        round a row's otherwise among fewer rows.
        """
        rows = self._places.at(self._places.span(self._predicted, stop))
        if self.trial.head.gradient and self.trial.head.built_in and len(rows):
            return np.arange(self._predicted, stop)
        return rows

    def _predict(self, stop: int) -> None:
        """The stream's rows up to `stop`, which share a horizon."""
        if self._arrival.met and len(rows := self._asked(stop)):
            self._answers.online(self.head, rows, self._reader.at(self._schedule.warm, rows))
        self._predicted = stop

    def _end_of_piece(self) -> int:
        """The next row to predict is asked about with those of its batch up to this one."""
        start, schedule = self._predicted, self._schedule
        batch_end = start - start % schedule.batch + schedule.batch
        return min(batch_end, start + PREDICTED_AT_ONCE, schedule.rows)

    def _batch_turn(self) -> None:
        schedule = self._schedule
        if self._predicted == schedule.rows or self.learned < schedule.horizon(self._predicted):
            self._learn(schedule.batch_end(self.learned))
        else:
            self._predict(self._end_of_piece())

    def _merged_turn(self) -> None:
        """Learn up to the next sampled row's horizon, or predict that row."""
        schedule, sample = self._schedule, self._places.sample
        assert sample is not None
        if (done := self._places.before(self._predicted)) < len(sample):
            row, due = int(sample[done]), schedule.horizon(int(sample[done]))
        else:
            row, due = schedule.rows, len(self._labels.learned)
        if self.learned >= due:
            self._predicted = row
            self._predict(self._end_of_piece())
            return
        # A block ends at a test point, so that no copy of the head is needed there.
        point = next(after for after in self._test_after[self._tested :] if after > self.learned)
        self._learn(min(due, point, self.learned + MERGED_AT_ONCE))
        self._predicted = max(self._predicted, self.learned - schedule.warm)

    def _learn_between(self, x: Rows, y: Codes, stop: int, rows: Codes, met: int) -> None:
        """Learn the block up to `stop`, after `met` classes, and predict `rows` on the way."""
        schedule, before, scores = self._schedule, self._released.before, None
        horizons = schedule.warm + horizon(rows, schedule.batch, schedule.delay)
        queries = self._reader.at(schedule.warm, rows)
        visible = before(horizons) - before(self.learned)
        if self.out.top_online is not None:
            scores = np.full((len(rows), self._arrival.met), -np.inf)
        try:
            codes = self.head.learn_between(x, y, queries, visible, scores)
        except Exception as error:
            raise self._learning_failure(error, stop) from None
        if len(rows):
            met_by_row = np.maximum(met, np.maximum.accumulate(y) + 1)[visible - 1]
            self._answers.record(rows, codes, scores, met_by_row)

    def _block_turn(self) -> None:
        """Learn a block, and predict the rows whose horizons fall within it."""
        start, schedule, before = self._predicted, self._schedule, self._released.before
        warm, size, met = schedule.warm, self.head.block_rows, self._arrival.met
        ahead = min(start + size + schedule.batch, schedule.rows)
        horizons = warm + self.trial.horizons(start, ahead)
        if ready := int(before(horizons).searchsorted(before(self.learned), "right")):
            self._predict(start + ready)
            return
        stop = min(self.learned + size, warm if self.learned < warm else len(self._labels.learned))
        x, y = self._labelled(stop)
        if stop > self._test_after[self._tested]:
            self._test_points_before(stop, x, y, met)
        if len(y):
            within = start + int(horizons.searchsorted(stop, "right"))
            self._learn_between(x, y, stop, self._asked(within), met)
            self._predicted = within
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
                    at = learned - self._schedule.warm
                    predictions = self._answers.at_point(head, known, at, start, rows)
                    self.out.tallies[self._tested] += self._points.tally(
                        self._tested, start, predictions
                    )
            self._tested += 1
        self.out.unlearned = unlearned

    @property
    def mostly_python(self) -> bool:
        """Whether its turns are so short that a second thread would only contend for the GIL."""
        return self._turn is Turns._batch_turn and self.trial.head.batch < _FEW_ROWS

    @property
    def position(self) -> int:
        warm = self._schedule.warm
        return self.learned if self.learned < warm else warm + self._predicted

    def advance(self, position: int) -> None:
        """Take turns up to `position`; the last may pass it."""
        total = len(self._labels.learned)
        with self.out.running():
            while (before := self.position) < position:
                started = work_clock()
                self._turn(self)
                if self._pace:
                    self._pace.add(self.position - before, work_clock() - started)
                    if self._pace.warned(total - self.position):
                        self._pace = None

    def finish_stream(self) -> None:
        """After the last online prediction: learn the rest, if there is a test to come."""
        with self.out.running():
            if self.trial.head.built_in and isinstance(self.head, WithIdleOptions):
                self.out.idle_options = self.head.idle_options()
            while self.out.test is not None and self.learned < len(self._labels.learned):
                self._turn(self)

    def predict_test(self, start: int, x: Rows) -> None:
        with self.out.running():
            if self._arrival.met:
                self._answers.test(self.head, start, x.copy())

    @property
    def resumable(self) -> bool:
        return isinstance(self.head, Resumable)

    def state(self) -> dict[str, NDArray[Any]]:
        """All that `restore` needs to go on from here."""
        out, passed = self.out, self._places.before(self._predicted)
        counts = self.learned, self._predicted, self._tested, out.unlearned, out.updates or 0
        ours = {
            "counts": np.array(counts),
            "classes": self._arrival.label_of[: self._arrival.met],
            "seconds": np.array(out.seconds),
            "online": out.online[:passed],
            "tallies": np.zeros(0) if out.tallies is None else out.tallies,
        }
        if out.top_online is not None:
            ours["top"] = out.top_online[:passed]
        return ours | {f"head/{key}": np.asarray(v) for key, v in self.head.state_dict().items()}

    def restore(self, state: Mapping[str, NDArray[Any]]) -> None:
        out, counts = self.out, state["counts"].tolist()
        own = {key.removeprefix("head/"): v for key, v in state.items() if key.startswith("head/")}
        self.head.load_state_dict(own)
        self.learned, self._predicted, self._tested, out.unlearned, updates = counts
        out.updates = updates if self.trial.head.gradient else None
        out.seconds = float(state["seconds"])
        out.online[: len(state["online"])] = state["online"]
        if "top" in state and out.top_online is not None:
            out.top_online[: len(state["top"])] = state["top"]
        else:
            out.drop_top()
        out.tallies = None if out.tallies is None else state["tallies"]
        self._arrival.add(state["classes"])
