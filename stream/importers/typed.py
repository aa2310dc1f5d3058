"""Tables of typed columns, held as pyarrow's: Arrow, Feather, Parquet, JSON Lines and ARFF.

The features are a column of lists, or else all the columns left over.
"""

import io
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream.errors import InputError, suggest
from stream.importers.arrays import Array, ArrayFile, Chunks, check_expansion, chunk_rows, reading
from stream.importers.interface import INDEX_NAME, InputArray, spare_names, usual_name
from stream.importers.text import Line, next_lines, text_lines
from stream.store.columns import as_integer

JSON_BLOCK = 2**22  # Characters.
# Takes the names of columns and a number of rows. Gives record batches of at most that many.
Batches = Callable[[list[str], int], Iterator[Any]]
Nominal = Mapping[str, list[Any]]  # The values that a format declares for a column of categories.


def _is_list(kind: Any) -> bool:
    return bool(re.match("(large_|fixed_size_)?list<", str(getattr(kind, "storage_type", kind))))


def _values(column: Any, name: str, first: int, widths: tuple[int, ...]) -> NDArray[Any]:
    """-> (rows, *widths), with a width for each level of lists. `name` and `first` place faults."""
    column.validate(full=True)
    rows = len(column)
    if column.null_count:
        row = first + column.is_null().to_pylist().index(True)
        raise InputError(f"{name}, row {row} has no value. Fill it in, or remove that row.")
    for width in widths:
        column = getattr(column, "storage", column)
        lengths = column.value_lengths().fill_null(0).to_numpy()
        if len(uneven := np.flatnonzero(lengths != width)):
            raise InputError(
                f"{name}, row {first + uneven[0] * rows // len(column)} has {lengths[uneven[0]]} "
                f"values, but row 0 has {width}. Give every row the same number."
            )
        column = column.flatten()
    return np.asarray(column.to_numpy(zero_copy_only=False)).reshape(rows, *widths)


def _widths(column: Any) -> tuple[int, ...]:
    """The length of the first row's list, of the first list in that, and so on."""
    if not (_is_list(column.type) and len(column)):
        return ()
    items = getattr(column, "storage", column)[:1].flatten()
    return len(items), *_widths(items)


def _array(path: Path, batches: Batches, rows: int, names: list[str], nominal: Nominal) -> Array:
    """One column, or several side by side. Those in `nominal` become one-hot."""

    def read(batch: Any, first: int) -> NDArray[Any]:
        held = {n: _values(batch.column(n), f"{path}:{n}", first, widths) for n in names}
        columns = [v[:, None] == nominal[n] if n in nominal else v for n, v in held.items()]
        return columns[0] if len(columns) == 1 else np.column_stack(columns)

    def chunks() -> Chunks:
        first = 0
        with reading(path):
            for batch in batches(names, chunk_rows(shape)):
                yield read(batch, first)
                first += len(batch)
            if first != rows:
                raise ValueError(f"it has {first} of its {rows} rows")

    with reading(path):
        if (head := next(batches(names, 1), None)) is None:
            return Array((0,), np.dtype(float), lambda: iter(()))
        head.validate(full=True)
        widths = _widths(head.column(0))
        sample = read(head, 0)
        shape = rows, *sample.shape[1:]
        check_expansion(path, names[0], rows * sample.nbytes)
        return Array(shape, sample.dtype, chunks)


