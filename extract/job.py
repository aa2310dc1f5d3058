"""An extraction from top to bottom: prepare, extract, finish.

Each step takes up what an earlier run left in the store, so the same command resumes a job, and
the steps may run in different processes.
"""

import csv
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from extract.dispatch import Workers, source_files
from extract.network.backbone import fetched
from extract.network.devices import devices_named, memory_reported
from extract.network.projector import Output, fit_projector, read_projector, write_projector
from extract.plan import PROJECTOR, JobFolder, Plan, make_plan, read_plan, write_plan
from extract.settings import Settings, WorkerOptions, changes, flag, migrated, recorded
from extract.sources.kinds import open_source
from extract.sources.source import ImageSource, digest_of_file, digest_of_texts
from extract.stored import StoredSplit, stored_units
from extract.tally import Tally, report_of
from extract.worker import Work
from stream.errors import InputError
from stream.runtime.atomic import claimed, locked, replacing
from stream.runtime.cluster import connected
from stream.runtime.formats import as_text_cell, reading
from stream.runtime.limits import MAX_SHARDS, check_limit
from stream.runtime.progress import log
from stream.store.columns import as_integer
from stream.store.folder import open_store
from stream.store.manifest import MANIFEST, read_manifest
from stream.store.parts import UNFINISHED, Parts, announced, discard_unfinished, listed, units_of
from stream.store.shards import SHARDS

MAKER = "extract-features"
SKIPPED = "skipped.csv"
_TO_COMPLETE = "To complete it, run the same extract-features command again, without --part."
_OR_REPLACE = "choose another folder, or pass --replace to discard what it holds"


@dataclass(frozen=True, kw_only=True)
class Job:
    """The checked arguments of `extract_features`."""

    source: Path
    store: Path
    settings: Settings
    images: Path | None
    step: str
    part: tuple[int, int] | None
    resources: WorkerOptions
    max_failures: float
    replace: bool
    scheduler: str | None


def run_job(job: Job) -> None:
    if job.step == "fetch":
        if not _is_store(job.source):
            fetched(job.settings)
            log.info("The backbone is at hand.")
        return
    devices = _local_devices(job)
    source, fingerprint = _opened(job)
    with claimed(job.store, shared=job.part is not None):
        if _is_complete(job, fingerprint):
            if job.part is None:
                discard_unfinished(job.store)  # What a kill during the last clean-up left.
            log.info("%s is already complete.", job.store)
            return
        if job.step == "finish" and not _is_prepared(job):
            raise InputError(
                f"{job.store} holds no prepared job. Run the command without --finish."
            )
        with _workers(job, devices) as workers:
            folder = _prepare(job, source, fingerprint, workers)
            if job.step == "all":
                _extract(folder, workers, job.part or (1, 1))
        if job.step == "prepare":
            log.info("Prepared %s shards.", f"{sum(folder.plan.counts.values()):,}")
        elif job.part:
            log.info(
                "Part %d/%d is done. When all are, run with --finish in place of --part.", *job.part
            )
        else:
            _finish(folder, job.max_failures)


def _prepare(job: Job, source: ImageSource | Path, fingerprint: str, workers: Workers) -> JobFolder:
    """Make the plan and fit the projector, where an earlier run has not."""
    (job.store / SHARDS).mkdir(exist_ok=True)
    with locked(job.store / SHARDS, wait=True):  # Of parts that start together, one prepares.
        root = source.root if isinstance(source, ImageSource) else source
        folder = JobFolder(job.store, root, job.settings, _plan(job, source, fingerprint))
        if workers.cluster:
            workers.cluster.must_see(source_files(folder))
        if job.settings.projector == "train" and not folder.projector_path.exists():
            _fit_projector(folder, workers)
        if not (job.store / MANIFEST).exists():  # An old store keeps its own until it is replaced.
            _publish_projector(folder)
        folder.parts().announce(_TO_COMPLETE)
    return folder


def _extract(folder: JobFolder, workers: Workers, part: tuple[int, int]) -> None:
    """Write the missing shards of this part."""
    settings, parts = folder.settings, folder.parts()
    projector = None if settings.projector == "none" else read_projector(folder.projector_path)
    output = Output(projector, normalise=settings.normalise, dtype=settings.dtype)
    units = units_of(parts.counts)[part[0] - 1 :: part[1]]
    stored = stored_units(folder, units)
    of_images = [unit for unit in units if unit not in stored]
    replace(workers, devices=["cpu"]).do(Work(folder, parts, output, list(stored)), "Projecting")
    workers.do(Work(folder, parts, output, of_images), "Extracting")


