"""`replay-stream --part` and `--plan`, which concern the neighbour search and run no head."""

from concurrent.futures import Executor
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import click

from evaluators.checked import Checked, check_replay
from evaluators.core.graphs import Plan, plans
from evaluators.core.schedule import Storage
from evaluators.core.stream import Stream
from evaluators.options import Options
from stream import InputError
from stream.neighbours import engines
from stream.neighbours.budget import thread_pool
from stream.neighbours.estimates import estimate
from stream.neighbours.settings import Search
from stream.neighbours.shares import search_part
from stream.runtime.progress import log
from stream.runtime.scratch import gigabytes
from stream.runtime.terminal import print_table


def _plans(checked: Checked, stream: Stream, search: Search, pool: Executor) -> list[Plan]:
    entrants = (one for own in checked.tries for one in own)
    trials = [trial for one in entrants for trial in one.trials(stream, stream.options.seeds)]
    return plans(trials, checked.searching._replace(search=search), pool)


def _part(checked: Checked, pool: Executor, part: int, parts: int) -> None:
    blocks, modes = 0, set()
    for stream in map(checked.stream, checked.orders):
        for plan in _plans(checked, stream, checked.searching.search, pool):
            plan.join.reserve(plan.shareable)
            blocks += search_part(plan.join, plan.shareable, part, parts)
            modes.add(plan.join.search.mode)
    click.echo(
        f"Part {part} of {parts} of the {min(modes)} graph is cached: {blocks:,} blocks. "
        "When all parts are done, run the command without --part."
    )


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 600 else str(timedelta(seconds=round(seconds)))


def _estimates(checked: Checked, pool: Executor) -> None:
    if any(own[0].head.k and own[0].storage != Storage() for own in checked.tries):
        raise InputError(
            "--plan estimates the search among all rows. Leave out --capacity and --labelled, "
            "whose searches are exact and take less than the exact one that it shows."
        )
    (taken,), lines = _plans(checked, checked.first, checked.searching.search, pool), []
    for search in engines.candidates(checked.searching.search):
        log.info("Measuring a sample: %s, %s.", search.engine, search.mode)
        (plan,) = _plans(checked, checked.first, search, pool)
        seconds, *sizes = estimate(plan.join, plan.shareable)
        note = "these options take this one" if plan.join.search == taken.join.search else ""
        lines.append([search.engine, search.mode, _duration(seconds), *map(gigabytes, sizes), note])
    click.echo(
        f"Estimates for what is not cached of the {checked.searching.k}-neighbour graph of one "
        f"order, on {checked.first.machine.threads} threads here. Heads and test points are not "
        "included.\n"
    )
    print_table(["engine", "search", "time", "memory", "cache", "scratch", ""], lines, (0, 1, 6))


def search_only(store: Path, options: Options, part: tuple[int, int] | None) -> None:
    """Cache one part of the graphs or, without a part, show the plan."""
    checked = check_replay(store, replace(options, out=None, scheduler=None))
    if not any(one.head.k for own in checked.tries for one in own):
        raise InputError(
            f"{'--part' if part else '--plan'} concerns the neighbour search, and none of these "
            "heads needs one. Add a head such as acm, or leave that option out."
        )
    with thread_pool(checked.first.machine.threads) as pool:
        if part:
            _part(checked, pool, *part)
        else:
            _estimates(checked, pool)
