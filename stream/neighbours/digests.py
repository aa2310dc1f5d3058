"""Hashes of features, which key the graph cache.

They are hashes of the rows themselves, so they do not depend on shards or file names. To spare a
cached run from reading the features, `digests.json` remembers each under the identity, size and
change times of the files it came from.
"""

import hashlib
import time
from concurrent.futures import Executor
from contextlib import suppress
from pathlib import Path

from stream.neighbours.cache import FORMAT, GraphCache
from stream.rows import Segment
from stream.runtime.formats import DAMAGE, NewerFormat, read_sealed, write_sealed
from stream.runtime.hashing import digest_of
from stream.runtime.progress import log
from stream.store.features import Features, MappedArray, pieces_of

_MEMO = "digests.json"
_ROWS_AT_ONCE = 8192
SETTLED_NANOSECONDS = 2 * 10**9  # A newer file could change again within one tick of its clock.


def _stamp(features: Features, start: int, stop: int) -> str | None:
    """Changes whenever these rows may have. None if that cannot be promised."""
    stamps = []
    for part, rows in pieces_of(features, start, stop):
        if not isinstance(part, MappedArray):
            return None
        file = part.path.stat()
        if time.time_ns() - file.st_ctime_ns < SETTLED_NANOSECONDS:
            return None
        identity = str(part.path.resolve()), file.st_ino, file.st_size
        layout = part.offset, part.shape, part.dtype.str, rows.start, rows.stop
        stamps.append((*identity, file.st_mtime_ns, file.st_ctime_ns, *layout))
    return digest_of(features.dtype.str, stamps)


def _hash(features: Features, start: int, stop: int) -> str:
    digest = hashlib.sha256(f"{features.dtype.name} {features.shape[1]} ".encode())
    for first in range(start, stop, _ROWS_AT_ONCE):
        digest.update(features[first : min(first + _ROWS_AT_ONCE, stop)].data)
    return digest.hexdigest()[:32]


class Digests:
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
