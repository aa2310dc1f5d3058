"""Working arrays with a value for each row: in memory while they are small, then on disk."""

import errno
import math
import mmap
import os
import shutil
import tempfile
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from stream.errors import InputError


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def require_disk(folder: Path, size: int, what: str, remedy: str) -> None:
    if size > (free := shutil.disk_usage(folder).free):
        raise InputError(
            f"{what} will take {gigabytes(size)} in {folder}, which has {gigabytes(free)} free. "
            f"Free some space, or {remedy}."
        )


def _mapped(
    file: IO[bytes], shape: tuple[int, ...], dtype: DTypeLike, folder: Path
) -> NDArray[Any]:
    """The file grows to fit, and takes its space at once: under a map, a full disk is fatal."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    more = size - os.fstat(file.fileno()).st_size
    require_disk(folder, more, "Working files", "pass --scratch DIR")
    try:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)
    except OSError as error:
        if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
            error.filename = str(folder)
            raise
    file.truncate(size)
    return np.frombuffer(mmap.mmap(file.fileno(), size), dtype).reshape(shape)


class Scratch:
    """A source of working arrays. Its files have no names, so they vanish with the process."""

    def __init__(self, folder: Path | None = None, allowance: float = math.inf) -> None:
        """Arrays stay in memory up to `allowance` bytes in all."""
        self.folder = Path(tempfile.gettempdir()) if folder is None else folder
        self._allowance = allowance

    def file(self) -> IO[bytes]:
        return tempfile.TemporaryFile(dir=self.folder)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """It starts on a cache line."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size <= self._allowance or not size:
            self._allowance -= size
            raw = np.empty(size + 64, np.uint8)
            return raw[-raw.ctypes.data % 64 :][:size].view(dtype).reshape(shape)
        with self.file() as file:
            return _mapped(file, shape, dtype, self.folder)

    def full(self, rows: int, value: int, dtype: DTypeLike) -> NDArray[Any]:
        array = self.empty((rows,), dtype)
        array.fill(value)
        return array
