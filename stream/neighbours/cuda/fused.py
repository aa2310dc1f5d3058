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

import math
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
_FILLING_PARTS = 2, 4, 8, 16, 32, 64, 128
_BUSY_ENOUGH = 0.9  # The share of a card's processors.
_launching = threading.Lock()  # Triton's interpreter has global state. A real launch does not wait.


@triton.jit
def _start(
    horizons: tl.tensor,
    ceilings: tl.tensor,
    query: tl.tensor,
    count: tl.tensor,
    PARTS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """How many rows of this program's part each query sees; its empty slots; and their worst."""
    horizon = tl.load(horizons + query, mask=query < count, other=0)
    seen = (horizon - tl.program_id(1) % PARTS + PARTS - 1) // PARTS
    worst = tl.load(ceilings + query, mask=query < count, other=0.0)
    kept = tl.zeros((query.shape[0], SLOTS), tl.float32) + worst[:, None]
    return seen, kept, tl.zeros((query.shape[0], SLOTS), tl.int32), worst


@triton.jit
def _hit(scores: tl.tensor, first: tl.tensor, seen: tl.tensor, worst: tl.tensor) -> tl.tensor:
    """1 for each query that has a score (queries, rows) below its threshold, and otherwise 0."""
    return ((tl.min(scores, 1) < worst) & (first < seen)).to(tl.int32)


@triton.jit
def _admit(
    scores: tl.tensor,
    first: tl.tensor,
    seen: tl.tensor,
    kept: tl.tensor,
    kept_at: tl.tensor,
    worst: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """The slots and their worst, once the visible rows from `first` on have had their chance."""
    ROWS: tl.constexpr = scores.shape[1]
    SLOTS: tl.constexpr = kept.shape[1]
    place, slot = tl.arange(0, ROWS), tl.arange(0, SLOTS)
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
    return kept, kept_at, worst


@triton.jit
def _store(
    out_scores: tl.tensor,
    out_rows: tl.tensor,
    query: tl.tensor,
    count: tl.tensor,
    kept: tl.tensor,
    kept_at: tl.tensor,
    PARTS: tl.constexpr,
) -> None:
    SLOTS: tl.constexpr = kept.shape[1]
    part = tl.program_id(1) % PARTS
    out = (query[:, None] * PARTS + part) * SLOTS + tl.arange(0, SLOTS)[None, :]
    tl.store(out_scores + out, kept, mask=query[:, None] < count)
    tl.store(out_rows + out, kept_at * PARTS + part, mask=query[:, None] < count)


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
    real, column = query[:, None] < count, tl.arange(0, STEP)
    seen, kept, kept_at, worst = _start(horizons, ceilings, query, count, PARTS, SLOTS)
    left_at = queries + query[:, None] * WIDTH + column[None, :]
    if WIDTH == STEP:
        left = tl.load(left_at, mask=real, other=0.0)
    # The modulo lets the compiler see a 0, where there is one part.
    row = tl.arange(0, ROWS) * PARTS + tl.program_id(1) % PARTS
    offsets = row[None, :] * WIDTH + column[:, None]

    steps = (tl.max(seen, 0) + ROWS - 1) // ROWS  # Rows wholly in the future are never loaded.
    for step in range(steps):
        first = (steps - 1 - step) * ROWS
        low = tl.load(lows + first * PARTS + row)
        right_at = codes + first * PARTS * WIDTH + offsets
        if WIDTH == STEP:
            products = tl.dot(left, tl.load(right_at))
        else:
            products = tl.zeros((QUERIES, ROWS), tl.float32)
            for start in range(0, WIDTH, STEP):
                some = tl.load(left_at + start, mask=real, other=0.0)
                products = tl.dot(some, tl.load(right_at + start), products)
        scores = low[None, :] - products
        # Most steps end here, having cost a subtraction and a minimum for each pair.
        if tl.max(_hit(scores, first, seen, worst), 0) > 0:
            kept, kept_at, worst = _admit(scores, first, seen, kept, kept_at, worst)
    _store(out_scores, out_rows, query, count, kept, kept_at, PARTS)


@triton.jit(do_not_specialize=["count"])
def least_scores_staggered(
    queries: tl.tensor,
    horizons: tl.tensor,
    ceilings: tl.tensor,
    codes: tl.tensor,
    lows: tl.tensor,
    out_scores: tl.tensor,
    out_rows: tl.tensor,
    count: tl.tensor,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,  # Equal to WIDTH.
    QUERIES: tl.constexpr,
    ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """`least_scores` for tensor cores that work on while the program does, as sm_90's do.

    The queries are in two halves, a and b. The product of b is read only in the next step, so it
    runs while the minima of both halves are taken.
    """
    HALF: tl.constexpr = QUERIES // 2
    a = (tl.num_programs(0) - 1 - tl.program_id(0)) * QUERIES + tl.arange(0, HALF)
    b, column = a + HALF, tl.arange(0, STEP)
    seen_a, kept_a, at_a, worst_a = _start(horizons, ceilings, a, count, PARTS, SLOTS)
    seen_b, kept_b, at_b, worst_b = _start(horizons, ceilings, b, count, PARTS, SLOTS)
    # The first step takes this for rows that no query sees. It has to be a product: with plain
    # zeros in those registers, the assembler makes every product wait.
    products_b = tl.dot(tl.zeros((HALF, 16), tl.float16), tl.zeros((16, ROWS), tl.float16))
    left_a = tl.load(queries + a[:, None] * WIDTH + column, mask=a[:, None] < count, other=0.0)
    left_b = tl.load(queries + b[:, None] * WIDTH + column, mask=b[:, None] < count, other=0.0)
    row = tl.arange(0, ROWS) * PARTS + tl.program_id(1) % PARTS
    offsets = row[None, :] * WIDTH + column[:, None]

    steps = (tl.max(tl.maximum(seen_a, seen_b), 0) + ROWS - 1) // ROWS
    low_b = tl.zeros((ROWS,), tl.float32)
    for step in range(steps):
        first = (steps - 1 - step) * ROWS
        low_a = tl.load(lows + first * PARTS + row)
        right = tl.load(codes + first * PARTS * WIDTH + offsets)
        products_a = tl.dot(left_a, right)
        scores_b = low_b[None, :] - products_b
        products_b, low_b = tl.dot(left_b, right), low_a
        scores_a = low_a[None, :] - products_a
        hits = _hit(scores_a, first, seen_a, worst_a) | _hit(
            scores_b, first + ROWS, seen_b, worst_b
        )
        if tl.max(hits, 0) > 0:
            kept_a, at_a, worst_a = _admit(scores_a, first, seen_a, kept_a, at_a, worst_a)
            kept_b, at_b, worst_b = _admit(scores_b, first + ROWS, seen_b, kept_b, at_b, worst_b)
    kept_b, at_b, _ = _admit(low_b[None, :] - products_b, 0, seen_b, kept_b, at_b, worst_b)
    _store(out_scores, out_rows, a, count, kept_a, at_a, PARTS)
    _store(out_scores, out_rows, b, count, kept_b, at_b, PARTS)


class Shape(NamedTuple):
    """A program's queries and rows, and how Triton runs it. No choice here changes a result."""

    queries: int
    rows: int
    warps: int
    stages: int  # From three on, later rows load during a step.
    staggered: bool = False

    @property
    def kernel(self) -> Any:
        return least_scores_staggered if self.staggered else least_scores

    def constants(self, width: int) -> dict[str, int]:
        step = width if width <= WIDEST_STEP else 64
        sizes = {"QUERIES": self.queries, "ROWS": self.rows, "SLOTS": _SLOTS}
        return {"WIDTH": width, "STEP": step, **sizes}

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


SHAPES = (
    Shape(256, 64, 8, 3, staggered=True),
    Shape(256, 64, 8, 3),
    Shape(128, 128, 8, 3),
    Shape(128, 64, 8, 3),
    Shape(128, 32, 4, 3),
    Shape(32, 32, 4, 3),
)


def shapes_for(capability: tuple[int, int], width: int) -> list[Shape]:
    """The shapes worth timing on a card, for codes of this width."""
    if capability < (8, 0):  # Triton uses no tensor cores there, and large shapes compile slowly.
        return [SHAPES[-1]]
    staggers = capability[0] == 9 and width <= WIDEST_STEP
    # At the widest step, a third stage of 128 rows fits in no card's shared memory.
    most_rows = 64 if width == WIDEST_STEP else 128
    return [s for s in SHAPES if s.rows <= most_rows and (staggers or not s.staggered)]


@dataclass(frozen=True)
class Fused:
    """The `DeviceFilter` that launches the kernel, on a card with so many multiprocessors."""

    shape: Shape
    processors: int
    name = "triton"

    @staticmethod
    def _fewest_parts(k: int) -> int:
        """Enough that a part's share of the k nearest hardly ever fills its slots."""
        return 1 if 2 * k <= _SLOTS else min(-(-k // 12), 2**15)

    def candidates(self, k: int) -> int:
        return self._fewest_parts(k) * _SLOTS

    def parts(self, queries: int, rows: int, k: int) -> int:
        """Into how many parts the rows are split, so that the programs fill the card.

        Programs run in waves, and the last wave leaves processors idle. Each number of parts is
        compiled, so beyond the fewest only powers of two are tried.
        """
        programs, fewest = -(-queries // self.shape.queries), self._fewest_parts(k)

        def busy(parts: int) -> float:
            waves = programs * parts / self.processors
            return min(waves / math.ceil(waves), _BUSY_ENOUGH)

        best = max([fewest, *(parts for parts in _FILLING_PARTS if parts > fewest)], key=busy)
        return min(best, 1 << (rows // _SLOTS).bit_length())

    def __call__(self, asked: Asked, codes: Tensor, lows: Tensor, k: int) -> Proposal:
        count, width = asked.codes.shape
        programs, parts = -(-count // self.shape.queries), self.parts(count, len(codes), k)
        if spare := -len(codes) % (self.shape.rows * parts):  # A copy costs less than masked loads.
            codes, lows = pad(codes, (0, 0, 0, spare)), pad(lows, (0, spare))
        scores = torch.empty((count, parts, _SLOTS), dtype=torch.float32, device=codes.device)
        rows = torch.empty_like(scores, dtype=torch.int32)
        settings: dict[str, Any] = self.shape.constants(width) | self.shape.options
        with _launching:
            self.shape.kernel[programs, parts](
                *asked, codes, lows, scores, rows, count, parts, **settings
            )
        return Proposal(scores.flatten(1), rows.flatten(1).long(), scores.amax(2).amin(1))
