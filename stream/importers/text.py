"""The lines of a text file or a workbook, and their fields."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import unicodedata
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import IO, Any

from stream.errors import InputError
from stream.importers.arrays import ZIP_METHODS, check_expansion, most_unpacked, reading

MAX_LINE = 2**24
WHITESPACE, NO_SEPARATOR = " ", "\x1f"
Line = tuple[int, str]  # Numbered from 1, as in an editor.
Record = tuple[int, list[str]]  # A line's number, and its fields.
# No-break spaces, the minus sign and full-width digits: they look the same, so they mean the same.
_LOOK_ALIKES = {0xA0: " ", 0x202F: " ", 0x2212: "-"} | {0xFEE0 + ord(c): c for c in "-.0123456789"}
_NO_DATA = {
    rb"\x80[\x02-\x05]": "a pickle, and those are never loaded. Save its rows as .npz or CSV.",
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Run git lfs pull.",
    rb"(?i)\s*<(!doctype|html|\?xml)": "a web page or XML. Download the data, or save it as CSV.",
}
_ENCODING = ContextVar("encoding", default="UTF-8")


@contextmanager
def text_encoding(name: str | None) -> Iterator[None]:
    """Text files are read in this encoding meanwhile, unless a byte-order mark names another."""
    try:
        io.TextIOWrapper(io.BytesIO(), name := name or _ENCODING.get())
    except LookupError:
        raise InputError(f"Unknown encoding '{name}'. Give one such as cp1252 or gbk.") from None
    token = _ENCODING.set(name)
    try:
        yield
    finally:
        _ENCODING.reset(token)


def _only_member(file: IO[bytes]) -> IO[bytes]:
    archive = zipfile.ZipFile(file)
    members = [m for m in archive.infolist() if not (m.is_dir() or "__MACOSX/" in m.filename)]
    if len(members) != 1 or members[0].compress_type not in ZIP_METHODS:
        raise InputError(f"{file.name} is an archive, and not of one deflated file. Unpack it.")
    return archive.open(members[0])


def _by_arrow(codec: str, file: IO[bytes]) -> Any:
    import pyarrow

    return pyarrow.input_stream(file, codec)


_UNPACKERS: dict[str, Any] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _only_member,
    ".zst": partial(_by_arrow, "zstd"),
    ".lz4": partial(_by_arrow, "lz4"),
}


def is_workbook(path: Path) -> bool:
    return path.suffix.lower() in (".xlsx", ".xlsm")


@lru_cache(maxsize=2)  # A table is gone through several times.
def _sheet(path: Path, content: bytes) -> bytes:
    """A workbook's one sheet of rows, as tab-separated text with a byte-order mark."""
    import pandas

    members = zipfile.ZipFile(io.BytesIO(content)).infolist()
    check_expansion(path, "", sum(member.file_size for member in members), "save it as CSV")
    with warnings.catch_warnings(action="ignore"):  # They concern styles.
        sheets = pandas.read_excel(
            io.BytesIO(content), None, header=None, dtype=object, na_filter=False, engine="openpyxl"
        )
    longest = max(map(len, sheets.values()))
    has_table = any(sheet.shape[1] > 1 for sheet in sheets.values())
    # Beside a table, a sheet with one shorter column holds notes.
    filled = {
        name: sheet
        for name, sheet in sheets.items()
        if sheet.size and not (has_table and sheet.shape[1] == 1 and len(sheet) < longest)
    }
    if len(filled) > 1:
        raise InputError(
            f"{path} has several sheets ({', '.join(filled)}). Save the one with the rows alone."
        )
    tables = (sheet.to_csv(sep="\t", header=False, index=False) for sheet in filled.values())
    return "".join(tables).encode("utf-8-sig")


