"""Which files of a folder are the report of a replay, and so may be replaced."""

import re
from pathlib import Path

from stream.errors import InputError

PAGE = "report.html"
GENERATOR = '<meta name="generator" content="replay-stream">'
_STEMS = (
    *("leaderboard", "differences", "paper", "classes", "worst_classes", "blind", "search"),
    *("a_t", "windowed", "ir_h", "delay", "cost", "recall"),
)
_NAME = re.compile(rf"({'|'.join(_STEMS)})(-data\d+)?(-run\d+|-delay\d+)?\.(pdf|png|csv|md|tex)")


def check_page(folder: Path) -> None:
    if (page := folder / PAGE).exists():
        with page.open("rb") as file:
            if GENERATOR.encode() not in file.read(1000):
                raise InputError(f"{page} is not from replay-stream. Move it, or change --out.")


def report_paths(folder: Path) -> set[Path]:
    inside = [*folder.glob("figures/*"), *folder.glob("tables/*")]
    return {folder / PAGE, *(path for path in inside if _NAME.fullmatch(path.name))}
