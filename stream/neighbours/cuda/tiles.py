"""Tiles of consecutive learned rows on a device: their values, to confirm with, and their codes.

The host's threads read a tile once for all devices, and it stays on them while there is room.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stream.neighbours.cuda.codes import encoded, memory_lows, weights_of
from stream.neighbours.cuda.devices import Device, Room
from stream.neighbours.cuda.distances import DeviceRows
from stream.neighbours.exact.frame import Frame
from stream.rows import View

_MOST_PIECES = 24


@dataclass(frozen=True)
class DeviceTile:
    first: int
    rows: DeviceRows
    marks: Tensor  # (n,) float64: equal for identical rows, and seldom for others
    codes: Tensor  # (n, width) float16
    lows: Tensor  # (n,) float32, infinite for a row that has k copies before it
    frame: Frame

    def __len__(self) -> int:
        return len(self.lows)

    @property
    def nbytes(self) -> int:
        return sum(t.nbytes for t in (*self.rows, self.marks, self.codes, self.lows))


def _coded(rows: DeviceRows, frame: Frame, step: int) -> tuple[Tensor, Tensor]:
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


def grown(
    tile: DeviceTile | None, first: int, values: Tensor, frame: Frame, k: int, step: int
) -> DeviceTile:
    """The tile from row `first`, with float32 `values` (n, d) after the rows of `tile`."""
    uneven = torch.arange(1, values.shape[1] + 1, dtype=torch.float64, device=values.device).sin()
    weights = torch.cat([weights_of(some, frame.cosine) for some in values.split(step)])
    marks = torch.cat([(some * uneven).sum(1) for some in values.split(step)])
    if torch.stack([(some.half() == some).all() for some in values.split(step)]).all():
        values = values.half()
    columns = [values, weights, marks, *_coded(DeviceRows(values, weights), frame, step)]
    if tile:
        before = *tile.rows, tile.marks, tile.codes, tile.lows
        columns = [torch.cat(pair) for pair in zip(before, columns, strict=True)]
    values, weights, marks, codes, lows = columns
    lows.index_fill_(0, _spare_copies(values, marks, k, step), math.inf)
    return DeviceTile(first, DeviceRows(values, weights), marks, codes, lows, frame)


def in_frame(tile: DeviceTile, frame: Frame, step: int) -> DeviceTile:
    if tile.frame is frame:
        return tile
    codes, lows = _coded(tile.rows, frame, step)
    lows.masked_fill_(tile.lows.isinf(), math.inf)
    return replace(tile, codes=codes, lows=lows, frame=frame)


class Loader:
    def __init__(
        self,
        memory: View,
        k: int,
        devices: Sequence[Device],
        room: Room,
        pool: Executor,
        threads: int,
    ) -> None:
        self._memory, self._k, self._devices, self._room = memory, k, devices, room
        self._pool, self._ahead = pool, min(threads, _MOST_PIECES)
        self._kept: dict[int, list[DeviceTile]] = {}  # By first row, a copy for each device.

    def staged(self, values: NDArray[np.float32]) -> Tensor:
        """A copy that a device can fetch while the host goes on."""
        pinned = any(device.is_gpu for device in self._devices)
        piece = torch.empty(values.shape, dtype=torch.float32, pin_memory=pinned)
        np.copyto(piece.numpy(), values)
        return piece

    def _read(self, start: int, stop: int) -> Tensor:
        return self.staged(self._memory.read(start, stop))

    def _pieces(self, start: int, stop: int) -> Iterator[Tensor]:
        step = self._room.piece_rows
        reads: deque[Future[Tensor]] = deque()
        for first in range(start, stop, step):
            reads.append(self._pool.submit(self._read, first, min(first + step, stop)))
            if len(reads) > self._ahead:
                yield reads.popleft().result()
        while reads:
            yield reads.popleft().result()

    def _uploaded(self, start: int, stop: int, dim: int) -> list[Tensor]:
        copies, at = [], 0
        for device in self._devices:
            with device.loading(wait=False):
                shape = stop - start, dim
                copies.append(torch.empty(shape, dtype=torch.float32, device=device.where))
        for piece in self._pieces(start, stop):
            for device, copy in zip(self._devices, copies, strict=True):
                # torch does not hand out pinned memory again before its copies have ended.
                with device.loading(wait=False):
                    copy[at : at + len(piece)].copy_(piece, non_blocking=True)
            at += len(piece)
        return copies

    def tiles(self, first: int, stop: int, frame: Frame, helpers: Executor) -> list[DeviceTile]:
        """For each device, the tile from row `first`, up to its end or at least to `stop`."""
        dim, kept = len(frame.centre), self._kept.pop(first, None)
        start = first + (len(kept[0]) if kept else 0)
        stop = min(stop, first + self._room.tile_rows)
        fresh = self._uploaded(start, stop, dim) if start < stop else None
        step = max(1, self._room.slab_values // 2 // max(dim, 32))

        def completed(number: int) -> DeviceTile:
            with self._devices[number].loading():
                tile = in_frame(kept[number], frame, step) if kept else None
                if fresh:
                    return grown(tile, first, fresh[number], frame, self._k, step)
                assert tile
                return tile

        tiles = list(helpers.map(completed, range(len(self._devices))))
        held = sum(copies[0].nbytes for copies in self._kept.values())
        if held + tiles[0].nbytes <= self._room.kept_bytes:
            self._kept[first] = tiles
        return tiles
