"""The approximate join's inner kernels: estimated gaps of 6 queries to 64 rows, or of one pair.

Both sides are residuals from their list's centre, as scale * code. A code's values are within 63
and its length within 181, so that a product fits 16 bits. Then

    gap  =  half_q + fma(-scale_q, scale_m (code_q . code_m), half_m),

and the kernel writes the second term, with a bit that says whether it is within the query's
threshold. The product is an integer and the float operations are fixed, so every CPU gives the
same bits.

Layout. A panel is (width / 4, 64, 4) signed bytes, and has terms (3, 64): start, scale and half.
A query is `width` unsigned bytes, each a code plus 64. An accumulator begins at the row's start,
-64 * sum(code_m), which takes the 64 back out.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from stream.kernels.llvm import F32, I16, I32, I64, Emitter, Value
from stream.neighbours.exact.register_tile import QUERIES, Tile

PANEL = 64
START, SCALE, HALF = range(3)
LARGEST_CODE, QUERY_OFFSET = 63, 64
FINE_STEP = 64  # Codes that are multiplied a pair at a time are padded to a multiple of this.
_ARRAYS = ("codes", "scales", "thresholds", "panels", "terms", "gaps", "bits")


class Portable(NamedTuple):
    """For any CPU: the AVX2 tile's arithmetic in plain 128-bit vectors."""

    rows: int = 8
    lanes: int = 4
    sums_per_lane: int = 2

    @staticmethod
    def accumulate(e: Emitter, sums: Value, unsigned: Value, signed: Value) -> Value:
        b, words = e.b, ir.VectorType(I16, 8)
        u, s, eight = b.bitcast(unsigned, words), b.bitcast(signed, words), words(8)
        low = b.mul(b.and_(u, words(255)), b.ashr(b.shl(s, eight), eight))
        high = b.mul(b.lshr(u, eight), b.ashr(s, eight))
        return b.bitcast(b.add(b.bitcast(sums, words), b.add(low, high)), sums.type)


GapTile = Tile | Portable


