"""Short rows: centred, rescaled, and cut down to their leading principal components.

A row's sketch must not depend on which rows share its matrix product. So rows and directions are
first rounded to integers of length at most 4,096: every partial sum then fits float32's 24 bits,
and any BLAS gives the exact product.
"""

from collections.abc import Sequence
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
def _restored(
    products: NDArray[np.float32], width: int, lengths: NDArray[np.float64], longest: float
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """The first columns, no longer stretched, and half the squared length that each row loses."""
    rows, rests = np.empty((len(products), width), np.float32), np.empty(len(products), np.float32)
    for r in range(len(products)):
        row, product, shrink = rows[r], products[r], np.float32(lengths[r] / longest**2)
        for i in range(len(row)):
            row[i] = product[i] * shrink
        rests[r] = max(lengths[r] ** 2 - dot(rows, r, rows, r), 0) / 2
    return rows, rests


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
    factors: NDArray[np.float32] | None = None  # (width,): they rescale the columns.

    @property
    def width(self) -> int:
        return round_up(len(self.frame.centre), LANES) if self.basis is None else len(self.basis.T)

    def narrowed(self, width: int) -> "Sketcher":
        return self if self.basis is None else replace(self, basis=self.basis[:, :width].copy())

    def evened(self, sample: NDArray[np.float32], roots: int) -> "Sketcher":
        """With each column divided by its deviation among these rows, under so many square roots.

        Unlike a power, a square root has the same bits on every CPU.
        """
        assert self.basis is not None
        deviations = self(sample).values.std(axis=0, dtype=np.float64)
        deviations = deviations.clip(max(deviations.max() / 64, 1 / _LARGEST))
        factors = deviations.min() / deviations
        for _ in range(roots):
            factors = np.sqrt(factors)
        return replace(self, factors=factors.astype(np.float32))

    def __call__(self, values: NDArray[np.float32]) -> Sketches:
        return sketched(values, [self])[0]


def sketched(values: NDArray[np.float32], sketchers: Sequence[Sketcher]) -> list[Sketches]:
    """Rows (n, d) by sketchers that share a frame, and whose bases are the start of one basis."""
    frame, dim = sketchers[0].frame, round_up(values.shape[1], LANES)
    weights, longest = weights_of(values, frame.cosine), _longest(dim)
    whole = _placed(values, weights, frame, dim)
    # Under cosine a zero row is as far from all as a perpendicular one.
    extras = np.where(weights == 0, min(frame.zoom, _LARGEST) ** 2 / 2, 0).astype(np.float32)
    if bases := [own.basis for own in sketchers if own.basis is not None]:
        integers = whole.copy() if len(bases) < len(sketchers) else whole
        lengths = _to_integers(integers, longest)
        products = integers @ max(bases, key=np.size)

    def sketches(own: Sketcher) -> Sketches:
        if own.basis is None:
            return Sketches(whole, extras)
        rows, rests = _restored(products, own.width, lengths, longest)
        if own.factors is not None:
            rows *= own.factors
        return Sketches(rows, extras + np.float32(own.rest_weight) * rests)

    return list(map(sketches, sketchers))


def principal_basis(sample: NDArray[np.float32], frame: Frame, width: int) -> NDArray[np.float32]:
    """The sample's leading `width` directions, for `Sketcher`. Outliers count as any other row."""
    rows = Sketcher(frame)(sample).values
    longest = _longest(rows.shape[1])
    _to_integers(rows, longest)
    exact = rows.astype(np.float64)
    directions = np.linalg.eigh(exact.T @ exact).eigenvectors[:, ::-1][:, :width]
    signs = np.sign(directions[abs(directions).argmax(axis=0), np.arange(width)])
    return np.ascontiguousarray(np.rint(directions * signs * longest), np.float32)
