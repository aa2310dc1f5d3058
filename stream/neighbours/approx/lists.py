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
from stream.runtime.compiler import compiled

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
    """Each list is whole panels, its rows in time order."""

    centres: NDArray[np.float32]  # (lists, width)
    firsts: NDArray[np.int64]  # (lists + 1,): where each list's panels begin
    sizes: NDArray[np.int64]  # (lists,)
    panels: NDArray[np.uint32]  # (panels, width / 4, 64)
    terms: NDArray[np.uint32]  # (panels, 3, 64)
    rows: NDArray[np.int32]  # (64 panels,)
    fine: Codes  # Of (64 panels) rows, or of none.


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
def grouped(groups: NDArray[np.int32], count: int) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
    """A counting sort of groups (n, m): where each begins (count + 1,), and the rows in them.

    A row's groups end at the first -1.
    """
    bounds = np.zeros(count + 2, np.int64)
    for r in range(len(groups)):
        for j in range(groups.shape[1]):
            if groups[r, j] < 0:
                break
            bounds[groups[r, j] + 2] += 1
    bounds = np.cumsum(bounds)
    members = np.empty(bounds[-1], np.int32)
    for r in range(len(groups)):
        for j in range(groups.shape[1]):
            if groups[r, j] < 0:
                break
            members[bounds[groups[r, j] + 1]] = r
            bounds[groups[r, j] + 1] += 1
    return bounds[:-1], members


@compiled
def _fill(out: Lists, coded: Coded, counts: NDArray[np.int64]) -> None:
    """Put the rows in their lists, which already hold `counts` rows. Those are counted on."""
    (words, terms), fine, lists, rows = coded
    for r in range(len(rows)):
        place = np.uint64(out.firsts[lists[r]] * PANEL + counts[lists[r]])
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


def packed(parts: list[Coded], centres: NDArray[np.float32], pool: Executor | None = None) -> Lists:
    """Each task takes a stretch of time, once it is known where that begins in every list."""
    each, total = pool.map if pool else map, sum(len(part.rows) for part in parts)
    tasks = min(len(parts), 1 + total // _ROWS_PER_TASK, _MOST_TASKS)
    edges = [len(parts) * at // tasks for at in range(tasks + 1)]
    runs = [parts[first:stop] for first, stop in pairwise(edges)]

    def count(run: list[Coded]) -> NDArray[np.int64]:
        return np.bincount(np.concatenate([part.lists for part in run]), minlength=len(centres))

    def fill(run: list[Coded], counts: NDArray[np.int64]) -> None:
        for part in run:
            _fill(out, part, counts)

    *before, sizes = np.cumsum([np.zeros(len(centres), np.int64), *each(count, runs)], axis=0)
    firsts = np.append(0, (-(-sizes // PANEL)).cumsum())
    panels, fine_words = int(firsts[-1]), parts[0].fine.words.shape[1]
    out = Lists(
        centres,
        firsts,
        sizes.copy(),
        aligned_zeros((panels, centres.shape[1] // 4, PANEL), np.uint32),
        aligned_zeros((panels, TERMS, PANEL), np.uint32),
        np.zeros(panels * PANEL, np.int32),
        _blank(panels * PANEL if fine_words else 0, fine_words),
    )
    list(each(fill, runs, before))
    return out
