"""A store as plain .npy files, which `open_store` also reads in place."""

from pathlib import Path

from numpy.lib import format as npy_format

from stream.errors import InputError
from stream.runtime.atomic import claimed, replacing_together
from stream.runtime.formats import write_npy
from stream.runtime.progress import progress
from stream.store.columns import COLUMNS
from stream.store.model import SPLITS, Split, Store
from stream.store.writer import usual_shard_rows

EXPORTING = "unfinished-export"  # There while the files take their places.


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


def _check_free(folder: Path, files: list[Path], *, replace: bool) -> None:
    every = (folder / f"{split}_{role}.npy" for split in SPLITS for role in ("features", *COLUMNS))
    for path in filter(Path.exists, every):
        if path not in files:
            raise InputError(
                f"{path} would be read as part of this export. Remove it, or choose another folder."
            )
        if not replace and not (folder / EXPORTING).exists():
            raise InputError(f"{path} exists. Choose another folder, or pass --replace.")


def export_store(store: Store, folder: Path, *, replace: bool) -> list[Path]:
    """Write SPLIT_features.npy and SPLIT_COLUMN.npy. They appear once all are complete."""
    files = {
        folder / f"{split.name}_{role}.npy": (split, role)
        for split in store.splits.values()
        for role in ("features", *split.columns)
    }
    with claimed(folder):
        _check_free(folder, list(files), replace=replace)
        with replacing_together() as staged:
            staged(folder / EXPORTING).write_text("Run feature-store export again.\n")
            for path, (split, role) in files.items():
                if role == "features":
                    _write_features(split, staged(path))
                else:
                    column = split.column(role)
                    write_npy(
                        staged(path), column.astype(str) if column.dtype == object else column
                    )
        (folder / EXPORTING).unlink()
    return list(files)
