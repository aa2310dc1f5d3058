"""Running units of work: a worker for each device, with one tally and one progress line."""

import multiprocessing
import signal
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from multiprocessing.connection import Connection, wait

from extract.remote import on_cluster
from extract.settings import Resources
from extract.tally import Report, Tally, report_of
from extract.worker import Work, do_units
from stream.errors import InputError
from stream.runtime.cluster import Cluster
from stream.runtime.progress import log, progress
from stream.runtime.terminal import reporting


def _child(work: Work, resources: Resources, parent: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent stops its children.
    with suppress(BrokenPipeError), reporting():  # A child also stops when its parent is killed.
        try:
            for report in do_units(work, resources):
                parent.send(report)
            parent.send(None)
        except (InputError, OSError, MemoryError) as error:
            parent.send(error)


def _in_processes(work: Work, resources: Resources, devices: Sequence[str]) -> Generator[Report]:
    context = multiprocessing.get_context("spawn")
    threads, children = max(1, resources.threads // len(devices)), {}
    try:
        for number, device in enumerate(devices):
            share = replace(work, units=work.units[number :: len(devices)])
            ours, theirs = context.Pipe(duplex=False)
            arguments = share, replace(resources, device=device, threads=threads), theirs
            child = context.Process(target=_child, args=arguments, name=device)
            child.start()
            children[ours] = child
            theirs.close()
        working = list(children)
        while working:
            ready = wait(working)
            for pipe in [pipe for pipe in working if pipe in ready]:
                try:
                    message = pipe.recv()
                except EOFError:
                    raise InputError(
                        f"The worker on {children[pipe].name} died, perhaps for lack of memory. "
                        "Finished shards are kept: run the command again."
                    ) from None
                if message is None:
                    working.remove(pipe)
                elif isinstance(message, Exception):
                    raise message
                else:
                    yield message
    finally:
        for pipe, child in children.items():
            child.terminate()
            child.join()
            pipe.close()


def run(
    work: Work,
    resources: Resources,
    where: Sequence[str] | Cluster,
    max_failures: float,
    label: str,
) -> None:
    """Do those of the units that are not done, on some devices or on a cluster."""
    job_rows = sum(map(sum, work.job.plan.unit_rows.values()))
    tally, units = Tally(job_rows, max_failures), []
    for unit in work.units:
        report = (record := work.parts.record(unit)) and report_of(record)
        # A unit with too many failures is tried again, as the cause may have been mended.
        if report and len(report.skipped) <= max_failures * report.listed:
            tally.add(replace(report, seconds={}))
        else:
            units.append(unit)
    if done := len(work.units) - len(units):
        log.info("%s: %s of %s shards are already done.", label, done, len(work.units))
    if not units:
        return
    work = replace(work, units=units)
    if isinstance(where, Cluster):
        reports = on_cluster(work, resources, where)
    elif len(devices := where[: len(units)]) > 1:
        reports = _in_processes(work, resources, devices)
    else:
        reports = do_units(work, replace(resources, device=devices[0]))
    with progress(label, sum(map(work.job.size_of, units))) as task, closing(reports):
        for report in reports:
            tally.add(report)
            tally.check(work.job.root)
            left_out = f", {tally.causes.total():,} left out" if tally.causes else ""
            task.status = f"time: {tally.stages()}{left_out}"
            task.advance(report.listed)
