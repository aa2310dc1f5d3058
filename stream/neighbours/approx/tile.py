"""The approximate join's kernels: the gaps of up to 6 coded rows to blocks of 16, or of one pair.

A row is scale * code, where the code's values are within 90, so that no sum of two products
saturates. Its record is int32: the bits of its scale and of its half, its start, and then its code,
four values to a word. With half = |scale * code|^2 / 2,

    gap  =  |a - b|^2 / 2  =  half_a + half_b - scale_a scale_b (code_a . code_b).

The instructions multiply unsigned by signed bytes. So one side has 90 added, and the other side's
start, -90 * sum(code), takes that back out.

Layout. A block is the records of 16 rows, transposed, with the 90 added and with each row's number
in the place of its start. Codes in blocks are at most 181 long, so a product fits 16 bits, and the
sums may wrap on the way. Products are integers and the float operations are fixed, so every CPU
gives the same bits.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic
from numpy.typing import NDArray

from stream.kernels.llvm import F32, I8, I16, I32, I64, Emitter, Value, count_bits, lowest_bit
from stream.neighbours.exact.codes import aligned_zeros
from stream.neighbours.exact.register_tile import QUERIES, Tile
from stream.runtime.compiler import compiled_bare

BLOCK, SPAN = 16, 32  # Rows in a block, and the most blocks in one call.
SCALE, HALF, START, TERMS = range(4)
NUMBER = START
LARGEST, LONGEST = 90, 181
PAIR_STEP = 64  # Codes that are multiplied a pair at a time are padded to a multiple of this.
_PAIRS = QUERIES * BLOCK
_ARRAYS = "records", "who", "blocks", "limits", "gaps", "bits"
Records = NDArray[np.int32]  # (n, 3 + width / 4)
Blocks = NDArray[np.int32]  # (n / 16, 3 + width / 4, 16)


class Portable(NamedTuple):
    """For any CPU: the AVX2 tile's arithmetic in plain 128-bit vectors."""

    rows: int = 16
    lanes: int = 4

    @staticmethod
    def accumulate(e: Emitter, sums: Value, unsigned: Value, signed: Value) -> Value:
        b, words = e.b, ir.VectorType(I16, 8)
        u, s, eight = b.bitcast(unsigned, words), b.bitcast(signed, words), words(8)
        low = b.mul(b.and_(u, words(255)), b.ashr(b.shl(s, eight), eight))
        high = b.mul(b.lshr(u, eight), b.ashr(s, eight))
        return b.bitcast(b.add(b.bitcast(sums, words), b.add(low, high)), sums.type)

    @staticmethod
    def widen(e: Emitter, sums: Value) -> Value:
        b, sixteen = e.b, sums.type(16)
        return b.add(b.ashr(b.shl(sums, sixteen), sixteen), b.ashr(sums, sixteen))


GapTile = Tile | Portable


