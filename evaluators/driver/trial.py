"""One head at one delay and seed: its predictions, its accuracy so far, and any failure."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluators.driver.labels import Labels
from evaluators.heads.interface import NONE
from evaluators.heads.loading import own_traceback
from evaluators.heads.plans import Plan
from evaluators.metrics import OnlineAccuracy
from evaluators.protocol import Protocol
from evaluators.scoring import Scoring
from stream import InputError
from stream.horizon import horizons
from stream.runtime.compiler import work_clock
from stream.runtime.progress import log

_ROWS_AT_ONCE = 2**18
Mask = NDArray[np.bool_]


class HeadFailure(Exception):
    """Unwinds from a head's failure, which its trial has already recorded."""


class Trial:
    def __init__(
        self,
        plan: Plan,
        delay: int,
        seed: int,
        protocol: Protocol,
        labels: Labels,
        scoring: Scoring | None = None,
    ) -> None:
        self.plan, self.delay, self.seed = plan, delay, seed
        self.online = labels.scratch.full(protocol.rows, NONE, np.int32)
        self.test = None if labels.test is None else np.full(len(labels.test), NONE, np.int32)
        self.accuracy = OnlineAccuracy(protocol.rows, protocol.unscored)
        self.seconds = 0.0
        self.updates: int | None = None
        self.unlearned = 0  # Predictions of classes that had not been learned, which became NONE.
        self.reused = self.imported = False
        self.error: str | None = None
        self._truth, self._counted = labels.stream, 0
        self._scoring = scoring or Scoring(protocol.unscored)

    @property
    def kind(self) -> str:
        """As `summary.json` has it."""
        if self.plan.kind == "labels":
            return "imported" if self.imported else "blind"
        return "neighbours" if self.plan.k else "learner"

    @contextmanager
    def running(self) -> Iterator[None]:
        """Counts the time, and lets the other trials go on if this one fails."""
        started = work_clock()
        try:
            yield
        except HeadFailure:
            log.error("%s", self.error)
        finally:
            self.seconds += work_clock() - started

    def failure(self, error: BaseException, doing: str) -> HeadFailure:
        self.error = (
            f"'{self.plan.name}' (delay {self.delay}) failed {doing}:\n{own_traceback(error)}"
        )
        return HeadFailure()

    def build(self) -> Any:
        try:
            return self.plan.build(self.seed)
        except (Exception, SystemExit) as error:
            raise self.failure(error, "while it was made") from None

    def horizons(self, start: int, rows: int) -> NDArray[np.int64]:
        return horizons(start, min(start + rows, len(self.online)), self.plan.batch, self.delay)

    def scored(self, rows: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Which of these rows of the stream count towards a_t."""
        return self._scoring.of_rows(rows, self.plan.batch, self.delay)

    def _judged(self, start: int, stop: int) -> Iterator[tuple[slice, Mask, Mask | None]]:
        """Pieces of these rows: which were right, and which count, unless all do."""
        for first in range(start, stop, _ROWS_AT_ONCE):
            rows = slice(first, min(first + _ROWS_AT_ONCE, stop))
            scored = self._scoring.of_range(first, rows.stop, self.plan.batch, self.delay)
            yield rows, self.online[rows] == self._truth[rows], scored

    def score(self, stop: int) -> None:
        """Count the predictions up to row `stop` towards a_t."""
        for _, hits, scored in self._judged(self._counted, stop):
            self.accuracy.add(hits, scored)
        self._counted = stop

    def outcomes(self) -> Iterator[tuple[NDArray[np.int32], Mask]]:
        """Pieces of the scored rows: their labels, and which were right."""
        for rows, hits, scored in self._judged(0, len(self.online)):
            which = slice(None) if scored is None else scored
            yield self._truth[rows][which], hits[which]

    def as_classes(
        self, codes: NDArray[Any], met: Any, classes: NDArray[np.int32]
    ) -> NDArray[np.int32]:
        """A head's own class numbers as indices; `met` says how many it had learned by each row."""
        wrong = (codes >= met) | (codes < NONE)
        if count := np.count_nonzero(wrong):
            self.unlearned += int(count)
            codes = np.where(wrong, NONE, codes)
        return classes.take(codes)  # Its last element is NONE.

    @property
    def status(self) -> str:
        scored = self.accuracy.scored
        return f"{self.plan.name} a_t {self.accuracy.correct / scored:.4f}" if scored else ""


def span(what: str, start: int, rows: int) -> str:
    return f"{what} {start}" if rows == 1 else f"{what}s {start} to {start + rows - 1}"


def checked_output(output: Any, rows: int, *, candidates: bool) -> NDArray[np.int64]:
    """A head's predictions (rows,), or (rows, c) where `candidates` are allowed, as integers."""
    codes = np.asarray(output)
    if codes.shape[:1] != (rows,) or codes.ndim > 1 + candidates or not codes.size:
        wanted = f"({rows},)" + f" or ({rows}, candidates)" * candidates
        got = "None" if output is None else f"shape {codes.shape}"
        raise InputError(f"It returned {got}, and should return a class for each row: {wanted}.")
    whole = codes.dtype.kind == "f" and bool(
        ((codes == np.rint(codes)) & (abs(codes) < 2**53)).all()
    )
    if codes.dtype.kind not in "iub" and not whole:
        raise InputError(
            f"It returned {codes.dtype} values, and should return whole class numbers."
        )
    return codes.astype(np.int64, copy=False)
