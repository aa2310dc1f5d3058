"""A trial's schedule: which rows its head is given, in which batches, and how long it holds each.

A memory has `capacity` slots. Each given row goes into one, or into none, and the row that was
there leaves. That gives every row a lifetime, which the search takes as plain numbers. Random
numbers are drawn one a row and in order, so the length of the stream changes no earlier choice.
"""

from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from evaluators.core.stream import Stream
from stream.horizon import Lifetimes, Row, horizon
from stream.runtime.compiler import compiled
from stream.runtime.limits import MAX_ROWS
from stream.store.codes import NONE, ArrivalCodes, arrival_codes

Int32s = NDArray[np.int32]
Int64s = NDArray[np.int64]


class Steps(NamedTuple):
    """The learned rows in steps of `size`: the warm-start rows, and then the stream's anew.

    The stream's first step is `short` rows shorter, as a delay cuts it.
    """

    warm: int
    total: int
    size: int
    short: int = 0

    def starts(self, rows: Int64s) -> Int64s:
        """Where the step of each of these rows starts. After the last row, that is the total."""
        if self.size == 1:
            return rows
        within = np.where(rows < self.warm, rows, rows - self.warm + self.short) % self.size
        starts = np.maximum(rows - within, self.warm * (rows >= self.warm))
        return np.where(rows < self.total, starts, self.total)

    def end(self, start: int) -> int:
        """Of the step that starts there."""
        if start < self.warm:
            return min(start + self.size, self.warm)
        return min(start + self.size - (start - self.warm + self.short) % self.size, self.total)


@dataclass(frozen=True, eq=False)
class Given:
    """The rows that a head is given with their labels: all, but for --labelled and a cost."""

    labels: Int32s  # Of those rows.
    rows: Int64s | None  # Their numbers among the learned rows, or None for all.
    classes: int

    def before(self, row: Row) -> Row:
        """How many of them come before a learned row, or before each of several."""
        return row if self.rows is None else self.rows.searchsorted(row)  # type: ignore[return-value]

    def at(self, numbers: Int64s) -> Int64s:
        """The learned rows that have these numbers among them."""
        return numbers if self.rows is None else self.rows[numbers]

    @cached_property
    def arrival(self) -> ArrivalCodes:
        """The head's own numbers for the classes."""
        return arrival_codes(self.labels, self.classes)


@dataclass(frozen=True, kw_only=True)
class Storage:
    """Which rows get a label, and which of those a head may hold."""

    capacity: int | None = None
    keep: str = "recent"
    labelled: float = 1.0
    seed: int = 0

    @property
    def random(self) -> bool:
        return self.labelled < 1 or self.keep != "recent"

    def slots(self, labels: Int32s) -> Int32s:
        """For rows with these labels, learned in turn: the slot that each goes into, or NONE."""
        numbers = np.arange(len(labels), dtype=np.int32)
        if self.capacity is None or self.capacity >= len(labels):
            return numbers
        if self.keep == "recent":
            return numbers % np.int32(self.capacity)
        draws = np.random.default_rng([self.seed, 2]).random(len(labels))
        if self.keep == "balanced":
            starts = np.append(0, np.bincount(labels).clip(max=self.capacity).cumsum())
            return _balanced_slots(labels, self.capacity, draws, starts)
        drawn = (draws * (numbers + 1.0)).astype(np.int32)  # Vitter's algorithm R.
        drawn[: self.capacity] = numbers[: self.capacity]
        return np.where(drawn < self.capacity, drawn, np.int32(NONE))


