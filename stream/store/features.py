"""A split's features: one matrix, read by rows from files or arrays, in one version only.

Rows are copied out of their file, and then the file is compared with what it was on opening. So
whatever is made of rows that were returned is made of that version. A write through an open memory
map need not change a file's times, so a sample of rows is also compared with its first reading.
"""

import math
import mmap
import os
import resource
import zlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal, NamedTuple
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from stream.errors import InputError
from stream.runtime.machine import allow_open_files

# A read beyond both is mapped, not copied. Only a user's own program asks for so much at once.
_MOST_COPIED_ROWS, _MOST_COPIED_BYTES = 2**16, 2**30
_SAMPLED_ROWS, _WIDEST_STRIDE = 256, 4096
_MOST_MAPS = 16_384  # Linux allows a process 65,530.
_kept_maps: WeakSet[mmap.mmap] = WeakSet()  # Each holds a file open.


class InputChanged(InputError):
    """A file is no longer the one that was opened. It is the run's failure, and no head's."""

    @classmethod
    def at(cls, place: object) -> "InputChanged":
        return cls(
            f"{place} was changed or replaced while it was in use. Let whatever writes it finish, "
            "then run the command again; in Python, open the store again."
        )


class FileVersion(NamedTuple):
    inode: int
    size: int
    modified: int  # In nanoseconds.
    changed: int

    @classmethod
    def of(cls, file: Path | int) -> "FileVersion":
        status = os.stat(file)  # noqa: PTH116
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@dataclass(frozen=True)
class MappedArray:
    """An array in one version of a file. The file is opened for each read, and not held open."""

    path: Path
    version: FileVersion
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    order: Literal["C", "F"] = "C"

    def check(self) -> None:
        try:
            same = FileVersion.of(self.path) == self.version
        except (FileNotFoundError, NotADirectoryError):
            same = False
        if not same:
            raise InputChanged.at(self.path) from None

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Wraps any reading of the file. If it has changed, that is the cause of any failure."""
        try:
            yield
        except Exception:
            self.check()
            raise
        self.check()

    def memory_map(self) -> mmap.mmap:
        with self.unchanged(), self.path.open("rb", buffering=0) as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def over(self, memory: mmap.mmap) -> NDArray[Any]:
        return np.ndarray(self.shape, self.dtype, memory, self.offset, order=self.order)

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        """A view of the file, which holds it open and shows any later write to it."""
        return self.over(self.memory_map())[rows]

    def read(self, rows: slice) -> NDArray[Any]:
        """A read-only copy, made without a map: there, a file that is cut kills the process."""
        start, stop, _ = rows.indices(self.shape[0])
        out = np.empty((stop - start, *self.shape[1:]), self.dtype, self.order)
        runs = (
            out.T if self.order == "F" and out.ndim == 2 else out[None]
        )  # Each lies in one piece.
        row_bytes = math.prod(runs.shape[2:]) * self.dtype.itemsize
        with self.unchanged(), self.path.open("rb") as file:
            for number in range(len(runs)):
                file.seek(self.offset + (number * self.shape[0] + start) * row_bytes)
                if file.readinto(runs[number].view(np.uint8).data) != runs[number].nbytes:
                    raise InputChanged.at(self.path)
        out.flags.writeable = False
        return out


class ChosenRows:
    """Some rows of other features, read when they are asked for."""

    def __init__(self, features: "Features", rows: NDArray[np.int64]) -> None:
        self._all, self._rows = RandomAccess(features), rows
        self.shape, self.dtype = (len(rows), features.shape[1]), features.dtype

    def __getitem__(self, rows: slice | NDArray[np.int64]) -> NDArray[Any]:
        return self._all[self._rows[rows]]


StoredArray = MappedArray | ChosenRows | NDArray[Any]


def row_spans(rows: int, step: int) -> list[slice]:
    """So many rows, `step` at a time."""
    return [slice(first, min(first + step, rows)) for first in range(0, rows, step)]


def stored_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """float16 stays; every other number becomes float32."""
    return np.dtype(np.float16 if dtype.kind == "f" and dtype.itemsize == 2 else np.float32)


class Features:
    """Rows of float16 or float32. `features[a:b]` reads those rows and no others."""

    def __init__(self, parts: Sequence[StoredArray]) -> None:
        self._parts = parts
        self._starts = [0, *accumulate(part.shape[0] for part in parts)]
        self.shape: tuple[int, int] = self._starts[-1], parts[0].shape[1]
        self.dtype: np.dtype[Any] = np.result_type(*{stored_type(part.dtype) for part in parts})
        self._stride = min(max(1, len(self) // _SAMPLED_ROWS), _WIDEST_STRIDE)
        self._checksums: dict[int, int] = {}  # Of the sampled rows, as each was first read.

    def __len__(self) -> int:
        return self.shape[0]

    def _sampled(self, start: int, stop: int) -> range:
        return range(start + -start % self._stride, stop, self._stride)

    def _compare(self, part: MappedArray, numbers: range, rows: NDArray[Any]) -> None:
        for number, row in zip(numbers, np.ascontiguousarray(rows), strict=True):
            checksum = zlib.crc32(row.data)
            if self._checksums.setdefault(number, checksum) != checksum:
                raise InputChanged.at(part.path)

    def _read(self, part: StoredArray, rows: slice, first: int) -> NDArray[Any]:
        """A part's rows, of which the first is row `first` of the whole."""
        if not isinstance(part, MappedArray):
            return part[rows]
        count = rows.stop - rows.start
        if count > max(
            _MOST_COPIED_ROWS, _MOST_COPIED_BYTES / (self.shape[1] * part.dtype.itemsize)
        ):
            return part[rows]
        values, sampled = part.read(rows), self._sampled(first, first + count)
        self._compare(part, sampled, values[sampled.start - first :: sampled.step])
        return values

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        if not isinstance(rows, slice) or rows.step not in (None, 1):
            raise TypeError("Features are read by ranges of rows, as in features[10:20].")
        start, stop, _ = rows.indices(len(self))
        pieces = list(pieces_of(self, start, stop))
        with np.errstate(over="ignore"):  # An overflow is an infinity, which the checks name.
            if len(pieces) == 1:
                return np.ascontiguousarray(self._read(*pieces[0], start), self.dtype)
            out, at = np.empty((max(0, stop - start), self.shape[1]), self.dtype), 0
            for part, local in pieces:
                values = self._read(part, local, start + at)
                out[at : at + len(values)] = values
                at += len(values)
            return out

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self[:], dtype, copy=copy)


