"""`replay-stream --part` and `--plan`, which run no head."""

from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import click

from evaluators.driver.running import Job
from evaluators.setting_up import set_up
from stream import InputError
from stream.neighbours import engines
from stream.neighbours.budget import thread_pool
from stream.neighbours.estimates import estimate
from stream.neighbours.shares import search_part
from stream.runtime.progress import log
from stream.runtime.scratch import gigabytes
from stream.runtime.terminal import print_table

Timings = list[tuple[int, int]]


def _part(job: Job, timings: Timings, part: int, parts: int) -> None:
    with thread_pool(job.resources.threads) as pool:
        join = job.join(pool)
        join.reserve(passes := join.passes(job.protocol.rows, timings))
        blocks = search_part(join, passes, part, parts)
    click.echo(
        f"Part {part} of {parts} of the {join.search.mode} graph is cached: {blocks:,} blocks. "
        "When all parts are done, run the command without --part."
    )


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 600 else str(timedelta(seconds=round(seconds)))


def _plan(job: Job, timings: Timings) -> None:
    asked, lines = job.search, []
    with thread_pool(job.resources.threads) as pool:
        taken = job.join(pool).search
        for engine in engines.installed() if asked.engine == "auto" else [asked.engine]:
            modes = ["exact"] + ["approx"] * (engine != "cuda")
            for mode in modes if asked.mode == "auto" else [asked.mode]:
                log.info("Measuring a sample: %s, %s.", engine, mode)
                join = replace(job, search=replace(asked, engine=engine, mode=mode)).join(pool)
                seconds, *sizes = estimate(join, join.passes(job.protocol.rows, timings))
                note = "these options take this one" * (join.search == taken)
                lines.append([engine, mode, _duration(seconds), *map(gigabytes, sizes), note])
    click.echo(
        f"Estimates for what is not cached of the {job.graph_k}-neighbour graph, on "
        f"{job.resources.threads} threads here. Heads are not included.\n"
    )
    print_table(["engine", "search", "time", "memory", "cache", "scratch", ""], lines, (0, 1, 6))


def search_alone(store: Path, options: dict[str, Any], part: tuple[int, int] | None) -> None:
    """With the options of `replay`. Without a part, the plan."""
    options |= {"out": None, "scheduler": None}
    setup = set_up(store, **options)
    if not (timings := [(p.batch, delay) for p in setup.plans if p.k for delay in setup.delays]):
        raise InputError(
            f"{'--part' if part else '--plan'} concerns the neighbour search, and none of these "
            "heads needs one. Add a head such as acm, or leave that option out."
        )
    if part:
        _part(setup.job, timings, *part)
    else:
        _plan(setup.job, timings)
