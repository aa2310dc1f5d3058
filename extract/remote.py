"""Units of extraction on a cluster's workers. Each writes its own shard and returns a report."""

import os
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path

import torch

from extract.network.devices import devices_named, memory_reported
from extract.plan import Job, plan_path
from extract.settings import Resources
from extract.stored import stored_units
from extract.tally import Report
from extract.worker import ImageWorker, Work, do_units
from stream.runtime.cluster import Cluster, unit_threads
from stream.runtime.progress import log
from stream.store.manifest import MANIFEST
from stream.store.parts import Unit, units_of


@dataclass
class _Remote:
    """A worker keeps its copy for the whole run, so it loads the backbone once."""

    work: Work
    asked: Resources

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
        return ImageWorker(self.work.job, Resources(self._device, unit_threads(), self.asked.batch))

    def __call__(self, unit: Unit) -> tuple[Report, str]:
        """With how its images were encoded, if it had any."""
        work, whole, how = replace(self.work, units=[unit]), Report(), ""
        torch.set_num_threads(unit_threads())  # For checking the network's fast form.
        with memory_reported():
            if stored_units(work.job, work.units):
                reports: Iterator[Report] = do_units(work, Resources("cpu", unit_threads(), None))
            else:
                reports = self._images.do(work)
                how = f"on {self._device} in {self._images.encoder.precision}"
            for report in reports:
                whole.add(report)
        return whole, how


def source_files(job: Job) -> list[Path]:
    """The plan, and a few files of the source, which a worker that lacks them would leave out."""
    if job.plan.earlier is not None:
        return [plan_path(job.store), job.root / MANIFEST]
    units, files = units_of(job.plan.counts), [plan_path(job.store)]
    for unit in (units[0], units[-1]):
        paths = (job.root / row.location.file for row in job.rows_of(unit) if row.location)
        files += islice(filter(_is_readable, paths), 1)
    return files


def _is_readable(path: Path) -> bool:
    return os.path.isfile(path) and os.access(path, os.R_OK)  # noqa: PTH113  It never raises.


def on_cluster(work: Work, resources: Resources, cluster: Cluster) -> Generator[Report]:
    job = replace(work.job, store=work.job.store.absolute(), root=work.job.root.absolute())
    parts = replace(work.parts, folder=work.parts.folder.absolute())
    remote = _Remote(Work(job, parts, work.output, []), resources)
    # In the units' order, so that a job stops on the same failures whichever worker is quickest.
    said, due, early = {""}, deque(work.units), {}
    with closing(cluster.run(remote, work.units)) as results:
        for unit, (report, how) in results:
            if how not in said:
                said.add(how)
                log.info("A worker is running %s.", how)
            early[unit] = report
            while due and due[0] in early:
                yield early.pop(due.popleft())
