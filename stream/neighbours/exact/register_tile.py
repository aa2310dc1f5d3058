"""The int8 filter's inner kernel: 6 queries against one panel of rows, in registers.

Bound. A pair survives when the lower bound on its gap from `codes` is under the query's limit.
Divided by scale_q that is two multiply-adds and a sign bit:

    offset_q - scale_m (code_q . code_m) + slope_q low_m  <  0,

with offset_q = (low_q - limit_q) / scale_q and slope_q = 1 / scale_q. The limit includes slack, so
a tie passes.

Layout. A panel is (dim / 4, rows, 4) unsigned bytes, each a code plus 128, so that one vector holds
four columns of consecutive rows. A group of queries is (dim / 4, 6, 4) signed bytes. The
accumulators start at -128 * sum(code_q), which takes the 128 back out. The output is a bit a pair.

Without VNNI, bytes multiply into 16-bit sums. Widening each would halve the speed, so they are
added up in 16 bits, wrapping freely, over a run of columns. The wrapped sum is the true one
whenever that fits, and `codes` keeps each run's length under sqrt(32767), so it always does.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from stream.kernels.llvm import F32, I8, I16, I32, I64, Emitter, Value

QUERIES = 6
UNROLL = 2  # Steps of four columns per turn of the loop; codes are padded to match.


class Avx2(NamedTuple):
    """6 x 16 pairs in 12 accumulators."""

    rows: int = 16
    lanes: int = 8
    sums_per_lane: int = 2
    run: int = 256  # Columns summed before widening.
    largest_query_code: int = 63  # vpmaddubsw saturates: 2 * 255 * 63 stays below 32768.
    survivor_cost: int = 8

    @staticmethod
    def accumulate(e: Emitter, sums: Value, unsigned: Value, signed: Value) -> Value:
        octets, words = ir.VectorType(I8, 32), ir.VectorType(I16, 16)
        operands = e.b.bitcast(unsigned, octets), e.b.bitcast(signed, octets)
        products = e.call("llvm.x86.avx2.pmadd.ub.sw", words, *operands)
        return e.b.bitcast(e.b.add(e.b.bitcast(sums, words), products), sums.type)

    @staticmethod
    def widen(e: Emitter, sums: Value) -> Value:
        words = ir.VectorType(I16, 16)
        return e.call("llvm.x86.avx2.pmadd.wd", sums.type, e.b.bitcast(sums, words), words(1))


class Avx512(NamedTuple):
    """AVX2's arithmetic on 6 x 64 pairs, in 24 accumulators."""

    rows: int = 64
    lanes: int = 16
    sums_per_lane: int = 2
    run: int = 256
    largest_query_code: int = 63
    survivor_cost: int = 11

    @staticmethod
    def accumulate(e: Emitter, sums: Value, unsigned: Value, signed: Value) -> Value:
        octets, words = ir.VectorType(I8, 64), ir.VectorType(I16, 32)
        operands = e.b.bitcast(unsigned, octets), e.b.bitcast(signed, octets)
        products = e.call("llvm.x86.avx512.pmaddubs.w.512", words, *operands)
        return e.b.bitcast(e.b.add(e.b.bitcast(sums, words), products), sums.type)

    @staticmethod
    def widen(e: Emitter, sums: Value) -> Value:
        words = ir.VectorType(I16, 32)
        return e.call("llvm.x86.avx512.pmaddw.d.512", sums.type, e.b.bitcast(sums, words), words(1))


class Vnni(NamedTuple):
    """6 x 64 pairs in 24 accumulators."""

    rows: int = 64
    lanes: int = 16
    sums_per_lane: int = 1
    run: int = 65536
    largest_query_code: int = 127
    survivor_cost: int = 16

    @staticmethod
    def accumulate(e: Emitter, sums: Value, unsigned: Value, signed: Value) -> Value:
        return e.call("llvm.x86.avx512.vpdpbusd.512", sums.type, sums, unsigned, signed)

    @staticmethod
    def widen(_e: Emitter, sums: Value) -> Value:
        return sums


Tile = Avx2 | Avx512 | Vnni


