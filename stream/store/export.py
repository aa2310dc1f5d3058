"""A store as plain .npy files, which `open_store` also reads in place."""

from contextlib import ExitStack
from pathlib import Path

import numpy as np
from numpy.lib import format as npy_format

from stream.atomic import replacing
from stream.errors import InputError
from stream.progress import progress
from stream.store.model import Split, Store
from stream.store.writer import usual_shard_rows


def _write_features(split: Split, path: Path) -> None:
    features = split.features
    header = {"descr": features.dtype.str, "fortran_order": False, "shape": features.shape}
    step = usual_shard_rows(features.shape[1], features.dtype.itemsize)
    with path.open("wb") as file, progress(f"Exporting {split.name}", len(split)) as task:
        npy_format.write_array_header_1_0(file, header)
        for first in range(0, len(split), step):
            rows = features[first : first + step]
            file.write(rows.data)
            task.advance(len(rows))


def export_store(store: Store, folder: Path, replace: bool) -> list[Path]:
    """Write SPLIT_features.npy and SPLIT_COLUMN.npy. They appear once all are complete."""
    files = {
        folder / f"{split.name}_{role}.npy": (split, role)
        for split in store.splits.values()
        for role in ("features", *split.columns)
    }
    if not replace and (taken := [path for path in files if path.exists()]):
        raise InputError(f"{taken[0]} exists. Choose another folder, or pass --replace.")
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        for path, (split, role) in files.items():
            temporary = stack.enter_context(replacing(path))
            if role == "features":
                _write_features(split, temporary)
            else:
                column = split.column(role)
                with temporary.open("wb") as file:
                    np.save(file, column.astype(str) if column.dtype == object else column)
    return list(files)
