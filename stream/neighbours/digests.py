"""Hashes of features, which key the graph cache.

They are hashes of the rows themselves, so they do not depend on shards or file names. To spare a
cached run from reading the features, `digests.json` remembers each under the identity, size and
change times of the files it came from. A write through an open memory map need not change those,
so a sample of the rows is part of that key, and small inputs are hashed whole in every run.
"""

import hashlib
import math
import time
from contextlib import suppress
from pathlib import Path

from stream.neighbours.budget import thread_pool
from stream.neighbours.cache import FORMAT, GraphCache
from stream.rows import Segment
from stream.runtime.atomic import sync
from stream.runtime.formats import DAMAGE, NewerFormat, read_sealed, write_sealed
from stream.runtime.hashing import digest_of
from stream.runtime.progress import log
from stream.store.features import Features, MappedArray, pieces_of, sample_checksums

_MEMO = "digests.json"
_OPENING = f'{{"format": {FORMAT}, "checksum": "'.encode()
_ROWS_AT_ONCE = 8192
ALWAYS_HASHED_BYTES = 2**25  # Of a split.
SETTLED_NANOSECONDS = 2 * 10**9  # A newer file could change again within one tick of its clock.


def _stamp(features: Features, start: int, stop: int) -> str | None:
    """Changes whenever these rows may have. None if that cannot be promised."""
    if math.prod(features.shape) * features.dtype.itemsize <= ALWAYS_HASHED_BYTES:
        return None
    stamps = []
    for part, rows in pieces_of(features, start, stop):
        if not isinstance(part, MappedArray):
            return None
        if time.time_ns() - part.version.changed < SETTLED_NANOSECONDS:
            return None
        layout = part.offset, part.shape, part.dtype.str, rows.start, rows.stop
        stamps.append((str(part.path.resolve()), *part.version, *layout))
    return digest_of(features.dtype.str, stamps, sample_checksums(features, start, stop))


def _write_back(features: Features, start: int, stop: int) -> None:
    """Once its pages are on a disk, the next write through a map does change a file's times."""
    for part, _ in pieces_of(features, start, stop):
        if isinstance(part, MappedArray):
            with suppress(OSError):
                sync(part.path)


def _hash(features: Features, start: int, stop: int) -> str:
    digest = hashlib.sha256(f"{features.dtype.name} {features.shape[1]} ".encode())
    for first in range(start, stop, _ROWS_AT_ONCE):
        digest.update(features[first : min(first + _ROWS_AT_ONCE, stop)].data)
    return digest.hexdigest()[:32]


def _remember(path: Path, digests: dict[str, str]) -> None:
    """--cache may be a folder of the user's, so only a file that opens as ours is replaced."""
    if path.exists() and not _OPENING.startswith(path.read_bytes()[: len(_OPENING)]):
        log.warning("%s is not this version's, so it stays, and each run reads all features.", path)
    else:
        write_sealed(path, FORMAT, {"digests": digests})


class Digests:
    """One run's hashes of features."""

    def __init__(self, cache: GraphCache | None, threads: int) -> None:
        self._cache, self._threads = cache or GraphCache([]), threads
        self._remembered: dict[str, str] = {}
        self._chains: dict[object, list[str]] = {}
        self._of_this_run: dict[tuple[Features, int, int], str] = {}
        for folder in self._cache.folders:
            try:
                self._remembered |= read_sealed(folder / _MEMO, FORMAT)["digests"]
            except NewerFormat as newer:
                log.warning("%s Until then each run reads all the features.", newer)
            except (OSError, *DAMAGE):
                pass

    def _of_features(self, features: Features, start: int, stop: int) -> str:
        if (rows := (features, start, stop)) not in self._of_this_run:
            stamp = _stamp(*rows)
            if stamp and stamp not in self._remembered and self._cache.folders:
                _write_back(*rows)
            self._of_this_run[rows] = self._remembered.get(stamp or "") or _hash(*rows)
            if stamp:
                self._remembered[stamp] = self._of_this_run[rows]
        return self._of_this_run[rows]

    def chain(self, segment: Segment, rows: int, block_rows: int) -> list[str]:
        """For each block of the segment's first `rows` rows, a hash of all rows up to its end."""

        def of_block(start: int) -> list[str]:
            stop = min(start + block_rows, rows)
            digests = [self._of_features(segment.features, start, stop)]
            if segment.norms is not None:
                digests.append(hashlib.sha256(segment.norms[start:stop].data).hexdigest())
            return digests

        if links := self._chains.get(
            key := (segment.features, segment.norms is None, rows, block_rows)
        ):
            return links
        known, links = len(self._remembered), [""]
        with thread_pool(self._threads) as pool:
            for block in pool.map(of_block, range(0, rows, block_rows)):
                links.append(digest_of(links[-1], block))
        folder = len(self._remembered) > known and self._cache.writable
        if folder:
            with suppress(OSError):
                _remember(folder / _MEMO, self._remembered)
        return self._chains.setdefault(key, links[1:])
