"""Short rows, coded and grouped by list, in the layout that `gap_tile` reads."""

from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream.kernels.llvm import prefetch_row
from stream.neighbours.approx.gap_tile import HALF, PANEL, QUERY_OFFSET, SCALE, START
from stream.neighbours.approx.residuals import encode_residual
from stream.neighbours.exact.codes import aligned_zeros
from stream.runtime.compiler import compiled

TERMS = 3
_LISTS_PER_TASK = 256


class Residuals(NamedTuple):
    """Rows in time order."""

    records: NDArray[np.uint32]  # (n, width / 4 + 3): the code, then the bits of its terms
    lists: NDArray[np.int32]  # (n,)
    rows: NDArray[np.int32]  # (n,)


def joined(parts: list[Residuals], pool: Executor) -> Residuals:
    """By all threads, since first touching the memory is the slow part."""
    if len(parts) == 1:
        return parts[0]
    edges = np.cumsum([0, *(len(part.rows) for part in parts)])
    whole = Residuals._make(np.empty((edges[-1], *a.shape[1:]), a.dtype) for a in parts[0])

    def copy(part: Residuals, start: int, stop: int) -> None:
        for out, column in zip(whole, part, strict=True):
            out[start:stop] = column

    list(pool.map(copy, parts, edges, edges[1:]))
    return whole


class Lists(NamedTuple):
    """Each list is whole panels, its rows in time order."""

    centres: NDArray[np.float32]  # (lists, width)
    firsts: NDArray[np.int64]  # (lists + 1,): where each list's panels begin
    sizes: NDArray[np.int64]  # (lists,)
    panels: NDArray[np.uint32]  # (panels, width / 4, 64)
    terms: NDArray[np.uint32]  # (panels, 3, 64)
    rows: NDArray[np.int32]  # (64 panels,)


@compiled
def records_of(
    values: NDArray[np.float32],
    extras: NDArray[np.float32],
    centres: NDArray[np.float32],
    lists: NDArray[np.int32],
) -> NDArray[np.uint32]:
    """Short rows (n, width) -> records. `extras` (n,) are added to every gap that a row has."""
    words = values.shape[1] // 4
    records = np.empty((len(values), words + TERMS), np.uint32)
    octets, floats = records.view(np.int8), records.view(np.float32)
    for r in range(len(values)):
        scale, half = encode_residual(values, r, centres, lists[r], records, r, 0)
        total = np.int32(0)
        for i in range(4 * words):
            total = np.int32(total + octets[r, i])
        records[r, words + START] = -QUERY_OFFSET * total
        floats[r, words + SCALE], floats[r, words + HALF] = scale, half + extras[r]
    return records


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
def _fill(
    out: Lists, coded: Residuals, bounds: NDArray[np.int64], members: NDArray[np.int32], first: int
) -> None:
    records, _, rows = coded
    _, firsts, sizes, panels, terms, out_rows = out
    words = panels.shape[1]
    for which in range(first, min(first + _LISTS_PER_TASK, len(sizes))):
        for i in range(sizes[which]):
            prefetch_row(records, members[min(bounds[which] + i + 8, len(members) - 1)])
            member = np.uint64(members[bounds[which] + i])
            panel, lane = np.uint64(firsts[which] + i // PANEL), np.uint64(i % PANEL)
            for word in range(words):
                panels[panel, word, lane] = records[member, word]
            for term in range(TERMS):
                terms[panel, term, lane] = records[member, words + term]
            out_rows[firsts[which] * PANEL + i] = rows[member]


def packed(coded: Residuals, centres: NDArray[np.float32], pool: Executor | None = None) -> Lists:
    bounds, members = grouped(coded.lists[:, None].copy(), len(centres))
    sizes = np.diff(bounds)
    firsts = np.append(0, (-(-sizes // PANEL)).cumsum())
    count = int(firsts[-1])
    panels = aligned_zeros((count, centres.shape[1] // 4, PANEL), np.uint32)
    terms = aligned_zeros((count, TERMS, PANEL), np.uint32)
    out = Lists(centres, firsts, sizes, panels, terms, np.zeros(count * PANEL, np.int32))
    tasks = range(0, len(centres), _LISTS_PER_TASK)
    list((pool.map if pool else map)(lambda at: _fill(out, coded, bounds, members, at), tasks))
    return out
