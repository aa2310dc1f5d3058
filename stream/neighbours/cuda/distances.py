"""The canonical distances of candidate pairs, settled on the device.

The canonical routine rounds a float64 result to float32. The device first computes that result in
an order of its own, so the two differ by at most their rounding errors together: (d + 4) 2^-51
under cosine, and a share (d + 4) 2^-53 of a Euclidean distance. Where everything within more than
that rounds to one float32, that is the canonical distance. The other pairs are summed again, in the
canonical order. They are a few in 100,000 of usual features, but nearly all pairs of near copies.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stream.kernels.canonical import COSINE_NOISE, PARTIAL_SUMS


class DeviceRows(NamedTuple):
    values: Tensor  # (n, d) float32, or float16 where that loses nothing
    weights: Tensor  # (n,) float64


def _canonical_sums(terms: Tensor) -> Tensor:
    """float64 (n, d) -> (n,), in the canonical order. Each addition is an operation of its own,
    which IEEE 754 rounds the same way on every device."""
    whole = terms.shape[1] // PARTIAL_SUMS * PARTIAL_SUMS
    sums = terms.new_zeros((len(terms), PARTIAL_SUMS))
    for first in range(0, whole, PARTIAL_SUMS):
        sums += terms[:, first : first + PARTIAL_SUMS]
    while sums.shape[1] > 1:
        sums = torch.add(*sums.chunk(2, dim=1))
    total = sums[:, 0]
    for column in range(whole, terms.shape[1]):
        total += terms[:, column]
    return total


def _root(squares: Tensor) -> Tensor:
    """The correctly rounded square root. torch's is that on CUDA, but not on the CPU."""
    return squares.sqrt() if squares.is_cuda else torch.from_numpy(np.sqrt(squares.numpy()))


def _without_noise(distances: Tensor) -> Tensor:
    return torch.where(distances > COSINE_NOISE, distances, 0)


def canonical(a: Tensor, b: Tensor, cosine: bool) -> Tensor:
    """(n, d) and (n, d) -> float32 (n,): the canonical routine, step for step."""
    a, b = a.double(), b.double()
    if not cosine:
        return _root(_canonical_sums((a - b).square_())).float()
    lengths = (_root(_canonical_sums(rows * rows)) for rows in (a, b))
    inverse_a, inverse_b = (torch.where(x > 0, x.reciprocal(), 0) for x in lengths)
    return _without_noise(1 - _canonical_sums(a * b) * (inverse_a * inverse_b)).float()


def _estimates(
    queries: DeviceRows, memory: DeviceRows, q: Tensor, m: Tensor, cosine: bool
) -> Tensor:
    a, b = queries.values[q].double(), memory.values[m]
    if cosine:
        return 1 - a.mul_(b).sum(1) * (queries.weights[q] * memory.weights[m])
    return a.sub_(b).square_().sum(1).sqrt()


def distances(
    queries: DeviceRows, memory: DeviceRows, q: Tensor, m: Tensor, cosine: bool, most: int
) -> Tensor:
    """Row numbers q (n,) and m (n,) -> float32 (n,), working on `most` values at a time."""
    dim = queries.values.shape[1]
    step, doubt = max(1, most // dim), (dim + 16) * 2.0**-51
    chunks = zip(q.split(step), m.split(step), strict=True)
    near = torch.cat([_estimates(queries, memory, *chunk, cosine) for chunk in chunks])
    if cosine:
        low, high = _without_noise(near - doubt), _without_noise(near + doubt)
    else:
        low, high = near * (1 - doubt), near * (1 + doubt)
    found = low.float()
    doubtful = (found != high.float()).nonzero()[:, 0]
    for first in range(0, len(doubtful), step):
        some = doubtful[first : first + step]
        found[some] = canonical(queries.values[q[some]], memory.values[m[some]], cosine)
    return found


def bounds(
    queries: DeviceRows, memory: DeviceRows, q: Tensor, m: Tensor, cosine: bool
) -> tuple[Tensor, Tensor]:
    """Row numbers q (n,) and m (c,) -> float32 (n, c) at or below, and at or above, the canonical
    distance of every pair, from one float64 matrix product.

    A Euclidean square from that product errs by (d + 4) 2^-52 of |q|^2 + |m|^2, and the canonical
    routine's by twice as much at most.
    """
    a, b = queries.values[q].double(), memory.values[m].double()
    products, doubt = a @ b.T, (a.shape[1] + 16) * 2.0**-51
    if cosine:
        near = 1 - products.mul_(queries.weights[q, None] * memory.weights[m])
        return _without_noise(near - doubt).float(), _without_noise(near + doubt).float()
    sizes = a.square().sum(1)[:, None] + b.square().sum(1)
    squares, errors = sizes.sub(products, alpha=2), sizes * (2 * doubt)
    return (squares - errors).clamp_(min=0).sqrt_().float(), (squares + errors).sqrt_().float()
