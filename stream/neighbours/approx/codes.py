"""Rows as the records that `tile` multiplies. Each row has three.

Its *fine* code is the whole row, centred and rounded. Its *lead* is that code's leading principal
components, and its *screen* is the first of those. Leads place rows in lists, screens pick out the
few rows of a list that may be near, and fine codes rank those.

A code must not depend on which rows share its matrix product. So the directions are integers too,
short enough that every partial sum fits float32's 24 bits, and any BLAS gives the exact product.
"""

from dataclasses import dataclass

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

import os
WIDEST_LEAD, _STEP = 256, 16
_LEAD_VARIANCE = float(os.environ.get("V", 0.88))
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
        for i in range(len(row)):
            row[i] = level = np.rint(row[i] * inverse)
            code[4 * TERMS + i] = np.int32(level)
        records[r, SCALE] = bits_of(scale)


def _rounded(rows: NDArray[np.float32], words: int, longest: float) -> Records:
    """The records of rows (n, d), which are overwritten with their codes."""
    records = np.zeros((len(rows), words), np.int32)
    _round(rows, longest, records, records.view(np.int8))
    _set_terms(records, records.view(np.int8))
    return records


def as_leads(rows: NDArray[np.float32]) -> Records:
    """Rounding lengthens a code by at most sqrt(width) / 2."""
    width = rows.shape[1]
    return _rounded(rows.copy(), TERMS + width // 4, LONGEST - 0.1 - width**0.5 / 2)


@compiled_in_place
def _set_terms(records: Records, octets: NDArray[np.int8]) -> None:
    for r in range(len(records)):
        code, scale = octets[r, 4 * TERMS :], float_of(records[r, SCALE])
        total = squared = np.int32(0)
        for i in range(len(code)):
            level = np.int32(code[i])
            total, squared = np.int32(total + level), np.int32(squared + np.int32(level * level))
        records[r, HALF] = bits_of(scale * scale * np.float32(squared) * np.float32(0.5))
        records[r, START] = -LARGEST * total


def values_of(leads: Records) -> NDArray[np.float32]:
    return np.asarray(leads[:, TERMS:].view(np.int8) * leads.view(np.float32)[:, [SCALE]])


def fine_words(dim: int) -> int:
    return TERMS + round_up(dim, PAIR_STEP) // 4


def _direction_length(dim: int) -> float:
    return float(2**24 / (LARGEST * dim**0.5) - dim**0.5)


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


@dataclass(frozen=True, eq=False)
class Coder:
    frame: Frame
    directions: NDArray[np.float32]  # (d, the leads' width)
    screen_words: int

    @classmethod
    def fitted(cls, sample: NDArray[np.float32], cosine: bool, rows: int) -> "Coder":
        """For lists of about so many rows. The more there are, the fewer pass a narrow screen."""
        frame = frame_around(sample, weights_of(sample, cosine), cosine)
        codes, dim = _fine(sample, frame)[1].astype(np.float64), sample.shape[1]
        variances, directions = (a[..., ::-1] for a in np.linalg.eigh(codes.T @ codes))

        def holding(share: float) -> int:
            needed = 1 + int(variances.cumsum().searchsorted(share * variances.sum()))
            return min(round_up(max(needed, min(dim, 2 * _STEP)), _STEP), WIDEST_LEAD)

        screen = int(os.environ.get("H", 0)) or holding(float(np.interp(np.log2(rows), (19, 21, 23), (0.89, 0.83, 0.78))))
        width = max(screen, holding(_LEAD_VARIANCE))
        directions = np.pad(directions[:, :width], ((0, 0), (0, max(0, width - dim))))
        signs = np.sign(directions[abs(directions).argmax(axis=0), np.arange(width)])
        # Coarser than they could be, so that another LAPACK's last bits seldom move one.
        length = min(_direction_length(dim), 4096)
        return cls(frame, np.rint(directions * signs * length).astype(np.float32), TERMS + screen // 4)

    @property
    def lead_words(self) -> int:
        return TERMS + self.directions.shape[1] // 4

    def screens(self, leads: Records) -> Records:
        screens = leads[:, : self.screen_words].copy()
        _set_terms(screens, screens.view(np.int8))
        return screens

    def fine(self, values: NDArray[np.float32]) -> Records:
        return _fine(values, self.frame)[0]

    def __call__(self, values: NDArray[np.float32]) -> tuple[Records, Records]:
        """Rows (n, d) -> their leads and their fine codes."""
        fine, codes = _fine(values, self.frame)
        leading = codes @ self.directions
        leading *= fine.view(np.float32)[:, [SCALE]] / min(_direction_length(values.shape[1]), 4096)
        return as_leads(leading), fine