def _finish(folder: JobFolder, max_failures: float) -> None:
    """Join the shards into the store, with the record of how they were made."""
    store, parts = folder.store, folder.parts()
    if missing := parts.missing():
        raise InputError(
            f"{store} cannot be finished: {len(missing):,} shards are missing "
            f"({listed(missing)}). Run the parts that failed again, or leave out --finish to do "
            "the rest here."
        )
    whole, splits = Tally(0, max_failures), {split: Tally(0, 1) for split in parts.counts}
    for unit, record in parts.records():
        for tally in (whole, splits[unit.split]):
            tally.add(report_of(record))
    whole.check(folder.root)
    for split, tally in splits.items():
        if tally.causes.total() == sum(folder.plan.unit_rows[split]):
            raise InputError(
                f"'{split}' would be empty, as {tally.failures()} cannot be read. Restore them, "
                "then run the command again with a --max-failures below 1."
            )
    if whole.causes:
        _write_skipped(store / SKIPPED, parts)
        log.warning("Left out %s. They are listed in %s.", whole.failures(), store / SKIPPED)
    else:
        (store / SKIPPED).unlink(missing_ok=True)
    if (store / MANIFEST).exists():  # Of the store that is being replaced.
        (store / PROJECTOR).unlink(missing_ok=True)
    _publish_projector(folder)
    parts.join({split: _origin(folder, split, tally) for split, tally in splits.items()})


def _local_devices(job: Job) -> list[str]:
    """With a scheduler, --device is for its workers, and this machine only fits the projector."""
    asked = "cpu" if job.step == "finish" else job.resources.device  # That step runs no network.
    return devices_named(asked if job.scheduler is None or asked == "cpu" else "auto")


@contextmanager
def _workers(job: Job, devices: list[str]) -> Iterator[Workers]:
    workers, threads = Workers(devices, job.resources, job.max_failures), torch.get_num_threads()
    torch.set_num_threads(job.resources.threads)
    try:
        if job.scheduler is None or job.step == "finish":
            yield workers
        else:
            with connected(job.scheduler, [job.store]) as cluster:
                log.info("Workers at %s: %d.", job.scheduler, cluster.workers)
                yield replace(workers, cluster=cluster)
    finally:
        torch.set_num_threads(threads)


def _is_store(path: Path) -> bool:
    return (path / MANIFEST).is_file() and (path / SHARDS).is_dir()


def _opened(job: Job) -> tuple[ImageSource | Path, str]:
    """The source, or its path if it is a store; and its fingerprint."""
    if job.source.resolve() == job.store.resolve():
        raise InputError(f"{job.store} is the source too. Choose another folder for the store.")
    if not _is_store(job.source):
        asked = job.settings.columns, job.settings.time_format, job.settings.layout
        source = open_source(job.source, job.images, *asked)
        return source, source.fingerprint
    open_store(job.source)
    splits = read_manifest(job.source).splits.items()
    shards = (f"{name} {shard.sha256}" for name, split in splits for shard in split.shards)
    return job.source, digest_of_texts(shards)


def _difference(settings: Any, source: Any, now: dict[str, Any], fingerprint: str) -> str:
    """How an earlier job, with these recorded settings and this source, differs from this one."""

    def shown(value: object) -> object:
        return "unset" if value is None else value

    names = changes(migrated(settings, now), now)
    words = [f"{flag(name)} {shown(settings.get(name))}, not {shown(now[name])}" for name in names]
    if not words and source["fingerprint"] != fingerprint:
        words.append(f"another source, or {source['path']} before it changed")
    return "; ".join(words)


def _is_complete(job: Job, fingerprint: str) -> bool:
    """Whether the store holds this job's result. Raises if it holds anything else."""
    store = job.store
    announced(store)  # Not even --replace discards a newer format.
    manifest = read_manifest(store) if (store / MANIFEST).exists() else None
    if job.replace or not manifest or read_plan(store):
        return False
    origins = [origin for split in manifest.splits.values() for origin in split.origins]
    if not origins or origins[0].get("by") != MAKER:
        raise InputError(f"{store} is already a store. Please {_OR_REPLACE}.")
    made, now = origins[0], recorded(job.settings)
    with reading(store / MANIFEST, f"Please {_OR_REPLACE}."):
        difference = _difference(made["settings"], made["source"], now, fingerprint)
    if difference:
        raise InputError(f"{store} was made with {difference}. To make another, {_OR_REPLACE}.")
    open_store(store)
    return True


