"""The three steps of a job: prepare, extract and finish. Each takes up what an earlier run left."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from extract.finishing import MAKER, finish, publish_projector
from extract.network.backbone import fetched
from extract.network.devices import devices_named, memory_reported
from extract.network.fitting import fit_projector
from extract.network.projector import Output, read_projector, write_projector
from extract.plan import PROJECTOR, Job, Plan, read_plan, write_plan
from extract.planning import make_plan
from extract.remote import source_files
from extract.running import run
from extract.settings import Resources, Settings, changes, flag, recorded
from extract.sources.recognising import open_source
from extract.sources.source import Source, digest_of_texts
from extract.stored import StoredSplit, stored_units
from extract.worker import Work
from stream.errors import InputError
from stream.runtime.atomic import claimed, locked
from stream.runtime.cluster import Cluster, connected
from stream.runtime.formats import reading
from stream.runtime.limits import MAX_SHARDS, check_limit
from stream.runtime.progress import log
from stream.store.folder import open_store
from stream.store.manifest import MANIFEST, read_manifest
from stream.store.parts import UNFINISHED, announced, discard_unfinished, units_of
from stream.store.shard import SHARDS

_TO_COMPLETE = "To complete it, run the same extract-features command again, without --part."
_OR_REPLACE = "choose another folder, or pass --replace to discard what it holds"


@dataclass(frozen=True)
class Request:
    """The arguments of `extract_features`."""

    source: Path
    store: Path
    settings: Settings
    images: Path | None
    resources: Resources
    max_failures: float
    replace: bool
    scheduler: str | None


class _Workers(NamedTuple):
    devices: list[str]  # This machine's.
    cluster: Cluster | None


def _is_store(path: Path) -> bool:
    return (path / MANIFEST).is_file() and (path / SHARDS).is_dir()


def _opened(request: Request) -> tuple[Source | Path, str]:
    """The source, or its path if it is a store; and its fingerprint."""
    if request.source.resolve() == request.store.resolve():
        raise InputError(f"{request.store} is the source too. Choose another folder for the store.")
    if not _is_store(request.source):
        settings = request.settings
        source = open_source(request.source, request.images, settings.columns, settings.time_format)
        return source, source.fingerprint
    open_store(request.source)
    splits = read_manifest(request.source).splits.items()
    return request.source, digest_of_texts(f"{n} {s.sha256}" for n, r in splits for s in r.shards)


def _difference(settings: Any, source: Any, now: dict[str, Any], fingerprint: str) -> str:
    """How an earlier job differs from this one, in words."""

    def shown(value: object) -> object:
        return "unset" if value is None else value

    names = changes(settings, now)
    words = [f"{flag(name)} {shown(settings.get(name))}, not {shown(now[name])}" for name in names]
    if not words and source["fingerprint"] != fingerprint:
        words.append(f"another source, or {source['path']} before it changed")
    return "; ".join(words)


def _is_complete(request: Request, fingerprint: str) -> bool:
    """Whether the store holds this job's result. Raises if it holds anything else."""
    store = request.store
    announced(store)  # Not even --replace discards a newer format.
    manifest = read_manifest(store) if (store / MANIFEST).exists() else None
    if request.replace or not manifest or read_plan(store):
        return False
    origins = [o for split in manifest.splits.values() for o in split.origins]
    if not origins or (made := origins[0]).get("by") != MAKER:
        raise InputError(f"{store} is already a store. Please {_OR_REPLACE}.")
    now = recorded(request.settings)
    with reading(store / MANIFEST, f"Please {_OR_REPLACE}."):
        difference = _difference(made["settings"], made["source"], now, fingerprint)
    if difference:
        raise InputError(f"{store} was made with {difference}. To make another, {_OR_REPLACE}.")
    open_store(store)
    return True


def _plan(request: Request, source: Source | Path, fingerprint: str) -> Plan:
    """The store's plan, made now if it has none."""
    store, now = request.store, recorded(request.settings)
    if plan := read_plan(store):
        if not (difference := _difference(plan.settings, plan.source, now, fingerprint)):
            return plan
        if not request.replace:
            raise InputError(
                f"The job in {store} was begun with {difference}. Resume it as it was begun, "
                f"{_OR_REPLACE}."
            )
        if isinstance(source, Source):
            fetched(request.settings)  # A mistyped backbone must not cost the earlier work.
    discard_unfinished(store)
    (store / UNFINISHED).mkdir()
    seen = {"path": os.path.abspath(request.source), "fingerprint": fingerprint}  # noqa: PTH100
    try:
        made = make_plan(store, source, request.settings, seen)
        for split, count in made.counts.items():
            check_limit(f"'{split}'", count, "shards", MAX_SHARDS, "Raise --shard-rows.")
        write_plan(store, made)
    except BaseException:
        discard_unfinished(store)
        raise
    if plan and not (store / MANIFEST).exists():
        (store / PROJECTOR).unlink(missing_ok=True)  # The discarded job's.
    plan = read_plan(store)  # As every later run will see it.
    assert plan
    return plan


