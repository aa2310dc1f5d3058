"""Changing a store: all shards first, the manifest last, and nothing at all on a failure."""

from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from stream.errors import InputError, one_of
from stream.runtime.atomic import PARTIAL, claimed, discard_partials, partial_name, sync_folder
from stream.runtime.limits import MAX_ROWS, MAX_SHARDS, check_limit
from stream.store.checks import check_widths
from stream.store.manifest import (
    MANIFEST,
    Manifest,
    ShardRecord,
    SplitRecord,
    read_manifest,
    write_manifest,
)
from stream.store.model import SPLITS
from stream.store.parts import discard_unnamed_shards, refuse_unfinished
from stream.store.shards import SHARDS, ShardRows, write_shard

MODES = ("create", "replace", "append")


def usual_shard_rows(dim: int, itemsize: int) -> int:
    """About 128 MB of features."""
    return min(2**20, 2**27 // (dim * itemsize))


class StoreEdit:
    """Splits written so far. No reader sees them before `editing` ends."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        before = read_manifest(folder) if (folder / MANIFEST).exists() else Manifest(0, {})
        self._dim, self._splits = before.dim, dict(before.splits)
        self._staged: list[tuple[Path, ShardRecord]] = []

    def check_free(self, split: str, mode: str) -> None:
        """Refuse to write over a split unless `mode` allows it."""
        one_of("split", split, SPLITS)
        if one_of("mode", mode, MODES) == "create" and split in self._splits:
            raise InputError(
                f"{self._folder} already has a '{split}' split of {self._splits[split].rows:,} "
                "rows. Pass --replace to replace it, or --append to import rows after it."
            )

    def remove_all(self) -> None:
        self._splits.clear()

    def write(
        self, split: str, shards: Generator[ShardRows], origin: dict[str, Any], mode: str, name: str
    ) -> None:
        """Write a shard for each batch. `name` says in messages where the rows come from."""
        self.check_free(split, mode)
        if mode != "append":
            self._splits.pop(split, None)
        earlier = self._splits.get(split, SplitRecord((), (), ()))
        columns, records, rows = earlier.columns, list(earlier.shards), earlier.rows
        with closing(shards):  # So that its progress bar ends before an error is shown.
            for batch in shards:
                rows, dim = rows + len(batch["features"]), batch["features"].shape[1]
                check_limit(f"'{split}'", rows, "rows or more", MAX_ROWS, "Cut it.")
                remedy = "Import it in fewer pieces, or raise --shard-rows."
                check_limit(f"'{split}'", len(records) + 1, "shards or more", MAX_SHARDS, remedy)
                check_widths(
                    {f"'{s}' in {self._folder}": self._dim for s in self._splits} | {name: dim}
                )
                given = tuple(column for column in batch if column != "features")
                if columns and set(given) != set(columns):
                    raise InputError(
                        f"'{split}' in {self._folder} has {', '.join(columns)}, but the new rows "
                        f"have {', '.join(given)}. Append rows with the same columns."
                    )
                self._dim, columns = dim, given
                temporary = partial_name(self._folder / SHARDS / split)
                records.append(write_shard(temporary, f"{split}-{len(records):05d}", batch))
                self._staged.append((temporary, records[-1]))
        self._splits[split] = SplitRecord(columns, tuple(records), (*earlier.origins, origin))

    def commit(self) -> None:
        shards = self._folder / SHARDS
        for temporary, record in self._staged:
            temporary.replace(shards / record.file)
        sync_folder(shards)
        splits = {name: self._splits[name] for name in SPLITS if name in self._splits}
        write_manifest(self._folder, Manifest(self._dim, splits))

    def remove_unused(self) -> None:
        """Remove unused files. Only a manifest can say which shards a killed writer has left."""
        shards = self._folder / SHARDS
        if (self._folder / MANIFEST).exists():
            discard_unnamed_shards(self._folder)
        else:
            for path in *shards.glob(f".*{PARTIAL}"), *(shards / r.file for _, r in self._staged):
                path.unlink(missing_ok=True)
        discard_partials(self._folder / MANIFEST)


@contextmanager
def editing(folder: Path) -> Iterator[StoreEdit]:
    """Opens the store at `folder` for writing, creating it if need be."""
    with claimed(folder):
        refuse_unfinished(folder)
        edit = StoreEdit(folder)
        try:
            (folder / SHARDS).mkdir(exist_ok=True)
            yield edit
            edit.commit()
        finally:
            edit.remove_unused()
