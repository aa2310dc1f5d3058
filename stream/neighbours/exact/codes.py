"""Rows as int8: x = scale * code + error, after a fixed rotation that evens out the columns.

With e the length of a row's error and r = |x| + e, the product of codes misses q.m by at most
e_q r_m + r_q e_m. Since e r <= (e^2 / t + t r^2) / 2 for any t > 0, that splits into one penalty a
row, which is tight when t is the usual e / r. Taking the penalty off a row's half gives its low:

    gap  >=  low_q + low_m - scale_q scale_m (code_q . code_m).
"""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from stream.kernels.scalars import bits_of, float_of, larger, plus_product, smaller
from stream.neighbours.exact.frame import SHORTEST
from stream.runtime.compiler import compiled_in_place, inlined


class Int8Codes(NamedTuple):
    codes: NDArray[np.int8]  # (n, d), both padded
    scales: NDArray[np.float32]  # (n,)
    lows: NDArray[np.float32]  # (n,)


class Format(NamedTuple):
    """What a kernel needs of one side's codes."""

    row_multiple: int
    column_multiple: int
    largest: int
    run: int  # If not 0: columns 0, 1 (mod 4) of so many are summed in 16 bits, as are 2, 3.

    def usual_error(self, width: int) -> float:
        """Rounding errs by 0.29 steps a column, and a rotated row peaks at about 2.8 deviations."""
        return float(0.29 * max(2.8 / self.largest, (min(self.run, width) / 2) ** 0.5 / 170))


@cache
def _signs(width: int) -> NDArray[np.float32]:
    passes = (width.bit_length() + 1) // 2 * 2
    flips = np.random.default_rng(0).choice([-1.0, 1.0], (passes, width // 2))
    return np.asarray(flips * 0.5**0.5, np.float32)


@cache
def _first_sum(width: int) -> NDArray[np.float32]:
    """1 for the columns that go into the first of a lane's two 16-bit sums, else 0."""
    return np.asarray(np.arange(width) % 4 < 2, np.float32)


@inlined
def _rotate(x: NDArray[np.float32], spare: NDArray[np.float32], signs: NDArray[np.float32]) -> None:
    """About log2(d) orthogonal passes, which spread every column over all, for any even d.

    They go to and fro between the two arrays, and being even in number, end in `x`.
    """
    half = np.uint64(signs.shape[1])
    for p in range(len(signs)):
        for i in range(signs.shape[1]):
            a = x[i] * signs[p, i]
            b = x[half + np.uint64(i)] * np.float32(0.5**0.5)
            spare[2 * i] = a + b
            spare[2 * i + 1] = a - b
        x, spare = spare, x


@inlined
def _finest_scale(x: NDArray[np.float32], form: Format, first_sum: NDArray[np.float32]) -> float:
    """The smallest scale at which codes neither pass the largest nor overflow a 16-bit sum."""
    peak = np.int32(0)  # As bits, since only an integer maximum vectorises.
    for i in range(len(x)):
        peak = larger(peak, np.int32(bits_of(x[i]) & 0x7FFFFFFF))
    scale = larger(SHORTEST, float_of(peak)) / form.largest
    first = 0
    while form.run and first < len(x):
        last = smaller(first + form.run, len(x))
        whole = part = np.float32(0)
        for i in range(np.uint64(first), np.uint64(last)):
            whole = plus_product(whole, x[i], x[i])
            part = plus_product(part, x[i], x[i] * first_sum[i])
        longest = math.sqrt(larger(part, whole - part))
        # 181^2 < 32767, and rounding adds at most 1/2 to each of the sum's columns.
        scale = larger(scale, longest / (180.9 - math.sqrt((last - first) / 2) / 2))
        first = last
    return scale


@compiled_in_place
def _quantise(
    rows: NDArray[np.float32],
    signs: NDArray[np.float32],
    first_sum: NDArray[np.float32],
    form: Format,
    usual_errors: tuple[float, float],
    room: NDArray[np.float32],
    out: Int8Codes,
) -> None:
    own, other = usual_errors
    x, spare = room[0], room[1]
    for r in range(len(rows)):
        for i in range(len(x)):
            x[i] = 0
        for i in range(rows.shape[1]):
            x[i] = rows[r, i]
        _rotate(x, spare, signs)
        scale = np.float32(_finest_scale(x, form, first_sum))
        inverse = np.float32(1) / scale
        squared_error = squared_length = np.float32(0)
        for i in range(len(x)):
            value = x[i]
            level = np.rint(value * inverse)
            out.codes[r, i] = np.int32(level)
            missed = value - level * scale
            squared_error = plus_product(squared_error, missed, missed)
            squared_length = plus_product(squared_length, value, value)
        error = math.sqrt(squared_error) + SHORTEST
        reach = math.sqrt(squared_length) + error
        out.scales[r] = scale
        out.lows[r] -= (error * error / own + other * reach * reach) / 2


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Starts on a cache line, so that no vector load straddles two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    room = np.zeros(size + 64, np.uint8)
    skip = -room.ctypes.data % 64
    return room[skip : skip + size].view(dtype).reshape(shape)


def quantised(
    rows: NDArray[np.float32], halves: NDArray[np.float32], form: Format, partner: Format
) -> Int8Codes:
    """Placed rows (n, d) and their halves (n,) -> codes to multiply with codes of `partner`."""
    n = round_up(len(rows), form.row_multiple)
    width = round_up(rows.shape[1], form.column_multiple)
    out = Int8Codes(np.zeros((n, width), np.int8), np.ones(n, np.float32), np.zeros(n, np.float32))
    out.lows[: len(rows)] = halves
    errors = form.usual_error(width), partner.usual_error(width)
    _quantise(
        rows, _signs(width), _first_sum(width), form, errors, np.empty((2, width), np.float32), out
    )
    return out
