"""manifest.json: which shards make up each split, in order, and how they were made."""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from stream.runtime.atomic import replacing
from stream.runtime.formats import read_json, reading
from stream.runtime.limits import MAX_DIM, MAX_ROWS, MAX_SHARDS
from stream.store.columns import COLUMNS
from stream.store.model import SPLITS

FORMAT = 1
MANIFEST = "manifest.json"
_SHARD_NAME = re.compile(r"\w[\w.-]{0,200}\.h5", re.ASCII)


@dataclass(frozen=True)
class ShardRecord:
    file: str  # In the folder `shards`.
    rows: int
    dtype: str
    offset: int  # Of the features, in bytes.
    size: int
    sha256: str


@dataclass(frozen=True)
class SplitRecord:
    columns: tuple[str, ...]
    shards: tuple[ShardRecord, ...]
    origins: tuple[dict[str, Any], ...]  # How the rows were made: an entry for each write.

    @property
    def rows(self) -> int:
        return sum(shard.rows for shard in self.shards)


@dataclass(frozen=True)
class Manifest:
    dim: int
    splits: dict[str, SplitRecord]


def _require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(what)


def parsed_shard(fields: dict[str, Any], dim: int) -> ShardRecord:
    shard = ShardRecord(**fields)
    _require(_SHARD_NAME.fullmatch(shard.file), f"bad shard name {shard.file!r}")
    numbers = shard.rows, shard.offset, shard.size
    _require(all(type(n) is int and n > 0 for n in numbers), f"bad sizes for {shard.file}")
    end = shard.offset + shard.rows * dim * {"float16": 2, "float32": 4}[shard.dtype]
    _require(end <= shard.size, f"the rows of {shard.file} do not fit its size")
    return shard


def _parsed(content: dict[str, Any]) -> Manifest:
    dim, splits = content["dim"], {}
    _require(type(dim) is int and 0 < dim <= MAX_DIM, "bad dim")
    for name, split in content["splits"].items():
        columns = tuple(split["columns"])
        _require(name in SPLITS and split["shards"], f"bad split {name!r}")
        known = len(set(columns) & set(COLUMNS)) == len(columns)
        _require(known and "labels" in columns, f"bad columns in {name}")
        shards = tuple(parsed_shard(fields, dim) for fields in split["shards"])
        splits[name] = SplitRecord(columns, shards, tuple(map(dict, split["origins"])))
        _require(len({shard.file for shard in shards}) == len(shards), f"{name} repeats a shard")
        _require(len(shards) <= MAX_SHARDS and splits[name].rows <= MAX_ROWS, f"{name} is too long")
    _require(splits, "no splits")
    return Manifest(dim, splits)


def read_manifest(folder: Path) -> Manifest:
    with reading(
        folder / MANIFEST, "Restore it from a copy, or import the data into a new folder."
    ):
        return _parsed(read_json(folder / MANIFEST, FORMAT))


def write_manifest(folder: Path, manifest: Manifest) -> None:
    with replacing(folder / MANIFEST) as temporary:
        temporary.write_text(json.dumps({"format": FORMAT, **asdict(manifest)}, indent=1) + "\n")
