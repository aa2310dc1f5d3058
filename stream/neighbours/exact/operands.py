"""The two sides of a search, queries and memory, as the compiled loops take them.

Each row has an int16 code of length 32,000, which pins a pair's gap between two close bounds:

    low_q + low_m  <=  gap + scale_q scale_m (code_q . code_m)  <=  high_q + high_m.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream.kernels.canonical import NO_NEIGHBOUR, inverse_lengths, key_of
from stream.kernels.llvm import INT16_STEP
from stream.kernels.scalars import larger
from stream.neighbours.exact.codes import aligned_zeros, round_up
from stream.neighbours.exact.frame import SHORTEST, Frame, gaps_at, placed
from stream.runtime.compiler import compiled_in_place

WORD = 64  # Survivors are bits, in words of this many rows.
SCALE, LOW, HIGH = range(3)
_CODE_LENGTH = 32000


class EncodedRows(NamedTuple):
    """Rows as survivors are confirmed with them: their values, and their int16 codes."""

    values: NDArray[np.float32]  # (n, d), read-only
    weights: NDArray[np.float64]  # (n,): 1 / length under cosine, else 1
    codes: NDArray[np.int16]  # (n, d padded)
    terms: NDArray[np.float32]  # (n, 3): scale, low, high


class QueryChunk(NamedTuple):
    """The queries that one thread searches together, and what it has found for them so far."""

    rows: EncodedRows
    horizons: NDArray[np.int64]  # (n,): only rows before its horizon can be a query's neighbours
    bounds: NDArray[np.float32]  # (n, k + 1): the k least upper bounds on gaps, descending, then 0
    limits: NDArray[np.float32]  # (n,): no neighbour's gap is larger
    best: NDArray[np.uint64]  # (n, k): heaps of confirmed neighbours


class Memory(NamedTuple):
    """Consecutive learned rows, from row `first`."""

    rows: EncodedRows
    eligible: NDArray[np.uint64]  # A bit a row.
    first: int
    ends: NDArray[np.int64]  # The horizon at which each row leaves; empty if none does.


def weights_of(values: NDArray[np.float32], cosine: bool) -> NDArray[np.float64]:
    return inverse_lengths(values) if cosine else np.ones(len(values))


@compiled_in_place
def _encode(
    rows: NDArray[np.float32], halves: NDArray[np.float32], slack: float, out: EncodedRows
) -> None:
    _, weights, codes, terms = out
    # Rounding moves a row by at most sqrt(d) / 2 steps, and 2 |q| |m| <= 2 (half_q + half_m).
    margin = slack + 1.01 * math.sqrt(rows.shape[1]) / _CODE_LENGTH
    for r in range(len(rows)):
        half = halves[r]
        scale = np.float32(larger(math.sqrt(2 * larger(0.0, half)), SHORTEST) / _CODE_LENGTH)
        inverse = np.float32(1) / scale
        for i in range(rows.shape[1]):
            codes[r, i] = np.int32(np.rint(rows[r, i] * inverse))
        terms[r, SCALE] = scale
        terms[r, LOW] = half * (1 - margin) - margin * SHORTEST**2
        # The frame misplaces zero rows and overlong ones, so their gaps have no upper bound.
        bounded = weights[r] > 0 and half >= 0
        terms[r, HIGH] = half * (1 + margin) + SHORTEST**2 if bounded else np.inf


def prepared(
    values: NDArray[np.float32], frame: Frame
) -> tuple[EncodedRows, NDArray[np.float32], NDArray[np.float32]]:
    """(n, d) -> rows to confirm with; placed rows (n, d) and low halves (n,) to filter with."""
    n, dim = values.shape
    codes = aligned_zeros((n, round_up(dim, INT16_STEP)), np.int16)
    out = EncodedRows(values, weights_of(values, frame.cosine), codes, np.empty((n, 3), np.float32))
    rows, halves = placed(values, out.weights, frame)
    _encode(rows, halves, frame.slack, out)
    return out, rows, halves * np.float32(1 - frame.slack)


def as_queries(rows: EncodedRows, horizons: NDArray[np.int64], k: int) -> QueryChunk:
    best = np.full((len(horizons), k), NO_NEIGHBOUR)
    bounds = np.full((len(horizons), k + 1), np.inf, np.float32)
    bounds[:, -1] = 0
    zero = rows.weights == 0
    if zero.any():  # Under cosine a zero row is equally near to all: the earliest rows win.
        earliest = np.arange(k, dtype=np.uint64)[::-1]  # Descending keys are a heap.
        keys = key_of(1.0, 0) + earliest
        best[zero] = np.where(earliest < horizons[zero, None], keys, NO_NEIGHBOUR)
    return QueryChunk(rows, np.where(zero, 0, horizons), bounds, bounds[:, 0].copy(), best)


def limit_to(queries: QueryChunk, distances: NDArray[np.float32], frame: Frame) -> None:
    """Rule out all that is further than `distances` (n,), where k rows are known to be."""
    with np.errstate(over="ignore"):
        queries.bounds[:, :-1] = gaps_at(distances, frame)[:, None]
        queries.limits[:] = queries.bounds[:, 0] * (1 + frame.slack)


def as_memory(rows: EncodedRows, first: int, k: int, ends: NDArray[np.int64], last: int) -> Memory:
    """Of identical rows only the k earliest are eligible: no filter could tell the rest apart.

    A copy that leaves by horizon `last` is not counted among those k.
    """
    eligible = np.zeros(round_up(len(rows.values), WORD), bool)
    eligible[: len(rows.values)] = True
    lengths = inverse_lengths(rows.values)
    ordered = np.sort(lengths)
    crowded = ordered[k:][ordered[k:] == ordered[:-k]]
    copies: dict[bytes, int] = {}
    for row in np.flatnonzero(np.isin(lengths, crowded)):
        content = rows.values[row].tobytes()
        eligible[row] = copies.setdefault(content, 0) < k
        copies[content] += not len(ends) or bool(ends[row] > last)
    return Memory(rows, np.packbits(eligible, bitorder="little").view(np.uint64), first, ends)
