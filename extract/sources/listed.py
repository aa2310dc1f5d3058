"""Images that a list names by path: keeping paths below their root, and finding them in zips."""

import os
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from extract.sources.archives import zip_members
from extract.sources.source import Location, Row, Source, digest_of_file, digest_of_texts
from stream.errors import InputError
from stream.store.columns import Place

_ESCAPES = re.compile(r"/|\.\.(/|$)|[A-Za-z]:/")


def below(root: Path, text: str, place: Place, row: int) -> str:
    """A listed path in its plain form, relative to `root`."""
    path = posixpath.normpath(text.strip().replace("\\", "/"))
    if path.startswith("/"):
        for base in (os.path.abspath(root), os.path.realpath(root)):  # noqa: PTH100
            if path.startswith(prefix := base.rstrip("/") + "/"):
                return path.removeprefix(prefix).lstrip("/")
    if _ESCAPES.match(path):
        raise InputError(
            f"{place(row)}: '{text}' leads outside {root}. Write paths relative to the images' "
            "folder, or pass --images with a folder that holds them all."
        )
    return path


def zips_at(root: Path) -> list[Path]:
    return [root] if root.is_file() else sorted(root.glob("[!.]*.[zZ][iI][pP]"))


def _members(root: Path, zips: Sequence[Path]) -> Iterator[tuple[str, Location]]:
    for path in zips:
        if path == root:
            yield from zip_members(path, "")
            continue
        folder = f"{path.stem}/"  # X.zip stands for X/, whether or not its members say so.
        for name, location in zip_members(path, path.name):
            yield folder + name, location
            if name.startswith(folder):
                yield name, location


def listed_source(
    kind: str,
    lists: Sequence[Path],
    rows: Callable[[], Iterator[Row]],
    root: Path,
    zips: Sequence[Path],
) -> Source:
    sizes = (f"{path.name} {path.stat().st_size}" for path in zips)
    fingerprint = digest_of_texts([*map(digest_of_file, lists), *sizes])
    return Source(kind, root, fingerprint, rows, members=lambda: _members(root, zips))
