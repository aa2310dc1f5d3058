"""Where graph blocks are kept, and their file format.

A block is `<key>.k<width>.graph`: a 32-byte header (magic, format, rows, width, checksum), then
int32 neighbours and float32 distances, each (rows, width), little-endian. A
key stands for the contents, so blocks from any run can share a folder, and a block that fails its
check is simply computed again.
"""

import re
import struct
import tempfile
import zlib
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream.atomic import replacing
from stream.errors import InputError
from stream.machine import user_cache_folder
from stream.progress import log

FORMAT = 1
GRAPHS = "graphs"
LARGEST_FOR_USER_CACHE = 10**9  # Home folders on clusters have small quotas.
_MAGIC = b"RSGRAPH\n"
_HEADER = struct.Struct("<8sIIII8x")
_NAME = re.compile(r"([0-9a-f]{32})\.k([0-9]+)\.graph")


class Block(NamedTuple):
    """Consecutive queries' neighbours, nearest first; -1 and inf where there are too few."""

    rows: NDArray[np.int32]  # (n, k)
    distances: NDArray[np.float32]  # (n, k)


def _checksum(key: str, body: NDArray[np.uint8]) -> int:
    """CRC-32 of the key and of each 4 kB's sum as uint64, as a plain CRC is too slow."""
    words = body.view("<u8")
    sums = np.add.reduceat(words, np.arange(0, len(words), 512))
    return zlib.crc32(key.encode() + sums.astype("<u8").tobytes())


def _read_block(path: Path, key: str, width: int) -> Block | None:
    try:
        content = np.fromfile(path, np.uint8)
        magic, version, rows, found, checksum = _HEADER.unpack_from(content.data)
    except (OSError, struct.error):
        return None
    body = content[_HEADER.size :]
    if (magic, version, found, len(body)) != (_MAGIC, FORMAT, width, 8 * rows * width):
        return None
    if not rows or _checksum(key, body) != checksum:
        return None
    neighbours, distances = body.view("<i4").reshape(2, rows, width)
    return Block(neighbours, distances.view("<f4"))


def _can_write(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True


class GraphCache:
    """Reads from all its folders, and writes to the first that allows it."""

    def __init__(self, folders: Iterable[Path]) -> None:
        self.folders = list(folders)
        self._failed = False
        self._blocks: dict[str, list[tuple[int, Path]]] = defaultdict(list)
        for folder in self.folders:
            with suppress(OSError):
                for path in folder.iterdir():
                    if match := _NAME.fullmatch(path.name):
                        self._blocks[match[1]].append((int(match[2]), path))

    @classmethod
    def of_store(cls, folder: Path) -> "GraphCache":
        return cls([folder / GRAPHS, user_cache_folder() / GRAPHS])

    @cached_property
    def writable(self) -> Path | None:
        return next(filter(_can_write, self.folders), None)

    def reserve(self, size: int) -> None:
        """Check, before any work, that `size` bytes of new blocks have somewhere to go."""
        if size == 0 or self.writable == self.folders[0]:
            return
        if self.writable is None or size > LARGEST_FOR_USER_CACHE:
            raise InputError(
                f"{self.folders[0]} cannot be written, and the graph needs {size / 1e6:,.0f} MB. "
                "Pass --cache DIR with a folder that has room, or --no-cache."
            )
        log.info("The store is read-only, so its graph is cached in %s.", self.writable)

    def _wide_enough(self, key: str, k: int) -> list[tuple[int, Path]]:
        return sorted(entry for entry in self._blocks.get(key, ()) if entry[0] >= k)

    def holds(self, key: str, k: int) -> bool:
        return bool(self._wide_enough(key, k))

    def load(self, key: str, rows: int, k: int) -> Block | None:
        """The first `rows` queries and `k` neighbours of a block that has at least as many."""
        for width, path in self._wide_enough(key, k):
            block = _read_block(path, key, width)
            if block is not None and len(block.rows) >= rows:
                return Block(block.rows[:rows, :k], block.distances[:rows, :k])
            log.warning("%s is damaged, and is not used.", path)
            with suppress(OSError):
                path.unlink()
        return None

    def save(self, key: str, block: Block) -> None:
        if self._failed or self.writable is None:
            return
        rows, width = block.rows.shape
        path = self.writable / f"{key}.k{width}.graph"
        parts = np.asarray(block.rows, "<i4"), np.asarray(block.distances, "<f4")
        body = np.concatenate([part.reshape(-1).view(np.uint8) for part in parts])
        header = _HEADER.pack(_MAGIC, FORMAT, rows, width, _checksum(key, body))
        try:
            # Not synced: after a power cut the checksum catches a torn block.
            with replacing(path, durable=False) as temporary, temporary.open("wb") as file:
                file.writelines([header, body.data])
        except OSError as error:
            self._failed = True
            log.warning("%s: %s. The run goes on without caching.", self.writable, error.strerror)
        else:
            self._blocks[key].append((width, path))