@contextmanager
def unpacked(path: Path) -> Iterator[io.BufferedReader]:
    """A file's content. Its ending says whether it is compressed, or a workbook."""
    with path.open("rb") as file, reading(path):
        content: Any = file
        if is_workbook(path):
            content = io.BytesIO(_sheet(path, file.read()))
        elif unpack := _UNPACKERS.get(path.suffix.lower()):
            content = unpack(file)
        with io.BufferedReader(content, 2**16) as buffered:
            yield buffered


def _not_text(path: Path, number: int, text: str, encoding: str) -> InputError:
    if re.search(r"[\0-\x08\x0e-\x1a]", text):
        return InputError(
            f"{path}, line {number}: this is binary data of no format that is read. Unpack it, or "
            "save its rows as .npy, .npz, Parquet, .xlsx or CSV."
        )
    return InputError(
        f"{path}, line {number}: this is not {encoding} text. Save the file as UTF-8, or name its "
        "encoding, as in --encoding cp1252."
    )


def text_lines(path: Path, verbatim: bool = False) -> Iterator[Line]:
    """The lines that are neither blank nor a Markdown fence, each after its number.

    Unless `verbatim`, characters that look the same are made the same.
    """
    with unpacked(path) as file:
        for mark, what in _NO_DATA.items():
            if re.match(mark, file.peek()):
                raise InputError(f"{path} is {what}")
        marked = json.detect_encoding(file.peek())
        text = io.TextIOWrapper(file, _ENCODING.get() if marked == "utf-8" else marked, "replace")
        size, allowed = 0, most_unpacked(path)
        for number, line in enumerate(iter(partial(text.readline, MAX_LINE + 1), ""), 1):
            if "\ufffd" in line or "\0" in line:
                raise _not_text(path, number, line + text.read(256), text.encoding)
            if len(line) > MAX_LINE:
                raise InputError(
                    f"{path}, line {number} passes the limit of {MAX_LINE:,} characters. "
                    "Write a line for each row."
                )
            size += len(line)
            if size > allowed:
                check_expansion(path, "", size, "unpack it first")
            if not (verbatim or line.isascii()):
                line = unicodedata.normalize("NFC", line.translate(_LOOK_ALIKES))
            if not (line.isspace() or line.startswith("```")):
                yield number, line


def next_lines(lines: Iterator[Line], characters: int) -> list[Line]:
    """The fewest lines that have so many characters, or all that are left."""
    taken = []
    for line in lines:
        taken.append(line)
        if (characters := characters - len(line[1])) <= 0:
            break
    return taken


def _cut(texts: Iterable[str], separator: str, strict: bool = False) -> list[str]:
    """The fields of the first row. It takes only the lines that the row has."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))  # A field may be a whole vector.
    if separator == WHITESPACE:
        texts = (text.replace("\t", " ").strip() + "\n" for text in texts)
    return next(csv.reader(texts, delimiter=separator, skipinitialspace=True, strict=strict))


def fields_of(row: str, separator: str, more: Iterable[str] = ()) -> list[str]:
    """A quoted field that is still open runs on into the lines of `more`."""
    if '"' in row:
        return _cut(chain([row], more), separator)
    return row.split() if separator == WHITESPACE else row.rstrip("\n").split(separator)


def records(lines: Iterable[Line], separator: str) -> Iterator[Record]:
    """The fields of each row that has any, however many they are."""
    remaining = iter(lines)
    for number, line in remaining:
        fields = fields_of(line, separator, (more for _, more in remaining))
        if any(fields := list(map(str.strip, fields))):
            yield number, fields


def whole_row(path: Path, first: Line, rest: Iterator[Line], separator: str) -> str:
    """A line, with those of `rest` that a quoted field runs over. A stray quote is refused."""
    taken = []

    def texts() -> Iterator[str]:
        for _, text in chain([first], rest):
            taken.append(text)
            yield text

    try:
        _cut(texts(), separator, strict=True)
    except csv.Error:
        raise InputError(
            f"{path}, line {first[0]}: a quote opens and never closes. Correct it."
        ) from None
    return "".join(taken)
