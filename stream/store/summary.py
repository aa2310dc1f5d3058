"""What a store holds, as plain data."""

from typing import Any

from stream.store.columns import joined
from stream.store.manifest import FORMAT, MANIFEST, SplitRecord, read_manifest
from stream.store.model import Store, coded_column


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
