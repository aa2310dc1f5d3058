"""Consecutive learned rows on one device: their values, to confirm with, and their codes."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from stream.neighbours.cuda.codes import encoded, memory_lows, weights_of
from stream.neighbours.cuda.distances import Rows
from stream.neighbours.frame import Frame


@dataclass(frozen=True)
class Tile:
    first: int
    rows: Rows
    marks: Tensor  # (n,) float64: equal for identical rows, and seldom for others
    codes: Tensor  # (n, width) float16
    lows: Tensor  # (n,) float32, infinite for a row that has k copies before it
    frame: Frame

    def __len__(self) -> int:
        return len(self.lows)

    @property
    def nbytes(self) -> int:
        return sum(t.nbytes for t in (*self.rows, self.marks, self.codes, self.lows))


def _coded(rows: Rows, frame: Frame, step: int) -> tuple[Tensor, Tensor]:
    codes, lows = [], []
    for values, weights in zip(rows.values.split(step), rows.weights.split(step), strict=True):
        found = encoded(values, weights, frame)
        codes.append(found.codes)
        lows.append(memory_lows(found.lows, weights, frame))
    return torch.cat(codes), torch.cat(lows)


def _spare_copies(values: Tensor, marks: Tensor, k: int, step: int) -> Tensor:
    """The rows that come after k identical ones. They can be no query's neighbours, and no filter
    could tell them from those that can.
    """
    ordered, order = marks.sort(stable=True)
    if len(marks) <= k or not (ordered[k:] == ordered[:-k]).any():
        return order[:0]
    repeats = torch.zeros_like(order)  # 1 where a row is a copy of the one before it in `order`.
    for at in (ordered[1:] == ordered[:-1]).nonzero()[:, 0].split(step):
        repeats[at + 1] = (values[order[at + 1]] == values[order[at]]).all(1).long()
    total = repeats.cumsum(0)
    return order[k:][total[k:] - total[:-k] == k]


def grown(tile: Tile | None, first: int, values: Tensor, frame: Frame, k: int, step: int) -> Tile:
    """The tile from row `first`, with float32 `values` (n, d) after the rows of `tile`."""
    uneven = torch.arange(1, values.shape[1] + 1, dtype=torch.float64, device=values.device).sin()
    weights = torch.cat([weights_of(some, frame.cosine) for some in values.split(step)])
    marks = torch.cat([(some * uneven).sum(1) for some in values.split(step)])
    if torch.stack([(some.half() == some).all() for some in values.split(step)]).all():
        values = values.half()
    columns = [values, weights, marks, *_coded(Rows(values, weights), frame, step)]
    if tile:
        before = *tile.rows, tile.marks, tile.codes, tile.lows
        columns = [torch.cat(pair) for pair in zip(before, columns, strict=True)]
    values, weights, marks, codes, lows = columns
    lows.index_fill_(0, _spare_copies(values, marks, k, step), math.inf)
    return Tile(first, Rows(values, weights), marks, codes, lows, frame)


def in_frame(tile: Tile, frame: Frame, step: int) -> Tile:
    if tile.frame is frame:
        return tile
    codes, lows = _coded(tile.rows, frame, step)
    lows.masked_fill_(tile.lows.isinf(), math.inf)
    return replace(tile, codes=codes, lows=lows, frame=frame)
