"""The canonical routine: the only code that decides how near two rows are, and which come first.

A distance is computed in float64 from the float32 values and rounded once, to float32. The sum
runs in 16 interleaved partial sums, folded in halves, then takes the leftover columns in order, so
every CPU gives the same bits. Cosine distance is 1 - similarity; Euclidean comes from differences.

A neighbour is one uint64 key: the distance's bits above the row number. Keys sort as neighbours
do, the earlier of equally near rows first. Each query keeps its k best in a max-heap.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic
from numpy.typing import NDArray

from stream.kernels.llvm import F32, F64, I32, I64, Emitter, Value
from stream.kernels.scalars import bits_of, smaller
from stream.runtime.compiler import compiled_in_place, inlined

NO_NEIGHBOUR = np.uint64(0x7F800000_FFFFFFFF)  # Infinitely far, row -1.
COSINE_NOISE = 2.0**-48  # Below this, 1 - similarity is float64 rounding: the rows are parallel.
PARTIAL_SUMS = 16


def _summed(of_differences: bool) -> Any:
    """An intrinsic f(a, i, b, j): the sum of a[i] * b[j], or of (a[i] - b[j]) ** 2."""

    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> Value:
        e = Emitter(context, b)
        left = e.address(signature.args[0], arguments[0], arguments[1], 0)
        right = e.address(signature.args[2], arguments[2], arguments[3], 0)
        dim = e.extent(signature.args[0], arguments[0], 1)

        def add_terms(total: Value, column: Value, narrow: Any, wide: Any) -> None:
            x, y = (b.fpext(e.load(b.gep(row, [column]), narrow), wide) for row in (left, right))
            if of_differences:
                x = y = b.fsub(x, y)
            # A product of two float32 is exact in float64, so fusing it changes nothing.
            flags = () if of_differences else ("contract",)
            b.store(b.fadd(b.load(total), b.fmul(x, y, flags=flags), flags=flags), total)

        narrow, wide = (ir.VectorType(kind, PARTIAL_SUMS) for kind in (F32, F64))
        whole = b.and_(dim, I64(-PARTIAL_SUMS))
        partial = e.variable(wide(None))
        with cgutils.for_range_slice(b, I64(0), whole, I64(PARTIAL_SUMS)) as (column, _):
            add_terms(partial, column, narrow, wide)
        sums = b.load(partial)
        while (half := sums.type.count // 2) >= 1:
            sums = b.fadd(e.pick(sums, range(half)), e.pick(sums, range(half, 2 * half)))
        total = e.variable(b.extract_element(sums, I32(0)))
        with cgutils.for_range_slice(b, whole, dim, I64(1)) as (column, _):
            add_terms(total, column, F32, F64)
        return b.load(total)

    def summed(_typing: Any, a: Any, i: Any, b: Any, j: Any) -> Any:
        return types.float64(a, types.int64, b, types.int64), emit

    return intrinsic(summed)


dot = _summed(of_differences=False)
squared_distance = _summed(of_differences=True)


@compiled_in_place
def _invert_lengths(values: NDArray[np.float32], out: NDArray[np.float64]) -> None:
    for row in range(len(values)):
        squared = dot(values, row, values, row)
        out[row] = 1 / math.sqrt(squared) if squared > 0 else 0.0


def inverse_lengths(values: NDArray[np.float32]) -> NDArray[np.float64]:
    """(n, d) -> (n,): 1 / length, and 0 for a zero row, which makes its similarities 0."""
    inverse = np.empty(len(values))
    _invert_lengths(values, inverse)
    return inverse


@inlined
def cosine_distance(product: float, inverse_a: float, inverse_b: float) -> float:
    distance = 1 - product * (inverse_a * inverse_b)
    return distance if distance > COSINE_NOISE else 0.0


@inlined
def key_of(distance: float, row: int | np.int64) -> np.uint64:
    return np.uint64(np.uint32(bits_of(np.float32(distance)))) << np.uint64(32) | np.uint64(row)


@inlined
def replace_worst(best: NDArray[np.uint64], query: int, key: np.uint64) -> None:
    """Put `key` in the place of the root of the heap `best[query]`."""
    k = best.shape[1]
    at, child = 0, 1
    while child < k:
        child += best[query, smaller(child + 1, k - 1)] > best[query, child]
        if best[query, child] < key:
            break
        best[query, at] = best[query, child]
        at, child = child, 2 * child + 1
    best[query, at] = key


def keys_of(rows: NDArray[np.int32], distances: NDArray[np.float32]) -> NDArray[np.uint64]:
    """Neighbours (n, k) as keys (n, k). Row -1 at an infinite distance gives `NO_NEIGHBOUR`."""
    keys = distances.view(np.uint32).astype(np.uint64)
    keys <<= np.uint64(32)
    keys |= rows.view(np.uint32)
    return keys


def ranked(
    best: NDArray[np.uint64], k: int | None = None
) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """Keys (n, m) -> rows (n, k) and distances (n, k), nearest first. Without k, all of them."""
    keys = np.sort(best, axis=1)[:, :k]
    distances = (keys >> np.uint64(32)).astype(np.uint32).view(np.float32)
    return keys.astype(np.uint32).view(np.int32), distances


def merged(
    best: NDArray[np.uint64], rows: NDArray[np.int32], distances: NDArray[np.float32]
) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """As `ranked`, of keys (n, k) together with neighbours (n, k). One in both counts once."""
    rows, distances = rows.copy(), distances.copy()
    new = np.flatnonzero(best.min(axis=1) < NO_NEIGHBOUR)
    keys = np.sort(np.hstack([best[new], keys_of(rows[new], distances[new])]), axis=1)
    keys[:, 1:][keys[:, 1:] == keys[:, :-1]] = NO_NEIGHBOUR
    rows[new], distances[new] = ranked(keys, best.shape[1])
    return rows, distances