class Room(NamedTuple):
    """What one call of a tile takes and gives. Pairs are in the order (block, member, lane)."""

    who: NDArray[np.int32]  # (6,): the members, as places among the records
    gaps: NDArray[np.float32]  # (pairs,)
    bits: NDArray[np.uint64]  # (pairs / 64,): whether each gap is below its limit
    hits: NDArray[np.uint16]  # Those pairs.

    @classmethod
    def empty(cls) -> "Room":
        pairs = SPAN * _PAIRS
        gaps, bits = aligned_zeros((pairs,), np.float32), np.zeros(pairs // 64 + 1, np.uint64)
        return cls(np.zeros(QUERIES, np.int32), gaps, bits, np.zeros(pairs + 4, np.uint16))


class _TileEmitter(Emitter):
    def __init__(
        self, context: Any, builder: Any, signature: Any, arguments: Any, by_lane: bool
    ) -> None:
        super().__init__(context, builder)
        self.tile, self.by_lane = signature.args[0].instance_class(), by_lane
        self.arrays = {name: (signature.args[i], arguments[i]) for i, name in enumerate(_ARRAYS, 1)}
        self.size, self.first, self.count = arguments[1 + len(_ARRAYS) :]
        self.integers, self.floats = (ir.VectorType(kind, self.tile.lanes) for kind in (I32, F32))

    def at(self, name: str, *index: Value) -> Value:
        return self.address(*self.arrays[name], *index)

    def past(self, pointer: Value, offset: int) -> Value:
        return self.b.gep(pointer, [I64(offset)])

    def broadcast(self, pointer: Value, kind: Any) -> Value:
        return self.splat(self.load(pointer, kind), self.tile.lanes)

    def products(self, records: list[Value], vectors: list[Value]) -> list[list[Value]]:
        """65,536 times the product of each record with each vector of rows."""
        b, tile = self.b, self.tile
        starts = (self.broadcast(self.past(record, START), I32) for record in records)
        starts = (b.and_(start, self.integers(0xFFFF)) for start in starts)
        sums = [[self.variable(start) for _ in vectors] for start in starts]
        # Not unrolled: LLVM would reorder the sums of two steps, and run out of registers.
        words = I64(TERMS), self.extent(*self.arrays["blocks"], 1), I64(1)
        with cgutils.for_range_slice(b, *words) as (word, _):
            line = b.mul(word, I64(BLOCK))
            rows = [self.load(b.gep(vector, [line]), self.integers) for vector in vectors]
            for record, slots in zip(records, sums, strict=True):
                columns = self.broadcast(b.gep(record, [word]), I32)
                for slot, row in zip(slots, rows, strict=True):
                    b.store(tile.accumulate(self, b.load(slot), row, columns), slot)
        sixteen = self.integers(16)
        return [[b.shl(tile.widen(self, b.load(s)), sixteen) for s in slots] for slots in sums]

    def step(self, members: list[Value], done: Value, blocks: int) -> None:
        """The gaps and bits of so many blocks, after the first `done`."""
        b, lanes = self.b, self.tile.lanes
        places = [(b.add(done, I64(i)), j) for i in range(blocks) for j in range(0, BLOCK, lanes)]
        vectors = [self.at("blocks", b.add(self.first, i), 0, j) for i, j in places]
        records = [self.at("records", member, 0) for member in members]
        bits = b.bitcast(self.at("bits", 0), I16.as_pointer())
        for m, products in enumerate(self.products(records, vectors)):
            scale, half = (self.load(self.past(records[m], at), F32) for at in (SCALE, HALF))
            scale, half = (self.splat(x, lanes) for x in (b.fmul(scale, F32(-(2.0**-16))), half))
            limit = None if self.by_lane else self.broadcast(self.at("limits", members[m]), F32)
            for (i, j), vector, product in zip(places, vectors, products, strict=True):
                scales, halves = (
                    self.load(self.past(vector, at * BLOCK), self.floats) for at in (SCALE, HALF)
                )
                scaled = b.fmul(b.sitofp(product, self.floats), scales)
                gaps = self.call(f"llvm.fma.v{lanes}f32", self.floats, scaled, scale, halves)
                gaps, pair = b.fadd(gaps, half), b.add(b.mul(i, I64(QUERIES)), I64(m))
                self.store(gaps, self.past(self.at("gaps", b.mul(pair, I64(BLOCK))), j))
                if self.by_lane:
                    row = b.mul(b.add(self.first, i), I64(BLOCK))
                    limit = self.load(self.past(self.at("limits", row), j), self.floats)
                below = b.bitcast(b.fcmp_ordered("<", gaps, limit), ir.IntType(lanes))
                mask = b.shl(b.zext(below, I16), I16(j)) if lanes < BLOCK else below
                word = b.gep(bits, [pair])
                self.store(b.or_(self.load(word, I16), mask) if j else mask, word)

    def emit(self) -> None:
        b, wide = self.b, self.tile.rows // BLOCK
        done = b.append_basic_block()
        choice = b.switch(b.lshr(b.add(self.size, I64(1)), I64(1)), done)
        for size in range(2, QUERIES + 1, 2):
            b.position_at_end(case := b.append_basic_block())
            choice.add_case(I64(size // 2), case)
            who = [b.sext(self.load(self.at("who", m), I32), I64) for m in range(size)]
            first = I64(0)
            for blocks in sorted({wide, min(wide, 2) if size == QUERIES else 1, 1}, reverse=True):
                stop = b.and_(self.count, I64(-blocks))
                with cgutils.for_range_slice(b, first, stop, I64(blocks)) as (block, _):
                    self.step(who, block, blocks)
                first = stop
            b.branch(done)
        b.position_at_end(done)


def _tile(by_lane: bool) -> Any:
    """An intrinsic for `size` members and `count` blocks from `first` on, which writes their gaps
    and bits. It rounds `size` up to an even number. The type of `tile` selects the instructions."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _TileEmitter(context, builder, signature, arguments, by_lane).emit()

    def typed(
        _typing: Any, tile: Any, records: Any, who: Any, blocks: Any, limits: Any, gaps: Any,
        bits: Any, size: Any, first: Any, count: Any,
    ) -> Any:  # fmt: skip
        return types.void(tile, records, who, blocks, limits, gaps, bits, *[types.int64] * 3), emit

    return intrinsic(typed)


# `limits` has one for each record, or one for each row of the blocks.
tile_by_member, tile_by_lane = _tile(by_lane=False), _tile(by_lane=True)


@compiled_bare
def hits_of(room: Room, size: int, count: int) -> int:
    """List the set bits of `size` members and `count` blocks in `room.hits`, and count them."""
    some = (np.uint64(1) << np.uint64(BLOCK * (size & 3))) - np.uint64(1)
    low = some if size < 4 else ~np.uint64(0)
    high = np.uint64(0) if size < 4 else some
    masks = low, high | low << np.uint64(32), low >> np.uint64(32) | high << np.uint64(32)
    found, words, third = np.uint64(0), np.uint64((3 * count + 1) // 2), 0
    if count & 1:
        room.bits[words - np.uint64(1)] &= np.uint64(0xFFFFFFFF)
    for word in range(words):
        bits = room.bits[word] & (masks[0] if third == 0 else masks[1] if third == 1 else masks[2])
        at, found, third = found, found + count_bits(bits), 0 if third == 2 else third + 1
        while True:  # Four at a time, wanted or not, which spares most branches.
            for i in range(np.uint64(4)):
                room.hits[at + i] = word * np.uint64(64) + lowest_bit(bits)
                bits &= bits - np.uint64(1)
            at += np.uint64(4)
            if not bits:
                break
    return np.int64(found)  # type: ignore[return-value]


@compiled_bare
def hit(room: Room, at: Any) -> tuple[Any, Any, np.float32]:
    """One of the hits: its member, its row as counted from the first block, and its gap."""
    pair, lanes = np.uint64(room.hits[np.uint64(at)]), np.uint64(BLOCK)
    block = np.uint64(np.uint32(pair * np.uint64(43691)) >> np.uint32(22))  # pair // 96
    return pair // lanes - block * np.uint64(QUERIES), block * lanes + pair % lanes, room.gaps[pair]


@intrinsic
def pair_product(_typing: Any, tile: Any, left: Any, i: Any, right: Any, j: Any) -> Any:
    """The product of the codes of two records, of any length."""

    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> Value:
        e, kind = Emitter(context, b), signature.args[0].instance_class()
        sides = [e.address(signature.args[at], *arguments[at : at + 2], 0) for at in (1, 3)]
        integers, octets = ir.VectorType(I32, kind.lanes), ir.VectorType(I8, 4 * kind.lanes)
        sums, words = e.variable(integers(None)), e.extent(signature.args[1], arguments[1], 1)
        with cgutils.for_range_slice(b, I64(TERMS), words, I64(PAIR_STEP // 4)) as (first, _):
            for word in range(0, PAIR_STEP // 4, kind.lanes):
                signed, other = (b.gep(side, [b.add(first, I64(word))]) for side in sides)
                unsigned = b.bitcast(b.add(e.load(other, octets), octets(LARGEST)), integers)
                part = kind.accumulate(e, integers(None), unsigned, e.load(signed, integers))
                b.store(b.add(b.load(sums), kind.widen(e, part)), sums)
        total = e.call(f"llvm.vector.reduce.add.v{kind.lanes}i32", I32, b.load(sums))
        return b.add(total, e.load(b.gep(sides[0], [I64(START)]), I32))

    return types.int32(tile, left, types.int64, right, types.int64), emit
