"""Rows as the records that `tile` multiplies. Each row has three.

Its *fine* code is the whole row, centred and rounded. Its *screen* is that code's first principal
components, and its *lead* has some more. Leads place rows in lists, screens pick out the few rows
of a list that may be near, and fine codes rank those.

In a long stream, a lead's strong columns are damped. Lists then follow the clusters, and not the
noise within them, which on 9M synthetic rows spares a third of the pairs.

A code must not depend on which rows share its matrix product. So the directions are integers too,
short enough that every partial sum fits float32's 24 bits, and any BLAS gives the exact product.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream.kernels.canonical import dot
from stream.kernels.scalars import bits_of, float_of, larger
from stream.neighbours.approx.tile import (
    HALF,
    LARGEST,
    LONGEST,
    PAIR_STEP,
    SCALE,
    START,
    TERMS,
    Records,
)
from stream.neighbours.exact.codes import round_up
from stream.neighbours.exact.frame import SHORTEST, Frame, frame_around, placed
from stream.neighbours.exact.operands import weights_of
from stream.runtime.compiler import compiled_in_place

WIDEST_LEAD, _STEP = 256, 16
# Shares of the squared distance between near rows. A screen's depends on log2 of the rows.
_LEAD_HOLDS, _SCREEN_HOLDS = 0.82, ((19, 21, 23), (0.83, 0.74, 0.68))
_DAMPING = (20, 22), (0, 0.25)  # So does the power of its deviation that divides a column.
_STEPS = 256
_FURTHEST = 1e30  # The half of a row that is too long for float32.


@compiled_in_place
def _round(
    rows: NDArray[np.float32], longest: float, records: Records, octets: NDArray[np.int8]
) -> None:
    for r in range(len(rows)):
        row, code, peak = rows[r], octets[r], np.int32(0)
        for i in range(len(row)):
            peak = larger(peak, np.int32(bits_of(row[i]) & 0x7FFFFFFF))
        step = larger(float_of(peak) / LARGEST, SHORTEST / LARGEST)
        if longest:
            step = larger(step, np.sqrt(dot(rows, r, rows, r)) / longest)
        scale, inverse = np.float32(step), np.float32(1 / step)
        total = squared = np.int32(0)
        for i in range(len(row)):
            row[i] = level = np.rint(row[i] * inverse)
            code[4 * TERMS + i] = whole = np.int32(level)
            total, squared = np.int32(total + whole), np.int32(squared + np.int32(whole * whole))
        half = scale * scale * np.float32(squared) * np.float32(0.5)
        records[r, SCALE], records[r, HALF] = bits_of(scale), bits_of(half)
        records[r, START] = -LARGEST * total


def _rounded(rows: NDArray[np.float32], words: int, longest: float) -> Records:
    """The records of rows (n, d), which are overwritten with their codes."""
    records = np.zeros((len(rows), words), np.int32)
    _round(rows, longest, records, records.view(np.int8))
    return records


def as_short(rows: NDArray[np.float32]) -> Records:
    """Rows (n, width) as leads or screens. Rounding lengthens a code by at most sqrt(width) / 2."""
    width = rows.shape[1]
    return _rounded(rows.copy(), TERMS + width // 4, LONGEST - 0.1 - width**0.5 / 2)


def values_of(leads: Records) -> NDArray[np.float32]:
    return np.asarray(leads[:, TERMS:].view(np.int8) * leads.view(np.float32)[:, [SCALE]])


def fine_words(dim: int) -> int:
    return TERMS + round_up(dim, PAIR_STEP) // 4


def _direction_length(dim: int) -> float:
    """No longer than needed, so that another LAPACK's last bits seldom move a direction."""
    return float(min(2**24 / (LARGEST * dim**0.5) - dim**0.5, 4096))


def _fine(values: NDArray[np.float32], frame: Frame) -> tuple[Records, NDArray[np.float32]]:
    """The records, and their codes as floats."""
    weights = weights_of(values, frame.cosine)
    rows, halves = placed(values, weights, frame)
    records = _rounded(rows, fine_words(rows.shape[1]), 0.0)
    terms = records.view(np.float32)
    terms[halves < 0, HALF] = _FURTHEST
    # Under cosine a zero row is as far from all as a perpendicular one.
    terms[weights == 0, HALF] += min(frame.zoom, 1 / SHORTEST) ** 2 / 2
    return records, rows


