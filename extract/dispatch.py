"""Sharing units of work out: to this process, to a process for each GPU, or to a cluster."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from threading import Lock

import torch

from extract.network.devices import devices_named, memory_reported
from extract.plan import JobFolder, plan_path
from extract.settings import WorkerOptions
from extract.sources.source import is_own_code
from extract.stored import stored_units
from extract.tally import Report, Tally, report_of
from extract.worker import ImageWorker, Work, do_units
from stream.errors import InputError
from stream.runtime.atomic import discard_partials
from stream.runtime.cluster import Cluster, unit_threads
from stream.runtime.processes import Died, each_alone
from stream.runtime.progress import log, progress
from stream.runtime.user_code import file_and_name
from stream.store.manifest import MANIFEST
from stream.store.parts import Unit, units_of
from stream.store.shards import SHARDS

Note = Callable[[Report], None]


@dataclass(frozen=True)
class Workers:
    """Where units are done: on the cluster if there is one, or else on this machine's devices."""

    devices: Sequence[str]
    resources: WorkerOptions
    max_failures: float
    cluster: Cluster | None = None

    def do(self, work: Work, label: str) -> None:
        """Do the units that are not yet done, with one tally and one progress line."""
        folder, units = work.folder, []
        tally = Tally(sum(map(sum, folder.plan.unit_rows.values())), self.max_failures)
        for unit in work.units:
            record = work.parts.record(unit)
            report = report_of(record) if record else None
            # A unit with too many failures is tried again, as the cause may have been mended.
            if report and len(report.skipped) <= self.max_failures * report.listed:
                tally.add(replace(report, seconds={}))
            else:
                units.append(unit)
        if done := len(work.units) - len(units):
            log.info("%s: %s of %s shards are already done.", label, done, len(work.units))
        if not units:
            return
        work, noting = replace(work, units=units), Lock()
        with progress(label, sum(map(folder.size_of, units))) as task:

            def note(report: Report) -> None:
                with noting:
                    tally.add(report)
                    tally.check(folder.root)
                    left_out = f", {tally.causes.total():,} left out" if tally.causes else ""
                    task.status = f"time: {tally.stages()}{left_out}"
                    task.advance(report.listed)

            if self.cluster:
                _on_cluster(work, self.resources, self.cluster, note)
            elif len(devices := self.devices[: len(units)]) > 1:
                _in_processes(work, self.resources, devices, note)
            else:
                _here(work, replace(self.resources, device=devices[0]), note)


def _here(work: Work, resources: WorkerOptions, note: Note) -> None:
    with closing(do_units(work, resources)) as reports:
        for report in reports:
            note(report)


def _in_processes(work: Work, resources: WorkerOptions, devices: Sequence[str], note: Note) -> None:
    count = len(devices)
    each = replace(resources, threads=max(1, resources.threads // count))
    shares = [
        partial(_here, replace(work, units=work.units[at::count]), replace(each, device=device))
        for at, device in enumerate(devices)
    ]
    try:
        with closing(each_alone(shares, count, lambda _, news: note(news), fresh=True)) as ends:
            for at, end in ends:
                if isinstance(end, Died):
                    raise InputError(
                        f"The worker on {devices[at]} died. {end} Finished shards are kept: run "
                        "the command again."
                    )
    finally:  # The workers are killed where they stand.
        for unit in work.units:
            discard_partials(work.parts.folder / SHARDS / str(unit))


@dataclass
class _Remote:
    """What a cluster's worker runs. It keeps its copy for the run, and loads the backbone once."""

    work: Work
    asked: WorkerOptions

    @cached_property
    def _device(self) -> str:
        device, *others = devices_named(self.asked.device)
        if others:
            log.warning(
                "A worker sees several GPUs and uses only the first. Start a worker for each, "
                "with its own CUDA_VISIBLE_DEVICES."
            )
        return device

    @cached_property
    def _images(self) -> ImageWorker:
        return ImageWorker(
            self.work.folder, WorkerOptions(self._device, unit_threads(), self.asked.batch)
        )

    def __call__(self, unit: Unit) -> tuple[Report, str]:
        """Write the unit's shard. Returns its report, and where its images were encoded."""
        work, whole, how = replace(self.work, units=[unit]), Report(), ""
        torch.set_num_threads(unit_threads())  # For checking the network's fast form.
        with memory_reported():
            if stored_units(work.folder, work.units):
                reports: Iterator[Report] = do_units(
                    work, WorkerOptions("cpu", unit_threads(), None)
                )
            else:
                reports = self._images.do(work)
                how = f"on {self._device} in {self._images.encoder.precision}"
            for report in reports:
                whole.add(report)
        return whole, how


def source_files(folder: JobFolder) -> list[Path]:
    """The plan, and a few files of the source, which a worker that lacks them would leave out."""
    if folder.plan.earlier is not None:
        return [plan_path(folder.store), folder.root / MANIFEST]
    units, files = units_of(folder.plan.counts), [plan_path(folder.store)]
    for unit in (units[0], units[-1]):
        paths = (folder.root / row.location.file for row in folder.rows_of(unit) if row.location)
        files += islice(filter(_is_readable, paths), 1)
    return files


def _is_readable(path: Path) -> bool:
    return os.path.isfile(path) and os.access(path, os.R_OK)  # noqa: PTH113  It never raises.


def _on_cluster(work: Work, resources: WorkerOptions, cluster: Cluster, note: Note) -> None:
    folder = replace(
        work.folder, store=work.folder.store.absolute(), root=work.folder.root.absolute()
    )
    if is_own_code(backbone := folder.settings.backbone or ""):  # A worker works in another folder.
        file, name = file_and_name(backbone)
        folder = replace(folder, settings=replace(folder.settings, backbone=f"{file}:{name}"))
    parts = replace(work.parts, folder=work.parts.folder.absolute())
    remote = _Remote(Work(folder, parts, work.output, []), resources)
    # In the units' order, so that a job stops on the same failures whichever worker is quickest.
    said, due, early = {""}, deque(work.units), {}
    with closing(cluster.run(remote, work.units)) as results:
        for unit, (report, how) in results:
            if how not in said:
                said.add(how)
                log.info("A worker is running %s.", how)
            early[unit] = report
            while due and due[0] in early:
                note(early.pop(due.popleft()))
