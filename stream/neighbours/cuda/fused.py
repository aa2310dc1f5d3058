"""The fused kernel: for each query, the rows of least score, with no score matrix in memory.

The bound. A row is placed in the frame, clamped to float16's range (x) and rounded (its code X).
With h = |X|^2 / 2 and low = (1 - slack) h, a pair's score is low_m - Q.M, in float32. Claim: a row
within distance D of the query, in the frame, has

    score  <=  reach^2 / 2 - low_q,    reach = (1 + u) D + 2 u |q| + 2 t,

where u = 1.01 * 2^-11 and t = 2^-14 sqrt(d). `codes.ceilings` is the next float32 above that.

1. Clamping moves no two rows apart, so |q - m| <= D, and |m| <= |q| + D.
2. Rounding moves a row by at most u |x| + t, where t covers the subnormal values, which are set
   to 0. So |Q - M| <= D + u |q| + u (|q| + D) + 2 t = reach.
3. Products of float16 values are exact in float32. Tensor cores add them in an order of their own
   and may truncate, so allow each of the d additions 2^-22, twice a truncation's error, of the sum
   of the products' sizes. That sum is at most |Q| |M| <= h_q + h_m. With slack = (d + 64) 2^-22,
   which also covers rounding low_m and the subtraction, score + low_q <= |Q - M|^2 / 2.

Under cosine a zero row is as far from a unit row as a perpendicular one is. It gets that distance
from one more coordinate, which no query has and which only adds to its low.

The layout. Codes are (rows, width) float16, row-major, padded with zeros. A program holds some
queries, and takes every `PARTS`-th row before their horizons, newest first. A query has `SLOTS`
slots, which start at its ceiling. A row enters in place of the worst slot if it scores less, so
the worst slot is a running threshold, and in the end no row that was left out scores below it.
"""

import threading
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from stream.neighbours.cuda.codes import WIDEST_STEP, Asked, Proposal

_SLOTS = 32
_launching = threading.Lock()  # Triton's interpreter has global state. A real launch does not wait.


