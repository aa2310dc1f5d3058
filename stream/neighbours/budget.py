"""The threads, memory and disk that a join may use. None of it changes a result."""

from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from stream.runtime.cluster_worker import unit_threads
from stream.runtime.machine import usable_memory
from stream.runtime.scratch import Scratch

INTERPRETER = 400 * 10**6  # Python, numpy and the compiler.


@dataclass(frozen=True)
class Budget:
    """A join's threads, memory and scratch folder. The shares leave room for `row_scratch`."""

    pool: Executor
    threads: int
    memory: int = field(default_factory=usable_memory)
    scratch: Scratch = field(default_factory=Scratch)

    def _share(self, share: float) -> int:
        return int(max(self.memory - INTERPRETER, self.memory / 2) * share)

    @property
    def index_bytes(self) -> int:
        return self._share(0.25)

    @property
    def batch_bytes(self) -> int:
        """For the queries that are searched together, and their results."""
        return self._share(0.3)

    @property
    def block_bytes(self) -> int:
        """For finished blocks, on their way to the cache and to the heads."""
        return self._share(0.25)

    @property
    def task_bytes(self) -> int:
        """For what one thread is working on."""
        return self._share(0.075) // self.threads


def row_scratch(folder: Path | None, memory: int) -> Scratch:
    """Labels and predictions may take an eighth of the memory, and then go to `folder`."""
    return Scratch(folder, memory // 8)


def on_worker(memory: int, scratch: Path) -> Budget:
    """What the calling unit of a cluster's work may use, given the command's options."""
    memory, threads = min(memory, usable_memory()), unit_threads()
    scratch.mkdir(parents=True, exist_ok=True)
    return Budget(ThreadPoolExecutor(threads), threads, memory, row_scratch(scratch, memory))


@contextmanager
def thread_pool(threads: int) -> Iterator[ThreadPoolExecutor]:
    """A pool of threads that drops its waiting tasks when the block is left early."""
    pool = ThreadPoolExecutor(threads)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
