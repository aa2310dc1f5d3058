"""Which files of a folder are ours, and so may be replaced; and replacing a report."""

import re
from collections.abc import Iterable
from pathlib import Path

from stream.errors import InputError
from stream.runtime.atomic import replacing_together
from stream.runtime.formats import DAMAGE, NewerFormat, read_json

PAGE = "report.html"
GENERATOR = '<meta name="generator" content="replay-stream">'
_STEMS = (
    *("leaderboard", "differences", "paper", "classes", "worst_classes", "blind", "search"),
    *("a_t", "windowed", "ir_h", "delay", "cost", "recall"),
)
_NAME = re.compile(rf"({'|'.join(_STEMS)})(-data\d+)?(-run\d+|-delay\d+)?\.(pdf|png|csv|md|tex)")
_INSIDE = re.compile(r"((figures|tables)/)?[^/]+")


def check_page(folder: Path) -> None:
    if (page := folder / PAGE).exists():
        with page.open("rb") as file:
            if GENERATOR.encode() not in file.read(1000):
                raise InputError(f"{page} is not from replay-stream. Move it, or change --out.")


def check_ours(path: Path, known: int, field: str, what: str) -> None:
    """Raise unless `path` is absent, or JSON of a known format that has `field`."""
    try:
        ours = not path.exists() or field in read_json(path, known)
    except NewerFormat:
        raise
    except DAMAGE:
        ours = False
    if not ours:
        raise InputError(f"{path} is not from {what}. Move it, or change --out.")


def report_paths(folder: Path) -> list[Path]:
    """Of a replay's report, the page first."""
    inside = [*folder.glob("figures/*"), *folder.glob("tables/*")]
    return [folder / PAGE, *(path for path in inside if _NAME.fullmatch(path.name))]


def write_files(folder: Path, made: dict[str, bytes], stale: Iterable[Path]) -> None:
    """The page is last in `made` and first in `stale`. The caller holds the folder."""
    if odd := [name for name in made if not _INSIDE.fullmatch(name)]:
        raise ValueError(f"{odd[0]!r} cannot name a file")
    with replacing_together(stale) as staged:
        for name, content in made.items():
            staged(folder / name).write_bytes(content)
