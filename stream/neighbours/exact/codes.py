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

from stream.neighbours.exact.frame import SHORTEST, squared_length
from stream.runtime.compiler import compiled_loosely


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


@compiled_loosely
def _butterfly(
    x: NDArray[np.float32], signs: NDArray[np.float32], out: NDArray[np.float32]
) -> None:
    """One orthogonal pass. About log2(d) of them spread every column over all, for any even d."""
    low, high = x[: len(signs)], x[len(signs) :]
    for i in range(len(signs)):
        a, b = low[i] * signs[i], high[i] * np.float32(0.5**0.5)
        out[2 * i], out[2 * i + 1] = a + b, a - b


@compiled_loosely
def _finest_scale(x: NDArray[np.float32], form: Format, first_sum: NDArray[np.float32]) -> float:
    """The smallest scale at which codes neither pass the largest nor overflow a 16-bit sum."""
    magnitudes = x.view(np.int32)  # As integers, since only an integer maximum vectorises.
    peak = np.int32(0)
    for i in range(len(x)):
        peak = max(peak, np.int32(magnitudes[i] & 0x7FFFFFFF))
    scale = max(float(np.int32(peak).view(np.float32)), SHORTEST) / form.largest
    if form.run:
        for first in range(0, len(x), form.run):
            run = x[first : first + form.run]
            squared = np.float32(0)
            for i in range(len(run)):
                squared += run[i] * run[i] * first_sum[i]
            longest = np.sqrt(max(squared, squared_length(run) - squared))
            # 181^2 < 32767, and rounding adds at most 1/2 to each of the sum's columns.
            scale = max(scale, longest / (180.9 - np.sqrt(len(run) / 2) / 2))
    return scale


@compiled_loosely
def _quantise(
    rows: NDArray[np.float32],
    signs: NDArray[np.float32],
    form: Format,
    usual_errors: tuple[float, float],
    out: Int8Codes,
) -> None:
    codes, scales, lows = out
    own, other = usual_errors
    dim, width = rows.shape[1], codes.shape[1]
    x, spare = np.empty(width, np.float32), np.empty(width, np.float32)
    first_sum = np.empty(width, np.float32)
    for i in range(width):
        first_sum[i] = i % 4 < 2
    for r in range(len(rows)):
        row, code = rows[r], codes[r]
        for i in range(dim):
            x[i] = row[i]
        for i in range(dim, width):
            x[i] = 0
        for p in range(0, len(signs), 2):
            _butterfly(x, signs[p], spare)
            _butterfly(spare, signs[p + 1], x)
        scale = np.float32(_finest_scale(x, form, first_sum))
        inverse = np.float32(1) / scale
        for i in range(width):
            level = np.rint(x[i] * inverse)
            code[i] = np.int32(level)
            spare[i] = x[i] - level * scale
        error = np.sqrt(squared_length(spare)) + SHORTEST
        reach = np.sqrt(squared_length(x)) + error
        scales[r] = scale
        lows[r] -= (error**2 / own + other * reach**2) / 2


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
    _quantise(rows, _signs(width), form, errors, out)
    return out