def _leading(codes: NDArray[np.float64]) -> NDArray[np.float64]:
    """(n, d) -> principal directions. Wide rows are narrowed first, since the cost is cubic."""
    if (dim := codes.shape[1]) <= 3 * WIDEST_LEAD:
        return np.linalg.eigh(codes.T @ codes).eigenvectors[:, : -WIDEST_LEAD - 1 : -1]
    guess = np.random.default_rng(0).integers(-1, 2, (dim, 2 * WIDEST_LEAD)).astype(np.float64)
    span = np.linalg.qr(codes.T @ (codes @ guess)).Q
    return np.asarray(span @ _leading(codes @ span))


def _steps(fine: Records, codes: NDArray[np.float64]) -> NDArray[np.float64]:
    """From some rows to their nearest others, all as long, with squares that add up to 1."""
    scales, halves = fine.view(np.float32)[:, [SCALE, HALF]].T.astype(np.float64)
    some = np.arange(0, len(codes), -(-len(codes) // _STEPS))
    gaps = halves - np.outer(scales[some], scales) * (codes[some] @ codes.T)
    gaps[np.arange(len(some)), some] = np.inf
    nearest = gaps.argmin(axis=1)
    steps = codes[some] * scales[some, None] - codes[nearest] * scales[nearest, None]
    steps = steps[steps.any(axis=1)]
    return np.asarray(steps / np.linalg.norm(steps, axis=1, keepdims=True) / len(steps) ** 0.5)


@dataclass(frozen=True, eq=False)
class Coder:
    frame: Frame
    directions: NDArray[np.float32]  # (d, a lead's width)
    factors: NDArray[np.float32]  # Of a lead's columns.
    screen: int  # Its width.

    @classmethod
    def fitted(cls, sample: NDArray[np.float32], cosine: bool, rows: int) -> "Coder":
        """For lists of about so many rows. The more there are, the fewer pass a narrow screen."""
        frame = frame_around(sample, weights_of(sample, cosine), cosine)
        fine, codes = _fine(sample, frame)
        directions = _leading(whole := codes.astype(np.float64))
        held = np.square(_steps(fine, whole) @ directions).sum(axis=0).cumsum()

        def holding(share: float) -> int:
            needed = max(1 + int(held.searchsorted(share)), 2 * _STEP)
            return round_up(min(needed, len(held)), _STEP)

        screen = holding(float(np.interp(np.log2(rows), *_SCREEN_HOLDS)))
        width = max(screen, holding(_LEAD_HOLDS))
        directions = np.pad(directions[:, :width], ((0, 0), (0, max(0, width - len(held)))))
        signs = np.sign(directions[abs(directions).argmax(axis=0), np.arange(width)])
        directions = np.rint(directions * signs * _direction_length(len(directions))).astype("f4")
        variances = np.square(codes[::8] @ directions, dtype=np.float64).sum(axis=0) + 1
        variances = variances.clip(variances.max() / 4096)
        damping = variances ** -np.interp(np.log2(rows), *_DAMPING)
        factors = np.sqrt(damping * variances.sum() / (damping * variances).sum())
        return cls(frame, directions, (np.rint(256 * factors) / 256).astype(np.float32), screen)

    def _projected(self, values: NDArray[np.float32], width: int) -> tuple[NDArray[Any], Records]:
        fine, codes = _fine(values, self.frame)
        leading = codes @ self.directions[:, :width]
        leading *= fine.view(np.float32)[:, [SCALE]] / _direction_length(values.shape[1])
        return leading, fine

    def leads(self, values: NDArray[np.float32]) -> Records:
        return as_short(self._projected(values, len(self.factors))[0] * self.factors)

    def listed(self, values: NDArray[np.float32]) -> tuple[Records, Records]:
        """Rows (n, d) -> their screens and their fine codes."""
        leading, fine = self._projected(values, self.screen)
        return as_short(leading), fine

    def __call__(self, values: NDArray[np.float32]) -> tuple[Records, Records, Records]:
        """Rows (n, d) -> their leads, screens and fine codes."""
        leading, fine = self._projected(values, len(self.factors))
        return as_short(leading * self.factors), as_short(leading[:, : self.screen]), fine
