"""How many threads have work, and who holds the GIL, at each tick of CPU time. Linux only.

A timer interrupts whichever thread is using the CPU. Its handler counts the process's runnable
threads, which includes those that wait for a core, and notes whether its own thread holds the GIL.
So the shares can be measured for more threads than the machine has cores. The handler is compiled,
since one in Python would run only in the main thread, and only once that had the GIL.
"""

import ctypes
import faulthandler
import os
import re
import signal
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from stream.kernels.llvm import I8, I32, I64, Emitter, Value

_TICK_SECONDS = 0.005
_MOST_THREADS = 4096
_RUNNABLE, _TRACE = ord("R"), int(signal.SIGUSR1)
_ROOT = Path(__file__).parents[2]

_libc = ctypes.CDLL(None)
_libc.signal.argtypes = ctypes.c_int, ctypes.c_void_p
_raise: Any = types.ExternalFunction("raise", types.int32(types.int32))
_holds_gil = types.ExternalFunction("PyGILState_Check", types.int32())
_errno_address = types.ExternalFunction("__errno_location", types.int64())


@intrinsic
def _byte_of(_typing: Any, file: Any, offset: Any) -> Any:
    """One byte of an open file, or 0 if it cannot be read."""

    def emit(context: Any, b: Any, _signature: Any, arguments: Any) -> Value:
        e = Emitter(context, b)
        byte = e.variable(I8(0))
        e.call("pread", I64, arguments[0], byte, I64(1), arguments[1])
        return b.load(byte)

    return types.uint8(types.int32, types.int64), emit


@intrinsic
def _add(_typing: Any, address: Any, amount: Any) -> Any:
    """Add atomically to the int32 at an address, and return what it was."""

    def emit(_context: Any, b: Any, _signature: Any, arguments: Any) -> Value:
        pointer = b.inttoptr(arguments[0], ir.PointerType(I32))
        return b.atomic_rmw("add", pointer, arguments[1], "monotonic")

    return types.int32(types.int64, types.int32), emit


def _handler(files: NDArray[np.int32], ticks: NDArray[np.int32]) -> Any:
    """files: (threads, 2), each thread's open `stat` and its state's offset there; then zeros."""
    first_file, first_tick = files.ctypes.data, ticks.ctypes.data

    def on_tick(_signal: int) -> None:
        runnable, entry = 0, first_file
        errno = _add(_errno_address(), 0)  # A failed read would change it under a waiting lock.
        while _add(entry, 0):  # Adding 0 reads.
            runnable += _byte_of(_add(entry, 0), _add(entry + 4, 0)) == _RUNNABLE
            entry += 8
        runnable, gil = max(runnable, 1), _holds_gil()
        _add(first_tick + 8 * runnable + 4 * gil, 1)
        if runnable == 1 or gil:
            _raise(_TRACE)
        _add(_errno_address(), errno - _add(_errno_address(), 0))

    return numba.cfunc("void(int32)")(on_tick)


@dataclass(frozen=True)
class Samples:
    """Where a job's CPU time went. Shares are of that time."""

    ticks: NDArray[np.int32]  # (runnable threads, whether the GIL was held)
    places: Counter[str]  # The ticks alone or under the GIL, by the innermost line of ours.

    def share(self, ticks: float) -> float:
        return ticks / max(int(self.ticks.sum()), 1)

    @property
    def alone(self) -> float:
        return self.share(self.ticks[1].sum())

    @property
    def under_gil(self) -> float:
        return self.share(self.ticks[:, 1].sum())

    @property
    def either(self) -> float:
        return self.share(self.ticks[1].sum() + self.ticks[2:, 1].sum())

    @property
    def projected_speed_up(self) -> float:
        """With a core for every runnable thread, and memory that keeps up with them all."""
        elapsed = self.share((self.ticks[1:].sum(axis=1) / np.arange(1, len(self.ticks))).sum())
        return 1 / max(elapsed, self.under_gil) if elapsed else float("nan")


def _places(tracebacks: str) -> Counter[str]:
    ours = re.compile(rf'File "{re.escape(str(_ROOT))}/(\w[^"]*)", line (\d+) in (\S+)')
    lines = map(ours.search, tracebacks.split("Stack (most recent call first)")[1:])
    return Counter("{}:{} {}".format(*line.groups()) if line else "other" for line in lines)


def sampled(job: Callable[[], object]) -> Samples:
    """Run `job`, watching the threads that exist and those that Python starts meanwhile."""
    files, ticks = np.zeros((2, _MOST_THREADS + 1, 2), np.int32)
    handler, rows = _handler(files, ticks), iter(range(_MOST_THREADS))

    def watch(thread: int | str) -> None:
        file = os.open(f"/proc/self/task/{thread}/stat", os.O_RDONLY)
        state = os.pread(file, 64, 0).rindex(b")") + 2
        files[next(rows)] = file, state

    def on_new_thread(*_event: object) -> None:
        sys.setprofile(None)
        watch(threading.get_native_id())

    for thread in Path("/proc/self/task").iterdir():
        watch(thread.name)
    with tempfile.TemporaryFile("w+") as tracebacks:
        faulthandler.register(_TRACE, tracebacks, all_threads=False)
        threading.setprofile(on_new_thread)
        _libc.signal(signal.SIGPROF, handler.address)
        signal.setitimer(signal.ITIMER_PROF, _TICK_SECONDS, _TICK_SECONDS)
        try:
            job()
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
            signal.signal(signal.SIGPROF, signal.SIG_IGN)
            threading.setprofile(None)
            faulthandler.unregister(_TRACE)
            for file in files[files[:, 0] > 0, 0]:
                os.close(file)
        tracebacks.seek(0)
        return Samples(ticks, _places(tracebacks.read()))
