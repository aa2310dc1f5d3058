"""Opening, verifying and describing what a path holds."""

import os
from pathlib import Path
from typing import Any

from stream.errors import InputError
from stream.runtime.hashing import digest_of
from stream.runtime.progress import progress
from stream.store.checks import check_every_row
from stream.store.columns import joined
from stream.store.export import EXPORTING
from stream.store.features import Features, InputChanged
from stream.store.in_place import open_npy_folder
from stream.store.manifest import FORMAT, MANIFEST, SplitRecord, read_manifest
from stream.store.model import Pieces, Split, Store, coded_column, where
from stream.store.parts import refuse_unfinished
from stream.store.shards import mapped_features, read_column, verify_shard


def _split(folder: Path, name: str, record: SplitRecord, dim: int) -> Split:
    files = [mapped_features(folder, shard, dim) for shard in record.shards]

    def pieces(column: str) -> Pieces:
        for shard, file in zip(record.shards, files, strict=True):
            with file.unchanged():
                piece = read_column(folder, shard, column, dim)
            yield piece

    version = digest_of([shard.sha256 for shard in record.shards])
    return Split(name, Features(files), record.columns, f"'{name}' in {folder}", pieces, version)


def _open_shards(folder: Path) -> Store:
    manifest = read_manifest(folder)
    try:
        splits = {n: _split(folder, n, own, manifest.dim) for n, own in manifest.splits.items()}
    except (InputError, FileNotFoundError):
        if read_manifest(folder) != manifest:  # A writer has just removed the shards that it named.
            raise InputChanged.at(folder) from None
        raise
    return Store(splits, folder)


def open_store(path: str | os.PathLike[str]) -> Store:
    """Open a store, or a folder of .npy files in place. Nothing large is read."""
    folder = Path(path)
    if (folder / MANIFEST).is_file():
        return _open_shards(folder)
    refuse_unfinished(folder)
    if (folder / EXPORTING).exists():
        raise InputError(f"{folder} is an incomplete export. Run feature-store export again.")
    if store := open_npy_folder(folder):
        return store
    if folder.is_dir():
        problem = f"has no {MANIFEST}, and no files named like MODEL_DATASET_train_features.npy"
    else:
        problem = "is a file, not a store" if folder.exists() else "does not exist"
    raise InputError(
        f"{folder} {problem}. Make a store with: "
        "feature-store import STORE --features FILE --labels FILE; "
        "or from images: extract-features SOURCE STORE"
    )


def verify_store(folder: Path) -> Store:
    """Read everything. Shards must match their checksums; .npy files must hold usable values."""
    if not (folder / MANIFEST).is_file():
        store = open_store(folder)
        for split in store.splits.values():
            check_every_row(split.features, where(split))
            for column in split.columns:
                split.column(column)
        return store
    manifest, faults = read_manifest(folder), []
    splits = manifest.splits.values()
    with progress("Verifying", sum(split.rows for split in splits)) as task:
        for shard, columns in ((s, split.columns) for split in splits for s in split.shards):
            try:
                verify_shard(folder, shard, manifest.dim, columns)
            except InputError as fault:
                faults.append(str(fault))
            task.advance(shard.rows)
    if faults:
        raise InputError("\n".join(faults))
    return open_store(folder)


def _records(store: Store) -> dict[str, SplitRecord]:
    return (
        read_manifest(store.path).splits if store.path and (store.path / MANIFEST).is_file() else {}
    )


def is_synthetic(store: Store) -> bool:
    return any(o.get("synthetic") for record in _records(store).values() for o in record.origins)


def describe(store: Store) -> dict[str, Any]:
    """What `feature-store info` shows. A folder of .npy files has no format, shards or origins."""
    records = _records(store)
    labels = {name: coded_column(split, "labels") for name, split in store.splits.items()}
    splits = {
        name: {
            "rows": len(split),
            "dtype": split.features.dtype.name,
            "classes": len(labels[name].values),
            "columns": list(split.columns),
            "shards": len(records[name].shards) if records else 0,
            "origins": list(records[name].origins) if records else [],
        }
        for name, split in store.splits.items()
    }
    return {
        "format": FORMAT if records else None,
        "dim": next(iter(store.splits.values())).features.shape[1],
        "classes": len(joined(labels.values()).values),
        "synthetic": is_synthetic(store),
        "splits": splits,
    }
