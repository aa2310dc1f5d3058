"""Digests of settings and of our own source, from which every cache key is made."""

import hashlib
import json
import re
from functools import cache
from pathlib import Path
from typing import Any

PACKAGES = ("stream", "extract", "evaluators")
_ROOT = Path(__file__).parents[2]
_OUR_IMPORT = re.compile(
    rf"^from ((?:{'|'.join(PACKAGES)})[\w.]*) import (\([^)]*\)|.*)".encode(), re.MULTILINE
)


def digest_of(*parts: object) -> str:
    """A short hash of values that JSON can hold. Stored graphs are keyed by it: never change it."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def array_digest(array: Any) -> str | None:
    """A hash of a contiguous array's bytes. None stays None."""
    return None if array is None else hashlib.sha256(array.data).hexdigest()


@cache
def _module(path: Path) -> tuple[str, list[Path]]:
    """The hash of a source file, and those of our modules that it imports at its top level."""
    source, imported = path.read_bytes(), []
    for module, names in _OUR_IMPORT.findall(source):
        base = _ROOT.joinpath(*module.decode().split("."))
        if base.is_dir():  # The names may be modules of that package.
            imported += [base / f"{name}.py" for name in re.findall(r"\w+", names.decode())]
        else:
            imported.append(base.with_suffix(".py"))
    return hashlib.sha256(source).hexdigest(), list(filter(Path.is_file, imported))


@cache
def source_digest(file: Path | None = None) -> str:
    """A hash of `file` and of every module of ours that it imports, directly or not.

    Without a file it covers the whole project, since two checkouts can carry one version number.
    """
    waiting = [file] if file else [p for name in PACKAGES for p in (_ROOT / name).rglob("*.py")]
    hashes: dict[Path, str] = {}
    while waiting:
        if (path := waiting.pop()) not in hashes:
            hashes[path], imported = _module(path)
            waiting += imported
    return digest_of(sorted(hashes.values()))
