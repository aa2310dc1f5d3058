"""Rows as the half-precision filters take them. The bound is proved at the top of `fused`."""

import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from stream.neighbours.exact.frame import Frame

WIDEST_STEP = 256  # Up to this width, one product covers a row.
_MAGNIFY = 64  # Usual rows get this length, far from both ends of float16's range.
_SMALLEST, _LARGEST = 2.0**-14, 65504.0  # float16's normal values.
_ROUNDING = 1.01 * 2.0**-11  # Above half a step, since torch rounds to float32 first.


class HalfCodes(NamedTuple):
    codes: Tensor  # (n, width) float16
    lows: Tensor  # (n,) float64
    lengths: Tensor  # (n,) float64, before rounding


class Asked(NamedTuple):
    """Queries, as a filter takes them for one tile."""

    codes: Tensor  # (n, width) float16
    horizons: Tensor  # (n,) int32, counted from the tile's first row
    ceilings: Tensor  # (n,) float32: every neighbour scores less


class Proposal(NamedTuple):
    """A candidate whose score is not below the query's ceiling is only padding."""

    scores: Tensor  # (n, c) float32
    rows: Tensor  # (n, c) int64
    floors: Tensor  # (n,): no visible row that was left out scores less


class DeviceFilter(Protocol):
    @property
    def name(self) -> str: ...

    def candidates(self, k: int) -> int:
        """How many it proposes for each query, when there are many queries."""

    def __call__(self, asked: Asked, codes: Tensor, lows: Tensor, k: int) -> Proposal:
        """codes: (rows, width) float16. lows: (rows,) float32, infinite for a row to pass over."""


def width_of(dim: int) -> int:
    return max(32, 1 << (dim - 1).bit_length()) if dim <= WIDEST_STEP else -(-dim // 64) * 64


def weights_of(values: Tensor, cosine: bool) -> Tensor:
    """(n, d) -> (n,) float64: under cosine 1 / length, or 0 for a zero row; otherwise 1."""
    if not cosine:
        return torch.ones(len(values), dtype=torch.float64, device=values.device)
    lengths = values.double().square().sum(1).sqrt()
    return torch.where(lengths > 0, lengths.reciprocal(), 0)


def encoded(values: Tensor, weights: Tensor, frame: Frame) -> HalfCodes:
    dim, zoom = values.shape[1], frame.zoom * _MAGNIFY
    centre = torch.tensor(frame.centre, device=values.device)
    placed = (values * weights[:, None]).sub_(centre).mul_(zoom).clamp_(-_LARGEST, _LARGEST)
    codes = torch.zeros((len(values), width_of(dim)), dtype=torch.float16, device=values.device)
    codes[:, :dim] = placed
    codes.masked_fill_(codes.abs() < _SMALLEST, 0)
    halves = torch.linalg.vector_norm(codes, dim=1, dtype=torch.float64).square() / 2
    slack = (dim + 64) * 2.0**-22
    return HalfCodes(codes, halves * (1 - slack), torch.linalg.vector_norm(placed, dim=1))


def memory_lows(lows: Tensor, weights: Tensor, frame: Frame) -> Tensor:
    """-> float32, with the zero rows moved out to their true distance."""
    away = 0.99 * min(frame.zoom * _MAGNIFY, 2.0**40) ** 2 / 2
    return torch.where(weights > 0, lows, lows + away).float()


def ceilings(distances: Tensor, lows: Tensor, lengths: Tensor, frame: Frame) -> Tensor:
    """For each query, a float32 above the score of every row whose canonical distance is at most
    `distances` (n,). Those are rounded to float32, and cosine's have float64's noise near 0.
    """
    dim = len(frame.centre)
    apart = distances.double() * (1 + 2.0**-22) + 2.0**-149
    if frame.cosine:
        apart = (2 * (apart + (dim + 64) * 2.0**-49)).sqrt()
    reach = apart * (frame.zoom * _MAGNIFY * (1 + _ROUNDING))
    reach += 2 * _ROUNDING * lengths + 2 * _SMALLEST * math.sqrt(dim)
    highest = (reach.square() / 2 - lows).float()
    return torch.nextafter(highest, torch.full_like(highest, math.inf))
