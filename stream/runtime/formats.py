"""Reading and writing our own files. Each carries a format number, and a newer one is refused."""

import errno
import hashlib
import json
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream.errors import InputError
from stream.runtime.atomic import replacing
from stream.runtime.limits import MAX_JSON_BYTES, check_limit

# What reading or using a file raises when it is absent, or is not as it was written.
DAMAGE = (
    *(ValueError, LookupError, TypeError, AttributeError, ArithmeticError),
    *(EOFError, RuntimeError, FileNotFoundError, zipfile.BadZipFile),
)
Arrays = Mapping[str, NDArray[Any]]


class NewerFormat(InputError):
    """A file of a later release. It is not damaged, so it is neither removed nor written over."""


def check_format(path: Path, found: object, known: int) -> None:
    if type(found) is not int or found < 1:
        raise ValueError(f"{found!r:.40} is not a format")
    if found > known:
        raise NewerFormat(
            f"{path} was written by a newer version: it has format {found}, and this one reads "
            f"up to format {known}. Upgrade replay-stream."
        )


@contextmanager
def reading(path: Path, remedy: str) -> Iterator[None]:
    """Blames `path` for what goes wrong in the block."""
    try:
        yield
    except InputError:
        raise
    except DAMAGE as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise InputError(f"{path} is damaged ({cause:.200}). {remedy}") from None


def read_json(path: Path, known: int) -> dict[str, Any]:
    check_limit(str(path), path.stat().st_size, "bytes", MAX_JSON_BYTES, "Restore it from a copy.")
    content: dict[str, Any] = json.loads(path.read_bytes())
    check_format(path, content["format"], known)
    return content


def json_digest(content: object) -> str:
    """A hash of JSON values, however they are laid out."""
    plain = json.loads(json.dumps(content))
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()


def write_sealed(path: Path, version: int, content: dict[str, Any]) -> None:
    """Write JSON with a checksum, so that its reader need not check each field."""
    with replacing(path) as temporary:
        seal = {"format": version, "checksum": json_digest(content)}
        temporary.write_text(json.dumps(seal | content))


def read_sealed(path: Path, known: int) -> dict[str, Any]:
    content = read_json(path, known)
    del content["format"]
    if content.pop("checksum") != json_digest(content):
        raise ValueError("it does not match its checksum")
    return content


def write_arrays(path: Path, version: int, arrays: Arrays) -> None:
    """Write an .npz file. `format` is last, as a damaged zip directory can end early unnoticed."""
    with path.open("wb") as file:
        np.savez(file, allow_pickle=False, **arrays, format=version)


def read_arrays(path: Path, known: int) -> dict[str, NDArray[Any]]:
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                # numpy checks only members that it reads to the end, which a bad shape prevents.
                if any(one.compress_type for one in archive.infolist()) or archive.testzip():
                    raise ValueError(f"{path.name} does not match its checksums")
        except OSError as error:
            if error.errno == errno.EINVAL:
                raise ValueError(f"{path.name} points outside itself") from None
            raise
        file.seek(0)
        with np.lib.npyio.NpzFile(file, allow_pickle=False) as saved:
            check_format(path, saved["format"].item(), known)
            return {name: saved[name] for name in saved if name != "format"}


def write_npy(path: Path, array: NDArray[Any]) -> None:
    """Write a .npy file. Unlike `np.save`, this says why a write fails."""
    array = np.ascontiguousarray(array)
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
        file.write(array.data)


def as_text_cell(text: str) -> str:
    """`text`, with a leading apostrophe if a spreadsheet would otherwise run it as a formula."""
    return f"'{text}" if text.startswith(tuple("=+-@\t\r")) else text