@triton.jit(do_not_specialize=["count"])
def least_scores(
    queries: tl.tensor,  # (count, WIDTH) float16
    horizons: tl.tensor,  # (count,) int32, at most the number of rows
    ceilings: tl.tensor,  # (count,) float32
    codes: tl.tensor,  # (rows, WIDTH) float16, where ROWS * PARTS divides rows
    lows: tl.tensor,  # (rows,) float32
    out_scores: tl.tensor,  # (count, PARTS, SLOTS) float32
    out_rows: tl.tensor,  # (count, PARTS, SLOTS) int32
    count: tl.tensor,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    QUERIES: tl.constexpr,
    ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    # Late queries see the most rows, so they start first.
    query = (tl.num_programs(0) - 1 - tl.program_id(0)) * QUERIES + tl.arange(0, QUERIES)
    part = tl.program_id(1) % PARTS  # So that the compiler sees a 0, where there is one part.
    real = query < count
    column, place, slot = tl.arange(0, STEP), tl.arange(0, ROWS), tl.arange(0, SLOTS)
    horizon = tl.load(horizons + query, mask=real, other=0)
    seen = (horizon - part + PARTS - 1) // PARTS  # DeviceRows of this part before the horizon.
    most = tl.max(seen, 0)
    worst = tl.load(ceilings + query, mask=real, other=0.0)
    kept = tl.zeros((QUERIES, SLOTS), tl.float32) + worst[:, None]
    kept_at = tl.zeros((QUERIES, SLOTS), tl.int32)
    left_at = queries + query[:, None] * WIDTH + column[None, :]
    if WIDTH == STEP:
        left = tl.load(left_at, mask=real[:, None], other=0.0)

    row = place * PARTS + part
    offsets = row[None, :] * WIDTH + column[:, None]

    tiles = (most + ROWS - 1) // ROWS  # Those wholly in the future are never loaded.
    for tile in range(tiles):
        first = (tiles - 1 - tile) * ROWS
        low = tl.load(lows + first * PARTS + row)
        right_at = codes + first * PARTS * WIDTH + offsets
        if WIDTH == STEP:
            products = tl.dot(left, tl.load(right_at))
        else:
            products = tl.zeros((QUERIES, ROWS), tl.float32)
            for start in range(0, WIDTH, STEP):
                some = tl.load(left_at + start, mask=real[:, None], other=0.0)
                products = tl.dot(some, tl.load(right_at + start), products)
        scores = low[None, :] - products

        # Most tiles end here, having cost a subtraction and a minimum for each pair.
        if tl.max(((tl.min(scores, 1) < worst) & (first < seen)).to(tl.int32), 0) > 0:
            scores = tl.where(place[None, :] < (seen - first)[:, None], scores, float("inf"))
            least = tl.min(scores, 1)
            while tl.max((least < worst).to(tl.int32), 0) > 0:
                at = tl.min(tl.where(scores == least[:, None], place[None, :], ROWS), 1)
                freed = tl.min(tl.where(kept == worst[:, None], slot[None, :], SLOTS), 1)
                enters = slot[None, :] == tl.where(least < worst, freed, SLOTS)[:, None]
                kept = tl.where(enters, least[:, None], kept)
                kept_at = tl.where(enters, (first + at)[:, None], kept_at)
                worst = tl.max(kept, 1)
                scores = tl.where(place[None, :] == at[:, None], float("inf"), scores)
                least = tl.min(scores, 1)

    out = (query[:, None] * PARTS + part) * SLOTS + slot[None, :]
    tl.store(out_scores + out, kept, mask=real[:, None])
    tl.store(out_rows + out, kept_at * PARTS + part, mask=real[:, None])


class Shape(NamedTuple):
    """A program's tile, and how Triton runs it. No choice here changes a result."""

    queries: int
    rows: int
    warps: int
    stages: int

    def constants(self, width: int) -> dict[str, int]:
        step = width if width <= WIDEST_STEP else 64
        sizes = {"QUERIES": self.queries, "ROWS": self.rows, "SLOTS": _SLOTS}
        return {"WIDTH": width, "STEP": step, **sizes}

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


SHAPES = (
    Shape(128, 128, 8, 2),
    Shape(256, 64, 8, 3),
    Shape(128, 64, 8, 3),
    Shape(128, 32, 4, 3),
    Shape(32, 32, 4, 2),
)


@dataclass(frozen=True)
class Fused:
    shape: Shape
    processors: int
    name = "triton"

    @staticmethod
    def _parts(k: int) -> int:
        """Enough that a part's share of the k nearest hardly ever fills its slots."""
        return 1 if 2 * k <= _SLOTS else min(-(-k // 12), 2**15)

    def candidates(self, k: int) -> int:
        return self._parts(k) * _SLOTS

    def __call__(self, asked: Asked, codes: Tensor, lows: Tensor, k: int) -> Proposal:
        count, width = asked.codes.shape
        programs = -(-count // self.shape.queries)
        # Few queries should fill a card too. Each number of parts is compiled, so few are used.
        filling = 2 ** (self.processors // programs).bit_length() // 2
        parts = min(max(self._parts(k), filling), 2 ** (len(codes) // _SLOTS).bit_length())
        if spare := -len(codes) % (self.shape.rows * parts):  # A copy costs less than masked loads.
            codes, lows = pad(codes, (0, 0, 0, spare)), pad(lows, (0, spare))
        scores = torch.empty((count, parts, _SLOTS), dtype=torch.float32, device=codes.device)
        rows = torch.empty_like(scores, dtype=torch.int32)
        settings: dict[str, Any] = self.shape.constants(width) | self.shape.options
        with _launching:
            least_scores[programs, parts](
                *asked, codes, lows, scores, rows, count, parts, **settings
            )
        return Proposal(scores.flatten(1), rows.flatten(1).long(), scores.amax(2).amin(1))
