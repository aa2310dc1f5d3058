"""A job's plan: its units of work and all that is needed to do any of them, kept in the store."""

import gzip
import json
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from extract.images import Preprocessing
from extract.settings import Settings
from extract.sources.source import Location, Row, digest_of_file, digest_of_texts
from stream.errors import InputError
from stream.runtime.atomic import replacing
from stream.runtime.formats import read_sealed, reading, write_sealed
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
class Job:
    """Enough for any process that sees the same files to do any unit."""

    store: Path
    root: Path  # Of the images, or the store that is the source.
    settings: Settings
    plan: Plan

    @property
    def projector_path(self) -> Path:
        return self.store / UNFINISHED / PROJECTOR

    @property
    def preprocessing(self) -> Preprocessing:
        fields = dict(self.plan.preprocessing or {})
        fields.update({name: tuple(fields[name]) for name in ("size", "mean", "std")})
        return Preprocessing(**fields)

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
