"""Bringing tiles to the devices: read once by the host's threads, and kept while there is room."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, Future

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stream.neighbours.cuda.devices import Device, Room
from stream.neighbours.cuda.tiles import Tile, grown, in_frame
from stream.neighbours.frame import Frame
from stream.rows import View

_MOST_PIECES = 24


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
        self._kept: dict[int, list[Tile]] = {}  # By first row, a copy for each device.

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

    def tiles(self, first: int, stop: int, frame: Frame, helpers: Executor) -> list[Tile]:
        """For each device, the tile from row `first`, up to its end or at least to `stop`."""
        dim, kept = len(frame.centre), self._kept.pop(first, None)
        start = first + (len(kept[0]) if kept else 0)
        stop = min(stop, first + self._room.tile_rows)
        fresh = self._uploaded(start, stop, dim) if start < stop else None
        step = max(1, self._room.slab_values // 2 // max(dim, 32))

        def completed(number: int) -> Tile:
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
