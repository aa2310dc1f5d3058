"""The inner kernel: int16 products of 6 queries with one panel of gallery rows, in registers.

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

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from stream.kernels.cpu import chosen_kernel_name
from stream.kernels.llvm import F64, I16, I32, I64, Emitter, Value

QUERIES = 6


class Vnni(NamedTuple):
    rows: int = 64
    lanes: int = 16

    @staticmethod
    def accumulate(e: Emitter, sums: Value, left: Value, right: Value) -> Value:
        return e.call("llvm.x86.avx512.vpdpwssd.512", sums.type, sums, left, right)


class Avx2(NamedTuple):
    rows: int = 16
    lanes: int = 8

    @staticmethod
    def accumulate(e: Emitter, sums: Value, left: Value, right: Value) -> Value:
        words = (e.b.bitcast(side, ir.VectorType(I16, 16)) for side in (left, right))
        return e.b.add(sums, e.call("llvm.x86.avx2.pmadd.wd", sums.type, *words))


class Portable(NamedTuple):
    rows: int = 8
    lanes: int = 4

    @staticmethod
    def accumulate(e: Emitter, sums: Value, left: Value, right: Value) -> Value:
        narrow, wide = (ir.VectorType(kind, 8) for kind in (I16, I32))
        products = e.b.mul(*(e.b.sext(e.b.bitcast(side, narrow), wide) for side in (left, right)))
        return e.b.add(sums, e.b.add(*(e.pick(products, range(odd, 8, 2)) for odd in (0, 1))))


Tile = Vnni | Avx2 | Portable


def chosen_tile() -> Tile:
    """For the instructions that the neighbour search uses."""
    name = chosen_kernel_name()
    return Vnni() if name == "vnni" else Portable() if name == "blas" else Avx2()


def _products(
    e: Emitter, tile: Tile, group: Value, panel: Value, steps: Value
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
