"""A store written by several processes: each writes shards and their records, and one joins them.

Until the join, the folder `unfinished-job` holds the list of expected shards, a record for each
finished one, and whatever else the job keeps there.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from stream.errors import InputError
from stream.runtime.atomic import PARTIAL, partial_name, remove, sync_folder
from stream.runtime.formats import DAMAGE, NewerFormat, read_sealed, write_sealed
from stream.store.manifest import (
    MANIFEST,
    Manifest,
    ShardRecord,
    SplitRecord,
    parsed_shard,
    read_manifest,
    write_manifest,
)
from stream.store.model import SPLITS
from stream.store.shards import SHARDS, ShardRows, mapped_features, write_shard

FORMAT = 1
UNFINISHED = "unfinished-job"
_EXPECTED, _RECORDS = "expected.json", "records"
_WRITTEN_NAME = re.compile(rf"({'|'.join(SPLITS)})-\d+-[0-9a-f]{{12}}\.h5|\..*{PARTIAL}")


class Unit(NamedTuple):
    """The work that makes one shard."""

    split: str
    number: int

    def __str__(self) -> str:
        return f"{self.split}-{self.number:05d}"


@dataclass(frozen=True)
class UnitRecord:
    shard: ShardRecord | None  # None if the unit came to no rows.
    dim: int
    columns: tuple[str, ...]
    notes: dict[str, Any]


def units_of(counts: Mapping[str, int]) -> list[Unit]:
    return [Unit(split, number) for split in SPLITS for number in range(counts.get(split, 0))]


def listed(units: Sequence[Unit]) -> str:
    more = f" and {len(units) - 8:,} more" if len(units) > 8 else ""
    return ", ".join(map(str, units[:8])) + more


@dataclass(frozen=True)
class Parts:
    """The shards of a store that is being written, and their records.

    `job` names everything that decides the rows, so that no other job's record is taken.
    """

    folder: Path
    job: str
    counts: Mapping[str, int]  # Units in each split.

    def announce(self, remedy: str) -> None:
        """Tell readers what to expect, and with `remedy` how to complete it."""
        content = {"job": self.job, "counts": self.counts, "remedy": remedy}
        for folder in (self.folder / SHARDS, self.folder / UNFINISHED / _RECORDS):
            folder.mkdir(parents=True, exist_ok=True)
        write_sealed(self.folder / UNFINISHED / _EXPECTED, FORMAT, content)

    def _record_path(self, unit: Unit) -> Path:
        return self.folder / UNFINISHED / _RECORDS / f"{unit}.json"

    def write(self, unit: Unit, batch: ShardRows, notes: dict[str, Any]) -> None:
        shards, shard = self.folder / SHARDS, None
        if not self._record_path(unit).parent.is_dir():  # A worker can outlive its command.
            raise InputError(f"The job in {self.folder} has been finished or removed meanwhile.")
        if len(batch["features"]):
            temporary = partial_name(shards / str(unit))
            try:
                shard = write_shard(temporary, str(unit), batch)
                temporary.replace(shards / shard.file)
            except OSError as error:
                error.filename = str(shards)
                raise
            finally:
                temporary.unlink(missing_ok=True)
            sync_folder(shards)
        columns = tuple(name for name in batch if name != "features")
        record = UnitRecord(shard, batch["features"].shape[1], columns, notes)
        write_sealed(self._record_path(unit), FORMAT, {"job": self.job, **asdict(record)})

    def record(self, unit: Unit) -> UnitRecord | None:
        """The unit's record, or None unless it is finished and its shard is there."""
        try:
            content = read_sealed(self._record_path(unit), FORMAT)
            if content["job"] != self.job:
                return None
            dim = content["dim"]
            shard = parsed_shard(content["shard"], dim) if content["shard"] else None
            if shard:
                mapped_features(
                    self.folder, shard, dim
                )  # It raises if the shard is missing or cut.
            return UnitRecord(shard, dim, tuple(content["columns"]), content["notes"])
        except NewerFormat:
            raise
        except DAMAGE:
            return None

    def missing(self) -> list[Unit]:
        return [unit for unit in units_of(self.counts) if self.record(unit) is None]

    def records(self) -> Iterator[tuple[Unit, UnitRecord]]:
        for unit in units_of(self.counts):
            if (record := self.record(unit)) is None:
                raise InputError(f"Shard {unit} of {self.folder} is missing. Run the job again.")
            yield unit, record

    def join(self, origins: Mapping[str, dict[str, Any]]) -> None:
        """Make the units the whole store. The caller holds the store's lock."""
        shards: dict[str, list[ShardRecord]] = {}
        columns, dim = {}, 0
        for unit, record in self.records():
            if record.shard:
                shards.setdefault(unit.split, []).append(record.shard)
                columns[unit.split], dim = record.columns, record.dim
        splits = {s: SplitRecord(columns[s], tuple(shards[s]), (origins[s],)) for s in shards}
        write_manifest(self.folder, Manifest(dim, splits))
        discard_unfinished(self.folder)


def discard_unnamed_shards(folder: Path) -> None:
    splits = read_manifest(folder).splits.values() if (folder / MANIFEST).exists() else ()
    kept = {shard.file for split in splits for shard in split.shards}
    for path in (folder / SHARDS).glob("*"):
        if path.name not in kept and _WRITTEN_NAME.fullmatch(path.name):
            path.unlink()


def discard_unfinished(folder: Path) -> None:
    """Remove the job's folder, and the shards that no manifest names."""
    discard_unnamed_shards(folder)
    if (folder / UNFINISHED).exists():  # Renamed first, so that half of it is never found.
        (folder / UNFINISHED).rename(partial_name(folder / UNFINISHED))
    for path in list(folder.glob(f".*{PARTIAL}")):
        remove(path)


def announced(folder: Path) -> dict[str, Any] | None:
    """What `Parts.announce` wrote, or None if it is absent or damaged."""
    try:
        return read_sealed(folder / UNFINISHED / _EXPECTED, FORMAT)
    except NewerFormat:
        raise
    except DAMAGE:
        return None


def refuse_unfinished(folder: Path) -> None:
    """Raise if a job is part of the way through writing `folder`, naming what is missing."""
    if not (folder / UNFINISHED).is_dir():
        return
    if not (content := announced(folder)):
        raise InputError(
            f"{folder} is incomplete: the job that writes it has not finished preparing. "
            "Wait for it, or run the same command again."
        )
    parts, remedy = Parts(folder, content["job"], content["counts"]), content["remedy"]
    missing, total = parts.missing(), sum(parts.counts.values())
    if missing:
        state = f"{len(missing):,} of its {total:,} shards are missing ({listed(missing)})"
    else:
        state = "all its shards are written, but they are not yet joined"
    raise InputError(f"{folder} is incomplete: {state}. {remedy}")
