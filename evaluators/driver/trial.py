"""A trial is one head at one delay, capacity and seed. A pass returns its predictions."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluators.driver.ordered_stream import OrderedStream
from evaluators.driver.storage import Storage
from evaluators.heads.files import own_traceback
from evaluators.heads.interface import NONE
from evaluators.heads.spec import ResolvedHead
from stream import InputError
from stream.horizon import horizons
from stream.runtime.compiler import work_clock
from stream.runtime.progress import log
from stream.store.features import InputChanged

_RECENT_ROWS = 2048


class HeadFailure(Exception):
    """A head has failed. The message is for its result, and the other heads go on."""


@dataclass(frozen=True, eq=False)
class Trial:
    head: ResolvedHead
    delay: int
    seed: int = 0
    storage: Storage = field(default_factory=Storage)
    tuning: dict[str, Any] | None = None  # How the head's options were chosen, if they were.

    def failure(self, error: BaseException, doing: str) -> Exception:
        """What to raise for an error within the head's own code."""
        if isinstance(error, InputChanged):  # It came from the rows that the head asked for.
            return error
        cause = own_traceback(error)
        return HeadFailure(f"'{self.head.name}' (delay {self.delay}) failed {doing}:\n{cause}")

    def build(self) -> Any:
        try:
            return self.head.build(self.seed)
        except (Exception, SystemExit) as error:
            raise self.failure(error, "while it was made") from None

    @property
    def timing(self) -> tuple[int, int]:
        """Its batch and delay, which decide its horizons."""
        return self.head.batch, self.delay

    def horizons(self, start: int, stop: int) -> NDArray[np.int64]:
        return horizons(start, stop, self.head.batch, self.delay)


@dataclass(eq=False)
class Predictions:
    """What came of a trial. A prediction is an index into the sorted classes, or NONE."""

    online: NDArray[np.int32]  # One for each of the stream's `places`.
    test: NDArray[np.int32] | None
    tallies: NDArray[np.int64] | None = None  # At the test points: see `RetentionPoints`.
    # Under --top, whether each row's class is among the highest. None for a head with no scores.
    top_online: NDArray[np.bool_] | None = None
    top_test: NDArray[np.bool_] | None = None
    seconds: float = 0.0
    search_seconds: float | None = None  # What its graphs took when they were made, if known.
    updates: int | None = None
    unlearned: int = 0  # Predictions of classes that had not been learned, which became NONE.
    idle_options: dict[str, str] = field(default_factory=dict)
    unscored: int = 0  # An imported file may have no predictions for the first rows.
    reused: bool = False
    error: str | None = None

    @classmethod
    def blank(cls, stream: OrderedStream) -> "Predictions":
        rows, truth = len(stream.places), stream.labels.test
        test = None if truth is None else np.full(len(truth), NONE, np.int32)
        tallies = None if stream.points is None else stream.points.blank_tallies()
        out = cls(stream.scratch.full(rows, NONE, np.int32), test, tallies)
        if stream.protocol.top:
            out.top_online = stream.scratch.full(rows, 0, np.bool_)
            out.top_test = None if truth is None else np.zeros(len(truth), np.bool_)
        return out

    def drop_top(self) -> None:
        """The head has no scores."""
        self.top_online = self.top_test = None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Wraps the head's work: counts its time, and turns its failure into `error`."""
        started = work_clock()
        try:
            yield
        except HeadFailure as failure:
            self.error = str(failure)
            log.error("%s", self.error)
        finally:
            self.seconds += work_clock() - started

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """Wraps the tests in mid-stream, which are not part of a head's cost."""
        started = work_clock()
        try:
            yield
        finally:
            self.seconds -= work_clock() - started

    def as_labels(
        self, codes: NDArray[Any], met: Any, label_of: NDArray[np.int32]
    ) -> NDArray[np.int32]:
        """A head's own class numbers as labels; `met` says how many it had learned by each row."""
        wrong = (codes >= met) | (codes < NONE)
        if count := np.count_nonzero(wrong):
            self.unlearned += int(count)
            codes = np.where(wrong, NONE, codes)
        return label_of.take(codes)


def recent_accuracy(stream: OrderedStream, trial: Trial, out: Predictions, passed: int) -> str:
    """For the progress line, from the last predictions among the first `passed` rows."""
    if not (stop := stream.places.before(passed)):
        return ""
    span = slice(max(stop - _RECENT_ROWS, 0), stop)
    hits = np.count_nonzero(out.online[span] == stream.labels.stream[stream.places.at(span)])
    return f"{trial.head.name} now at {hits / (stop - span.start):.4f}"


def row_range(what: str, start: int, rows: int) -> str:
    """For a message, such as "test rows 5 to 9"."""
    return f"{what} {start}" if rows == 1 else f"{what}s {start} to {start + rows - 1}"


def checked_output(output: Any, rows: int, *, candidates: bool) -> NDArray[np.int64]:
    """A head's predictions (rows,), or (rows, c) where `candidates` are allowed, as integers."""
    codes = np.asarray(output)
    if codes.shape[:1] != (rows,) or codes.ndim > (2 if candidates else 1) or not codes.size:
        wanted = f"({rows},) or ({rows}, candidates)" if candidates else f"({rows},)"
        got = "None" if output is None else f"shape {codes.shape}"
        raise InputError(f"It returned {got}, and should return a class for each row: {wanted}.")
    kind = codes.dtype.kind
    whole = kind == "f" and ((codes == np.rint(codes)) & (abs(codes) < 2**53)).all()
    if kind not in "iub" and not whole:
        raise InputError(
            f"It returned {codes.dtype} values, and should return whole class numbers."
        )
    return codes.astype(np.int64, copy=False)
