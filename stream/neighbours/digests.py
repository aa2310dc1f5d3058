"""Hashes of features, which key the graph cache.

They are hashes of the rows themselves, so they do not depend on shards or file names. To spare a
cached run from reading the features, `digests.json` remembers each under the identity, size and
change times of the files it came from. A write through an open memory map need not change those,
so a sample of the rows is part of that key, and small inputs are hashed whole in every run.
"""

import hashlib
import math
import time
from concurrent.futures import Executor
from contextlib import suppress
from pathlib import Path

from stream.neighbours.cache import FORMAT, GraphCache
from stream.rows import Segment
from stream.runtime.atomic import sync
from stream.runtime.formats import DAMAGE, NewerFormat, read_sealed, write_sealed
from stream.runtime.hashing import digest_of
from stream.runtime.progress import log
from stream.store.features import Features, MappedArray, pieces_of, sample_checksums

_MEMO = "digests.json"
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


class Digests:
    """One run's hashes of features."""

    def __init__(self, cache: GraphCache | None, pool: Executor) -> None:
        self._cache, self._pool = cache or GraphCache([]), pool
        self._remembered: dict[str, str] = {}
        self._of_this_run: dict[tuple[Features, int, int], str] = {}
        self._newer: set[Path] = set()
        for folder in self._cache.folders:
            try:
                self._remembered |= read_sealed(folder / _MEMO, FORMAT)["digests"]
            except NewerFormat as newer:
                log.warning("%s Until then each run reads all the features.", newer)
                self._newer.add(folder)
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

        known, links = len(self._remembered), [""]
        for block in self._pool.map(of_block, range(0, rows, block_rows)):
            links.append(digest_of(links[-1], block))
        folder = len(self._remembered) > known and self._cache.writable
        if folder and folder not in self._newer:
            with suppress(OSError):
                write_sealed(folder / _MEMO, FORMAT, {"digests": self._remembered})
        return links[1:]
