"""What runs inside a Dask worker: the check that it shares our code and files, and one unit."""

import hashlib
import logging
import pickle
import threading
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from stream.errors import InputError
from stream.runtime.hashing import source_digest
from stream.runtime.machine import usable_threads
from stream.runtime.progress import log

_HEAD_BYTES, _MOST_ENTRIES = 2**20, 1000
_one_at_a_time = threading.Lock()
_functions: dict[str, Callable[[Any], Any]] = {}  # That of the latest run, by the run's name.
_current = threading.local()


def unit_threads() -> int:
    """How many threads the calling unit may use: all its worker's, or else all the process's."""
    return getattr(_current, "threads", None) or usable_threads()


def looks(path: Path) -> str:
    """A file's size and start, or those of the files at the top of a folder."""
    if path.is_dir():
        entries = list(islice(path.iterdir(), _MOST_ENTRIES + 1))
        files = sorted(entries) if len(entries) <= _MOST_ENTRIES else []
        return " ".join(looks(file) for file in files if file.is_file())
    with path.open("rb") as file:
        return f"{path.stat().st_size}:{hashlib.sha256(file.read(_HEAD_BYTES)).hexdigest()}"


class Sight(NamedTuple):
    """A file or folder as the command sees it."""

    path: Path
    witness: Path  # The path itself, or a file put there for this check.
    looks: str


@dataclass(frozen=True)
class Shared:
    """What every worker must have in common with the command."""

    code: str
    sights: list[Sight]

    def complaint(self) -> str:
        """How this process differs, to follow its name; empty if it does not."""
        if source_digest() != self.code:
            return "has another version of replay-stream"
        for path, witness, expected in self.sights:
            try:
                path.stat()
                if not witness.exists() or looks(witness) != expected:
                    return f"sees a different {path}"
            except OSError:
                return f"cannot see {path}"
        return ""


class Outcome(NamedTuple):
    """What a worker sends back for a unit."""

    worker: str
    result: Any
    error: Exception | None
    warnings: list[str]


class _Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


def do_unit(run: str, shared: Shared, function: bytes, unit: Any) -> Outcome:
    from distributed import get_worker

    worker, warnings = get_worker(), _Warnings()
    with _one_at_a_time:
        _current.threads = worker.state.nthreads
        log.addHandler(warnings)
        try:
            if run not in _functions:
                if complaint := shared.complaint():  # It may have joined after the first check.
                    raise InputError(f"It {complaint}. Stop it, and run the command again.")
                _functions.clear()
                _functions[run] = pickle.loads(function)
            return Outcome(str(worker.name), _functions[run](unit), None, warnings.messages)
        except (InputError, OSError, MemoryError) as error:
            return Outcome(str(worker.name), None, error, warnings.messages)
        finally:
            log.removeHandler(warnings)


def forget(run: str) -> None:
    _functions.pop(run, None)
