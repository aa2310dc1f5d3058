"""A short row less its list's centre, as the codes that `gap_tile` multiplies.

Residuals keep their precision however far a list is from the rest of the stream. Sums run in 16
lanes, folded in halves, so every CPU gives the same codes.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.types.containers import UniTuple
from numba.extending import intrinsic

from stream.kernels.llvm import F32, I8, I32, I64, Emitter, Value
from stream.neighbours.approx.gap_tile import LARGEST_CODE

LANES = 16  # Widths are multiples of this.
_FLOATS = ir.VectorType(F32, LANES)
_FINEST = 1e-18
_ROUNDER = 1.5 * 2**23  # Added to a float32, it leaves the nearest integer in the low bits.


def _larger(e: Emitter, x: Value, y: Value) -> Value:
    return e.b.select(e.b.fcmp_ordered(">", x, y), x, y)


def _folded(e: Emitter, vector: Value, join: Any) -> Value:
    while (half := vector.type.count // 2) >= 1:
        vector = join(e.pick(vector, range(half)), e.pick(vector, range(half, 2 * half)))
    return e.b.extract_element(vector, I32(0))


@intrinsic
def encode_residual(
    _typing: Any, rows: Any, row: Any, centres: Any, centre: Any, codes: Any, at: Any, offset: Any
) -> Any:
    """Write code + `offset` to the bytes `codes[at]`, and return (scale, half a squared length)."""

    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> Value:
        e = Emitter(context, b)
        x, c, out = (e.address(signature.args[i], *arguments[i : i + 2], 0) for i in (0, 2, 4))
        width = e.extent(signature.args[0], arguments[0], 1)

        def residual(column: Value) -> Value:
            return b.fsub(*(e.load(b.gep(side, [column]), _FLOATS) for side in (x, c)))

        sums, peaks = e.variable(_FLOATS(None)), e.variable(_FLOATS(None))
        with cgutils.for_range_slice(b, I64(0), width, I64(LANES)) as (column, _):
            squares = b.fmul(*[residual(column)] * 2)
            b.store(b.fadd(b.load(sums), squares), sums)
            b.store(_larger(e, b.load(peaks), squares), peaks)
        squared = _folded(e, b.load(sums), b.fadd)
        peak = _folded(e, b.load(peaks), lambda left, right: _larger(e, left, right))
        # Rounding lengthens a code by at most sqrt(width) / 2.
        spread = b.fmul(e.call("llvm.sqrt.f32", F32, b.sitofp(width, F32)), F32(0.5))
        longest = b.fsub(F32(180.9), spread)
        by_length = b.fmul(squared, b.fdiv(F32(1), b.fmul(longest, longest)))
        by_peak = b.fmul(peak, F32(LARGEST_CODE**-2))
        scale = _larger(e, _larger(e, by_length, by_peak), F32(_FINEST**2))
        scale = e.call("llvm.sqrt.f32", F32, scale)
        inverse = e.splat(b.fdiv(F32(1), scale), LANES)
        rounder = e.splat(b.fadd(F32(_ROUNDER), b.sitofp(arguments[6], F32)), LANES)
        out = b.bitcast(out, I8.as_pointer())
        with cgutils.for_range_slice(b, I64(0), width, I64(LANES)) as (column, _):
            levels = b.fadd(b.fmul(residual(column), inverse), rounder)
            levels = b.bitcast(levels, ir.VectorType(I32, LANES))
            e.store(b.trunc(levels, ir.VectorType(I8, LANES)), b.gep(out, [column]))
        return context.make_tuple(b, signature.return_type, [scale, b.fmul(squared, F32(0.5))])

    whole = types.int64
    pair = UniTuple(types.float32, 2)
    return pair(rows, whole, centres, whole, codes, whole, whole), emit
