"""Rows as `products` takes them, and the exact distance that decides what its bounds cannot.

Every distance here is squared, and in float64. Under cosine it is 2 - 2 similarity: that of unit
rows, with 1 added for each zero row.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream.kernels.canonical import cosine_distance, dot, inverse_lengths, squared_distance
from stream.rows import read_only
from stream.runtime.compiler import compiled, compiled_loosely

Floats = NDArray[np.float64]
_LONGEST, _LARGEST = 46_000, 32_767  # Of a code, and of its elements. Rounding adds up to 128.
_ROUNDING = 1e-9  # A generous share for float64's own errors.


class Rows(NamedTuple):
    values: NDArray[np.float32]
    weights: Floats  # 1 / length under cosine, and otherwise 1.
    cosine: bool


class Codes(NamedTuple):
    panels: NDArray[np.int32]  # (panels, dim / 2, rows in each); the last is padded.
    scales: Floats  # These two are padded too.
    halves: Floats
    rho: float


def as_rows(values: NDArray[np.floating], cosine: bool) -> Rows:
    wide = read_only(np.ascontiguousarray(values, np.float32))
    return Rows(wide, inverse_lengths(wide) if cosine else np.ones(len(wide)), cosine)


@compiled
def distance(a: Rows, i: int, b: Rows, j: int) -> float:
    if a.cosine:
        return 2 * cosine_distance(dot(a.values, i, b.values, j), a.weights[i], b.weights[j])
    return squared_distance(a.values, i, b.values, j)  # type: ignore[no-any-return]


@compiled
def distances(a: Rows, left: NDArray[np.int64], b: Rows, right: NDArray[np.int64]) -> Floats:
    found = np.empty(len(left))
    for at in range(len(left)):
        found[at] = distance(a, left[at], b, right[at])
    return found


def centre_of(rows: Rows) -> Floats:
    """In a narrow cone, uncentred rows would all lie within each other's bounds."""
    every = max(1, len(rows.values) // 256)
    return np.asarray((rows.values[::every] * rows.weights[::every, None]).mean(0))


@compiled_loosely
def _quantise(
    values: NDArray[np.float32], weight: float, centre: Floats, code: NDArray[np.int16]
) -> tuple[float, float, float]:
    """One row -> its scale, its squared length and its relative error."""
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
def encoded(rows: Rows, centre: Floats, panel_rows: int) -> Codes:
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
    return Codes(panels, scales, halves, rho * (1 + rho) + _ROUNDING)
