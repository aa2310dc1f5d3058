"""A command as a process under a memory cap, with its peak memory and disk. Linux only."""

import json
import re
import resource
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import click

COMMAND = [sys.executable, "-c", "from evaluators.cli import main; main()"]


class Watched(NamedTuple):
    seconds: float
    memory: int  # Resident and anonymous. Mapped files are the system's to drop.
    disk: int  # The most by which the store's disk filled.
    summary: dict[str, Any]

    def __str__(self) -> str:
        search, first = self.summary["search"], self.summary["results"][0]
        return (
            f"{self.seconds:,.1f} s, with the {search['mode']} search {search['seconds']:,.1f}; "
            f"{self.memory / 1e9:.2f} GB of memory, {self.disk / 1e9:.2f} GB of disk; "
            f"recall {search['recall']:.4f}; {first['head']} a_T {first['a_T']:.5f}"
        )


def usage(command: Sequence[str], folder: Path, cap: int = 12 * 10**9) -> tuple[float, int, int]:
    """Seconds, memory and the disk of `folder`, as in `Watched`. `cap` limits its allocations."""
    free, memory, disk = shutil.disk_usage(folder).free, 0, 0
    started = time.perf_counter()
    process = subprocess.Popen(command, stdout=sys.stderr)
    resource.prlimit(process.pid, resource.RLIMIT_DATA, (cap, cap))
    while process.returncode is None:
        status = Path(f"/proc/{process.pid}/status").read_text()
        if match := re.search(r"RssAnon:\s+([0-9]+)", status):
            memory = max(memory, 1024 * int(match[1]))
        disk = max(disk, free - shutil.disk_usage(folder).free)
        with suppress(subprocess.TimeoutExpired):
            process.wait(0.02)
    if process.returncode:
        raise click.ClickException(f"{shlex.join(command)} failed.")
    return time.perf_counter() - started, memory, disk


def watched(store: Path, *options: str, cap: int = 12 * 10**9) -> Watched:
    """`replay-stream`, with `cap` as its `--memory` too."""
    with tempfile.TemporaryDirectory() as out:
        command = [*COMMAND, str(store), f"--memory={cap}", f"--out={out}", "--no-report", *options]
        used = usage(command, store, cap)
        return Watched(*used, json.loads(Path(out, "summary.json").read_text()))
