"""`--engine cuda`. Importing this imports neither torch nor Triton.

For tests, REPLAY_STREAM_DEVICES names torch devices to use in place of the GPUs: `cpu`, or
`cpu,cpu` for two. They run the torch path, or the Triton kernel if TRITON_INTERPRET=1 was set
before Triton was imported.
"""

import os
from concurrent.futures import Executor
from typing import TYPE_CHECKING

from stream.errors import InputError
from stream.neighbours.cuda.probe import obstacle
from stream.rows import View

if TYPE_CHECKING:
    from stream.neighbours.cuda.search import GpuSearch

DEVICES_VARIABLE = "REPLAY_STREAM_DEVICES"


def available() -> bool:
    return not obstacle()


def require() -> None:
    if not os.environ.get(DEVICES_VARIABLE) and (cause := obstacle()):
        raise InputError(f"--engine cuda cannot run: {cause}, or pass --engine cpu.")


def exact_search(memory: View, k: int, cosine: bool, pool: Executor, threads: int) -> "GpuSearch":
    """Called as an `ExactSearch` is. It keeps rows on the devices for as long as it lives."""
    require()
    from stream.neighbours.cuda.choosing import gpu_search

    return gpu_search(memory, k, cosine, pool, threads, os.environ.get(DEVICES_VARIABLE, ""))
