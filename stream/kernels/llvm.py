"""Shorthand for writing LLVM vector code inside numba intrinsics."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()
Value = Any
_READ_DATA = I32(0), I32(3), I32(1)  # llvm.prefetch: for reading, into every cache, as data.


class Emitter:
    """An IR builder that knows numba's arrays."""

    def __init__(self, context: Any, builder: Any) -> None:
        self.context = context
        self.b = builder

    def address(self, array_type: Any, array: Value, *index: Value) -> Value:
        """Pointer to `array[index]`, with no check and no wrap-around."""
        struct = self.context.make_array(array_type)(self.context, self.b, array)
        indices = [I64(i) if isinstance(i, int) else i for i in index]
        return cgutils.get_item_pointer(self.context, self.b, array_type, struct, indices)

    def extent(self, array_type: Any, array: Value, axis: int) -> Value:
        struct = self.context.make_array(array_type)(self.context, self.b, array)
        return self.b.extract_value(struct.shape, axis)

    def load(self, pointer: Value, kind: Any) -> Value:
        return self.b.load(self.b.bitcast(pointer, kind.as_pointer()), align=1, typ=kind)

    def store(self, value: Value, pointer: Value) -> None:
        self.b.store(value, self.b.bitcast(pointer, value.type.as_pointer()), align=1)

    def variable(self, initial: Value) -> Value:
        """A stack slot, which the optimiser turns into a register."""
        slot = cgutils.alloca_once(self.b, initial.type)
        self.b.store(initial, slot)
        return slot

    def pick(self, vector: Value, lanes: Sequence[int]) -> Value:
        mask = ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))
        return self.b.shuffle_vector(vector, vector, mask)

    def splat(self, scalar: Value, lanes: int) -> Value:
        single = self.b.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, I32(0))
        return self.pick(single, [0] * lanes)

    def call(self, name: str, returns: Any, *arguments: Value) -> Value:
        kind = ir.FunctionType(returns, [argument.type for argument in arguments])
        return self.b.call(cgutils.get_or_insert_function(self.b.module, kind, name), arguments)


@intrinsic
def lowest_bit(_typing: Any, word: Any) -> Any:
    """Position of the lowest set bit of a uint64, or 64."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Value:
        return builder.cttz(arguments[0], ir.IntType(1)(0))

    return types.uint64(types.uint64), emit


@intrinsic
def count_bits(_typing: Any, word: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Value:
        return builder.ctpop(arguments[0])

    return types.uint64(types.uint64), emit


@intrinsic
def prefetch_row(_typing: Any, array: Any, row: Any) -> Any:
    """Start fetching a row's first 256 columns; the hardware follows on from there."""

    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> None:
        e = Emitter(context, b)
        start = e.address(signature.args[0], *arguments, 0)
        per_line = 512 // signature.args[0].dtype.bitwidth
        stop = e.call("llvm.smin.i64", I64, e.extent(signature.args[0], arguments[0], 1), I64(256))
        with cgutils.for_range_slice(b, I64(0), stop, I64(per_line)) as (column, _):
            line = b.gep(start, [column])  # A row past the array's end is harmless.
            e.call("llvm.prefetch.p0", ir.VoidType(), b.bitcast(line, I8.as_pointer()), *_READ_DATA)

    return types.void(array, types.int64), emit


INT16_STEP = 32


@intrinsic
def int16_product(_typing: Any, a: Any, i: Any, b: Any, j: Any) -> Any:
    """The sum of a[i] * b[j], for int16 rows whose width is a multiple of INT16_STEP."""

    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> Value:
        e = Emitter(context, b)
        rows = [e.address(signature.args[at], arguments[at], arguments[at + 1], 0) for at in (0, 2)]
        width = e.extent(signature.args[0], arguments[0], 1)
        narrow, wide = (ir.VectorType(kind, INT16_STEP) for kind in (I16, I32))
        sums = e.variable(ir.VectorType(I32, INT16_STEP // 2)(None))
        with cgutils.for_range_slice(b, I64(0), width, I64(INT16_STEP)) as (column, _):
            products = b.mul(*(b.sext(e.load(b.gep(row, [column]), narrow), wide) for row in rows))
            # Added in pairs, which is one instruction on x86 (pmaddwd).
            pairs = b.add(*(e.pick(products, range(odd, INT16_STEP, 2)) for odd in (0, 1)))
            b.store(b.add(b.load(sums), pairs), sums)
        return e.call(f"llvm.vector.reduce.add.v{INT16_STEP // 2}i32", I32, b.load(sums))

    return types.int32(a, types.int64, b, types.int64), emit
