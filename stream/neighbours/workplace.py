"""The threads, memory and disk that a join may use. None of it changes a result."""

from concurrent.futures import Executor
from dataclasses import dataclass, field

from stream.machine import usable_memory
from stream.scratch import Scratch

INTERPRETER = 400 * 10**6  # Python, numpy and the compiler.


@dataclass(frozen=True)
class Workplace:
    """Of the memory, an eighth is left for labels and predictions."""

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
