"""The exact join of one block of queries on one or more devices.

The queries are dealt out in short runs, so every device gets early and late ones, and an equal
share of the triangle. Tiles are searched newest first, each while the next is being loaded.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray

from stream.kernels.canonical import NO_NEIGHBOUR, ranked
from stream.neighbours.cuda.codes import DeviceFilter
from stream.neighbours.cuda.devices import Device, Room, faults_reported
from stream.neighbours.cuda.share import Share
from stream.neighbours.cuda.tiles import DeviceTile, Loader
from stream.neighbours.exact.frame import Frame, frame_around
from stream.neighbours.exact.operands import weights_of
from stream.rows import View, read_only

_SAMPLED, _RUN = 512, 64
_STALE = 4  # A frame is kept until the queries' spread or centre has moved by this factor.


def dealt(count: int, hands: int) -> list[NDArray[np.int64]]:
    """Queries 0..count in runs, to and fro, so that no hand always gets the later run."""
    turn = np.arange(count) // _RUN % (2 * hands)
    owners = np.minimum(turn, 2 * hands - 1 - turn)
    return [np.flatnonzero(owners == hand) for hand in range(hands)]


class GpuSearch:
    """A search of `memory`, with a filter for each device. One thread at a time may call it.

    It keeps rows on the devices for as long as it lives.
    """

    def __init__(
        self,
        memory: View,
        k: int,
        cosine: bool,
        devices: Sequence[Device],
        kernels: Sequence[DeviceFilter],
        room: Room,
        pool: Executor,
        threads: int,
    ) -> None:
        self._k, self._cosine, self._devices, self._kernels = k, cosine, devices, kernels
        self._room, self._pool = room, pool
        self._loader = Loader(memory, k, devices, room, pool, threads)
        self._frame: Frame | None = None
        self.kernel_name = "+".join(dict.fromkeys(kernel.name for kernel in kernels))
        pairs = zip(devices, kernels, strict=True)
        self.description = ", ".join(f"{device} with {kernel.name}" for device, kernel in pairs)
        self.swept = 0  # How often a filter's candidates for a query and a tile were too few.

    def _frame_for(self, values: NDArray[np.float32]) -> Frame:
        """The last frame, while it suits: a new one means encoding every kept tile again."""
        sample = read_only(values[:: max(1, len(values) // _SAMPLED)].copy())
        new, old = frame_around(sample, weights_of(sample, self._cosine), self._cosine), self._frame
        if old:
            moved = float(np.linalg.norm(new.centre - old.centre)) * new.zoom
            if max(moved, new.zoom / old.zoom, old.zoom / new.zoom) < _STALE:
                return old
        self._frame = new
        return new

    def _share(
        self,
        number: int,
        values: NDArray[np.float32],
        horizons: NDArray[np.int64],
        frame: Frame,
    ) -> Share:
        device, step = self._devices[number], self._room.piece_rows
        parts = (values[first : first + step] for first in range(0, len(values), step))
        pieces = self._pool.map(self._loader.staged, parts)
        with device.searching():
            rows = torch.cat([piece.to(device.where, non_blocking=True) for piece in pieces])
            limits = torch.tensor(horizons, dtype=torch.int64, device=device.where)
            kernel = self._kernels[number]
            return Share(rows, limits, self._k, frame, kernel, self._room.slab_values)

    def __call__(
        self,
        values: NDArray[np.float32],
        horizons: NDArray[np.int64],
        advance: Callable[[int], None],
    ) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        """Queries (n, d) -> neighbours (n, k) and distances (n, k); -1 and inf where none.

        `advance` is told how many pairs have been searched since it was last called.
        """
        keys = np.full((len(values), self._k), NO_NEIGHBOUR)
        if (stop := int(horizons.max(initial=0))) == 0:
            return ranked(keys)
        frame, devices = self._frame_for(values), self._devices
        hands = [hand for hand in dealt(len(values), len(devices)) if len(hand)]
        firsts = range(0, stop, self._room.tile_rows)[::-1]

        def share_of(number: int) -> Share:
            hand = hands[number] if len(hands) > 1 else slice(None)
            return self._share(number, values[hand], horizons[hand], frame)

        def search(device: Device, share: Share, tile: DeviceTile) -> None:
            with device.searching():
                share.search(tile)

        # For each device, a thread that searches and one that encodes; and one that feeds those.
        with faults_reported(), ThreadPoolExecutor(2 * len(devices) + 1, "gpu") as helpers:
            loading = helpers.submit(self._loader.tiles, firsts[0], stop, frame, helpers)
            try:
                shares, searched = list(helpers.map(share_of, range(len(hands)))), 0
                for first in firsts:
                    tiles = loading.result()
                    if first:
                        earlier = first - self._room.tile_rows
                        loading = helpers.submit(self._loader.tiles, earlier, stop, frame, helpers)
                    list(helpers.map(search, devices, shares, tiles))
                    pairs = int(np.maximum(horizons - first, 0).sum())
                    advance(pairs - searched)
                    searched = pairs
            finally:
                loading.exception()  # It needs the helpers until it ends.
            for hand, share in zip(hands, shares, strict=True):
                keys[hand] = share.keys()
                self.swept += share.swept
        return ranked(keys)
