"""Operations on single numbers, which cost compiled code next to nothing to compile.

numba compiles `max`, `min`, `int` and `view` as functions of their own, once for each type, and
that takes longer than many of our loops do. These are a few instructions, emitted in place. Python
may call them too.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numba.core import types
from numba.core.types.misc import unliteral
from numba.extending import lower_builtin, type_callable

from stream.kernels.llvm import F32, I32, Value

Number = TypeVar("Number")


def larger(a: Number, b: Any) -> Number:
    """`max(a, b)`. Compiled, it has a type that holds both."""
    return b if b > a else a


def smaller(a: Number, b: Any) -> Number:
    """`min(a, b)`. Compiled, it has a type that holds both."""
    return b if b < a else a


def bits_of(number: np.float32) -> np.int32:
    """A float32's bits. Those of numbers that are not negative order as the numbers do."""
    return number.view(np.int32)


def float_of(bits: np.int32) -> np.float32:
    return bits.view(np.float32)


def plus_product(total: np.float32, a: np.float32, b: np.float32) -> np.float32:
    """total + a * b. A loop may add these up in any order, and so in vector lanes."""
    return total + a * b


def _compile_choice(function: Callable[..., Any], comparison: str) -> None:
    def typer(context: Any) -> Any:
        return lambda a, b: context.unify_types(unliteral(a), unliteral(b))

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Value:
        kind = signature.return_type
        a, b = (context.cast(builder, arguments[i], signature.args[i], kind) for i in (0, 1))
        if isinstance(kind, types.Float):
            compare = builder.fcmp_ordered
        else:
            compare = builder.icmp_signed if kind.signed else builder.icmp_unsigned
        return builder.select(compare(comparison, b, a), b, a)

    type_callable(function)(typer)
    lower_builtin(function, types.Number, types.Number)(emit)


def _compile_view(function: Callable[..., Any], takes: Any, gives: Any, llvm_type: Any) -> None:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Value:
        return builder.bitcast(arguments[0], llvm_type)

    type_callable(function)(lambda _context: lambda value: gives if value == takes else None)
    lower_builtin(function, takes)(emit)


def _compile_plus_product() -> None:
    def typer(total: Any, a: Any, b: Any) -> Any:
        return total if total == a == b == types.float32 else None

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Value:
        total, a, b = arguments
        product = builder.fmul(a, b, flags=("contract",))
        return builder.fadd(total, product, flags=("reassoc", "contract", "nsz"))

    type_callable(plus_product)(lambda _context: typer)
    lower_builtin(plus_product, *[types.float32] * 3)(emit)


_compile_choice(larger, ">")
_compile_choice(smaller, "<")
_compile_view(bits_of, types.float32, types.int32, I32)
_compile_view(float_of, types.int32, types.float32, F32)
_compile_plus_product()