@dataclass(frozen=True)
class Schedule:
    stream: Stream
    batch: int
    delay: int
    storage: Storage
    cost: float = 1.0

    def horizons(self, rows: Int64s) -> Int64s:
        """Of these rows of the stream."""
        horizons = horizon(rows, self.batch, self.delay)
        return horizons + self.stream.warm if self.stream.warm else horizons

    @property
    def batches(self) -> Steps:
        """The rows whose labels are released together."""
        return Steps(self.stream.warm, self.stream.total, self.batch, self.delay % self.batch)

    @property
    def given(self) -> Given:
        storage, skipping = self.storage, self.cost != 1 and (self.batches, self.cost)
        drawing = storage.labelled < 1 and (storage.labelled, storage.seed)
        return self.stream.shared(("given", drawing, skipping), self._given)

    def _in_trained_batches(self) -> NDArray[np.bool_]:
        """For each row of the stream. A slow learner has the batches numbered floor(n * cost)."""
        cost, rows = Fraction(self.cost).limit_denominator(1000), self.stream.rows
        first = min(self.batch - self.batches.short, rows)
        sizes = np.diff(np.r_[0, first : rows : self.batch, rows]) if self.batch > 1 else 1
        trained = np.zeros(rows if self.batch == 1 else np.size(sizes), np.bool_)
        trained[np.arange(-(-len(trained) // cost)) * cost.numerator // cost.denominator] = True
        return trained.repeat(sizes)

    def _given(self) -> Given:
        """All warm-start rows are given."""
        stream, labels = self.stream, self.stream.labels
        if self.cost == 1 == self.storage.labelled:
            return Given(labels.learned, None, len(labels.classes))
        chosen = np.ones(stream.total, np.bool_)
        if self.storage.labelled < 1:
            draws = np.random.default_rng([self.storage.seed, 1]).random(stream.rows)
            chosen[stream.warm :] = draws < self.storage.labelled
        if self.cost != 1:
            chosen[stream.warm :] &= self._in_trained_batches()
        return Given(labels.learned[chosen], np.flatnonzero(chosen), len(labels.classes))

    @property
    def most_held(self) -> int:
        return min(self.storage.capacity or MAX_ROWS, len(self.given.labels))

    @property
    def forgets(self) -> bool:
        """Whether some row is not held for good."""
        return self.most_held < self.stream.total

    def lifetimes(self) -> Lifetimes | None:
        if not self.forgets:
            return None
        storage, given, most = self.storage, self.given, self.most_held
        words = [f"{storage.keep}{storage.capacity}"] if storage.capacity else []
        if storage.labelled < 1:
            words.append(f"labelled{storage.labelled:g}")
        if storage.random:
            words.append(f"seed{storage.seed}")
        rows = given.at(np.arange(len(given.labels)))
        ends = _ends(storage.slots(given.labels), rows, most, self.stream.total)
        return Lifetimes(ends, most, "-".join(words))


class Memory:
    """The slots of a learner that replays. They hold the rows' numbers among those given."""

    def __init__(self, schedule: Schedule) -> None:
        self._held: Int64s | None = None  # Without a bound, slot i holds row i.
        if schedule.storage.capacity:
            self._slots, self._entered = schedule.storage.slots(schedule.given.labels), 0
            self._held = np.zeros(self._slots.max(initial=0) + 2, np.int64)  # The last is NONE.

    def at(self, slots: Int64s, learned: int) -> Int64s:
        """What these slots hold once so many of the given rows are learned."""
        if self._held is None:
            return slots
        new = np.arange(self._entered, learned)
        np.maximum.at(self._held, self._slots[self._entered : learned], new)  # The latest stays.
        self._entered = learned
        return self._held[:-1][slots]


@compiled
def _balanced_slots(
    labels: Int32s, capacity: int, draws: NDArray[np.float64], starts: NDArray[np.int64]
) -> Int32s:
    """Once the memory is full, each row takes the slot of a random row of the largest classes.

    The slots of class c are listed in `members` from starts[c] on. `ranking` has the classes by
    falling size, and at_least[n] of them hold n rows or more, so each step takes constant time.
    """
    classes = len(starts) - 1
    slots, members = np.empty(len(labels), np.int32), np.empty(starts[-1], np.int32)
    sizes, at_least = np.zeros(classes, np.int64), np.zeros(capacity + 2, np.int64)
    ranking, rank = np.arange(classes), np.arange(classes)
    largest = 0
    for row in range(len(labels)):
        slot = row
        if row >= capacity:
            place, member = divmod(int(draws[row] * at_least[largest] * largest), largest)
            loser = ranking[place]
            slot = members[starts[loser] + member]
            sizes[loser] -= 1
            members[starts[loser] + member] = members[starts[loser] + sizes[loser]]
            at_least[largest] -= 1
            _move(ranking, rank, loser, at_least[largest])
            if at_least[largest] == 0:
                largest -= 1
        label = int(np.int64(labels[row]))
        slots[row] = members[starts[label] + sizes[label]] = slot
        sizes[label] += 1
        _move(ranking, rank, label, at_least[sizes[label]])
        at_least[sizes[label]] += 1
        largest = max(largest, sizes[label])
    return slots


@compiled
def _move(ranking: NDArray[np.int64], rank: NDArray[np.int64], label: int, place: int) -> None:
    """Swap a class with the one at `place` in the ranking."""
    other = ranking[place]
    ranking[rank[label]], rank[other] = other, rank[label]
    ranking[place], rank[label] = label, place


@compiled
def _ends(slots: Int32s, rows: NDArray[np.int64], capacity: int, learned: int) -> Int32s:
    """Each learned row's end, given the slots that `rows` go into."""
    ends, holders = np.zeros(learned, np.int32), np.full(capacity, NONE, np.int64)
    for i in range(len(slots)):
        if slots[i] != NONE:
            if holders[slots[i]] != NONE:
                ends[holders[slots[i]]] = rows[i] + 1
            holders[slots[i]], ends[rows[i]] = rows[i], MAX_ROWS
    return ends
