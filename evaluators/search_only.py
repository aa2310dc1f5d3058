"""`replay-stream --part` and `--plan`, which concern the neighbour search and run no head."""

from concurrent.futures import Executor
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import click

from evaluators.core.graphs import Plan, plans
from evaluators.core.schedule import Storage
from evaluators.core.stream import Stream
from evaluators.options import Options
from evaluators.study import Study, check_study
from stream import InputError
from stream.neighbours import engines
from stream.neighbours.budget import thread_pool
from stream.neighbours.estimates import estimate
from stream.neighbours.settings import Search
from stream.neighbours.shares import search_part
from stream.runtime.progress import log
from stream.runtime.scratch import gigabytes
from stream.runtime.terminal import print_table


def _plans(study: Study, stream: Stream, search: Search, pool: Executor) -> list[Plan]:
    entrants = (one for own in study.tries for one in own)
    trials = [trial for one in entrants for trial in one.trials(stream, stream.options.seeds)]
    return plans(trials, study.searching._replace(search=search), pool)


def _part(study: Study, pool: Executor, part: int, parts: int) -> None:
    blocks, modes = 0, set()
    for stream in map(study.stream, study.orders):
        for plan in _plans(study, stream, study.searching.search, pool):
            plan.join.reserve(plan.shareable)
            blocks += search_part(plan.join, plan.shareable, part, parts)
            modes.add(plan.join.search.mode)
    click.echo(
        f"Part {part} of {parts} of the {min(modes)} graph is cached: {blocks:,} blocks. "
        "When all parts are done, run the command without --part."
    )


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 600 else str(timedelta(seconds=round(seconds)))


def _estimates(study: Study, pool: Executor) -> None:
    if any(own[0].head.k and own[0].storage != Storage() for own in study.tries):
        raise InputError(
            "--plan estimates the search among all rows. Leave out --capacity and --labelled, "
            "whose searches are exact and take less than the exact one that it shows."
        )
    (taken,), lines = _plans(study, study.first, study.searching.search, pool), []
    for search in engines.candidates(study.searching.search):
        log.info("Measuring a sample: %s, %s.", search.engine, search.mode)
        (plan,) = _plans(study, study.first, search, pool)
        seconds, *sizes = estimate(plan.join, plan.shareable)
        note = "these options take this one" if plan.join.search == taken.join.search else ""
        lines.append([search.engine, search.mode, _duration(seconds), *map(gigabytes, sizes), note])
    click.echo(
        f"Estimates for what is not cached of the {study.searching.k}-neighbour graph of one "
        f"order, on {study.first.machine.threads} threads here. Heads and test points are not "
        "included.\n"
    )
    print_table(["engine", "search", "time", "memory", "cache", "scratch", ""], lines, (0, 1, 6))


def search_only(store: Path, options: Options, part: tuple[int, int] | None) -> None:
    """Cache one part of the graphs or, without a part, show the plan."""
    study = check_study(store, replace(options, out=None, scheduler=None))
    if not any(one.head.k for own in study.tries for one in own):
        raise InputError(
            f"{'--part' if part else '--plan'} concerns the neighbour search, and none of these "
            "heads needs one. Add a head such as acm, or leave that option out."
        )
    with thread_pool(study.first.machine.threads) as pool:
        if part:
            _part(study, pool, *part)
        else:
            _estimates(study, pool)
