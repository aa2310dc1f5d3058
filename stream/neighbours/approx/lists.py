"""Short rows, coded and grouped by list, in the layout that `gap_tile` reads."""

from concurrent.futures import Executor
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream.neighbours.approx.gap_tile import FINE_STEP, HALF, PANEL, QUERY_OFFSET, SCALE, START
from stream.neighbours.approx.residuals import encode_residual
from stream.neighbours.approx.sketch import Sketches
from stream.neighbours.exact.codes import aligned_zeros, round_up
from stream.runtime.compiler import compiled, compiled_bare

TERMS = 3
_ROWS_PER_TASK, _MOST_TASKS = 8192, 256


class Codes(NamedTuple):
    """Rows as scale * code."""

    words: NDArray[np.uint32]  # (n, width / 4): four bytes each
    terms: NDArray[np.uint32]  # (n, 3): the bits of start, scale and half


class Coded(NamedTuple):
    """Rows in time order."""

    residuals: Codes
    fine: Codes  # Of no rows, where the residuals' estimates are final.
    lists: NDArray[np.int32]  # (n,)
    rows: NDArray[np.int32]  # (n,)

    def at(self, which: NDArray[np.bool_]) -> "Coded":
        residuals, fine = (Codes._make(a[which[: len(a)]] for a in own) for own in self[:2])
        return Coded(residuals, fine, self.lists[which], self.rows[which])

    def records(self) -> NDArray[np.uint32]:
        """All that a scan knows of each row but its number."""
        columns = *self.residuals, *self.fine, self.lists[:, None].view(np.uint32)
        return np.hstack([own for own in columns if len(own)])


class Lists(NamedTuple):
    """Each list is a chain of panels, its rows in time order. Only its last panel has room left."""

    centres: NDArray[np.float32]  # (lists, width)
    sizes: NDArray[np.int64]  # (lists,)
    firsts: NDArray[np.int64]  # (lists + 1,): where each list's chain begins
    chains: NDArray[np.int64]  # The numbers of the panels in use, list after list.
    panels: NDArray[np.uint32]  # (panels, width / 4, 64)
    terms: NDArray[np.uint32]  # (panels, 3, 64)
    rows: NDArray[np.int32]  # (64 panels,)
    fine: Codes  # Of (64 panels) rows, or of none.


@compiled_bare
def slot_of(lists: Lists, which: int, place: int) -> np.uint64:
    """Where in `rows` and `fine` a place of list `which` is."""
    at, lanes = np.uint64(place), np.uint64(PANEL)
    panel = lists.chains[np.uint64(lists.firsts[which]) + at // lanes]
    return np.uint64(panel) * lanes + at % lanes


@compiled
def _encode(
    sketches: Sketches,
    centres: NDArray[np.float32],
    lists: NDArray[np.int32],
    offset: int,
    out: Codes,
) -> None:
    values, extras = sketches
    octets, floats = out.words.view(np.int8), out.terms.view(np.float32)
    for r in range(len(values)):
        scale, half = encode_residual(values, r, centres, lists[r], out.words, r, offset)
        total = np.int32(0)
        for i in range(values.shape[1]):
            total = np.int32(total + octets[r, i])
        out.terms[r, START] = -QUERY_OFFSET * total
        floats[r, SCALE], floats[r, HALF] = scale, half + extras[r]


def _blank(rows: int, words: int) -> Codes:
    return Codes(aligned_zeros((rows, words), np.uint32), np.zeros((rows, TERMS), np.uint32))


def residual_codes(
    sketches: Sketches, centres: NDArray[np.float32], lists: NDArray[np.int32]
) -> Codes:
    """Of each row less the centre of its list."""
    _encode(sketches, centres, lists, 0, out := _blank(len(lists), centres.shape[1] // 4))
    return out


def fine_codes(sketches: Sketches | None, offset: int = 0) -> Codes:
    """Of the rows as they are, for `code_product`. Queries take the offset `QUERY_OFFSET`."""
    if sketches is None:
        return _blank(0, 0)
    count, width = sketches.values.shape
    out, origin = _blank(count, round_up(width, FINE_STEP) // 4), np.zeros((1, width), np.float32)
    _encode(sketches, origin, np.zeros(count, np.int32), offset, out)
    return out


@compiled
def _fill(out: Lists, coded: Coded, counts: NDArray[np.int64]) -> None:
    """Put the rows in their lists, which already hold `counts` rows. Those are counted on."""
    (words, terms), fine, lists, rows = coded
    for r in range(len(rows)):
        place = slot_of(out, lists[r], counts[lists[r]])
        counts[lists[r]] += 1
        panel, lane = place // np.uint64(PANEL), place % np.uint64(PANEL)
        for word in range(words.shape[1]):
            out.panels[panel, word, lane] = words[r, word]
        for term in range(TERMS):
            out.terms[panel, term, lane] = terms[r, term]
        out.rows[place] = rows[r]
        if len(fine.words):
            for word in range(fine.words.shape[1]):
                out.fine.words[place, word] = fine.words[r, word]
            for term in range(TERMS):
                out.fine.terms[place, term] = fine.terms[r, term]


def most_panels(rows: int, lists: int) -> int:
    return rows // PANEL + lists


def empty_lists(centres: NDArray[np.float32], fine_words: int, panels: int) -> Lists:
    """With room for so many panels."""
    return Lists(
        centres,
        np.zeros(len(centres), np.int64),
        np.zeros(len(centres) + 1, np.int64),
        np.zeros(0, np.int64),
        aligned_zeros((panels, centres.shape[1] // 4, PANEL), np.uint32),
        aligned_zeros((panels, TERMS, PANEL), np.uint32),
        np.zeros(panels * PANEL, np.int32),
        _blank(panels * PANEL if fine_words else 0, fine_words),
    )


def appended(lists: Lists, parts: list[Coded], pool: Executor | None = None) -> Lists:
    """Write later rows into the room that `lists` has. New panels are taken in the lists' order.

    Each task takes a stretch of time, once it is known where that begins in every list.
    """
    each, total = pool.map if pool else map, sum(len(part.rows) for part in parts)
    tasks = min(len(parts), 1 + total // _ROWS_PER_TASK, _MOST_TASKS)
    edges = [len(parts) * at // tasks for at in range(tasks + 1)]
    runs = [parts[first:stop] for first, stop in pairwise(edges)]

    def count(run: list[Coded]) -> NDArray[np.int64]:
        return np.bincount(np.concatenate([part.lists for part in run]), minlength=len(lists.sizes))

    def fill(run: list[Coded], counts: NDArray[np.int64]) -> None:
        for part in run:
            _fill(out, part, counts)

    *before, sizes = np.cumsum([lists.sizes, *each(count, runs)], axis=0)
    firsts = np.append(0, (-(-sizes // PANEL)).cumsum())
    assert firsts[-1] <= len(lists.panels)
    ends = lists.firsts[1:].repeat(np.diff(firsts - lists.firsts))
    chains = np.insert(lists.chains, ends, np.arange(len(lists.chains), firsts[-1]))
    out = lists._replace(sizes=sizes.copy(), firsts=firsts, chains=chains)
    list(each(fill, runs, before))
    return out


def packed(coded: Coded, centres: NDArray[np.float32]) -> Lists:
    panels = most_panels(len(coded.rows), len(centres))
    return appended(empty_lists(centres, coded.fine.words.shape[1], panels), [coded])
