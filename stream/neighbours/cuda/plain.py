"""The plain torch path: a matrix product and a top-k for each slab of rows."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from stream.neighbours.cuda.codes import Asked, Proposal

QUERIES_AT_ONCE = 2048
_WIDENS = "dtype" in torch.ops.aten.mm.overloads()  # From torch 2.8, and only on CUDA.


def _products(queries: Tensor, rows: Tensor, widening: bool) -> Tensor:
    """float16 (n, width) and (m, width) -> float32 (n, m), summed in float32."""
    if widening and _WIDENS and rows.is_cuda:
        return torch.mm(queries, rows.T, out_dtype=torch.float32)
    return queries.float() @ rows.float().T  # TF32, if it is switched on, holds float16 exactly.


def slabs(
    asked: Asked, codes: Tensor, lows: Tensor, most: int, widening: bool = False
) -> Iterator[tuple[int, Tensor]]:
    """Each slab's first row and scores (n, rows), of `most` values at most. Newest first.

    A score is infinite from the query's horizon on.
    """
    step = max(8, most // max(asked.codes.shape) // 8 * 8)
    nearest, farthest = torch.stack(torch.aminmax(asked.horizons)).tolist()
    for first in reversed(range(0, farthest, step)):
        stop = min(first + step, farthest)
        scores = _products(asked.codes, codes[first:stop], widening)
        torch.sub(lows[first:stop], scores, out=scores)
        if stop > nearest:
            rows = torch.arange(first, stop, device=codes.device)
            scores.masked_fill_(rows >= asked.horizons[:, None], math.inf)
        yield first, scores


@dataclass(frozen=True)
class Plain:
    slab_values: int
    widening: bool = True  # Whether to multiply in float16, where torch can sum that in float32.
    name = "torch"

    def candidates(self, k: int) -> int:
        return k + max(16, k // 2)

    def _least(self, asked: Asked, codes: Tensor, lows: Tensor, slots: int) -> Proposal:
        kept = asked.ceilings[:, None].repeat(1, slots)
        rows = torch.zeros_like(kept, dtype=torch.int64)
        for first, scores in slabs(asked, codes, lows, self.slab_values, self.widening):
            least, at = scores.topk(min(slots, scores.shape[1]), largest=False, sorted=False)
            kept, order = torch.cat([kept, least], 1).topk(slots, largest=False, sorted=False)
            rows = torch.cat([rows, at + first], 1).gather(1, order)
        return Proposal(kept, rows, kept.amax(1))

    def __call__(self, asked: Asked, codes: Tensor, lows: Tensor, k: int) -> Proposal:
        chunks = zip(*(tensor.split(QUERIES_AT_ONCE) for tensor in asked), strict=True)
        found = [self._least(Asked(*chunk), codes, lows, self.candidates(k)) for chunk in chunks]
        return Proposal(*map(torch.cat, zip(*found, strict=True)))
