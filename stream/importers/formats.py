"""Telling what kind of input a file is: by its content, or if that is damaged, by its suffix."""

import re
from collections.abc import Callable, Collection
from dataclasses import replace
from itertools import islice
from pathlib import Path

import h5py

from stream.importers.arrays import ArrayFile, zip_entries
from stream.importers.delimited import DelimitedFile
from stream.importers.hdf5 import open_hdf5
from stream.importers.interface import NO_HINTS, Hints, InputFile
from stream.importers.matlab import open_matlab
from stream.importers.npz import NPY_MAGIC, open_compressed_npy, open_npy, open_npz
from stream.importers.pytorch import OLD_MAGIC, open_pytorch, open_safetensors
from stream.importers.sparse import open_libsvm, open_matrix_market
from stream.importers.text import text_lines, unpacked
from stream.importers.typed import open_arff, open_arrow, open_jsonl, open_parquet

_Opener = Callable[[Path], ArrayFile]
_SNIFFED_LINES = 20
_ARFF = re.compile(r"(\s*%.*\n)*\s*@relation", re.IGNORECASE)
_LIBSVM_ROW = re.compile(r"\s*[-+]?[0-9.]+([eE][-+]?[0-9]+)?(\s+(qid|[0-9]+):[^\s:]+)*\s*(#.*)?\n?")
# An object, or a list of objects or of lists.
_JSON = re.compile(r'\s*(\{\s*"[^"]*"\s*:|\[\s*\{|\[\s*\[[^\[\]]*(\]\s*,|$)|\[\s*\n)')
_BY_START: dict[bytes | tuple[bytes, ...], _Opener] = {
    (b"MATLAB 5.0", b"MATLAB 7.3"): open_matlab,
    NPY_MAGIC: open_npy,
    OLD_MAGIC: open_pytorch,
    b"PAR1\x15": open_parquet,
    (b"ARROW1\0", b"\xff\xff\xff\xff"): open_arrow,
}
_BY_SUFFIX: dict[str, _Opener] = {
    ".mat": open_matlab,
    ".npy": open_npy,
    ".parquet": open_parquet,
    ".safetensors": open_safetensors,
}


def _binary_format(path: Path) -> _Opener | None:
    with path.open("rb") as file:
        start = file.read(32)
    if start.startswith(b"PK\x03\x04"):
        names = [member.filename for member in zip_entries(path)]
        if any(name.endswith("/data.pkl") for name in names):
            return open_pytorch
        if any(name.endswith(".npy") for name in names):
            return open_npz
    for marks, opener in _BY_START.items():
        if start.startswith(marks):
            return opener
    if start[4:9] == b"\0\0\0\0{":  # The length of a header, and the header's JSON.
        return open_safetensors
    if path.suffix.lower() in _BY_SUFFIX and not start.startswith(b"version https://git-lfs"):
        return _BY_SUFFIX[path.suffix.lower()]
    if h5py.is_hdf5(path):
        return open_hdf5
    with unpacked(path) as content:
        return open_compressed_npy if content.peek().startswith(NPY_MAGIC) else None


def _text_format(path: Path) -> _Opener | None:
    """None for delimited text."""
    lines = [line for _, line in islice(text_lines(path), _SNIFFED_LINES)]
    suffixes = {suffix.lower() for suffix in path.suffixes[-2:]}
    if not lines:
        return None
    if lines[0].startswith("%%MatrixMarket"):
        return open_matrix_market
    if _ARFF.match("".join(lines)) or ".arff" in suffixes:
        return open_arff
    rows = [line for line in lines if not line.startswith("#")]
    paired = any(row.count(":") > 1 for row in rows) and all(map(_LIBSVM_ROW.fullmatch, rows))
    if paired or suffixes & {".libsvm", ".svmlight"}:
        return open_libsvm
    is_json = _JSON.match("".join(line[:80] for line in lines[:3])) or ".json" in suffixes
    return open_jsonl if is_json else None


def open_input(
    path: Path, hints: Hints = NO_HINTS, one_column: bool = False, wanted: Collection[str] = ()
) -> InputFile:
    """For delimited text, `one_column` and the `wanted` column names help to find its layout."""
    if opener := _binary_format(path) or _text_format(path):
        return replace(opener(path), hints=hints)
    return DelimitedFile(path, hints, one_column=one_column, wanted=wanted)
