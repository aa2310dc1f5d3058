"""What a cache folder holds, by name, and its removal. Importing this imports no compiler."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from stream.errors import InputError, suggest
from stream.neighbours.cache import BLOCK_NAME, UNFINISHED_NAME, files_in


def _by_name(folder: Path) -> dict[str, list[Path]]:
    """Only our own files, since --cache may name a folder that holds others."""
    found = defaultdict(list)
    for path in files_in(folder):
        if match := BLOCK_NAME.fullmatch(path.name):
            found[f"{match['name']}-k{match['width']}"].append(path)
        elif UNFINISHED_NAME.fullmatch(path.name):
            found["unfinished"].append(path)
        elif path.suffix == ".result" and len(path.stem) == 32:
            found["results"].append(path)
    return dict(sorted(found.items()))


def _size(path: Path) -> int:
    with suppress(OSError):  # Another run may have just renamed it.
        return path.stat().st_size
    return 0


def holdings(folder: Path) -> list[dict[str, Any]]:
    return [
        {"name": name, "files": len(paths), "bytes": sum(map(_size, paths))}
        for name, paths in _by_name(folder).items()
    ]


def remove(folder: Path, names: Sequence[str]) -> int:
    """Those named, or else all. Returns the bytes freed."""
    held = _by_name(folder)
    for name in names:
        if name not in held:
            hint = suggest(name, held) if held else "It is empty."
            raise InputError(f"{folder} holds no '{name}'. {hint}")
    paths = [path for name in dict.fromkeys(names or held) for path in held[name]]
    freed = sum(map(_size, paths))
    for path in paths:
        path.unlink(missing_ok=True)
    return freed
