"""Notes and progress. Both go to the `replay_stream` logger, or to a bar on a terminal.

Neither is worth a run, so what cannot be written is dropped.
"""

import io
import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta
from typing import TextIO, cast

log = logging.getLogger("replay_stream")
_SECONDS_BETWEEN_LINES = 10
_whole: ContextVar["Task | None"] = ContextVar("whole", default=None)


class Lossy:
    """A text stream that drops whatever it cannot write. In all else it is the stream itself."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with suppress(OSError, ValueError):  # The second is that of a closed file.
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError, ValueError):
            self._stream.flush()

    def isatty(self) -> bool:
        with suppress(OSError, ValueError):
            return self._stream.isatty()
        return False


def lossy_stderr() -> TextIO:
    """Python has no stderr at all if the process was started with it closed."""
    return cast(TextIO, Lossy(sys.stderr or io.StringIO()))


class Task:
    """A step's progress. Time left follows `work`, which need not grow evenly with the rows."""

    def __init__(self, work: float, show: Callable[[float, str], None]) -> None:
        self.status = ""
        self._work, self._show = max(work, 1), show
        self._rows, self._done = 0, 0.0
        # The time, the rows and the work from which the pace is judged.
        self._paced_from: tuple[float, int, float] | None = time.perf_counter(), 0, 0.0

    def resume(self) -> None:
        """Judge the pace from the next advance. Loading saved work tells nothing of it."""
        self._paced_from = None
        self._show(self._share, self._text())

    def advance(self, rows: int, work: float | None = None) -> None:
        self._rows += rows
        self._done += rows if work is None else work
        self._paced_from = self._paced_from or (time.perf_counter(), self._rows, self._done)
        self._show(self._share, self._text())

    @property
    def _share(self) -> float:
        return min(self._done / self._work, 1)

    def _text(self) -> str:
        now = time.perf_counter()
        started, rows, done = self._paced_from or (now, self._rows, self._done)
        elapsed, parts = max(now - started, 1e-6), [f"{self._share:.0%}"]
        if self._rows > rows:
            parts.append(f"{self._rows:,} rows at {(self._rows - rows) / elapsed:,.0f} rows/s")
        elif self._rows:
            parts.append(f"{self._rows:,} rows")
        if self._done > done:
            left = elapsed * (1 - self._share) * self._work / (self._done - done)
            parts.append(f"{timedelta(seconds=round(left))} left")
        return ", ".join(filter(None, [*parts, self.status]))


@contextmanager
def _bar(label: str) -> Iterator[Callable[[float, str], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn
    from rich.table import Column

    label_column = TextColumn("{task.description}", markup=False)
    text_column = TextColumn("{task.fields[text]}", markup=False, table_column=Column())
    with Progress(
        label_column, BarColumn(12), text_column, console=Console(file=lossy_stderr())
    ) as bar:
        task = bar.add_task(label, total=1, text="")
        yield lambda share, text: bar.update(task, completed=share, text=text)


@contextmanager
def _lines(label: str) -> Iterator[Callable[[float, str], None]]:
    shown, unshown = time.monotonic(), ""

    def show(_share: float, text: str) -> None:
        nonlocal shown, unshown
        unshown = text
        if time.monotonic() - shown >= _SECONDS_BETWEEN_LINES:
            log.info("%s: %s", label, text)
            shown, unshown = time.monotonic(), ""

    yield show
    if unshown:
        log.info("%s: %s", label, unshown)


@contextmanager
def progress(label: str, work: float) -> Iterator[Task]:
    if whole := _whole.get():

        def as_status(share: float, _text: str) -> None:
            whole.status = f"{label} {share:.0%}"
            whole.advance(0)

        yield Task(work, as_status)
        whole.status = ""
        return
    on_terminal = log.isEnabledFor(logging.INFO) and lossy_stderr().isatty()
    with (_bar if on_terminal else _lines)(label) as show:
        yield Task(work, show)


@contextmanager
def progress_of_steps(label: str, work: float) -> Iterator[Task]:
    """One line for many steps, whose own progress shows as its status."""
    with progress(label, work) as task:
        token = _whole.set(task)
        try:
            yield task
        finally:
            _whole.reset(token)
