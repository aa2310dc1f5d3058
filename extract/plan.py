"""A job's plan: its units of work, and all that is needed to do any of them.

The plan is made once, by fetching the backbone and cutting the source into units. It lies in the
store, beside the backbone's weights and a list of rows for each unit.
"""

import gzip
import json
import shutil
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from extract.images import Preprocessing
from extract.network.backbone import save_backbone
from extract.network.projector import check_fit, read_projector
from extract.settings import Settings, changes, flag, projector_file, recorded
from extract.sources.catalogue import catalogued
from extract.sources.source import ImageSource, Location, Row, digest_of_file, digest_of_texts
from stream.errors import InputError
from stream.runtime.atomic import replacing
from stream.runtime.formats import read_sealed, reading, write_sealed
from stream.runtime.limits import MAX_ROWS
from stream.runtime.progress import log, progress
from stream.store.manifest import read_manifest
from stream.store.model import SPLITS
from stream.store.parts import UNFINISHED, Parts, Unit

FORMAT = 1  # Of the plan, and of the lists and weights beside it.
PROJECTOR = "projector.safetensors"
_START_AGAIN = "Remove its folder to start the job again."


@dataclass(frozen=True)
class Plan:
    settings: dict[str, Any]  # As `recorded` gives them.
    source: dict[str, Any]  # Its path and fingerprint, and what decided the order.
    unit_rows: dict[str, list[int]]  # For each split, the rows listed in each unit.
    text_columns: list[str]
    backbone_dim: int
    backbone: dict[str, Any] | None  # None where a store's features are of unknown making.
    preprocessing: dict[str, Any] | None
    earlier: dict[str, Any] | None = None  # Where the source is a store, its origins by split.

    @property
    def counts(self) -> dict[str, int]:
        return {split: len(rows) for split, rows in self.unit_rows.items()}


def plan_path(store: Path) -> Path:
    return store / UNFINISHED / "plan.json"


def read_plan(store: Path) -> Plan | None:
    path = plan_path(store)
    if not path.exists():
        return None
    with reading(path, _START_AGAIN):
        return Plan(**read_sealed(path, FORMAT))


def write_plan(store: Path, plan: Plan) -> None:
    write_sealed(plan_path(store), FORMAT, asdict(plan))


def weights_path(store: Path) -> Path:
    return store / UNFINISHED / "backbone.safetensors"


def write_list(store: Path, unit: Unit, rows: Sequence[Row]) -> None:
    with replacing(store / UNFINISHED / f"{unit}.json.gz") as temporary:
        temporary.write_bytes(gzip.compress(json.dumps(rows).encode(), compresslevel=1))


@dataclass(frozen=True)
class JobFolder:
    """A planned job's files. With these, any process that sees them can do any unit."""

    store: Path
    root: Path  # Of the images, or the store that is the source.
    settings: Settings
    plan: Plan

    @property
    def projector_path(self) -> Path:
        return self.store / UNFINISHED / PROJECTOR

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing.from_record(self.plan.preprocessing or {})

    def _key(self, *more: str) -> str:
        plan = asdict(self.plan) | {"source": self.plan.source["fingerprint"]}
        return digest_of_texts([json.dumps(plan, sort_keys=True), *more])

    def parts(self) -> Parts:
        """The store's shards. Their records hold good only for this plan and this projector."""
        projected = self.settings.projector != "none"
        key = self._key(digest_of_file(self.projector_path) if projected else "")
        return Parts(self.store, key, self.plan.counts)

    def backbone_parts(self) -> Parts:
        """The backbone's features of `pretrain`, which fit the projector and are then projected."""
        counts = {"pretrain": self.plan.counts.get("pretrain", 0)}
        return Parts(self.store / UNFINISHED / "backbone", self._key(), counts)

    def size_of(self, unit: Unit) -> int:
        return self.plan.unit_rows[unit.split][unit.number]

    def rows_of(self, unit: Unit) -> list[Row]:
        path = self.store / UNFINISHED / f"{unit}.json.gz"
        try:
            entries = json.loads(gzip.decompress(path.read_bytes()))
        except (FileNotFoundError, gzip.BadGzipFile, zlib.error, EOFError, ValueError):
            raise InputError(f"{path} is missing or damaged. {_START_AGAIN}") from None
        return [Row(name, label, Location(*place), *rest) for name, label, place, *rest in entries]


def _usual_unit_rows(rows: int) -> int:
    """About a hundred units: enough to share among parts, and to lose little to a kill."""
    return min(max(2 ** (rows // 128).bit_length(), 256), 2**15)


def _write_lists(
    store: Path, source: ImageSource, settings: Settings
) -> tuple[dict[str, list[int]], str, list[str]]:
    """Returns the rows of each unit by split, what decided the order, and the columns of text."""
    unit_rows: dict[str, list[int]] = defaultdict(list)
    waiting: dict[str, list[Row]] = defaultdict(list)
    with catalogued(source, shuffle=settings.shuffle, seed=settings.seed) as catalogue:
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
                split = str(row.split)
                waiting[split].append(row)
                if len(waiting[split]) == size:
                    write(split)
            for split in list(waiting):
                write(split)
    in_order = {split: unit_rows[split] for split in SPLITS if split in unit_rows}
    return in_order, catalogue.order, sorted(catalogue.text_columns)


def _plan_images(
    store: Path, source: ImageSource, settings: Settings, seen: dict[str, Any]
) -> Plan:
    backbone, preprocessing, dim = save_backbone(settings, weights_path(store))
    _take_projector(store, settings, backbone, dim)
    log.info("Listing %s.", source.kind)
    unit_rows, order, texts = _write_lists(store, source, settings)
    seen = seen | {"order": order}
    return Plan(recorded(settings), seen, unit_rows, texts, dim, backbone, preprocessing.record())


def _plan_store(store: Path, source: Path, settings: Settings, seen: dict[str, Any]) -> Plan:
    for_features = Settings(
        projector=settings.projector,
        dim=settings.dim,
        epochs=settings.epochs,
        normalise=settings.normalise,
        dtype=settings.dtype,
        seed=settings.seed,
    )
    if unused := [flag(name) for name in changes(recorded(for_features), recorded(settings))]:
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


def make_plan(
    store: Path, source: ImageSource | Path, settings: Settings, seen: dict[str, Any]
) -> Plan:
    """Plan a job. `source` is a path where it is a store. `seen`: its path and fingerprint."""
    if isinstance(source, ImageSource):
        plan = _plan_images(store, source, settings, seen)
    else:
        plan = _plan_store(store, source, settings, seen)
    if settings.projector == "train" and "pretrain" not in plan.unit_rows:
        making = "--pretrain-share 0.2 to make one, " if isinstance(source, ImageSource) else ""
        raise InputError(
            f"{seen['path']} has no 'pretrain' split to fit the projector on. Pass {making}"
            "--projector FILE to use one that is fitted, or --projector none."
        )
    sizes = (f"{sum(rows):,} in '{split}'" for split, rows in plan.unit_rows.items())
    log.info("Rows: %s.", ", ".join(sizes))
    return plan
