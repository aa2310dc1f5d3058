"""What the benchmarks share: clocks, and the line that names the machine."""

import platform
import re
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

from stream.runtime.machine import usable_threads


def seconds(job: Callable[[], object]) -> float:
    started = time.perf_counter()
    job()
    return time.perf_counter() - started


def machine(*packages: str) -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    versions = ", ".join(f"{name} {version(name)}" for name in ("numpy", "numba", *packages))
    return f"{model[1] if model else platform.machine()}, {usable_threads()} threads; {versions}"