def pieces_of(features: Features, start: int, stop: int) -> Iterator[tuple[StoredArray, slice]]:
    """The parts that hold rows start..stop, each with its own range of them."""
    starts = features._starts
    index = bisect_right(starts, start) - 1
    while start < stop:
        end = min(stop, starts[index + 1])
        yield features._parts[index], slice(start - starts[index], end - starts[index])
        start, index = end, index + 1


def sample_checksums(features: Features, start: int, stop: int) -> list[int]:
    """Those of the sampled rows among start..stop that lie in files, which are read again."""
    checksums = []
    for part, rows in pieces_of(features, start, stop):
        sampled = features._sampled(start, start + rows.stop - rows.start)
        if isinstance(part, MappedArray):
            with part.unchanged():
                local = slice(rows.start + sampled.start - start, rows.stop, sampled.step)
                features._compare(part, sampled, part[local])
            checksums += [features._checksums[number] for number in sampled]
        start = sampled.stop
    return checksums


def check_unchanged(features: Features) -> None:
    """Raise `InputChanged` unless the files are as they were opened, and the sample as it was read.

    Arrays in memory are their owner's to change, and always pass.
    """
    sample_checksums(features, 0, len(features))


def _room_for_a_map() -> bool:
    """Half of the files that the process may have open are left for everything else."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    unlimited = limit == resource.RLIM_INFINITY
    return len(_kept_maps) < _MOST_MAPS and (unlimited or len(_kept_maps) < limit // 2)


class RandomAccess:
    """Rows by number. It keeps files mapped while there is room, and maps others for each read."""

    def __init__(self, features: Features) -> None:
        self._features = features
        self._ends = np.array(features._starts[1:])  # Of the parts.
        self._mapped: dict[int, tuple[mmap.mmap, NDArray[Any]]] = {}
        allow_open_files(len(features._parts))

    def _take(self, index: int, rows: NDArray[np.int64]) -> NDArray[Any]:
        part = self._features._parts[index]
        if not isinstance(part, MappedArray):
            return part[rows]
        if index in self._mapped:
            memory, whole = self._mapped[index]
        else:
            memory = part.memory_map()
            whole = part.over(memory)
            if _room_for_a_map():
                _kept_maps.add(memory)
                self._mapped[index] = memory, whole
        if memory.size() != part.version.size:  # To read beyond its end would kill the process.
            raise InputChanged.at(part.path)
        values = whole[rows]
        part.check()
        return values

    def __getitem__(self, rows: NDArray[np.int64]) -> NDArray[Any]:
        features, starts = self._features, self._features._starts
        if len(features._parts) == 1:
            return np.asarray(self._take(0, rows), features.dtype)
        parts = self._ends.searchsorted(rows, "right")
        if len(touched := set(parts.tolist())) == 1:  # As for a learner that recalls one row.
            index = touched.pop()
            return np.asarray(self._take(index, rows - starts[index]), features.dtype)
        out = np.empty((len(rows), features.shape[1]), features.dtype)
        for index in touched:
            inside = parts == index
            out[inside] = self._take(index, rows[inside] - starts[index])
        return out