class _TileEmitter(Emitter):
    """Emits one call of `filter_tile`."""

    def __init__(self, context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        super().__init__(context, builder)
        self.tile = signature.args[0].instance_class()
        self.arrays = {name: (signature.args[i], arguments[i]) for i, name in enumerate(_ARRAYS, 1)}
        self.group, self.panel, self.bit_byte = arguments[1 + len(_ARRAYS) :]
        self.query = builder.mul(self.group, I64(QUERIES))
        self.integers = ir.VectorType(I32, self.tile.lanes)
        self.floats = ir.VectorType(F32, self.tile.lanes)
        self.vectors = range(self.tile.rows // self.tile.lanes)

    def at(self, name: str, *index: Value) -> Value:
        return self.address(*self.arrays[name], *index)

    def plus(self, value: Value, offset: int) -> Value:
        return self.b.add(value, I64(offset))

    def broadcast(self, kind: Any, name: str, *index: Value) -> Value:
        return self.splat(self.load(self.at(name, *index), kind), self.tile.lanes)

    def run_products(self, run: Value) -> list[list[Value]]:
        """Each pair's product over one run of columns, as int32."""
        b, tile = self.b, self.tile
        queries = [self.plus(self.query, q) for q in range(QUERIES)]
        starts = [self.broadcast(I32, "starts", query, run) for query in queries]
        sums = [[self.variable(start) for _ in self.vectors] for start in starts]
        first = b.mul(run, I64(tile.run // 4))
        steps = self.extent(*self.arrays["panels"], 1)
        last = self.call("llvm.smin.i64", I64, self.plus(first, tile.run // 4), steps)
        panel, group = self.at("panels", self.panel, 0, 0), self.at("codes", self.group, 0, 0)
        with cgutils.for_range_slice(b, first, last, I64(UNROLL)) as (step, _):
            row_codes = b.gep(panel, [b.mul(step, I64(tile.rows))])
            query_codes = b.gep(group, [b.mul(step, I64(QUERIES))])
            for turn in range(UNROLL):
                places = [I64(turn * tile.rows + v * tile.lanes) for v in self.vectors]
                rows = [self.load(b.gep(row_codes, [place]), self.integers) for place in places]
                for q, slots in enumerate(sums):
                    four = self.load(b.gep(query_codes, [I64(turn * QUERIES + q)]), I32)
                    columns = self.splat(four, tile.lanes)
                    for slot, vector in zip(slots, rows, strict=True):
                        b.store(tile.accumulate(self, b.load(slot), vector, columns), slot)
        return [[tile.widen(self, b.load(slot)) for slot in slots] for slots in sums]

    def products(self, runs: Value) -> list[list[Value]]:
        b = self.b
        totals = [
            [self.variable(self.integers(None)) for _ in self.vectors] for _ in range(QUERIES)
        ]
        with cgutils.for_range(b, runs) as loop:
            for slots, parts in zip(totals, self.run_products(loop.index), strict=True):
                for slot, part in zip(slots, parts, strict=True):
                    b.store(b.add(b.load(slot), part), slot)
        return [[b.load(slot) for slot in slots] for slots in totals]

    def compare(self, products: list[list[Value]]) -> None:
        """Write the survivors' bits."""
        b, lanes = self.b, self.tile.lanes
        fma = f"llvm.fma.v{lanes}f32"
        for v in self.vectors:
            row = self.plus(b.mul(self.panel, I64(self.tile.rows)), v * lanes)
            scales, lows = (
                self.load(self.at(name, row), self.floats) for name in ("scales", "lows")
            )
            for q in range(QUERIES):
                query = self.plus(self.query, q)
                offset, slope = (self.broadcast(F32, name, query) for name in ("offsets", "slopes"))
                product = b.sitofp(products[q][v], self.floats)
                excess = self.call(fma, self.floats, b.fneg(product), scales, offset)
                excess = self.call(fma, self.floats, slope, lows, excess)
                signs = b.icmp_signed("<", b.bitcast(excess, self.integers), self.integers(None))
                row_bits = b.bitcast(self.at("bits", query, 0), I8.as_pointer())
                place = b.gep(row_bits, [self.plus(self.bit_byte, v * lanes // 8)])
                self.store(b.bitcast(signs, ir.IntType(lanes)), place)

    def emit(self) -> None:
        runs = self.extent(*self.arrays["starts"], 1)
        with self.b.if_else(self.b.icmp_signed("==", runs, I64(1))) as (one, several):
            with one:  # No totals to carry, so nothing leaves the registers.
                self.compare(self.run_products(I64(0)))
            with several:
                self.compare(self.products(runs))


_ARRAYS = ("codes", "starts", "offsets", "slopes", "panels", "scales", "lows", "bits")


@intrinsic
def filter_tile(
    _typing: Any,
    tile: Any,
    codes: Any,
    starts: Any,
    offsets: Any,
    slopes: Any,
    panels: Any,
    scales: Any,
    lows: Any,
    bits: Any,
    group: Any,
    panel: Any,
    bit_byte: Any,
) -> Any:
    """Filter one group of queries against one panel, into its rows of `bits` from `bit_byte` on.

    The type of `tile` selects the instructions. codes: (groups, dim / 4, 6) and panels:
    (panels, dim / 4, rows), four bytes an element; starts: (queries, runs).
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _TileEmitter(context, builder, signature, arguments).emit()

    arrays = codes, starts, offsets, slopes, panels, scales, lows, bits
    return types.void(tile, *arrays, *[types.int64] * 3), emit
