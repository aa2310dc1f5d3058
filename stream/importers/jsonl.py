"""JSON Lines: an object for each row. A nested value is named by its path, as in data.embedding."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stream.errors import InputError
from stream.importers.arrays import ArrayFile, reading
from stream.importers.arrow import arrow_table, batches_of
from stream.importers.text import Line, line_blocks, text_lines


def is_json(lines: list[Line]) -> bool:
    """Whether a file's first lines open an object, or a list of objects or of lists."""
    start = "".join(line[:80] for _, line in lines[:3])
    return bool(re.match(r'\s*(\{\s*"[^"]*"\s*:|\[\s*\{|\[\s*\[[^\[\]]*(\]\s*,|$)|\[\s*\n)', start))


def _read(block: list[Line], texts: list[str]) -> Any:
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


def _parsed(path: Path, block: list[Line], texts: list[str]) -> Any:
    """The block's rows as a table. The keys in `texts` stay text, even where they spell dates."""
    import pyarrow

    def fails_by(row: int) -> bool:
        return isinstance(_read(block[: row + 1], texts), str)

    if isinstance(table := _read(block, texts), str):
        number, _ = block[bisect_left(range(len(block)), True, key=fails_by)]
        raise InputError(
            f"{path}, line {number} cannot be read ({table}). Write one whole object on each "
            "line, with finite numbers, and keep each key to one type."
        )
    while any(map(pyarrow.types.is_struct, table.schema.types)):
        table = table.flatten()
    return table


def open_jsonl(path: Path) -> ArrayFile:
    import pyarrow

    def blocks() -> Iterator[list[Line]]:
        return line_blocks(text_lines(path, verbatim=True))

    def tables() -> Iterator[Any]:
        for block in blocks():
            table = _parsed(path, block, texts)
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
        schema = _parsed(path, first, []).schema
    texts = [f.name for f in schema if f.type in ("string", "timestamp[s]") and "." not in f.name]
    return arrow_table(path, schema, rows, batches_of(tables))
