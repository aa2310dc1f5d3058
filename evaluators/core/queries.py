"""What a trial is asked: rows of a split, each at a horizon. Every way to choose them is here."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from evaluators.core.schedule import Schedule, Steps
from evaluators.core.stream import Stream
from evaluators.heads.interface import Choice
from evaluators.heads.spec import Recipe
from stream.neighbours.cache import Block

Int64s = NDArray[np.int64]
ONLINE, TEST = "online", "test"
# A learner takes a batch at a time, or a block with its queries, or all rows between two queries.
Gait = Literal["batches", "blocks", "merged"]


def numbers(rows: range | Int64s) -> Int64s:
    return np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows


@dataclass(frozen=True, eq=False)
class Queries:
    """Ascending rows of the stream, each at its own horizon, or test rows `at` one point.

    Only the online ones are put to the head itself, and all others aside, so that they change
    nothing. The answers are kept under `name`: one for each row, or else summed by `tally`.
    """

    name: str
    rows: range | Int64s
    at: int | None = None  # For test rows, how many rows of the stream are learned.
    tally: Callable[[int, NDArray[np.int32]], Int64s] | None = None  # From a first row on.

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def split(self) -> str:
        return "train" if self.at is None else "test"

    @property
    def aside(self) -> bool:
        return self.name != ONLINE

    @property
    def main(self) -> bool:
        """Whether they count for --top, and towards the head's time."""
        return self.name in (ONLINE, TEST)

    def before(self, row: Any) -> Any:
        """How many of them come before a row, or before each of several."""
        if isinstance(self.rows, range):
            return np.clip(row - self.rows.start, 0, len(self.rows))
        return self.rows.searchsorted(row)


@dataclass(frozen=True, eq=False)
class Piece:
    """Some consecutive queries, with their neighbours if the head needs those."""

    queries: Queries
    span: slice
    schedule: Schedule
    block: Block | None = None

    def __len__(self) -> int:
        return int(self.span.stop - self.span.start)

    def part(self, span: slice) -> "Piece":
        """Some of them, without their neighbours."""
        first = self.span.start
        return Piece(self.queries, slice(first + span.start, first + span.stop), self.schedule)

    @cached_property
    def rows(self) -> Int64s:
        return numbers(self.queries.rows[self.span])

    @cached_property
    def horizons(self) -> Int64s:
        if self.queries.at is None:
            return self.schedule.horizons(self.rows)
        return np.full(len(self), self.schedule.stream.warm + self.queries.at)

    @cached_property
    def counts(self) -> Int64s:
        """How many labels the head has been given by each query's horizon."""
        return self.schedule.given.before(self.horizons)

    @cached_property
    def truth(self) -> NDArray[np.int32]:
        return self.schedule.stream.labels.of(self.queries.split)[self.rows]


def drawn_places(start: int, stop: int, count: int, seed: int = 0) -> Int64s:
    """One random row from each of `count` stretches of equal length, or all if they are fewer.

    Where lengths must differ by one, the longer stretches are drawn too. A fixed pattern of them
    could keep step with a stream's bursts.
    """
    rng, count = np.random.default_rng([seed, 4]), min(count, stop - start)
    length, longer = divmod(stop - start, count)
    lengths = length + (rng.permutation(count) < longer)
    return np.asarray(start + lengths.cumsum() - lengths + rng.integers(lengths))


def sample_of(stream: Stream) -> Int64s | None:
    """The rows of --sample."""
    if not (count := stream.options.sample):
        return None
    draw = partial(drawn_places, stream.options.unscored or 0, stream.rows, count)
    return stream.shared("sample", draw)


def scored_queries(stream: Stream) -> Queries:
    """The rows behind a_t. A head may be asked about more, to get these right."""
    return Queries(ONLINE, range(stream.rows) if (sample := sample_of(stream)) is None else sample)


def steps_of(head: Recipe, schedule: Schedule) -> tuple[Steps, Gait]:
    """The quickest steps in which a learner gives the same answers."""
    stream, size, sample = schedule.stream, head.block_rows, sample_of(schedule.stream)
    if schedule.cost != 1:
        return schedule.batches, "batches"
    if head.offline and head.mergeable:
        return Steps(stream.warm, stream.total, 1), "merged"
    merges = sample is not None and head.mergeable
    sparse = sample is not None and 2 * stream.rows >= size * len(sample)  # Two queries a block.
    if size and head.batch <= (1 if head.gradient else size // 4) and not (merges and sparse):
        return Steps(stream.warm, stream.total, size), "blocks"
    if merges:
        return Steps(stream.warm, stream.total, 1), "merged"
    return schedule.batches, "batches"


def _whole_steps(sample: Int64s, head: Recipe, schedule: Schedule) -> Int64s:
    """All rows that a gradient head is asked about together with a sampled one.

    Its scores are float32, and BLAS may round a row's otherwise among fewer rows.
    """
    (steps, gait), rows = steps_of(head, schedule), schedule.stream.rows
    size = min(steps.size if gait == "blocks" else head.batch, rows)
    first = schedule.delay + 1 if gait == "blocks" else 0
    starts = np.unique(sample - (sample - first) % size)
    every = (starts[:, None] + np.arange(size)).ravel()
    return np.asarray(every[(every >= 0) & (every < rows)])


def _deciding(sample: Int64s, choice: Choice, schedule: Schedule, tested: list[int]) -> Int64s:
    """The rows whose votes decide a rule's choice at the sampled rows, and where it is tested."""
    warm, given = schedule.stream.warm, schedule.given
    counts = given.before(np.append(schedule.horizons(sample), warm + np.array(tested, int))) - warm
    needed = np.zeros(len(given.labels) - warm, np.bool_)  # Among the stream's given rows.
    for end in np.unique(counts - counts % choice.period).tolist():
        needed[max(end - choice.window, 0) : end] = True
    asked = np.zeros(schedule.stream.rows, np.bool_)
    asked[given.at(warm + np.flatnonzero(needed)) - warm] = asked[sample] = True
    return np.flatnonzero(asked)


def point_name(point: int) -> str:
    return f"point {point}"


def queries_of(head: Recipe, schedule: Schedule) -> list[Queries]:
    """The online queries, then those of each test point, and last those of the final test."""
    stream, tests = schedule.stream, []
    if (truth := stream.labels.test) is not None:
        every, points = range(len(truth)), stream.points
        for point, at in enumerate(points.learned(schedule.batch).tolist() if points else []):
            if points and stream.warm + at:
                tests.append(Queries(point_name(point), every, at, partial(points.tally, point)))
        tests.append(Queries(TEST, every, stream.rows))
    if head.offline:
        return tests[-1:]
    if (rows := sample_of(stream)) is None:
        return [scored_queries(stream), *tests]
    if head.gradient:
        rows = _whole_steps(rows, head, schedule)
    elif head.choice:
        rows = _deciding(rows, head.choice, schedule, [test.at or 0 for test in tests])
    return [Queries(ONLINE, rows), *tests]
