"""`replay-stream` as a process under a memory cap, with its peak memory and disk. Linux only."""

import json
import re
import resource
import shutil
import subprocess
import sys
import tempfile
import time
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


def watched(store: Path, *options: str, cap: int = 12 * 10**9) -> Watched:
    """The cap is both `--memory` and a hard limit on what the process may allocate."""
    free, memory, disk = shutil.disk_usage(store).free, 0, 0
    with tempfile.TemporaryDirectory() as out:
        command = [*COMMAND, str(store), f"--memory={cap}", f"--out={out}", "--no-report", *options]
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=sys.stderr)
        resource.prlimit(process.pid, resource.RLIMIT_DATA, (cap, cap))
        while process.returncode is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            if match := re.search(r"RssAnon:\s+([0-9]+)", status):
                memory = max(memory, 1024 * int(match[1]))
            disk = max(disk, free - shutil.disk_usage(store).free)
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.1)
        if process.returncode:
            raise click.ClickException(f"replay-stream {' '.join(options)} failed.")
        summary = json.loads(Path(out, "summary.json").read_text())
        return Watched(time.perf_counter() - started, memory, disk, summary)
