"""Which rows of the stream count towards a_t."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from evaluators.options import Options
from stream import InputError, Store
from stream.horizon import horizon
from stream.orders import Order
from stream.runtime.compiler import compiled
from stream.runtime.scratch import Scratch
from stream.store.model import coded_into, where


@compiled
def _of_another_group(
    groups: NDArray[np.int32],
    rows: NDArray[np.int64],
    horizons: NDArray[np.int64],
    batch: int,
    learned_at: NDArray[np.int32],
) -> NDArray[np.bool_]:
    """`learned_at` (groups,) starts as zeros, and notes the horizon that a group just precedes."""
    other, noted = np.empty(len(rows), np.bool_), 0
    for i in range(len(rows)):
        if horizons[i] != noted:
            noted = horizons[i]
            for j in range(max(0, noted - batch), noted):
                learned_at[groups[j]] = noted
        other[i] = noted == 0 or learned_at[groups[rows[i]]] != noted
    return other


def coded_groups(store: Store, scratch: Scratch) -> tuple[NDArray[np.int32], int]:
    """The group of each stored row of the stream as a number, and how many groups there are."""
    if "groups" not in (split := store["train"]).columns:
        raise InputError(
            f"--score other-group needs each row's user or album, and {where(split)} has no "
            "groups. Import it again with --groups."
        )
    groups = scratch.empty((len(split),), np.int32)
    return groups, len(coded_into(groups, [split], "groups"))


@dataclass(frozen=True)
class ScoredRows:
    """With `groups`, a row counts only if none of the last batch learned is of its group."""

    unscored: int
    groups: NDArray[np.int32] | None = None
    group_count: int = 0

    @classmethod
    def read(cls, store: Store, options: Options, order: Order, scratch: Scratch) -> "ScoredRows":
        unscored, rows = options.unscored or 0, options.rows or 0
        if options.score == "all":
            return cls(unscored)
        stored, count = coded_groups(store, scratch)
        groups = order.arranged(stored, rows)
        if groups.min() == groups.max():
            raise InputError(
                f"--score other-group has nothing to score: the rows of {where(store['train'])} "
                "are all of one group. Check the column given to --groups."
            )
        return cls(unscored, groups, count)

    def of_rows(self, rows: NDArray[np.int64], batch: int, delay: int) -> NDArray[np.bool_]:
        scored = rows >= self.unscored
        if self.groups is not None:
            zeros = np.zeros(self.group_count, np.int32)
            scored &= _of_another_group(
                self.groups, rows, horizon(rows, batch, delay), batch, zeros
            )
        return scored

    def of_range(self, start: int, stop: int, batch: int, delay: int) -> NDArray[np.bool_] | None:
        """As `of_rows`, but None where all count, which is the usual case and the quick one."""
        if start >= self.unscored and self.groups is None:
            return None
        if start >= self.unscored and self.groups is not None and batch == 1 and start > delay:
            last = horizon(start, batch, delay) - 1
            return np.not_equal(self.groups[start:stop], self.groups[last : last + stop - start])
        return self.of_rows(np.arange(start, stop), batch, delay)