class _GapEmitter(Emitter):
    def __init__(self, context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        super().__init__(context, builder)
        self.tile = signature.args[0].instance_class()
        self.arrays = {name: (signature.args[i], arguments[i]) for i, name in enumerate(_ARRAYS, 1)}
        self.panel, self.place = arguments[1 + len(_ARRAYS) :]
        self.integers = ir.VectorType(I32, self.tile.lanes)
        self.floats = ir.VectorType(F32, self.tile.lanes)

    def at(self, name: str, *index: Value) -> Value:
        return self.address(*self.arrays[name], *index)

    def term(self, which: int, row: Value, kind: Any) -> Value:
        return self.load(self.at("terms", self.panel, which, row), kind)

    def products(self, rows: list[Value]) -> list[list[Value]]:
        """For each query, the products with the vectors of rows that begin at `rows`."""
        b, tile = self.b, self.tile
        starts = [self.term(START, row, self.integers) for row in rows]
        halved = tile.sums_per_lane == 2
        if halved:
            starts = [b.and_(start, self.integers(0xFFFF)) for start in starts]
        sums = [[self.variable(start) for start in starts] for _ in range(QUERIES)]
        panel = self.at("panels", self.panel, 0, 0)
        queries = [self.at("codes", q, 0) for q in range(QUERIES)]
        steps = self.extent(*self.arrays["panels"], 1)
        # Not unrolled: LLVM would reorder the sums of two steps, and run out of registers.
        with cgutils.for_range(b, steps) as loop:
            line = b.gep(panel, [b.mul(loop.index, I64(PANEL))])
            vectors = [self.load(b.gep(line, [row]), self.integers) for row in rows]
            for query, slots in zip(queries, sums, strict=True):
                columns = self.splat(self.load(b.gep(query, [loop.index]), I32), tile.lanes)
                for slot, vector in zip(slots, vectors, strict=True):
                    b.store(tile.accumulate(self, b.load(slot), columns, vector), slot)
        totals = [[b.load(slot) for slot in slots] for slots in sums]
        if not halved:
            return totals
        sixteen = self.integers(16)  # Two sums that wrapped freely add up to the true product.
        return [[b.ashr(b.add(t, b.shl(t, sixteen)), sixteen) for t in row] for row in totals]

    def write(self, rows: list[Value], products: list[list[Value]]) -> None:
        b, lanes = self.b, self.tile.lanes
        first = b.add(self.place, rows[0])
        for q, of_query in enumerate(products):
            scale, threshold = (
                self.splat(self.load(self.at(name, q), F32), lanes)
                for name in ("scales", "thresholds")
            )
            passes = []
            for row, product in zip(rows, of_query, strict=True):
                scaled = b.fmul(b.sitofp(product, self.floats), self.term(SCALE, row, self.floats))
                half = self.term(HALF, row, self.floats)
                gaps = self.call(f"llvm.fma.v{lanes}f32", self.floats, b.fneg(scaled), scale, half)
                self.store(gaps, self.at("gaps", q, b.add(self.place, row)))
                passes.append(b.fcmp_ordered("<=", gaps, threshold))
            if lanes < 8:
                both = ir.Constant(ir.VectorType(I32, 8), list(range(8)))
                passes = [b.shuffle_vector(*passes, both)]
            for index, mask in enumerate(passes):
                byte = b.add(b.lshr(first, I64(3)), I64(index * lanes // 8))
                self.store(b.bitcast(mask, ir.IntType(mask.type.count)), self.at("bits", q, byte))

    def emit(self) -> None:
        b, tile = self.b, self.tile
        with cgutils.for_range_slice(b, I64(0), I64(PANEL), I64(tile.rows)) as (first, _):
            rows = [b.add(first, I64(row)) for row in range(0, tile.rows, tile.lanes)]
            self.write(rows, self.products(rows))


@intrinsic
def gap_tile(
    _typing: Any,
    tile: Any,
    codes: Any,
    scales: Any,
    thresholds: Any,
    panels: Any,
    terms: Any,
    gaps: Any,
    bits: Any,
    panel: Any,
    place: Any,
) -> Any:
    """Fill `gaps[:, place : place + 64]` and the bits for them. `tile` selects the instructions.

    codes: (6, width / 4) and panels: (panels, width / 4, 64), four bytes an element.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _GapEmitter(context, builder, signature, arguments).emit()

    arrays = codes, scales, thresholds, panels, terms, gaps, bits
    return types.void(tile, *arrays, types.int64, types.int64), emit


@intrinsic
def code_product(_typing: Any, tile: Any, queries: Any, query: Any, rows: Any, row: Any) -> Any:
    """The product of two codes (n, width / 4) that lie in rows, modulo 2^16 and with no start."""

    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> Value:
        e, kind = Emitter(context, b), signature.args[0].instance_class()
        sides = [e.address(signature.args[at], *arguments[at : at + 2], 0) for at in (1, 3)]
        integers, words = ir.VectorType(I32, kind.lanes), FINE_STEP // 4
        sums, width = e.variable(integers(None)), e.extent(signature.args[1], arguments[1], 1)
        with cgutils.for_range_slice(b, I64(0), width, I64(words)) as (first, _):
            for at in (b.add(first, I64(word)) for word in range(0, words, kind.lanes)):
                pair = (e.load(b.gep(side, [at]), integers) for side in sides)
                b.store(kind.accumulate(e, b.load(sums), *pair), sums)
        totals = b.load(sums)
        if kind.sums_per_lane == 2:
            totals = b.add(totals, b.lshr(totals, integers(16)))
        return e.call(f"llvm.vector.reduce.add.v{kind.lanes}i32", I32, totals)

    return types.int32(tile, queries, types.int64, rows, types.int64), emit


@intrinsic
def at_most(_typing: Any, values: Any, first: Any, bound: Any) -> Any:
    """A bit for each of 64 float32 values from `first` on: whether it is within `bound`."""

    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> Value:
        e = Emitter(context, b)
        some = e.load(e.address(signature.args[0], *arguments[:2]), ir.VectorType(F32, PANEL))
        return b.bitcast(b.fcmp_ordered("<=", some, e.splat(arguments[2], PANEL)), I64)

    return types.uint64(values, types.int64, types.float32), emit
