"""Units of work on the workers of a Dask scheduler, which share a file system with the command.

A unit is a small description of work. It reads its features from files and writes what is large
to files, so the scheduler carries little. Paths must be absolute, and a unit may run twice. The
command trusts what its scheduler sends.
"""

import logging
import pickle
import threading
import time
import uuid
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from stream.errors import InputError
from stream.runtime import extras
from stream.runtime.atomic import partial_name
from stream.runtime.cluster_worker import (
    Outcome,
    Shared,
    Sight,
    do_unit,
    forget,
    looks,
)
from stream.runtime.cluster_worker import unit_threads as unit_threads
from stream.runtime.hashing import source_digest
from stream.runtime.progress import log

U = TypeVar("U")  # A unit.
R = TypeVar("R")  # Its result.
CONNECT_SECONDS, WORKER_SECONDS = 10.0, 60.0
_POLL_SECONDS = 0.5
_AGAIN = "Finished work is kept: run the command again."
_NO_LIMIT = "Dask's limit counts mapped files, so start workers with --memory-limit 0."


def _pickled(function: Callable[..., Any]) -> bytes:
    from distributed.protocol.pickle import dumps  # It takes local functions and classes too.

    return bytes(dumps(function))


def _sealed(function: Callable[..., Any], *arguments: Any) -> tuple[Callable[[bytes], Any], bytes]:
    """A call that the scheduler passes on unopened, so that it needs neither our code nor torch."""

    def opened(call: bytes) -> Any:  # A local function travels as code, and not by its name.
        return pickle.loads(call)()

    return opened, _pickled(partial(function, *arguments))


