"""Learners' turns: learn what the horizon has released, then predict the next batch."""

import time
from collections.abc import Mapping
from datetime import timedelta
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluators.driver.labels import Labels
from evaluators.driver.reader import Reader
from evaluators.driver.schedule import Schedule
from evaluators.driver.trial import Trial, checked_output, span
from evaluators.heads.interface import NONE, BlockLearner, Codes, Replaying, Resumable, Rows
from stream import InputError
from stream.runtime.progress import log

PREDICTED_AT_ONCE = 2048
LONG_SECONDS = 600
SECONDS_TO_JUDGE = 1


class Learning:
    """A learner's trial, and how far it has come."""

    def __init__(self, trial: Trial, labels: Labels, reader: Reader) -> None:
        plan = trial.plan
        self.trial, self._labels, self._reader = trial, labels, reader
        cost = Fraction(plan.cost).limit_denominator(1000)
        self._schedule = Schedule(
            labels.warm_rows, len(labels.stream), plan.batch, trial.delay, cost
        )
        self.learned = self._predicted = self._met = 0
        self._codes = np.full(len(labels.classes), NONE, np.int64)  # The learner's, by class.
        self._classes = np.full(len(labels.classes) + 1, NONE, np.int32)  # And the reverse.
        self._judged = plan.batch > 1
        self._timed_rows, self._timed_seconds = 0, 0.0
        self.head: Any = None
        with trial.running():
            self.head = trial.build()
        if plan.built_in and isinstance(self.head, Replaying):
            self.head.use_past(self._past)
        exact = plan.built_in and cost == 1 and isinstance(self.head, BlockLearner)
        self._in_blocks = exact and 4 * plan.batch <= self.head.block_rows

    def _past(self, positions: Codes) -> tuple[Rows, Codes]:
        rows = self._schedule.trained_rows(positions)
        assert rows.max() < self.learned
        return self._reader.take(rows), self._codes[self._labels.learned[rows]]

    def _coded(self, stop: int) -> Codes:
        """The classes of the rows about to be learned, numbering any that are new."""
        labels = self._labels.learned[self.learned : stop]
        y = self._codes[labels]
        if y.min() == NONE:
            new = list(dict.fromkeys(labels[y == NONE].tolist()))
            numbers = np.arange(self._met, self._met + len(new))
            self._codes[new], self._classes[numbers] = numbers, new
            self._met += len(new)
            y = self._codes[labels]
        return y

    def _learning(self, stop: int) -> str:
        start, warm = self.learned, self._schedule.warm
        what, first = ("pretrain row", start) if start < warm else ("row", start - warm)
        return f"while learning {span(what, first, stop - start)}"

    def _learn(self) -> None:
        stop = self._schedule.batch_end(self.learned)
        if self._schedule.trains_on(self.learned):
            x, y = self._reader.rows(self.learned, stop), self._coded(stop)
            try:
                self.head.learn(x, y)
                if self.trial.plan.gradient:
                    self._count_updates()
            except (Exception, SystemExit) as error:
                raise self.trial.failure(error, self._learning(stop)) from None
        self.learned = stop

    def _count_updates(self) -> None:
        updates = int(self.head.updates)
        if updates > (self.trial.updates or 0) + 1:
            raise InputError(
                "It counts more than one update for this batch, and the budget is one."
            )
        self.trial.updates = updates

    def _predictions(self, x: Rows, what: str, start: int) -> NDArray[np.int32]:
        rows = len(x)
        try:
            codes = checked_output(self.head.predict(x), rows, candidates=False)
        except (Exception, SystemExit) as error:
            raise self.trial.failure(error, f"while predicting {span(what, start, rows)}") from None
        return self.trial.as_classes(codes, self._met, self._classes)

    def _predict(self, rows: int) -> None:
        start, warm = self._predicted, self._schedule.warm
        stop = min(start + rows, self._schedule.rows)
        if self._met:
            x = self._reader.rows(warm + start, warm + stop)
            self.trial.online[start:stop] = self._predictions(x, "row", start)
        self._predicted = stop

    def _turn(self) -> None:
        schedule = self._schedule
        if self._predicted == schedule.rows or self.learned < schedule.horizon(self._predicted):
            self._learn()
        else:
            self._predict(min(schedule.batch - self._predicted % schedule.batch, PREDICTED_AT_ONCE))

    def _block_turn(self) -> None:
        """Learn a block, and predict the rows whose horizons fall within it."""
        start, warm, size = self._predicted, self._schedule.warm, self.head.block_rows
        visible = self.trial.horizons(start, size + self._schedule.batch) + (warm - self.learned)
        if len(visible) and visible[0] == 0:
            self._predict(int(visible.searchsorted(0, "right")))
            return
        stop = min(self.learned + size, warm if self.learned < warm else len(self._labels.learned))
        visible = visible[: visible.searchsorted(stop - self.learned, "right")]
        met, x, y = self._met, self._reader.rows(self.learned, stop), self._coded(stop)
        queries = self._reader.rows(warm + start, warm + start + len(visible))
        try:
            codes = self.head.learn_between(x, y, queries, visible)
        except Exception as error:
            raise self.trial.failure(error, self._learning(stop)) from None
        self.learned, self._predicted = stop, start + len(visible)
        met_by_row = np.maximum(met, np.maximum.accumulate(y) + 1)[visible - 1]
        self.trial.online[start : self._predicted] = self.trial.as_classes(
            codes, met_by_row, self._classes
        )

    @property
    def position(self) -> int:
        warm = self._schedule.warm
        return self.learned if self.learned < warm else warm + self._predicted

    def _watch_pace(self, rows: int, seconds: float) -> None:
        """Say, as soon as the pace shows it, that batch 1 will take long."""
        if (
            self.learned < 3 * (self.head.block_rows if self._in_blocks else 1)
            or not self._timed_rows
        ):  # The first turns include compiling.
            self._timed_rows, self._timed_seconds = rows, 0.0
            return
        self._timed_rows += rows
        self._timed_seconds += seconds
        left = (len(self._labels.learned) - self.position) * self._timed_seconds / self._timed_rows
        if self._timed_seconds > SECONDS_TO_JUDGE and left > LONG_SECONDS:
            self._judged = True
            remedy = "" if self._in_blocks else " A larger batch, such as batch=128, is quicker."
            taking = timedelta(seconds=round(left))
            log.warning(
                "'%s' will take %s or more at batch 1.%s", self.trial.plan.name, taking, remedy
            )

    def advance(self, position: int) -> None:
        """Take turns up to `position`, counted in learned rows; the last may pass it."""
        turn = self._block_turn if self._in_blocks else self._turn
        with self.trial.running():
            while (before := self.position) < position:
                started = time.perf_counter()
                turn()
                if not self._judged:
                    self._watch_pace(self.position - before, time.perf_counter() - started)
            self.trial.score(self._predicted)

    def learn_the_rest(self) -> None:
        with self.trial.running():
            while self.learned < len(self._labels.learned):
                self._block_turn() if self._in_blocks else self._learn()

    def predict_test(self, start: int, x: Rows) -> None:
        assert self.trial.test is not None
        with self.trial.running():
            self.trial.test[start : start + len(x)] = self._predictions(x.copy(), "test row", start)

    @property
    def resumable(self) -> bool:
        return isinstance(self.head, Resumable)

    def state(self) -> dict[str, NDArray[Any]]:
        trial = self.trial
        counts = self.learned, self._predicted, self._met, trial.unlearned, trial.updates or 0
        ours = {
            "counts": np.array(counts),
            "classes": self._classes,
            "seconds": np.array(trial.seconds),
        }
        ours["online"] = trial.online[: self._predicted]
        return ours | {f"head/{key}": np.asarray(v) for key, v in self.head.state_dict().items()}

    def restore(self, state: Mapping[str, NDArray[Any]]) -> None:
        trial = self.trial
        self.head.load_state_dict({k[5:]: v for k, v in state.items() if k.startswith("head/")})
        self.learned, self._predicted, self._met, trial.unlearned, updates = state[
            "counts"
        ].tolist()
        trial.updates = updates if trial.plan.gradient else None
        self._classes, trial.seconds = state["classes"], float(state["seconds"])
        self._codes[self._classes[: self._met]] = np.arange(self._met)
        trial.online[: self._predicted] = state["online"]
