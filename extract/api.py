"""The public entry to extraction. It checks its arguments before it imports torch."""

import os
from pathlib import Path

from extract.settings import Settings, WorkerOptions, check_share
from stream.errors import InputError, checked_part, one_of, whole_number
from stream.runtime import extras
from stream.runtime.cluster import require_cluster
from stream.runtime.machine import checked_threads

MAX_FAILURES = 0.05
STEPS = ("all", "fetch", "prepare", "finish")


def extract_features(
    source: str | os.PathLike[str],
    store: str | os.PathLike[str],
    settings: Settings | None = None,
    *,
    images: str | os.PathLike[str] | None = None,
    step: str = "all",
    part: tuple[int, int] | None = None,
    device: str = "auto",
    threads: int | None = None,
    batch: int | None = None,
    max_failures: float = MAX_FAILURES,
    replace: bool = False,
    scheduler: str | None = None,
) -> None:
    """Turn the images of `source` into `store`, as `extract-features` does, or resume doing so.

    `step` is "all", "fetch", "prepare" or "finish". `part=(i, n)` does the i-th of n shares of the
    work and leaves the store to be finished; part 0 is part n. With the address of a Dask
    `scheduler`, its workers write the shards.
    """
    one_of("step", step, STEPS)
    check_share("max_failures", max_failures)
    if part is not None:
        part = checked_part(part)
        if step != "all":
            raise InputError("--part cannot go with another step. Run them in turn.")
    if replace and (part is not None or step == "finish"):
        raise InputError("--replace cannot go with --part or --finish. Pass it with --prepare.")
    resources = WorkerOptions(
        device,
        checked_threads(threads),
        None if batch is None else whole_number("batch", batch, 1),
    )
    extras.require("extract", "Extracting features")
    if scheduler is not None:
        if part is not None:
            raise InputError("--part cannot go with --scheduler, which shares out the work itself.")
        require_cluster()
    from extract.job import Job, run_job

    run_job(
        Job(
            source=Path(source),
            store=Path(store),
            settings=settings or Settings(),
            images=None if images is None else Path(images),
            step=step,
            part=part,
            resources=resources,
            max_failures=max_failures,
            replace=replace,
            scheduler=scheduler,
        )
    )