def _is_prepared(job: Job) -> bool:
    fitted = job.settings.projector != "train" or (job.store / UNFINISHED / PROJECTOR).exists()
    return fitted and read_plan(job.store) is not None


def _plan(job: Job, source: ImageSource | Path, fingerprint: str) -> Plan:
    """The store's plan, made now if it has none."""
    store, now = job.store, recorded(job.settings)
    if earlier := read_plan(store):
        difference = _difference(earlier.settings, earlier.source, now, fingerprint)
        if not difference:
            return earlier
        if not job.replace:
            raise InputError(
                f"The job in {store} was begun with {difference}. Resume it as it was begun, "
                f"{_OR_REPLACE}."
            )
        if isinstance(source, ImageSource):
            fetched(job.settings)  # A mistyped backbone must not cost the earlier work.
    discard_unfinished(store)
    (store / UNFINISHED).mkdir()
    seen = {"path": os.path.abspath(job.source), "fingerprint": fingerprint}  # noqa: PTH100
    try:
        made = make_plan(store, source, job.settings, seen)
        for split, count in made.counts.items():
            check_limit(f"'{split}'", count, "shards", MAX_SHARDS, "Raise --shard-rows.")
        write_plan(store, made)
    except BaseException:
        discard_unfinished(store)
        raise
    if earlier and not (store / MANIFEST).exists():
        (store / PROJECTOR).unlink(missing_ok=True)  # The discarded job's.
    plan = read_plan(store)  # As every later run will see it.
    assert plan
    return plan


def _fit_projector(folder: JobFolder, workers: Workers) -> None:
    parts, settings, plan = folder.backbone_parts(), folder.settings, folder.plan
    units = units_of(parts.counts)
    if plan.earlier is None:
        parts.announce(_TO_COMPLETE)
        output = Output(None, normalise=True, dtype=settings.dtype)
        workers.do(Work(folder, parts, output, units), "Extracting 'pretrain'")
    rows = StoredSplit(list(stored_units(folder, units).values()))
    with memory_reported():
        fitted = fit_projector(
            rows.read,
            plan.backbone_dim,
            rows.labels,
            dim=settings.dim,
            epochs=settings.epochs,
            seed=settings.seed,
            device=workers.devices[0],
        )
    about = fitted.about | {"backbone": plan.backbone}
    write_projector(folder.projector_path, replace(fitted, about=about))


def _publish_projector(folder: JobFolder) -> None:
    if folder.settings.projector != "none":
        with replacing(folder.store / PROJECTOR) as temporary:
            shutil.copyfile(folder.projector_path, temporary)


def _write_skipped(path: Path, parts: Parts) -> None:
    def as_text(cell: str) -> str:  # A label such as -1 stays a number.
        return as_text_cell(cell) if as_integer(cell) is None else cell

    with replacing(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["split", "row", "id", "label", "cause"])
        for unit, record in parts.records():
            for row, *texts in report_of(record).skipped:
                writer.writerow([unit.split, row, *map(as_text, texts)])


def _origin(folder: JobFolder, split: str, tally: Tally) -> dict[str, Any]:
    """What the store's manifest says of how a split was made."""
    plan, projector, preprocessing_digest = folder.plan, None, None
    if folder.settings.projector != "none":
        about = read_projector(folder.projector_path).about
        projector = {"file": PROJECTOR, "sha256": digest_of_file(folder.projector_path), **about}
    if plan.preprocessing:
        preprocessing_digest = digest_of_texts([json.dumps(plan.preprocessing, sort_keys=True)])
    origin = {
        "by": MAKER,
        "settings": plan.settings,
        "source": plan.source,
        "backbone": plan.backbone,
        "preprocessing": plan.preprocessing,
        "preprocessing_sha256": preprocessing_digest,
        "projector": projector,
        "precisions": tally.precisions,
        "listed": sum(plan.unit_rows[split]),
        "skipped": dict(tally.causes),
    }
    if plan.earlier is not None:
        origin["earlier"] = plan.earlier[split]
        origin["synthetic"] = any(earlier.get("synthetic") for earlier in plan.earlier[split])
    return origin
