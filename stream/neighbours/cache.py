"""The cache of graph blocks: their file format, their folders, and listing and removing them.

A block is `<name>.<key>.k<width>.graph`: a 32-byte header (magic, format, rows, width, checksum,
and the search's pace), then int32 neighbours and float32 distances, each (rows, width), all
little-endian. The name is for people. The key stands for the contents, so blocks from any run can
share a folder, and a block that fails its check is simply computed again. Every format starts with
the magic and its number. Blocks are not synced, since the checksum catches a torn one.
"""

import re
import struct
import tempfile
import time
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream.errors import InputError, suggest
from stream.runtime.atomic import replacing
from stream.runtime.formats import NewerFormat, check_format
from stream.runtime.machine import user_cache_folder
from stream.runtime.progress import log

FORMAT = 1
GRAPHS = "graphs"
LARGEST_FOR_USER_CACHE = 10**9  # Home folders on clusters have small quotas.
_MAGIC = b"RSGRAPH\n"
_HEADER = struct.Struct("<8sIIII8s")
_PACE = struct.Struct("<fI")  # Seconds a row, and their CRC-32. Zeros where it is not known.
BLOCK_NAME = re.compile(r"(?P<name>[a-z0-9.-]+)\.(?P<key>[0-9a-f]{32})\.k(?P<width>[0-9]+)\.graph")
UNFINISHED_NAME = re.compile(
    r"\.(.+\.(graph|result|handover)|digests\.json)\.[0-9a-f]{12}\.partial"
)
_RESULT_NAME = re.compile(r"[0-9a-f]{32}\.result")  # A learner's predictions.
_ABANDONED_SECONDS = 86_400


class Block(NamedTuple):
    """Consecutive queries' neighbours, nearest first; -1 and inf where there are too few."""

    rows: NDArray[np.int32]  # (n, k)
    distances: NDArray[np.float32]  # (n, k)

    def at(self, queries: slice | NDArray[np.int64]) -> "Block":
        return Block(self.rows[queries], self.distances[queries])

    def copy(self) -> "Block":
        return Block(self.rows.copy(), self.distances.copy())


def files_in(folder: Path) -> list[Path]:
    """A folder's entries, or none if it is missing or cannot be read."""
    try:
        return list(folder.iterdir())
    except OSError:
        return []


def _sweep(folder: Path) -> None:
    """Remove what killed runs left half written."""
    for path in filter(lambda path: UNFINISHED_NAME.fullmatch(path.name), files_in(folder)):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()


def _checksum(key: str, body: NDArray[np.uint8]) -> int:
    """CRC-32 of the key and of each 4 kB's sum as uint64, as a plain CRC is too slow."""
    words = body.view("<u8")
    sums = np.add.reduceat(words, np.arange(0, len(words), 512))
    return zlib.crc32(key.encode() + sums.astype("<u8").tobytes())


def _packed_pace(seconds: float) -> bytes:
    return _PACE.pack(seconds, zlib.crc32(struct.pack("<f", seconds)))


def _read_block(path: Path, key: str, width: int) -> tuple[Block | None, float]:
    """The block in a file, or None if the file is damaged."""
    try:
        content = np.fromfile(path, np.uint8)
        magic, version, rows, found, checksum, packed = _HEADER.unpack_from(content.data)
    except (OSError, struct.error):
        return None, 0
    if magic == _MAGIC and version:
        check_format(path, version, FORMAT)
    body = content[_HEADER.size :]
    if (magic, version, found, len(body)) != (_MAGIC, FORMAT, width, 8 * rows * width):
        return None, 0
    if not rows or _checksum(key, body) != checksum:
        return None, 0
    neighbours, distances = body.view("<i4").reshape(2, rows, width)
    pace = _PACE.unpack(packed)[0]
    return Block(neighbours, distances.view("<f4")), pace if packed == _packed_pace(pace) else 0


