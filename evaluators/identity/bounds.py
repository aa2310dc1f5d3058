"""Bounds on distances from int16 codes, and the exact distance that settles what they cannot.

The kernel multiplies 6 queries with one panel of gallery rows, in registers. Every distance here is
squared, and in float64. Under cosine it is 2 - 2 similarity: that of unit rows, with 1 added for
each zero row.

Bound. A row x is scale * code plus an error of at most rho |x|, and half = |x|^2. With the sum of
both sides' rho, the squared distance of q and m lies within rho (half_q + half_m) of

    half_q + half_m - 2 scale_q scale_m (code_q . code_m).

A code's length is under sqrt(2^31), so no product overflows. Unlike a search for a few neighbours,
a count must also place rows among true matches that lie deep in the gallery, where int8's bound
would leave a quarter of all rows undecided.

Layout. A panel is (dim / 2, rows) and a group of queries (dim / 2, 6), two int16 an element. The
output is each pair's lower bound in float64, and one bit for each that is within the query's limit.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic
from numpy.typing import NDArray

from stream.kernels.canonical import cosine_distance, dot, inverse_lengths, squared_distance
from stream.kernels.cpu import chosen_kernel_name
from stream.kernels.llvm import F64, I16, I32, I64, Emitter, Value
from stream.rows import read_only
from stream.runtime.compiler import compiled, compiled_loosely

QUERIES = 6
Floats = NDArray[np.float64]
_LONGEST, _LARGEST = 46_000, 32_767  # Of a code, and of its elements. Rounding adds up to 128.
_ROUNDING = 1e-9  # A generous share for float64's own errors.


class Vectors(NamedTuple):
    """Rows of features (n, dim), with what the exact distance needs to know of them."""

    values: NDArray[np.float32]
    weights: Floats  # 1 / length under cosine, and otherwise 1.
    cosine: bool


class Int16Codes(NamedTuple):
    """Centred rows as the kernel takes them, with the terms of the bound above."""

    panels: NDArray[np.int32]  # (panels, dim / 2, rows in each); the last is padded.
    scales: Floats  # These two are padded too.
    halves: Floats
    rho: float


def as_vectors(values: NDArray[np.floating], *, cosine: bool) -> Vectors:
    wide = read_only(np.ascontiguousarray(values, np.float32))
    return Vectors(wide, inverse_lengths(wide) if cosine else np.ones(len(wide)), cosine)


@compiled
def distance(a: Vectors, i: int, b: Vectors, j: int) -> float:
    if a.cosine:
        return 2 * cosine_distance(dot(a.values, i, b.values, j), a.weights[i], b.weights[j])
    return squared_distance(a.values, i, b.values, j)  # type: ignore[no-any-return]


@compiled
def distances(a: Vectors, left: NDArray[np.int64], b: Vectors, right: NDArray[np.int64]) -> Floats:
    found = np.empty(len(left))
    for at in range(len(left)):
        found[at] = distance(a, left[at], b, right[at])
    return found


def centre_of(rows: Vectors) -> Floats:
    """The mean of a sample. Uncentred, rows in a narrow cone lie within each other's bounds."""
    every = max(1, len(rows.values) // 256)
    return np.asarray((rows.values[::every] * rows.weights[::every, None]).mean(0))


@compiled_loosely
def _quantise(
    values: NDArray[np.float32], weight: float, centre: Floats, code: NDArray[np.int16]
) -> tuple[float, float, float]:
    """Fill `code` for one row. Returns its scale, its squared length and its relative error."""
    half, largest = 0.0, np.int64(0)
    for column in range(len(values)):
        value = np.float64(values[column]) * weight - centre[column]
        half += value * value
        largest = max(largest, np.float64(abs(value)).view(np.int64))  # As bits, it vectorises.
    scale = max(np.sqrt(half) / _LONGEST, np.int64(largest).view(np.float64) / _LARGEST, 1e-150)
    inverse, error = 1 / scale, 0.0
    for column in range(len(values)):
        value = (np.float64(values[column]) * weight - centre[column]) * inverse
        rounded = np.rint(value)
        code[column] = np.int32(rounded)
        error += (value - rounded) ** 2
    return scale, half, scale * np.sqrt(error / half) if half > 0 else 0.0


@compiled
def encoded(rows: Vectors, centre: Floats, panel_rows: int) -> Int16Codes:
    count, dim = rows.values.shape
    panels = np.empty((-(-count // panel_rows), (dim + 1) // 2, panel_rows), np.int32)
    scales, halves = np.zeros(len(panels) * panel_rows), np.zeros(len(panels) * panel_rows)
    codes, rho = np.zeros((panel_rows, panels.shape[1]), np.int32), 0.0
    for panel in range(len(panels)):
        for at in range(min(panel_rows, count - panel * panel_rows)):
            row, code = panel * panel_rows + at, codes[at].view(np.int16)
            scales[row], halves[row], error = _quantise(
                rows.values[row], rows.weights[row], centre, code
            )
            halves[row] += rows.weights[row] == 0
            rho = max(rho, error)
        for step in range(panels.shape[1]):
            for at in range(panel_rows):
                panels[panel, step, at] = codes[at, step]
    return Int16Codes(panels, scales, halves, rho * (1 + rho) + _ROUNDING)


class VnniTile(NamedTuple):
    rows: int = 64
    lanes: int = 16

    @staticmethod
    def accumulate(e: Emitter, sums: Value, left: Value, right: Value) -> Value:
        return e.call("llvm.x86.avx512.vpdpwssd.512", sums.type, sums, left, right)


class Avx2Tile(NamedTuple):
    rows: int = 16
    lanes: int = 8

    @staticmethod
    def accumulate(e: Emitter, sums: Value, left: Value, right: Value) -> Value:
        words = (e.b.bitcast(side, ir.VectorType(I16, 16)) for side in (left, right))
        return e.b.add(sums, e.call("llvm.x86.avx2.pmadd.wd", sums.type, *words))


class PortableTile(NamedTuple):
    rows: int = 8
    lanes: int = 4

    @staticmethod
    def accumulate(e: Emitter, sums: Value, left: Value, right: Value) -> Value:
        narrow, wide = (ir.VectorType(kind, 8) for kind in (I16, I32))
        products = e.b.mul(*(e.b.sext(e.b.bitcast(side, narrow), wide) for side in (left, right)))
        return e.b.add(sums, e.b.add(*(e.pick(products, range(odd, 8, 2)) for odd in (0, 1))))


Int16Tile = VnniTile | Avx2Tile | PortableTile


def chosen_tile() -> Int16Tile:
    """The tile for the instructions that the neighbour search uses on this CPU."""
    name = chosen_kernel_name()
    if name == "vnni":
        return VnniTile()
    return PortableTile() if name == "blas" else Avx2Tile()


def _products(
    e: Emitter, tile: Int16Tile, group: Value, panel: Value, steps: Value
) -> list[list[Value]]:
    b, integers = e.b, ir.VectorType(I32, tile.lanes)
    firsts = range(0, tile.rows, tile.lanes)
    sums = [[e.variable(integers(None)) for _ in firsts] for _ in range(QUERIES)]
    with cgutils.for_range(b, steps) as loop:
        row_codes = b.gep(panel, [b.mul(loop.index, I64(tile.rows))])
        query_codes = b.gep(group, [b.mul(loop.index, I64(QUERIES))])
        rows = [e.load(b.gep(row_codes, [I64(first)]), integers) for first in firsts]
        for q, slots in enumerate(sums):
            columns = e.splat(e.load(b.gep(query_codes, [I64(q)]), I32), tile.lanes)
            for slot, vector in zip(slots, rows, strict=True):
                b.store(tile.accumulate(e, b.load(slot), vector, columns), slot)
    return [[b.load(slot) for slot in slots] for slots in sums]


def _bound_tile(
    _typing: Any,
    tile: Any,
    groups: Any,
    query_terms: Any,
    panels: Any,
    row_terms: Any,
    lower: Any,
    bits: Any,
    group: Any,
    panel: Any,
) -> Any:
    """Fill `lower` (6, rows) and `bits` (6,) for one group and one panel.

    `row_terms` is (2, all rows): scale and (1 - rho) half. `query_terms` is (3, all queries):
    2 scale, (1 - rho) half, and the limit.
    """

    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> None:
        e, tile = Emitter(context, b), signature.args[0].instance_class()
        groups, query_terms, panels, row_terms, lower, bits = (
            (signature.args[at], arguments[at]) for at in range(1, 7)
        )
        group, panel = arguments[7:]
        starts = e.address(*groups, group, 0, 0), e.address(*panels, panel, 0, 0)
        floats = ir.VectorType(F64, tile.lanes)
        for q, products in enumerate(_products(e, tile, *starts, e.extent(*panels, 1))):
            query, found = b.add(b.mul(group, I64(QUERIES)), I64(q)), I64(0)
            scale, low, limit = (
                e.splat(b.load(e.address(*query_terms, term, query)), tile.lanes)
                for term in range(3)
            )
            for first, product in zip(range(0, tile.rows, tile.lanes), products, strict=True):
                row = b.add(b.mul(panel, I64(tile.rows)), I64(first))
                scales, lows = (e.load(e.address(*row_terms, t, row), floats) for t in range(2))
                scaled = b.fmul(
                    b.fmul(scale, scales), b.sitofp(product, floats), flags=("contract",)
                )
                bound = b.fsub(b.fadd(low, lows), scaled, flags=("contract",))
                e.store(bound, e.address(*lower, q, first))
                within = b.bitcast(b.fcmp_ordered("<=", bound, limit), ir.IntType(tile.lanes))
                found = b.or_(found, b.shl(b.zext(within, I64), I64(first)))
            b.store(found, e.address(*bits, q))

    arrays = groups, query_terms, panels, row_terms, lower, bits
    return types.void(tile, *arrays, types.int64, types.int64), emit


bound_tile = intrinsic(_bound_tile)
