"""Parquet files. The features are a column of lists, or else all the columns left over."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream.errors import InputError
from stream.importers.arrays import Array, ArrayFile, Chunks, check_expansion, chunk_rows, reading
from stream.importers.interface import INDEX_NAME, InputArray, spare_names, usual_name
from stream.runtime.extras import require


def _opened(path: Path) -> Any:
    from pyarrow.parquet import ParquetFile

    return ParquetFile(path, buffer_size=2**20, pre_buffer=False)


def _is_list(kind: Any) -> bool:
    return bool(re.match("(large_|fixed_size_)?list<", str(kind)))


def _values(column: Any, name: str, first: int, width: int | None) -> NDArray[Any]:
    """-> (rows,), or (rows, width) from lists. `name` and `first` place them in messages."""
    column.validate(full=True)
    if column.null_count:
        row = first + column.is_null().to_pylist().index(True)
        raise InputError(f"{name}, row {row} has no value. Fill it in, or remove that row.")
    if width is None:
        return np.asarray(column.to_numpy(zero_copy_only=False))
    lengths = column.value_lengths().to_numpy()
    for row in np.flatnonzero(lengths != width)[:1]:
        raise InputError(
            f"{name}, row {first + row} has {lengths[row]} values, but row 0 has {width}. "
            "Give every row the same number."
        )
    return np.asarray(column.flatten().to_numpy(zero_copy_only=False)).reshape(len(column), width)


def _batches(path: Path, names: list[str], rows: int) -> Iterator[Any]:
    with _opened(path) as file:
        yield from file.iter_batches(rows, columns=names, use_threads=False)


def _array(path: Path, names: list[str]) -> Array:
    """One column, or several side by side."""

    def read(batch: Any, first: int) -> NDArray[Any]:
        columns = [_values(batch.column(n), f"{path}:{n}", first, width) for n in names]
        return columns[0] if len(columns) == 1 else np.stack(columns, 1)

    def chunks() -> Chunks:
        first = 0
        with reading(path):
            for batch in _batches(path, names, chunk_rows(shape)):
                yield read(batch, first)
                first += len(batch)
            if first != shape[0]:
                raise ValueError(f"it has {first} of its {shape[0]} rows")

    with reading(path), _opened(path) as file:
        if (head := next(_batches(path, names, 1), None)) is None:
            return Array((0,), np.dtype(float), lambda: iter(()))
        width = len(head.column(0)[0].values or ()) if _is_list(head.column(0).type) else None
        sample = read(head, 0)
        shape = file.metadata.num_rows, *sample.shape[1:]
        check_expansion(path, names[0], shape[0] * sample.nbytes)
        return Array(shape, sample.dtype, chunks)


@dataclass(frozen=True)
class _Parquet(ArrayFile):
    free: dict[str, Any] = field(default_factory=dict)  # The types of the columns not yet taken.

    def column(self, role: str, name: str | None) -> InputArray:
        single = [n for n, kind in self.free.items() if not _is_list(kind)]
        name = name or usual_name(role, self.names) or (single[0] if len(single) == 1 else None)
        name = self.choose(role, name)
        self.free.pop(name, None)
        return super().column(role, name)

    def features(self, name: str | None) -> InputArray:
        from pyarrow import types

        if name or any(map(_is_list, self.free.values())):
            return super().features(name)
        spare = spare_names(self.names)
        names = [name for name in self.free if name not in spare]
        for name in names:
            numbers = types.is_floating, types.is_integer, types.is_boolean
            if not any(test(self.free[name]) for test in numbers):
                raise InputError(
                    f"Column {name} of {self.path} holds {self.free[name]} values. If it is no "
                    f"feature, name it as in --labels {name} or --ids {name}."
                )
        if len(names) < 2:
            raise InputError(
                f"{self.path} has no features. Give it a column of lists, or several of numbers."
            )
        side_by_side = ArrayFile(self.path, {"": partial(_array, self.path, names)})
        return replace(side_by_side.features(""), header=tuple(names))


def open_parquet(path: Path) -> ArrayFile:
    require("parquet", f"Reading {path}")
    with reading(path), _opened(path) as file:
        # Not each column's own record: where that is damaged, pyarrow aborts the process.
        groups = map(file.metadata.row_group, range(file.metadata.num_row_groups))
        check_expansion(path, "", sum(group.total_byte_size for group in groups))
        schema = file.schema_arrow
        kinds = dict(zip(schema.names, schema.types, strict=True))
        listed = (schema.pandas_metadata or {}).get("index_columns", ())
        indexes = [name for name in kinds if name in listed or INDEX_NAME.fullmatch(name)]
    if len(kinds) < len(schema):
        raise InputError(f"{path} has several columns of one name. Rename them.")
    arrays = {name: partial(_array, path, [name]) for name in kinds}
    free = {name: kind for name, kind in kinds.items() if name not in indexes}
    return _Parquet(path, dict(arrays), index=next(iter(indexes), None), free=free)
