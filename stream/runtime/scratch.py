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


class Scratch:
    """A source of working arrays. Its files have no names, so they vanish with the process."""

    def __init__(self, folder: Path | None = None, allowance: float = math.inf) -> None:
        """Arrays stay in memory up to `allowance` bytes in all."""
        self.folder = Path(tempfile.gettempdir()) if folder is None else folder
        self._allowance = allowance

    def file(self, size: int) -> IO[bytes]:
        """A file whose space is claimed at once: under a map, a full disk kills the process."""
        require_disk(self.folder, size, "Working files", "pass --scratch DIR")
        file = tempfile.TemporaryFile(dir=self.folder)  # noqa: SIM115
        try:
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, size)
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                file.close()
                error.filename = str(self.folder)
                raise
        file.truncate(size)
        return file

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size <= self._allowance or not size:
            self._allowance -= size
            return np.empty(shape, dtype)
        return self._mapped(shape, dtype, size)

    def copy(self, array: NDArray[Any]) -> NDArray[Any]:
        """A copy of `array`, which is always on disk."""
        out = self._mapped(array.shape, array.dtype, array.nbytes)
        out[...] = array
        return out

    def _mapped(self, shape: tuple[int, ...], dtype: DTypeLike, size: int) -> NDArray[Any]:
        with self.file(size) as file:
            return np.frombuffer(mmap.mmap(file.fileno(), size), dtype).reshape(shape)

    def full(self, rows: int, value: int, dtype: DTypeLike) -> NDArray[Any]:
        array = self.empty((rows,), dtype)
        array.fill(value)
        return array
