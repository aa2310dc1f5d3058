"""The canonical distances of candidate pairs, with next to no work for the host.

The canonical routine rounds a float64 result to float32. The device computes that result too, in
an order of its own, so the two differ by at most their rounding errors together: (d + 4) 2^-51
under cosine, and a share (d + 4) 2^-53 of a Euclidean distance. Where everything within more than
that rounds to one float32, that is the canonical distance. The other pairs, a few in 100,000 on
usual features, go to the canonical routine itself.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stream.kernels.canonical import (
    COSINE_NOISE,
    cosine_distance,
    dot,
    inverse_lengths,
    squared_distance,
)
from stream.runtime.compiler import compiled


class DeviceRows(NamedTuple):
    values: Tensor  # (n, d) float32, or float16 where that loses nothing
    weights: Tensor  # (n,) float64


@compiled
def canonical_distances(
    a: NDArray[np.float32], b: NDArray[np.float32], cosine: bool
) -> NDArray[np.float32]:
    """(n, d) and (n, d) -> (n,), row by row."""
    out = np.empty(len(a), np.float32)
    inverse_a, inverse_b = inverse_lengths(a), inverse_lengths(b)
    for i in range(len(a)):
        if cosine:
            out[i] = cosine_distance(dot(a, i, b, i), inverse_a[i], inverse_b[i])
        else:
            out[i] = np.sqrt(squared_distance(a, i, b, i))
    return out


def _estimates(
    queries: DeviceRows, memory: DeviceRows, q: Tensor, m: Tensor, cosine: bool
) -> Tensor:
    a, b = queries.values[q].double(), memory.values[m]
    if cosine:
        return 1 - a.mul_(b).sum(1) * (queries.weights[q] * memory.weights[m])
    return a.sub_(b).square_().sum(1).sqrt()


def _on_host(a: Tensor, b: Tensor, cosine: bool) -> Tensor:
    # A row's distance from its copy is 0, unless it is a zero row, and those are never in doubt.
    found = torch.zeros(len(a), dtype=torch.float32, device=a.device)
    differ = (a != b).any(1).nonzero()[:, 0]
    left, right = (rows[differ].float().cpu().numpy() for rows in (a, b))
    found[differ] = torch.from_numpy(canonical_distances(left, right, cosine)).to(a.device)
    return found


def distances(
    queries: DeviceRows, memory: DeviceRows, q: Tensor, m: Tensor, cosine: bool, most: int
) -> Tensor:
    """Row numbers q (n,) and m (n,) -> float32 (n,), working on `most` values at a time."""
    dim = queries.values.shape[1]
    step, doubt = max(1, most // dim), (dim + 16) * 2.0**-51
    chunks = zip(q.split(step), m.split(step), strict=True)
    near = torch.cat([_estimates(queries, memory, *chunk, cosine) for chunk in chunks])
    if cosine:
        low, high = (torch.where(x > COSINE_NOISE, x, 0) for x in (near - doubt, near + doubt))
    else:
        low, high = near * (1 - doubt), near * (1 + doubt)
    found = low.float()
    doubtful = (found != high.float()).nonzero()[:, 0]
    for first in range(0, len(doubtful), step):
        some = doubtful[first : first + step]
        found[some] = _on_host(queries.values[q[some]], memory.values[m[some]], cosine)
    return found
