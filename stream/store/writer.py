"""Changing a store: all shards first, the manifest last, and nothing at all on a failure."""

import fcntl
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from stream.atomic import PARTIAL, partial_name, sync_folder
from stream.errors import InputError, one_of
from stream.store.checks import MAX_ROWS, check_widths
from stream.store.manifest import (
    MANIFEST,
    Manifest,
    ShardRecord,
    SplitRecord,
    read_manifest,
    write_manifest,
)
from stream.store.model import SPLITS
from stream.store.parts import refuse_unfinished
from stream.store.shard import SHARDS, Batch, write_shard

MODES = ("create", "replace", "append")


def usual_shard_rows(dim: int, itemsize: int) -> int:
    """About 128 MB of features."""
    return min(2**20, 2**27 // (dim * itemsize))


class StoreEdit:
    """Splits written so far. No reader sees them before `editing` ends."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._before = read_manifest(folder) if (folder / MANIFEST).exists() else Manifest(0, {})
        self._dim, self._splits = self._before.dim, dict(self._before.splits)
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
        self, split: str, shards: Iterable[Batch], origin: dict[str, Any], mode: str, name: str
    ) -> None:
        """Write a shard for each batch. `name` says in messages where the rows come from."""
        self.check_free(split, mode)
        if mode != "append":
            self._splits.pop(split, None)
        earlier = self._splits.get(split, SplitRecord((), (), ()))
        columns, records = earlier.columns, list(earlier.shards)
        for batch in shards:
            dim = batch["features"].shape[1]
            check_widths(
                {f"'{s}' in {self._folder}": self._dim for s in self._splits} | {name: dim}
            )
            given = tuple(column for column in batch if column != "features")
            if columns and set(given) != set(columns):
                raise InputError(
                    f"'{split}' in {self._folder} has {', '.join(columns)}, but the new rows have "
                    f"{', '.join(given)}. Append rows with the same columns."
                )
            self._dim, columns = dim, given
            temporary = partial_name(self._folder / SHARDS / split)
            records.append(write_shard(temporary, f"{split}-{len(records):05d}", batch))
            self._staged.append((temporary, records[-1]))
        self._splits[split] = SplitRecord(columns, tuple(records), (*earlier.origins, origin))
        if self._splits[split].rows > MAX_ROWS:
            raise InputError(f"'{split}' would pass the limit of {MAX_ROWS:,} rows. Cut it.")

    def commit(self) -> None:
        shards = self._folder / SHARDS
        for temporary, record in self._staged:
            temporary.replace(shards / record.file)
        sync_folder(shards)
        splits = {name: self._splits[name] for name in SPLITS if name in self._splits}
        write_manifest(self._folder, Manifest(self._dim, splits))

    def remove_unused(self) -> None:
        """Of the shards that the store had or this edit wrote, those that the manifest omits."""
        kept = _files(read_manifest(self._folder)) if (self._folder / MANIFEST).exists() else set()
        for file in (_files(self._before) | {record.file for _, record in self._staged}) - kept:
            (self._folder / SHARDS / file).unlink(missing_ok=True)
        for partial in (self._folder / SHARDS).glob(f".*{PARTIAL}"):  # A killed writer's too.
            partial.unlink()


def _files(manifest: Manifest) -> set[str]:
    return {shard.file for split in manifest.splits.values() for shard in split.shards}


@contextmanager
def locked(folder: Path, *, shared: bool = False, wait: bool = False) -> Iterator[None]:
    """Keep other writers out of `folder`, but for those that also ask to share it."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
            fcntl.flock(descriptor, kind if wait else kind | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another process is writing to {folder}. Wait for it.") from None
        except OSError:  # This file system has no locks.
            pass
        yield
    finally:
        os.close(descriptor)


@contextmanager
def claimed(folder: Path, *, shared: bool = False) -> Iterator[None]:
    """Creates and locks a store's folder. The folders made for it go again if they stay empty."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, but a store is a folder. Choose another name.")
    created = [path for path in (folder / SHARDS, folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder, shared=shared):
        try:
            yield
        except OSError as error:
            if error.errno and not error.filename:
                error.filename = str(folder)
            raise
        finally:
            for path in () if shared else created:  # Others may be about to use a shared one.
                with suppress(OSError):  # Only an empty folder goes.
                    path.rmdir()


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