def _fit(job: Job, request: Request, workers: _Workers) -> None:
    parts, settings = job.backbone_parts(), job.settings
    units = units_of(parts.counts)
    if job.plan.earlier is None:
        parts.announce(_TO_COMPLETE)
        work = Work(job, parts, Output(None, True, settings.dtype), units)
        where = workers.cluster or workers.devices
        run(work, request.resources, where, request.max_failures, "Extracting 'pretrain'")
    rows = StoredSplit(list(stored_units(job, units).values()))
    options = settings.dim, settings.epochs, settings.seed, workers.devices[0]
    with memory_reported():
        fitted = fit_projector(rows.read, job.plan.backbone_dim, rows.labels, *options)
    about = fitted.about | {"backbone": job.plan.backbone}
    write_projector(job.projector_path, replace(fitted, about=about))


def _prepared(request: Request, source: Source | Path, fingerprint: str, workers: _Workers) -> Job:
    root = source.root if isinstance(source, Source) else source
    job = Job(request.store, root, request.settings, _plan(request, source, fingerprint))
    if workers.cluster:
        workers.cluster.must_see(source_files(job))
    if job.settings.projector == "train" and not job.projector_path.exists():
        _fit(job, request, workers)
    if not (job.store / MANIFEST).exists():  # An old store keeps its own until it is replaced.
        publish_projector(job)
    job.parts().announce(_TO_COMPLETE)
    return job


def _extract(job: Job, request: Request, workers: _Workers, part: tuple[int, int]) -> None:
    settings, parts = job.settings, job.parts()
    projector = None if settings.projector == "none" else read_projector(job.projector_path)
    units = units_of(parts.counts)[part[0] - 1 :: part[1]]
    output, stored = Output(projector, settings.normalise, settings.dtype), stored_units(job, units)
    for label, some, devices in (
        ("Projecting", list(stored), ["cpu"]),
        ("Extracting", [unit for unit in units if unit not in stored], workers.devices),
    ):
        where = workers.cluster or devices
        run(Work(job, parts, output, some), request.resources, where, request.max_failures, label)


@contextmanager
def _workers(request: Request, step: str, devices: list[str]) -> Iterator[_Workers]:
    if request.scheduler is None or step == "finish":
        yield _Workers(devices, None)
        return
    with connected(request.scheduler, [request.store]) as cluster:
        log.info("Workers at %s: %d.", request.scheduler, cluster.workers)
        yield _Workers(devices, cluster)


def do_steps(request: Request, step: str, part: tuple[int, int] | None) -> None:
    if step == "fetch":
        if not _is_store(request.source):
            fetched(request.settings)
            log.info("The backbone is at hand.")
        return
    # With a scheduler, --device is for the workers: this machine only fits the projector.
    asked = request.resources.device
    devices = devices_named(asked if request.scheduler is None or asked == "cpu" else "auto")
    source, fingerprint = _opened(request)
    store, threads = request.store, torch.get_num_threads()
    with claimed(store, shared=part is not None):
        if _is_complete(request, fingerprint):
            if part is None:
                discard_unfinished(store)  # What a kill during the last clean-up left.
            log.info("%s is already complete.", store)
            return
        fitted = request.settings.projector != "train" or (store / UNFINISHED / PROJECTOR).exists()
        if step == "finish" and not (read_plan(store) and fitted):
            raise InputError(f"{store} holds no prepared job. Run the command without --finish.")
        (store / SHARDS).mkdir(exist_ok=True)
        torch.set_num_threads(request.resources.threads)
        try:
            with _workers(request, step, devices) as workers:
                # Of parts that start together, one prepares.
                with locked(store / SHARDS, wait=True):
                    job = _prepared(request, source, fingerprint, workers)
                if step == "all":
                    _extract(job, request, workers, part or (1, 1))
        finally:
            torch.set_num_threads(threads)
        if step == "prepare":
            log.info("Prepared %s shards.", f"{sum(job.plan.counts.values()):,}")
        elif part:
            log.info(
                "Part %d/%d is done. When all are, run with --finish in place of --part.", *part
            )
        else:
            finish(job, request.max_failures)