def _can_write(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True


class GraphCache:
    """Blocks by key. It reads from all its folders, and writes to the first that allows it."""

    def __init__(self, folders: Iterable[Path]) -> None:
        self.folders = list(folders)
        self.failure: OSError | None = None  # Why blocks are no longer saved.
        self.paces: dict[str, float] = {}  # Of the blocks loaded: seconds a row, or 0 if unknown.
        self._newer: set[Path] = set()
        self._saved: list[Path] = []
        self.refresh()

    def refresh(self) -> None:
        """Look again for blocks, which other processes may have added."""
        self._blocks: dict[str, list[tuple[int, Path]]] = defaultdict(list)
        for path in (path for folder in self.folders for path in files_in(folder)):
            if match := BLOCK_NAME.fullmatch(path.name):
                self._blocks[match["key"]].append((int(match["width"]), path))

    @classmethod
    def of_store(cls, folder: Path) -> "GraphCache":
        return cls([folder / GRAPHS, user_cache_folder() / GRAPHS])

    @cached_property
    def writable(self) -> Path | None:
        return next(filter(_can_write, self.folders), None)

    def reserve(self, size: int) -> Path:
        """The folder for `size` bytes of new blocks."""
        moved = self.writable != self.folders[0]
        if self.writable is None or (moved and size > LARGEST_FOR_USER_CACHE):
            raise InputError(
                f"{self.folders[0]} cannot be written, and the graph needs {size / 1e6:,.0f} MB. "
                "Pass --cache DIR with a folder that has room, or --no-cache."
            )
        if moved:
            log.info("The store is read-only, so its graph is cached in %s.", self.writable)
        _sweep(self.writable)
        return self.writable

    def _wide_enough(self, key: str, k: int) -> list[tuple[int, Path]]:
        return sorted(entry for entry in self._blocks.get(key, ()) if entry[0] >= k)

    def holds(self, key: str, k: int) -> bool:
        return bool(self._wide_enough(key, k))

    def load(self, key: str, rows: int, k: int) -> Block | None:
        """The first `rows` queries and `k` neighbours of a block that has at least as many."""
        for width, path in self._wide_enough(key, k):
            try:
                block, pace = _read_block(path, key, width)
            except NewerFormat as newer:
                if not self._newer:
                    log.warning("%s Until then such blocks are searched anew.", newer)
                self._newer.add(path)
                continue
            if block is not None and len(block.rows) >= rows:
                self.paces[key] = pace
                return Block(block.rows[:rows, :k], block.distances[:rows, :k])
            self._blocks[key].remove((width, path))
            if path.exists():
                log.warning("%s is damaged, and is not used.", path)
            with suppress(OSError):
                path.unlink()
        return None

    def save(self, name: str, key: str, block: Block, pace: float = 0) -> None:
        """Write a block. After a write has failed, the run goes on and nothing more is saved."""
        if self.failure or self.writable is None:
            return
        rows, width = block.rows.shape
        path = self.writable / f"{name}.{key}.k{width}.graph"
        if path in self._newer:
            return
        parts = np.asarray(block.rows, "<i4"), np.asarray(block.distances, "<f4")
        body = np.concatenate([part.reshape(-1).view(np.uint8) for part in parts])
        header = _HEADER.pack(_MAGIC, FORMAT, rows, width, _checksum(key, body), _packed_pace(pace))
        try:
            # Not synced: after a power cut the checksum catches a torn block.
            with replacing(path, durable=False) as temporary, temporary.open("wb") as file:
                file.writelines([header, body.data])
        except OSError as error:
            self.failure = error
            log.warning("%s: %s. The run goes on without caching.", self.writable, error.strerror)
        else:
            self._blocks[key].append((width, path))
            self._saved.append(path)

    def withdraw(self) -> None:
        """Remove the blocks that were saved through this object, as they may be wrong."""
        for path in self._saved:
            path.unlink(missing_ok=True)
        if self._saved:
            log.warning("The %d blocks that this run had cached are removed.", len(self._saved))
        self._saved.clear()
        self.refresh()


def _by_name(folder: Path) -> dict[str, list[Path]]:
    """The cache's files under the names that a user sees. --cache may hold others' files too."""
    found = defaultdict(list)
    for path in files_in(folder):
        if match := BLOCK_NAME.fullmatch(path.name):
            found[f"{match['name']}-k{match['width']}"].append(path)
        elif UNFINISHED_NAME.fullmatch(path.name):
            found["unfinished"].append(path)
        elif _RESULT_NAME.fullmatch(path.name):
            found["results"].append(path)
    return dict(sorted(found.items()))


def _size(path: Path) -> int:
    with suppress(OSError):  # Another run may have just renamed it.
        return path.stat().st_size
    return 0


def holdings(folder: Path) -> list[dict[str, Any]]:
    """What a cache folder holds, as `feature-store info` lists it."""
    return [
        {"name": name, "files": len(paths), "bytes": sum(map(_size, paths))}
        for name, paths in _by_name(folder).items()
    ]


def remove(folder: Path, names: Sequence[str]) -> int:
    """Remove the named holdings, or all if none is named, and return the bytes freed."""
    held = _by_name(folder)
    for name in names:
        if name not in held:
            hint = suggest(name, held) if held else "It is empty."
            raise InputError(f"{folder} holds no '{name}'. {hint}")
    paths = [path for name in dict.fromkeys(names or held) for path in held[name]]
    freed = sum(map(_size, paths))
    for path in paths:
        path.unlink(missing_ok=True)
    return freed
