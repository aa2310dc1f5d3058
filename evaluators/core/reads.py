"""The files that a user's head reads. Its result or checkpoint serves while they are unchanged."""

import hashlib
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import FrameType
from typing import Any

from stream.runtime.hashing import PACKAGES
from stream.runtime.user_code import in_site_packages

_CALLERS_OF_HEADS = ("evaluators.heads.", "evaluators.core.guard")
Marks = dict[str, str | None]  # By path. None is for a file that cannot be read.


def _mark(file: str) -> str | None:
    """An installed file counts by its size and time, and any other by its contents."""
    try:
        if not (path := Path(file)).is_file():
            return None
        if in_site_packages(path):
            return f"{path.stat().st_size} {path.stat().st_mtime_ns}"
        with path.open("rb") as opened:
            return hashlib.file_digest(opened, "sha256").hexdigest()
    except (OSError, ValueError):
        return None


def marks_of(files: Iterable[str]) -> Marks:
    return {file: _mark(file) for file in files}


def unchanged(marks: Mapping[str, str | None]) -> bool:
    return all(_mark(file) == mark for file, mark in marks.items())


def _by_a_head(frame: FrameType | None) -> bool:
    """Whether a head is running, or its file, and not our own code on its behalf."""
    while frame:
        if (module := str(frame.f_globals.get("__name__"))).partition(".")[0] in PACKAGES:
            runs_file = module == "stream.runtime.user_code" and frame.f_code.co_name == "_execute"
            return runs_file or module.startswith(_CALLERS_OF_HEADS)
        frame = frame.f_back
    return False


def watched(named: Iterable[str]) -> Marks:
    """Marks of these files, and from now on of each that a head opens through Python.

    The watch cannot be ended, so it is for a trial's own process.
    """
    marks = marks_of(named)

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or isinstance(arguments[0], int) or arguments[2] & os.O_CREAT:
            return
        file = os.path.abspath(os.fsdecode(arguments[0]))  # noqa: PTH100
        passing = file.startswith(("/proc/", "/sys/")) or "__pycache__" in file
        if not (passing or file in marks) and _by_a_head(sys._getframe(1)):
            marks[file] = _mark(file)

    sys.addaudithook(note)
    return marks
