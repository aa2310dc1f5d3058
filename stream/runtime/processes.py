"""Work in a process of its own, so that users' code shares no state with other work.

A fork starts at once, and needs nothing pickled. It is made from a new thread, since GNU OpenMP
hangs in the fork of a thread that has used it. Where no fork is safe, the work is pickled for a
new interpreter. Either way, what the process prints or logs is said by the calling one.
"""

import gc
import io
import json
import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
import warnings
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NoReturn, TypeVar

from stream.runtime.progress import log

R = TypeVar("R")
Tell = Callable[[Any], None]  # Sends news of the work, such as its progress, to the caller.
_SERVE = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[2]); "
    "from stream.runtime.processes import serve; serve(int(sys.argv[1]))"
)


@dataclass(frozen=True)
class Died:
    """Stands for the result of a process that ended without one."""

    status: int  # Negative for a signal.

    def __str__(self) -> str:
        if self.status >= 0:
            return f"Its process exited with status {self.status}."
        hint = " It may have run out of memory." if self.status == -signal.SIGKILL else ""
        return f"Its process was ended by a signal ({signal.strsignal(-self.status)}).{hint}"


def fork_is_safe() -> bool:
    """CUDA, JAX, TensorFlow and macOS's own libraries do not survive a fork."""
    if sys.platform != "linux" or sys.modules.keys() & {"jax", "tensorflow"}:
        return False
    return b"/libcuda.so" not in Path("/proc/self/maps").read_bytes()


def pickled(thing: object) -> bytes | None:
    """None for what cannot be pickled. Classes of a script or a notebook go as their code."""
    import cloudpickle

    with suppress(Exception):
        return bytes(cloudpickle.dumps(thing))
    return None


class _Sender(logging.Handler):
    """The child's end of the pipe."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._pipe, self._sending = os.fdopen(descriptor, "wb"), threading.RLock()

    def send(self, kind: str, *content: object) -> None:
        message = pickle.dumps((kind, *content), 5)
        with self._sending:
            try:
                self._pipe.write(message)
                self._pipe.flush()
            except BrokenPipeError:  # The caller has been killed.
                os._exit(1)

    def emit(self, record: logging.LogRecord) -> None:
        self.send("log", record.levelno, record.getMessage())


class _Printed(io.TextIOBase):
    encoding = "utf-8"

    def __init__(self, sender: _Sender, name: str) -> None:
        self._sender, self._name = sender, name

    def write(self, text: str) -> int:
        self._sender.send("print", self._name, "" + text)  # As ever, bytes are a TypeError.
        return len(text)

    def fileno(self) -> int:
        return 1 if self._name == "stdout" else 2


def _do(work: Callable[[Tell], object], descriptor: int) -> NoReturn:
    """The whole life of a child. Only its caller stops it, so that the caller can clean up."""
    try:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        gc.freeze()  # Looking through the caller's objects would copy their pages.
        sender, inherited = _Sender(descriptor), (sys.stdout, sys.stderr)
        sys.stdout, sys.stderr = _Printed(sender, "stdout"), _Printed(sender, "stderr")
        log.handlers, log.propagate = [sender], False
        log.setLevel(logging.INFO)
        try:
            sender.send("result", work(lambda news: sender.send("news", news)))
        except BaseException as error:
            error.add_note(f"In a process of its own:\n{traceback.format_exc()}")
            sender.send("error", error)
        del inherited  # Freed any earlier, they would write what the caller had buffered.
    finally:
        os._exit(0)


def serve(descriptor: int) -> NoReturn:
    """The start of a new interpreter, whose standard input holds its work."""
    _do(lambda tell: pickle.load(sys.stdin.buffer)(tell), descriptor)


def _forked(work: Callable[[Tell], object], reading: int, writing: int) -> int:
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # Of threads.
        pid = os.fork()
    if not pid:
        os.close(reading)
        _do(work, writing)
    return pid


def _spawned(work: bytes, writing: int) -> subprocess.Popen[bytes]:
    with tempfile.TemporaryFile() as file:
        file.write(work)
        file.seek(0)
        command = [sys.executable, "-c", _SERVE, str(writing), json.dumps([*map(str, sys.path)])]
        return subprocess.Popen(command, stdin=file, pass_fds=[writing])


def _listen(pipe: IO[bytes], told: Tell) -> tuple[str, Any] | None:
    """Pass on the child's messages, up to its last. None if it has died."""
    while True:
        try:
            kind, *content = pickle.load(pipe)
        except (EOFError, pickle.UnpicklingError):
            return None
        if kind == "log":
            log.log(content[0], "%s", content[1])
        elif kind == "print":
            print(content[1], end="", file=getattr(sys, content[0]), flush=True)
        elif kind == "news":
            told(content[0])
        else:
            return kind, content[0]


class _Children:
    def __init__(self, *, fresh: bool) -> None:
        self._fresh, self._living, self._stopped = fresh, set[int](), False
        self._starting = threading.Lock()  # So that no child holds a sibling's pipe open.

    def run(self, work: Callable[[Tell], R], told: Tell) -> R | Died:
        packed = pickled(work) if self._fresh or not fork_is_safe() else None
        with self._starting:
            if self._stopped:
                return Died(-signal.SIGKILL)
            reading, writing = os.pipe()
            try:
                process = _spawned(packed, writing) if packed else None
                self._living.add(pid := process.pid if process else _forked(work, reading, writing))
            finally:
                os.close(writing)
        try:
            with os.fdopen(reading, "rb") as pipe:
                last = _listen(pipe, told)
        except BaseException:
            os.kill(pid, signal.SIGKILL)
            raise
        finally:
            status = process.wait() if process else os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            self._living.discard(pid)
        if last and last[0] == "error":
            raise last[1]
        return last[1] if last else Died(status)

    def stop(self) -> None:
        with self._starting:
            self._stopped = True
            for pid in list(self._living):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)


def each_alone(
    works: Sequence[Callable[[Tell], R]],
    at_once: int,
    told: Callable[[int, Any], None] = lambda *_: None,
    *,
    fresh: bool = False,
) -> Generator[tuple[int, R | Died]]:
    """Each work's index and result, as they finish. What one raises is raised here.

    `told` gets a work's index with its news. `fresh` asks for new interpreters. Work that cannot
    be pickled is forked regardless. Closing the iterator kills the processes that are left.
    """
    children = _Children(fresh=fresh)

    def run(index: int) -> tuple[int, R | Died]:
        return index, children.run(works[index], lambda news: told(index, news))

    with ThreadPoolExecutor(at_once) as pool:
        try:
            for future in as_completed([pool.submit(run, index) for index in range(len(works))]):
                yield future.result()
        finally:
            children.stop()
