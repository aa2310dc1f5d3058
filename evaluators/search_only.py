"""`replay-stream --part` and `--plan`, which concern the neighbour search and run no head."""

from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import click

from evaluators.driver.passes import Driver, driving
from evaluators.driver.storage import Storage
from evaluators.driver.trial import Trial
from evaluators.options import Options
from evaluators.study import Study, check_study
from stream import InputError
from stream.neighbours import engines
from stream.neighbours.estimates import estimate
from stream.neighbours.shares import search_part
from stream.runtime.progress import log
from stream.runtime.scratch import gigabytes
from stream.runtime.terminal import print_table


def _part(study: Study, driver: Driver, trials: list[Trial], part: int, parts: int) -> None:
    blocks, modes = 0, set()
    for stream in map(study.stream, study.orders):
        for graph_pass in driver.graph_passes(stream, trials, driver.digests_for(stream)):
            graph_pass.join.reserve(graph_pass.graphs)
            blocks += search_part(graph_pass.join, graph_pass.graphs, part, parts)
            modes.add(graph_pass.join.search.mode)
    click.echo(
        f"Part {part} of {parts} of the {min(modes)} graph is cached: {blocks:,} blocks. "
        "When all parts are done, run the command without --part."
    )


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 600 else str(timedelta(seconds=round(seconds)))


def _plan(study: Study, driver: Driver, trials: list[Trial]) -> None:
    if any(trial.storage != Storage() for trial in trials):
        raise InputError(
            "--plan estimates the search among all rows. Leave out --capacity and --labelled, "
            "whose searches are exact and take less than the exact one that it shows."
        )
    stream, lines = study.first_stream, []
    digests = driver.digests_for(stream)
    taken = driver.join(stream, Storage(), digests).search
    for search in engines.candidates(study.search):
        log.info("Measuring a sample: %s, %s.", search.engine, search.mode)
        (graph_pass,) = replace(driver, search=search).graph_passes(stream, trials, digests)
        seconds, *sizes = estimate(graph_pass.join, graph_pass.graphs)
        note = "these options take this one" if graph_pass.join.search == taken else ""
        lines.append([search.engine, search.mode, _duration(seconds), *map(gigabytes, sizes), note])
    click.echo(
        f"Estimates for what is not cached of the {study.graph_k}-neighbour graph of one order, on "
        f"{study.resources.threads} threads here. Heads and test points are not included.\n"
    )
    print_table(["engine", "search", "time", "memory", "cache", "scratch", ""], lines, (0, 1, 6))


def search_only(store: Path, options: Options, part: tuple[int, int] | None) -> None:
    """Cache one part of the graphs or, without a part, show the plan."""
    machine = replace(options.machine, out=None, scheduler=None)
    study = check_study(store, replace(options, machine=machine))
    tries = [trial for own in study.tries() for trial in own if trial.head.k]
    if not (trials := [seeded for trial in tries for seeded in study.at_each_seed(trial)]):
        raise InputError(
            f"{'--part' if part else '--plan'} concerns the neighbour search, and none of these "
            "heads needs one. Add a head such as acm, or leave that option out."
        )
    with driving(study.store, study.resources, study.search, study.graph_k) as driver:
        if part:
            _part(study, driver, trials, *part)
        else:
            _plan(study, driver, trials)
