"""Short rows: centred, rescaled, and cut down to their leading principal components.

A row's sketch must not depend on which rows share its matrix product. So rows and directions are
first rounded to integers of length at most 4,096: every partial sum then fits float32's 24 bits,
and any BLAS gives the exact product.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream.kernels.canonical import dot
from stream.neighbours.approx.residuals import LANES
from stream.neighbours.exact.codes import round_up
from stream.neighbours.exact.frame import Frame
from stream.neighbours.exact.operands import weights_of
from stream.runtime.compiler import compiled

_LENGTH = 4095.0
_LARGEST = 1e12  # Sums of squares stay within float32.


class Sketches(NamedTuple):
    values: NDArray[np.float32]  # (n, width)
    extras: NDArray[np.float32]  # (n,): what the columns left out add to a row's gaps


@compiled
def _placed(
    values: NDArray[np.float32], weights: NDArray[np.float64], frame: Frame, width: int
) -> NDArray[np.float32]:
    rows, centre, zoom = np.zeros((len(values), width), np.float32), frame.centre, frame.zoom
    for r in range(len(values)):
        value, weight, row = values[r], weights[r], rows[r]
        for i in range(len(value)):
            row[i] = min(max((value[i] * weight - centre[i]) * zoom, -_LARGEST), _LARGEST)
    return rows


@compiled
def _to_integers(rows: NDArray[np.float32], longest: float) -> NDArray[np.float64]:
    """Stretch each row to the length `longest` and round it. Returns the former lengths."""
    lengths = np.empty(len(rows))
    for r in range(len(rows)):
        lengths[r] = max(np.sqrt(dot(rows, r, rows, r)), 1 / _LARGEST)
        row, stretch = rows[r], np.float32(longest / lengths[r])
        for i in range(len(row)):
            row[i] = np.rint(row[i] * stretch)
    return lengths


@compiled
def _restore(
    products: NDArray[np.float32], lengths: NDArray[np.float64], longest: float
) -> NDArray[np.float32]:
    """Undo the stretching, and return half the squared length that each row has lost."""
    rests = np.empty(len(products), np.float32)
    for r in range(len(products)):
        row, shrink = products[r], np.float32(lengths[r] / longest**2)
        for i in range(len(row)):
            row[i] *= shrink
        rests[r] = max(lengths[r] ** 2 - dot(products, r, products, r), 0) / 2
    return rests


def _longest(dim: int) -> float:
    return float(_LENGTH - dim**0.5 / 2)


@dataclass(frozen=True, eq=False)
class Sketcher:
    """Two rows' gap is estimated by their sketches' gap, plus `rest_weight` of what they lost.

    That weight is 1 where the lost parts of neighbours are unrelated, and 0 where they are alike.
    """

    frame: Frame
    basis: NDArray[np.float32] | None = None  # (d padded, width) integers; None keeps all columns.
    rest_weight: float = 0.0

    @property
    def width(self) -> int:
        return round_up(len(self.frame.centre), LANES) if self.basis is None else len(self.basis.T)

    def narrowed(self, width: int) -> "Sketcher":
        return self if self.basis is None else replace(self, basis=self.basis[:, :width].copy())

    def evened(self, sample: NDArray[np.float32]) -> "Sketcher":
        """With each column divided by the fourth root of its deviation among these rows."""
        assert self.basis is not None
        deviations = self(sample).values.std(axis=0, dtype=np.float64)
        deviations = deviations.clip(max(deviations.max() / 64, 1 / _LARGEST))
        factors = np.sqrt(np.sqrt(deviations.min() / deviations))
        return replace(self, basis=np.rint(self.basis * factors).astype(np.float32))

    def __call__(self, values: NDArray[np.float32]) -> Sketches:
        weights = weights_of(values, self.frame.cosine)
        rows = _placed(values, weights, self.frame, round_up(values.shape[1], LANES))
        # Under cosine a zero row is as far from all as a perpendicular one.
        extras = np.where(weights == 0, min(self.frame.zoom, _LARGEST) ** 2 / 2, 0)
        if self.basis is not None:
            rows, rests = self.projected(rows)
            extras += self.rest_weight * rests
        return Sketches(rows, extras.astype(np.float32))

    def projected(
        self, whole: NDArray[np.float32]
    ) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Sketches of all columns, which are overwritten -> short ones, and what each has lost."""
        assert self.basis is not None
        longest = _longest(len(self.basis))
        lengths = _to_integers(whole, longest)
        rows = whole @ self.basis
        return rows, _restore(rows, lengths, longest)


def principal_basis(sample: NDArray[np.float32], frame: Frame, width: int) -> NDArray[np.float32]:
    """The sample's leading `width` directions, for `Sketcher`. Outliers count as any other row."""
    rows = Sketcher(frame)(sample).values
    longest = _longest(rows.shape[1])
    _to_integers(rows, longest)
    exact = rows.astype(np.float64)
    directions = np.linalg.eigh(exact.T @ exact).eigenvectors[:, ::-1][:, :width]
    signs = np.sign(directions[abs(directions).argmax(axis=0), np.arange(width)])
    return np.ascontiguousarray(np.rint(directions * signs * longest), np.float32)
