"""Joining a job's shards into the store, with the record of how they were made."""

import csv
import json
import shutil
from pathlib import Path
from typing import Any

from extract.network.projector import read_projector
from extract.plan import PROJECTOR, Job
from extract.sources.source import digest_of_file, digest_of_texts
from extract.tally import Tally, report_of
from stream.errors import InputError
from stream.runtime.atomic import replacing
from stream.runtime.formats import as_text_cell
from stream.runtime.progress import log
from stream.store.columns import as_integer
from stream.store.manifest import MANIFEST
from stream.store.parts import Parts, listed

MAKER = "extract-features"
SKIPPED = "skipped.csv"


def publish_projector(job: Job) -> None:
    if job.settings.projector != "none":
        with replacing(job.store / PROJECTOR) as temporary:
            shutil.copyfile(job.projector_path, temporary)


def _as_text(cell: str) -> str:
    """A label such as -1 stays a number."""
    return as_text_cell(cell) if as_integer(cell) is None else cell


def _write_skipped(path: Path, parts: Parts) -> None:
    with replacing(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["split", "row", "id", "label", "cause"])
        for unit, record in parts.records():
            for row, *texts in report_of(record).skipped:
                writer.writerow([unit.split, row, *map(_as_text, texts)])


def _origin(job: Job, split: str, tally: Tally) -> dict[str, Any]:
    plan, projector, preprocessing = job.plan, None, job.plan.preprocessing
    if job.settings.projector != "none":
        about = read_projector(job.projector_path).about
        projector = {"file": PROJECTOR, "sha256": digest_of_file(job.projector_path), **about}
    origin = {
        "by": MAKER,
        "settings": plan.settings,
        "source": plan.source,
        "backbone": plan.backbone,
        "preprocessing": preprocessing,
        "preprocessing_sha256": preprocessing
        and digest_of_texts([json.dumps(preprocessing, sort_keys=True)]),
        "projector": projector,
        "precisions": tally.precisions,
        "listed": sum(plan.unit_rows[split]),
        "skipped": dict(tally.causes),
    }
    if plan.earlier is not None:
        origin["earlier"] = plan.earlier[split]
        origin["synthetic"] = any(earlier.get("synthetic") for earlier in plan.earlier[split])
    return origin


def finish(job: Job, max_failures: float) -> None:
    parts = job.parts()
    if missing := parts.missing():
        raise InputError(
            f"{job.store} cannot be finished: {len(missing):,} shards are missing "
            f"({listed(missing)}). Run the parts that failed again, or leave out --finish to do "
            "the rest here."
        )
    whole, splits = Tally(0, max_failures), {split: Tally(0, 1) for split in parts.counts}
    for unit, record in parts.records():
        for tally in (whole, splits[unit.split]):
            tally.add(report_of(record))
    whole.check(job.root)
    for split, tally in splits.items():
        if tally.causes.total() == sum(job.plan.unit_rows[split]):
            raise InputError(
                f"'{split}' would be empty, as {tally.failures()} cannot be read. Restore them, "
                "then run the command again with a --max-failures below 1."
            )
    if whole.causes:
        _write_skipped(job.store / SKIPPED, parts)
        log.warning("Left out %s. They are listed in %s.", whole.failures(), job.store / SKIPPED)
    else:
        (job.store / SKIPPED).unlink(missing_ok=True)
    if (job.store / MANIFEST).exists():  # Of the store that is being replaced.
        (job.store / PROJECTOR).unlink(missing_ok=True)
    publish_projector(job)
    parts.join({split: _origin(job, split, tally) for split, tally in splits.items()})
