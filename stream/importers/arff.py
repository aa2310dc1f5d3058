"""ARFF, the format of Weka, MOA and OpenML, as scipy reads it."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream.errors import InputError
from stream.importers.arrays import ArrayFile, reading
from stream.importers.arrow import arrow_table, batches_of
from stream.importers.text import Line, text_lines
from stream.store.columns import as_integer


def is_arff(lines: list[Line]) -> bool:
    """Whether the first line that is no comment names a relation."""
    first = next((line for _, line in lines if not line.lstrip().startswith("%")), "")
    return first.lstrip().lower().startswith("@relation")


def _column(values: NDArray[Any]) -> Any:
    """A nominal attribute becomes integers if all its values spell one, and '?' is a gap."""
    import pyarrow

    if values.dtype.kind != "S":
        return pyarrow.array(values.astype("M8[s]" if values.dtype.kind == "M" else values.dtype))
    texts = values.astype(str).tolist()
    meanings: dict[str, Any] = {text: as_integer(text) for text in set(texts) - {"?"}}
    if None in meanings.values():
        meanings = {text: text for text in meanings}
    return pyarrow.array(list(map(meanings.get, texts)))


def open_arff(path: Path) -> ArrayFile:
    """Unless another column is named as the labels, they are the last attribute, as in Weka."""
    import pyarrow
    from scipy.io.arff import loadarff

    lines = [line.strip() for _, line in text_lines(path)]
    remedy = "Save it as CSV, or as LIBSVM if it is sparse."
    if any(line.startswith("{") for line in lines):
        raise InputError(f"{path} is sparse ARFF, which is not read. {remedy}")
    with reading(path, remedy):
        rows, _ = loadarff(io.StringIO("\n".join(lines)))
        table = pyarrow.table({name: _column(np.asarray(rows[name])) for name in rows.dtype.names})
    last = table.schema.names[-1]
    return arrow_table(path, table.schema, len(table), batches_of(lambda: [table]), labels=last)
