"""From a text file's bytes to its lines, and from lines to fields."""

import codecs
import csv
import unicodedata
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path

from stream.errors import InputError

MAX_LINE = 2**24
WHITESPACE, NO_SEPARATOR = " ", "\n"
Line = tuple[int, str]  # Numbered from 1, as in an editor.
# No-break spaces, the minus sign and full-width digits: they look the same, so they mean the same.
_LOOK_ALIKES = {0xA0: " ", 0x202F: " ", 0x2212: "-"} | {0xFEE0 + ord(c): c for c in "-.0123456789"}
_NOT_TEXT = {
    (b"\x1f\x8b", b"BZh91AY", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"): "is compressed. Unpack it first.",
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): (
        "is a pickle, and those are never loaded. Save it as .npy, .npz or text."
    ),
    (b"\xd0\xcf\x11\xe0",): "is a spreadsheet. Save it as CSV.",
    (b"version https://git-lfs",): "is a Git LFS pointer, not the data. Run git lfs pull.",
}


def text_lines(path: Path, verbatim: bool = False) -> Iterator[Line]:
    """The lines that are not blank, each after its number."""
    with path.open("rb") as file:
        start = file.read(32)
    for marks, problem in _NOT_TEXT.items():
        if start.startswith(marks):
            raise InputError(f"{path} {problem}")
    wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    with path.open(encoding="utf-16" if wide else "utf-8-sig", errors="replace") as text:
        for number, line in enumerate(iter(partial(text.readline, MAX_LINE + 1), ""), 1):
            if "\ufffd" in line or "\0" in line:
                raise InputError(
                    f"{path}, line {number}: this is not UTF-8 text. Save the file as UTF-8."
                )
            if len(line) > MAX_LINE:
                raise InputError(
                    f"{path}, line {number} passes the limit of {MAX_LINE:,} characters. "
                    "Write a line for each row."
                )
            if not (verbatim or line.isascii()):
                line = unicodedata.normalize("NFC", line.translate(_LOOK_ALIKES))
            if not line.isspace():
                yield number, line


def records(
    lines: Iterable[Line], separator: str, strict: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """The fields of each line that has any. A quoted field may run over several lines.

    With `strict`, a stray quote raises csv.Error, where it would swallow the lines below it.
    """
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
