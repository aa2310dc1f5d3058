"""ARFF, the format of Weka, MOA and OpenML, as scipy reads it."""

import io
import re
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


def _check_rows(path: Path, lines: list[Line]) -> None:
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
    _check_rows(path, lines)
    with reading(path, "Correct it, or save it as CSV."):
        rows, _ = loadarff(io.StringIO("\n".join(line for _, line in lines)))
        table = pyarrow.table({name: _column(np.asarray(rows[name])) for name in rows.dtype.names})
    last = table.schema.names[-1]
    return arrow_table(path, table.schema, len(table), batches_of(lambda: [table]), labels=last)