@dataclass(frozen=True, kw_only=True)
class _ArrowTable(ArrayFile):
    side_by_side: Callable[[list[str], Nominal], Array]
    nominal: Nominal = field(default_factory=dict)
    free: dict[str, Any] = field(default_factory=dict)  # The types of the columns not yet taken.
    labels: str | None = None  # The column that the format itself says holds them.

    def column(self, role: str, name: str | None) -> InputArray:
        single = [n for n, kind in self.free.items() if not _is_list(kind)]
        name = name or usual_name(role, self.names) or (self.labels if role == "labels" else None)
        name = name or (single[0] if len(single) == 1 else self.usual(role))
        if name is None and len(single) > 1:
            raise InputError(
                f"Which column of {self.path} holds the {role}? Write --{role} {self.path}:NAME. "
                + suggest(role, single)
            )
        name = self.choose(role, name)
        self.free.pop(name, None)
        return super().column(role, name)

    def features(self, name: str | None) -> InputArray:
        from pyarrow import types

        lists = [n for n, kind in self.free.items() if _is_list(kind)]
        if name or lists:
            only = lists[0] if len(lists) == 1 else None
            return super().features(name or usual_name("features", lists) or only)
        spare = spare_names(self.names)
        names = [name for name in self.free if name not in spare]
        for name in names:
            numbers = types.is_floating, types.is_integer, types.is_boolean
            if name not in self.nominal and not any(test(self.free[name]) for test in numbers):
                raise InputError(
                    f"Column {name} of {self.path} holds {self.free[name]} values. If it is no "
                    f"feature, name it as in --labels {name} or --ids {name}."
                )
        header: list[str] = []
        for name in names:
            header += [f"{name}={value}" for value in self.nominal.get(name, ())] or [name]
        if len(header) < 2:
            raise InputError(
                f"{self.path} has no features. Give it a column of lists, or several of numbers."
            )
        joined = ArrayFile(self.path, {"": partial(self.side_by_side, names, self.nominal)})
        return replace(joined.features(""), header=tuple(header))


def _table(path: Path, schema: Any, rows: int, batches: Batches) -> _ArrowTable:
    """The file at `path`, as a part for each column of its `schema`."""
    with reading(path):
        kinds = dict(zip(schema.names, schema.types, strict=True))
        listed = (schema.pandas_metadata or {}).get("index_columns", ())
        indexes = [name for name in kinds if name in listed or INDEX_NAME.fullmatch(name)]
    if len(kinds) < len(schema):
        raise InputError(f"{path} has several columns of one name. Rename them.")
    side_by_side = partial(_array, path, batches, rows)
    return _ArrowTable(
        path,
        {name: partial(side_by_side, [name], {}) for name in kinds},
        index=next(iter(indexes), None),
        side_by_side=side_by_side,
        free={name: kind for name, kind in kinds.items() if name not in indexes},
    )


def _batches_of(tables: Callable[[], Iterable[Any]]) -> Batches:
    """`Batches` from tables or record batches of any size, with all their columns."""

    def batches(names: list[str], rows: int) -> Iterator[Any]:
        import pyarrow

        for table in tables():
            yield from filter(len, pyarrow.table(table.select(names)).to_batches(rows))

    return batches


def open_arrow(path: Path) -> ArrayFile:
    """Arrow's file format, which Feather is, or its stream format, which Hugging Face saves."""
    import pyarrow

    def read() -> Iterator[Any]:
        with pyarrow.memory_map(str(path)) as file:
            if file.read_at(6, 0) == b"ARROW1":
                reader = pyarrow.ipc.open_file(file)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = pyarrow.ipc.open_stream(file)
            for batch in batches:
                batch.validate()
                yield batch

    schema, rows, size = None, 0, 0
    with reading(path):
        for batch in read():
            schema, rows = batch.schema, rows + len(batch)
            size += batch.get_total_buffer_size()
            check_expansion(path, "", size)
    if not rows:
        raise InputError(f"{path} is empty: it has no rows. Check that it was saved whole.")
    return _table(path, schema, rows, _batches_of(read))


def open_parquet(path: Path) -> ArrayFile:
    from pyarrow.parquet import ParquetFile

    opened = partial(ParquetFile, path, buffer_size=2**20, pre_buffer=False)

    def batches(names: list[str], rows: int) -> Iterator[Any]:
        with opened() as file:
            yield from file.iter_batches(rows, columns=names, use_threads=False)

    with reading(path), opened() as file:
        # Not each column's own record: where that is damaged, pyarrow aborts the process.
        groups = map(file.metadata.row_group, range(file.metadata.num_row_groups))
        check_expansion(path, "", sum(group.total_byte_size for group in groups))
        return _table(path, file.schema_arrow, file.metadata.num_rows, batches)


