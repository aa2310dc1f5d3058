"""Classes numbered 0, 1, 2, ... in order of first appearance, which later labels cannot change.

Sorted class numbers would leak: a gap in them tells of a class that is still to come.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

NONE = -1  # No class. As an index it takes the last element of a table, which is NONE too.


class ArrivalCodes:
    """The numbering of labels 0 <= label < `classes`, which grows as rows are added."""

    def __init__(self, classes: int) -> None:
        self.code_of = np.full(classes + 1, NONE, np.int64)  # By label.
        self.label_of = np.full(classes + 1, NONE, np.int32)  # By code.
        self.met = 0  # Classes so far.
        self._first_rows = np.zeros(classes, np.int64)  # By code.
        self._rows = 0

    def add(self, labels: NDArray[Any]) -> NDArray[np.int64]:
        """The codes (n,) of the next rows' labels (n,). New classes get the next numbers."""
        codes = self.code_of[labels]
        if np.count_nonzero(codes < 0):
            unknown = np.flatnonzero(codes == NONE)
            firsts = unknown[np.sort(np.unique(labels[unknown], return_index=True)[1])]
            new = np.arange(self.met, self.met + len(firsts))
            self.code_of[labels[firsts]], self.label_of[new] = new, labels[firsts]
            self._first_rows[new] = self._rows + firsts
            self.met += len(new)
            codes = self.code_of[labels]
        self._rows += len(labels)
        return np.asarray(codes)

    def first_rows(self) -> NDArray[np.int64]:
        """By label, its first row. A label that has not come has the number of rows so far."""
        rows = np.full(len(self._first_rows), self._rows)
        rows[self.label_of[: self.met]] = self._first_rows[: self.met]
        return rows

    def met_within(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """For each count of `rows`, how many classes appear among that many first rows."""
        return self._first_rows[: self.met].searchsorted(rows)


def arrival_codes(labels: NDArray[Any], classes: int) -> ArrivalCodes:
    """The numbering after all of `labels`, which may be very many."""
    arrival = ArrivalCodes(classes)
    for start in range(0, len(labels), 2**16):
        arrival.add(labels[start : start + 2**16])
    return arrival


def by_first_appearance(labels: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """The distinct values of `labels` (n,) in order of appearance, and each row's index to them."""
    values, sorted_codes = np.unique(labels, return_inverse=True)
    arrival = ArrivalCodes(len(values))
    codes = arrival.add(sorted_codes)
    return values[arrival.label_of[:-1]], codes
