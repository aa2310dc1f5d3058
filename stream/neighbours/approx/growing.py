"""Lists that grow with the stream: in memory while they are small, and then in scratch files."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream.neighbours.approx.gap_tile import FINE_STEP, PANEL
from stream.neighbours.approx.lists import (
    TERMS,
    Coded,
    Codes,
    Lists,
    appended,
    empty_lists,
    most_panels,
)
from stream.neighbours.approx.partition import Estimator, Partition
from stream.neighbours.budget import Budget
from stream.neighbours.exact.codes import round_up
from stream.runtime.scratch import GrowingArray

_OVERSIZED = 8  # Times the mean list.
_RUN_BYTES = 2**28


def bytes_at_widths(scanned: int, fine: int) -> int:
    """Of a row in the lists. `fine` is 0 where there is no screen."""
    return scanned + 4 * TERMS + 8 + (round_up(fine, FINE_STEP) + 4 * TERMS if fine else 0)


def bytes_per_row(estimator: Estimator) -> int:
    return bytes_at_widths(estimator.scanned.width, estimator.fine.width if estimator.fine else 0)


def _without_copies(parts: list[Coded], lists: int, keep: int) -> list[Coded]:
    """Rows with equal codes tie, so only the `keep` earliest can ever reach a shortlist."""
    homes = np.concatenate([part.lists for part in parts])
    oversized = np.bincount(homes) > max(keep, _OVERSIZED * len(homes) // lists)
    if not oversized.any():
        return parts
    suspects = (part.at(oversized[part.lists]) for part in parts)
    records = np.concatenate([own.records() for own in suspects if len(own.rows)])
    records = records.view(f"V{records.strides[0]}")[:, 0]
    order, wanted = records.argsort(kind="stable"), np.ones(len(homes), bool)
    members = np.flatnonzero(oversized[homes])
    wanted[members[order[keep:]]] = records[order[keep:]] != records[order[:-keep]]
    shares = np.split(wanted, np.cumsum([len(part.rows) for part in parts[:-1]], dtype=int))
    return [part if own.all() else part.at(own) for part, own in zip(parts, shares, strict=True)]


def _arrays(lists: Lists, panels: int) -> list[tuple[NDArray[Any], int]]:
    """Those that hold the rows, each with its length for so many panels."""
    slots = panels * PANEL
    fine = [(array, slots if lists.fine.words.shape[1] else 0) for array in lists.fine]
    return [(lists.panels, panels), (lists.terms, panels), (lists.rows, slots), *fine]


class GrowingLists:
    """Half of the index's memory is for the lists, and half for rows that wait to join them."""

    def __init__(self, partition: Partition, most_rows: int, place: Budget) -> None:
        self._partition, self._place = partition, place
        self._row_bytes, fine = bytes_per_row(partition.estimator), partition.estimator.fine
        self._room = max(1, place.index_bytes // (2 * self._row_bytes))
        words = round_up(fine.width, FINE_STEP) // 4 if fine else 0
        panels = min(most_panels(most_rows, len(partition.means)), self._room // PANEL)
        self._lists = empty_lists(partition.means, words, panels)
        self._files: list[GrowingArray] = []
        self._waiting: list[Coded] = []
        self.rows = 0

    @property
    def on_disk(self) -> bool:
        return bool(self._files)

    def add(self, parts: list[Coded]) -> None:
        """Rows that follow the last. Many join together, so that a list lies in few pieces."""
        for part in parts:
            self._waiting.append(part)
            self.rows += len(part.rows)
            if self.rows - int(self._waiting[0].rows[0]) >= self._room:
                self.whole()

    def _make_room_on_disk(self, panels: int) -> None:
        lists, moving = self._lists, not self._files
        used = [array[:length] for array, length in _arrays(lists, len(lists.chains))]
        self._files = self._files or [GrowingArray(self._place.scratch, array) for array in used]
        lengths = (length for _, length in _arrays(lists, panels))
        arrays = list(map(GrowingArray.lengthened, self._files, lengths))
        if moving:
            list(self._place.pool.map(lambda to, old: np.copyto(to[: len(old)], old), arrays, used))
        codes, terms, rows, *fine = arrays
        self._lists = lists._replace(panels=codes, terms=terms, rows=rows, fine=Codes(*fine))

    def whole(self) -> Lists:
        """With every row added so far."""
        if self._waiting:
            count = len(self._lists.sizes)
            parts = _without_copies(self._waiting, count, self._partition.longest)
            self._waiting = []
            rows = int(self._lists.sizes.sum()) + sum(len(part.rows) for part in parts)
            if (panels := most_panels(rows, count)) > len(self._lists.panels):
                self._make_room_on_disk(panels)
            self._lists = appended(self._lists, parts, self._place.pool)
        return self._lists

    def runs(self) -> list[int]:
        """Edges among the lists. Those between two edges are few enough to stay in memory."""
        firsts, size = self._lists.firsts, min(_RUN_BYTES, self._place.index_bytes // 2)
        step = max(1, size // (PANEL * self._row_bytes)) if self.on_disk else 1 + firsts[-1]
        inner = firsts.searchsorted(np.arange(step, firsts[-1], step))
        return sorted({0, *inner.tolist(), len(firsts) - 1})