def _json_table(block: list[Line], texts: list[str]) -> Any:
    """The block's table, or pyarrow's reason for having none."""
    import pyarrow.json

    content = "".join(line for _, line in block).encode() + b"\n"
    try:
        return pyarrow.json.read_json(
            pyarrow.BufferReader(content),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(content)),
            pyarrow.json.ParseOptions(pyarrow.schema([(key, "string") for key in texts])),
        )
    except pyarrow.ArrowInvalid as error:
        return re.sub(r" in row \d+", "", str(error))


def _json_rows(path: Path, block: list[Line], texts: list[str]) -> Any:
    """The block's rows as a table. The keys in `texts` stay text, even where they spell dates."""
    import pyarrow

    def fails_by(row: int) -> bool:
        return isinstance(_json_table(block[: row + 1], texts), str)

    if isinstance(table := _json_table(block, texts), str):
        number, _ = block[bisect_left(range(len(block)), True, key=fails_by)]
        raise InputError(
            f"{path}, line {number} cannot be read ({table}). Write one whole object on each "
            "line, with finite numbers, and keep each key to one type."
        )
    while any(map(pyarrow.types.is_struct, table.schema.types)):
        table = table.flatten()
    return table


def open_jsonl(path: Path) -> ArrayFile:
    """An object for each row. A nested value is named by its path, as in data.embedding."""
    import pyarrow

    def blocks() -> Iterator[list[Line]]:
        return iter(partial(next_lines, text_lines(path, verbatim=True), JSON_BLOCK), [])

    def tables() -> Iterator[Any]:
        for block in blocks():
            table = _json_rows(path, block, texts)
            for key in set(schema.names) - set(table.schema.names):
                table = table.append_column(key, pyarrow.nulls(len(table)))
            yield table

    first = next(blocks())
    rows = sum(map(len, blocks()))
    if not re.fullmatch(r"\s*\{.*\}\s*", first[0][1]) or (rows == 1 and ".json" in path.suffixes):
        raise InputError(
            f"{path} is one JSON document, which is not read. Save it as JSON Lines, with an "
            "object on each line: in pandas, to_json(orient='records', lines=True)."
        )
    with reading(path):
        schema = _json_rows(path, first, []).schema
    texts = [f.name for f in schema if f.type in ("string", "timestamp[s]") and "." not in f.name]
    return _table(path, schema, rows, _batches_of(tables))


def _check_arff_rows(path: Path, lines: list[Line]) -> None:
    """scipy would drop the extra values of a long row, and names no line for a short one."""
    width = sum(line[:10].lower() == "@attribute" for _, line in lines)
    for number, line in lines:
        if line.startswith("{"):
            raise InputError(f"{path} is sparse ARFF, which is not read. Save it as LIBSVM or CSV.")
        values = re.sub(r"'[^']*'|\"[^\"]*\"", "text", line).rstrip(", ").count(",") + 1
        if not line.startswith(("@", "%")) and values not in (1, width):  # 1 has tabs for commas.
            raise InputError(
                f"{path}, line {number} has {values} values for {width} attributes. Correct it."
            )


def open_arff(path: Path) -> ArrayFile:
    """Unless another column is named as the labels, they are the last attribute, as in Weka."""
    import pyarrow
    from scipy.io.arff import loadarff

    lines = [(number, line.strip()) for number, line in text_lines(path)]
    _check_arff_rows(path, lines)
    columns: dict[str, Any] = {}
    nominal: dict[str, list[Any]] = {}
    with reading(path, "Correct it, or save it as CSV."):
        rows, attributes = loadarff(io.StringIO("\n".join(line for _, line in lines)))
        for name in attributes:
            (kind, declared), values = attributes[name], np.asarray(rows[name])
            if kind == "nominal":  # Integers, if all its values spell one. '?' is a gap.
                numbers = list(map(as_integer, declared))
                meanings = dict(
                    zip(declared, declared if None in numbers else numbers, strict=True)
                )
                columns[name] = list(map(meanings.get, values.astype(str).tolist()))
                if set(numbers) != {0, 1}:  # Such a column is an indicator already.
                    nominal[name] = list(meanings.values())
            else:
                columns[name] = values.astype("M8[s]" if kind == "date" else float)
        table = pyarrow.table(columns)
    found = _table(path, table.schema, len(table), _batches_of(lambda: [table]))
    return replace(found, nominal=nominal, labels=table.schema.names[-1])
