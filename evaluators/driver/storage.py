"""Which learned rows a head holds, and for how long: --capacity, --keep and --labelled.

A memory has `capacity` slots. Each labelled row goes into one, or into none, and the row that was
there leaves. That gives every row a lifetime, which the search takes as plain numbers. Random
numbers are drawn one a row and in order, so the length of the stream changes no earlier choice.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from evaluators.driver.labels import Labels, Released
from stream.horizon import Lifetimes
from stream.runtime.compiler import compiled
from stream.runtime.limits import MAX_ROWS
from stream.store.codes import NONE

Int32s = NDArray[np.int32]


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


@dataclass(frozen=True, kw_only=True)
class Storage:
    """What one trial's head may learn and hold."""

    capacity: int | None = None
    keep: str = "recent"
    labelled: float = 1.0
    seed: int = 0

    @property
    def random(self) -> bool:
        return self.labelled < 1 or (self.capacity is not None and self.keep != "recent")

    def with_seed(self, seed: int) -> "Storage":
        """Trials whose storage is equal share a graph, so a seed counts only where it matters."""
        return replace(self, seed=seed if self.random else 0)

    def released(self, labels: Labels) -> Released:
        """Warm-start rows always have their labels."""
        if self.labelled == 1:
            return Released(labels.learned, None, len(labels.classes))
        draws = np.random.default_rng([self.seed, 1]).random(len(labels.stream))
        chosen = labels.warm_rows + np.flatnonzero(draws < self.labelled)
        rows = np.append(np.arange(labels.warm_rows), chosen)
        return Released(labels.learned[rows], rows, len(labels.classes))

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

    def lifetimes(self, released: Released, learned: int) -> Lifetimes | None:
        """Of so many `learned` rows, or None if every one is held for good."""
        most = min(self.capacity or learned, len(released.labels))
        if most == learned:
            return None
        rows = np.arange(learned) if released.rows is None else released.rows
        words = [f"{self.keep}{self.capacity}"] if self.capacity else []
        if self.labelled < 1:
            words.append(f"labelled{self.labelled:g}")
        if self.random:
            words.append(f"seed{self.seed}")
        ends = _ends(self.slots(released.labels), rows, most, learned)
        return Lifetimes(ends, most, "-".join(words))
