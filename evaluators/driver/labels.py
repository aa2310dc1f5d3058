"""A run's labels, and those of them that heads are given."""

from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from stream import Store
from stream.orders import Order
from stream.runtime.limits import MAX_CLASSES, check_limit
from stream.runtime.scratch import Scratch
from stream.store.codes import ArrivalCodes
from stream.store.model import coded_into

Count = TypeVar("Count", int, NDArray[np.int64])
_ROWS_AT_ONCE = 2**16


def arrival_codes(labels: NDArray[np.int32], classes: int) -> ArrivalCodes:
    """The numbering after all of `labels`."""
    arrival = ArrivalCodes(classes)
    for start in range(0, len(labels), _ROWS_AT_ONCE):
        arrival.add(labels[start : start + _ROWS_AT_ONCE])
    return arrival


@dataclass(frozen=True, eq=False)
class Labels:
    """Labels as indices into the sorted `classes`: the smaller index is the smaller label."""

    classes: list[int] | list[str]
    learned: NDArray[np.int32]  # Warm-start rows, then the stream's. int16 in `short_labels`.
    warm_rows: int
    test: NDArray[np.int32] | None

    @classmethod
    def read(cls, store: Store, scratch: Scratch, *, warm_start: bool) -> "Labels":
        """Of the whole stream, as it is stored."""
        splits = [store["pretrain"], store["train"]] if warm_start else [store["train"]]
        learned = sum(map(len, splits))
        if "test" in store:
            splits.append(store["test"])
        codes = scratch.empty((sum(map(len, splits)),), np.int32)
        values = coded_into(codes, splits, "labels")
        where, remedy = str(store.path or "The stream"), "Check that the labels are not ids."
        check_limit(where, len(values), "classes", MAX_CLASSES, remedy)
        test = codes[learned:] if "test" in store else None
        return cls(values.tolist(), codes[:learned], learned - len(store["train"]), test)

    @property
    def stream(self) -> NDArray[np.int32]:
        return self.learned[self.warm_rows :]

    def arranged(self, order: Order, rows: int) -> "Labels":
        """With the stream in that order, and cut after so many rows."""
        learned = self.learned[: self.warm_rows + rows]
        if order.rows is not None:
            learned = np.append(learned[: self.warm_rows], order.arranged(self.stream, rows))
        return Labels(self.classes, learned, self.warm_rows, self.test)


@dataclass(frozen=True, eq=False)
class Released:
    """The learned rows that ever get their label: all of them, unless --labelled says otherwise."""

    labels: NDArray[np.int32]  # Of those rows.
    rows: NDArray[np.int64] | None  # Their numbers among the learned rows, or None for all.
    classes: int

    def before(self, row: Count) -> Count:
        """How many of them come before a learned row, or before each of several."""
        return row if self.rows is None else self.rows.searchsorted(row)  # type: ignore[return-value]

    def among(self, start: int, stop: int) -> slice | NDArray[np.int64]:
        """Which of the learned rows start..stop they are, counted from `start`."""
        if self.rows is None:
            return slice(None)
        return self.rows[self.before(start) : self.before(stop)] - start

    @cached_property
    def arrival(self) -> ArrivalCodes:
        return arrival_codes(self.labels, self.classes)
