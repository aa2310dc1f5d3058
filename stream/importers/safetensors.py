""".safetensors files, read a chunk of rows at a time."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from stream.importers.arrays import Array, ArrayFile, Chunks, chunk_rows, reading
from stream.runtime.extras import require


def _opened(path: Path, framework: str = "numpy") -> Any:
    import safetensors

    library: Any = safetensors  # Only some of its versions have types.
    return library.safe_open(path, framework)


def _tensor(path: Path, name: str) -> Array:
    def rows(first: int, stop: int) -> Any:
        with reading(path), _opened(path, "pt" if needs_torch else "numpy") as file:
            chunk = file.get_slice(name)[first : min(stop, shape[0])]
            return chunk.float().numpy() if needs_torch else chunk

    def chunks() -> Chunks:
        step = chunk_rows(shape)
        return (rows(first, first + step) for first in range(0, shape[0], step))

    with reading(path), _opened(path) as file:
        shape, kind = tuple(file.get_slice(name).get_shape()), file.get_slice(name).get_dtype()
    if not shape or 0 in shape:
        return Array(shape, np.dtype(float), lambda: iter(()))
    needs_torch = kind.startswith(("BF", "F8"))  # numpy has no such types.
    if needs_torch:
        require("extract", f"Reading the {kind} values of {path}")
    return Array(shape, rows(0, 1).dtype, chunks)


def open_safetensors(path: Path) -> ArrayFile:
    with reading(path), _opened(path) as file:
        names = file.keys()
    return ArrayFile(path, {name: partial(_tensor, path, name) for name in names})
