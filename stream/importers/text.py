"""From a text file's bytes to its lines, and from lines to fields."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path

from stream.errors import InputError
from stream.importers.arrays import check_expansion, most_unpacked
from stream.importers.compression import decompressed
from stream.importers.unread import not_text, refuse_unread

MAX_LINE = 2**24
BLOCK_CHARACTERS = 2**22
WHITESPACE, NO_SEPARATOR = " ", "\n"
Line = tuple[int, str]  # Numbered from 1, as in an editor.
# No-break spaces, the minus sign and full-width digits: they look the same, so they mean the same.
_LOOK_ALIKES = {0xA0: " ", 0x202F: " ", 0x2212: "-"} | {0xFEE0 + ord(c): c for c in "-.0123456789"}
_OPENING_QUOTE = re.compile(r'(^|[\s,;|])"')
_LONGEST_QUOTED = 2**17  # Characters in a field that runs over several lines.


def text_lines(path: Path, verbatim: bool = False) -> Iterator[Line]:
    """The lines that are not blank, each after its number.

    Unless `verbatim`, characters that look the same are made the same.
    """
    with decompressed(path) as file:
        refuse_unread(path, file.peek())
        text = io.TextIOWrapper(file, json.detect_encoding(file.peek()), errors="replace")
        size, allowed = 0, most_unpacked(path)
        for number, line in enumerate(iter(partial(text.readline, MAX_LINE + 1), ""), 1):
            if "\ufffd" in line or "\0" in line:
                raise not_text(path, number, line)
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
            if not line.isspace():
                yield number, line


def line_blocks(lines: Iterable[Line], rows: int | None = None) -> Iterator[list[Line]]:
    """Runs of `rows` rows, or else of about BLOCK_CHARACTERS. None ends inside a quoted field."""
    block: list[Line] = []
    size = count = quoted_until = 0
    for number, line in lines:
        block.append((number, line))
        size += len(line)
        if '"' in line and line.count('"') % 2:
            opens = not quoted_until and _OPENING_QUOTE.search(line)
            quoted_until = size + _LONGEST_QUOTED if opens else 0
        if size < quoted_until:
            continue
        count, quoted_until = count + 1, 0
        if count == rows or (rows is None and size >= BLOCK_CHARACTERS):
            yield block
            block, size, count = [], 0, 0
    if block:
        yield block


def records(
    lines: Iterable[Line], separator: str, strict: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """The fields of each line that has any. A quoted field may run over several lines.

    With `strict`, a stray quote raises csv.Error, where it would swallow the lines below it.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))  # A field may be a whole vector.
    remaining = iter(lines)
    for number, line in remaining:
        if '"' in line:
            text = line.replace("\t", " ").strip() + "\n" if separator == WHITESPACE else line
            reader = csv.reader(
                chain([text], (more for _, more in remaining)),
                delimiter="\0" if separator == NO_SEPARATOR else separator,
                skipinitialspace=True,
                strict=strict and line.count('"') % 2 == 1,
            )
            fields = next(reader)
        else:
            fields = line.split() if separator == WHITESPACE else line.rstrip("\n").split(separator)
        if any(map(str.strip, fields)):
            yield number, fields


def ragged_rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """For lists whose lines differ in length: the filled fields of each line that has any."""
    for number, line in text_lines(path):
        separator = next((mark for mark in "\t;,|" if mark in line.strip()), WHITESPACE)
        try:
            rows = [fields for _, fields in records([(number, line.strip())], separator)]
        except csv.Error:
            rows = [[line]]
        for fields in rows:
            yield number, [field.strip() for field in fields if field.strip()]
