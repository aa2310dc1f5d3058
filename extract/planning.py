"""Making a plan: fetching the backbone, and cutting the source into units."""

import shutil
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import Any

from extract.network.backbone import save_backbone
from extract.network.projector import check_fit, read_projector
from extract.plan import PROJECTOR, Plan, weights_path, write_list
from extract.settings import Settings, changes, flag, projector_file, recorded
from extract.sources.catalogue import catalogued
from extract.sources.source import Row, Source
from stream.errors import InputError
from stream.runtime.atomic import replacing
from stream.runtime.limits import MAX_ROWS
from stream.runtime.progress import log, progress
from stream.store.manifest import read_manifest
from stream.store.model import SPLITS
from stream.store.parts import UNFINISHED, Unit

_APPLY_TO_STORES = ("projector", "dim", "epochs", "normalise", "dtype", "seed")


def _usual_unit_rows(rows: int) -> int:
    """About a hundred units: enough to share among parts, and to lose little to a kill."""
    return min(max(2 ** (rows // 128).bit_length(), 256), 2**15)


def _write_lists(store: Path, source: Source, settings: Settings) -> tuple[Any, str, list[str]]:
    """Returns the rows of each unit by split, what decided the order, and the columns of text."""
    unit_rows: dict[str, list[int]] = defaultdict(list)
    waiting: dict[str, list[Row]] = defaultdict(list)
    with catalogued(source, settings.shuffle, settings.seed) as catalogue:
        if len(catalogue) > MAX_ROWS:
            raise InputError(f"The source passes the limit of {MAX_ROWS:,} rows. Cut it.")
        size = settings.shard_rows or _usual_unit_rows(len(catalogue))
        rows = catalogue.rows(settings.pretrain_share, settings.test_share)
        with progress("Planning", len(catalogue)) as task:

            def write(split: str) -> None:
                write_list(store, Unit(split, len(unit_rows[split])), waiting[split])
                unit_rows[split].append(len(waiting.pop(split)))
                task.advance(unit_rows[split][-1])

            for row in rows:
                waiting[split := str(row.split)].append(row)
                if len(waiting[split]) == size:
                    write(split)
            for split in list(waiting):
                write(split)
    in_order = {split: unit_rows[split] for split in SPLITS if split in unit_rows}
    return in_order, catalogue.order, sorted(catalogue.text_columns)


def _plan_images(store: Path, source: Source, settings: Settings, seen: dict[str, Any]) -> Plan:
    backbone, preprocessing, dim = save_backbone(settings, weights_path(store))
    _take_projector(store, settings, backbone, dim)
    log.info("Listing %s.", source.kind)
    unit_rows, order, texts = _write_lists(store, source, settings)
    seen = seen | {"order": order}
    return Plan(recorded(settings), seen, unit_rows, texts, dim, backbone, asdict(preprocessing))


def _plan_store(store: Path, source: Path, settings: Settings, seen: dict[str, Any]) -> Plan:
    given = changes(recorded(Settings()), recorded(settings))
    if unused := [flag(name) for name in given if name not in _APPLY_TO_STORES]:
        log.warning("%s holds features, not images. Not used: %s.", source, ", ".join(unused))
    manifest = read_manifest(source)
    earlier = {name: list(split.origins) for name, split in manifest.splits.items()}
    made = next(iter(earlier.values()))[0] if all(earlier.values()) else {}
    if made.get("projector"):
        log.warning("The features in %s have already been through a projector.", source)
    backbone = made.get("backbone")
    _take_projector(store, settings, backbone, manifest.dim)
    unit_rows = {name: [s.rows for s in split.shards] for name, split in manifest.splits.items()}
    seen, preprocessing = seen | {"order": "source"}, made.get("preprocessing")
    return Plan(
        recorded(settings), seen, unit_rows, [], manifest.dim, backbone, preprocessing, earlier
    )


def _take_projector(
    store: Path, settings: Settings, backbone: dict[str, Any] | None, dim: int
) -> None:
    if file := projector_file(settings):
        check_fit(read_projector(file), file, backbone, dim)
        with replacing(store / UNFINISHED / PROJECTOR) as temporary:
            shutil.copyfile(file, temporary)


def make_plan(store: Path, source: Source | Path, settings: Settings, seen: dict[str, Any]) -> Plan:
    """`source` is a path where it is a store. `seen` holds its path and fingerprint."""
    if isinstance(source, Source):
        plan = _plan_images(store, source, settings, seen)
    else:
        plan = _plan_store(store, source, settings, seen)
    if settings.projector == "train" and "pretrain" not in plan.unit_rows:
        making = "--pretrain-share 0.2 to make one, " if isinstance(source, Source) else ""
        raise InputError(
            f"{seen['path']} has no 'pretrain' split to fit the projector on. Pass {making}"
            "--projector FILE to use one that is fitted, or --projector none."
        )
    sizes = (f"{sum(rows):,} in '{split}'" for split, rows in plan.unit_rows.items())
    log.info("Rows: %s.", ", ".join(sizes))
    return plan