class Cluster:
    """A connection to a scheduler whose workers have been checked. `connected` makes one."""

    def __init__(self, client: Any, address: str, shared: Shared) -> None:
        self._client, self._address, self._shared = client, address, shared
        self._warned: set[str] = set()
        self.workers = len(self._present())
        self._check()

    def _present(self) -> list[str]:
        """The workers' addresses, once there is at least one."""
        deadline, said = time.monotonic() + WORKER_SECONDS, False
        while not (addresses := list(self._client.nthreads())):
            if time.monotonic() > deadline:
                raise InputError(
                    f"The scheduler at {self._address} has had no workers for {WORKER_SECONDS:g} "
                    f"seconds. Start some with `dask worker {self._address}`, or wait for their "
                    "jobs to start, and run the command again."
                )
            if not said:
                said = True
                log.info("Waiting for workers to join %s.", self._address)
            time.sleep(_POLL_SECONDS)
        return addresses

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s", message)

    def _warn_of_pauses(self) -> None:
        """Name the workers that Dask has paused, for which a unit would wait without end."""

        def paused(dask_scheduler: Any) -> list[str]:
            return [w.name for w in dask_scheduler.workers.values() if w.status.name == "paused"]

        for name in self._client.run_on_scheduler(paused):
            self._warn(
                f"Dask has paused worker {name}, which is near its memory limit. {_NO_LIMIT}"
            )

    def _check(self) -> None:
        answers = self._client.run(*_sealed(self._shared.complaint), on_error="return")
        names = self._client.run(lambda dask_worker: dask_worker.name, on_error="ignore")
        complaints = []
        for address, answer in sorted(answers.items()):
            if isinstance(answer, Exception):
                answer = f"cannot load this version of replay-stream ({answer})"
            if answer and address in names:  # One that has just left is no obstacle.
                name = address if names[address] == address else f"{names[address]} ({address})"
                complaints.append(f"Worker {name} {answer}.")
        if complaints:
            if len(complaints) > 8:
                complaints[8:] = [f"So do {len(complaints) - 8:,} more."]
            raise InputError(
                " ".join(complaints) + " Every worker needs the same installation as "
                "this command, and the same files at the same paths."
            )

    def must_see(self, files: Sequence[Path]) -> None:
        """Check these files now, and on later workers in place of the paths given before."""
        paths = [file.absolute() for file in files]
        self._shared = Shared(self._shared.code, [Sight(p, p, looks(p)) for p in paths])
        self._check()

    def _result(self, unit: object, future: Any) -> Any:
        from distributed import KilledWorker

        try:
            outcome: Outcome = future.result(_POLL_SECONDS * 60)
        except KilledWorker:
            raise InputError(
                f"Several workers died on one unit of work ({unit}), perhaps for lack of memory. "
                f"Give each worker more. {_NO_LIMIT} {_AGAIN}"
            ) from None
        for message in outcome.warnings:
            self._warn(message)
        if isinstance(outcome.error, InputError):
            raise InputError(f"On worker {outcome.worker}: {outcome.error}")
        if isinstance(outcome.error, OSError) and outcome.error.errno:
            outcome.error.filename = f"On worker {outcome.worker}: {outcome.error.filename or ''}"
        if outcome.error:
            raise outcome.error
        return outcome.result

    def run(self, function: Callable[[U], R], units: Iterable[U]) -> Generator[tuple[U, R]]:
        """Each unit with its result, as they finish. They start in the order given.

        A worker does one unit at a time, with `unit_threads()` threads. It keeps its copy of
        `function` until the run ends, so a callable object may hold what it has loaded.
        """
        name, pickled, waiting = uuid.uuid4().hex, _pickled(function), enumerate(units)
        flying: dict[Any, tuple[str, U]] = {}
        news = threading.Event()

        def employ() -> None:
            busy = {address for address, _ in flying.values()}
            idle = [address for address in self._present() if address not in busy]
            for address, (number, unit) in zip(idle, waiting, strict=False):
                call = _sealed(do_unit, name, self._shared, pickled, unit)
                # If that worker dies, the scheduler gives the unit to another.
                placing = {"workers": [address], "allow_other_workers": True}
                future = self._client.submit(*call, key=f"unit-{name}-{number}", **placing)
                future.add_done_callback(lambda _: news.set())
                flying[future] = address, unit

        try:
            employ()
            while flying:
                if not news.wait(_POLL_SECONDS):
                    self._warn_of_pauses()
                news.clear()
                finished = []
                for future in [future for future in flying if future.done()]:
                    with suppress(TimeoutError):  # Lost with its worker, and being done again.
                        result = self._result(flying[future][1], future)
                        finished.append((flying.pop(future)[1], result))
                employ()
                yield from finished
        except (CancelledError, OSError) as error:
            if isinstance(error, OSError) and not _is_from_dask(error):
                raise
            raise InputError(f"The scheduler at {self._address} was lost. {_AGAIN}") from None
        finally:
            with suppress(Exception):  # The scheduler may be gone.
                if self._client.status == "running":
                    self._client.cancel(list(flying))
                    self._client.run(*_sealed(forget, name), on_error="ignore")


def _is_from_dask(error: OSError) -> bool:
    """Dask's errors of communication carry no number, as those of files do."""
    return error.errno is None


def _sight(path: Path, stack: ExitStack) -> Sight:
    """How a path must look. A writable folder gets a marker, which tells it from a copy."""
    witness = path
    if path.is_dir():
        with suppress(OSError):
            (marker := partial_name(path / "cluster")).touch()
            stack.callback(marker.unlink, missing_ok=True)
            witness = marker
    return Sight(path, witness, looks(witness))


def require_cluster() -> None:
    extras.require("cluster", "--scheduler")


def _client(address: str) -> Any:
    from distributed import Client

    try:
        if not address.strip():
            raise ValueError("it is empty")
        return Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"No Dask scheduler answers at '{address}' ({error}). Give the address that "
            "`dask scheduler` prints, such as tcp://HOST:8786."
        ) from None


@contextmanager
def connected(address: str, must_see: Sequence[Path]) -> Iterator[Cluster]:
    """The scheduler's workers, all of which have this code and see the files or folders given."""
    require_cluster()
    import distributed  # noqa: F401  It sets its loggers' levels when first imported.

    with ExitStack() as stack:
        dask_log = logging.getLogger("distributed")  # It would print a traceback for each fault.
        stack.callback(dask_log.setLevel, dask_log.level)
        dask_log.setLevel(logging.CRITICAL + 1)
        shared = Shared(source_digest(), [_sight(path.absolute(), stack) for path in must_see])
        client = _client(address)
        stack.callback(client.close)
        yield Cluster(client, address, shared)
