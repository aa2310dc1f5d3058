"""A Hugging Face data set's folder: Arrow files from save_to_disk, or the Hub's Parquet."""

import re
from pathlib import Path

from stream.errors import InputError

_SUFFIXES = ".arrow", ".parquet"
_SHARD_NUMBER = re.compile(r"(-?[0-9]+-of-[0-9]+.*|(?<=^part)-[0-9].*|[-_]?[0-9]+)?\.\w+$")


def dataset_files(folder: Path, split: str | None) -> list[Path]:
    """The files of the folder's only split, or of the one called `split`. Empty if it has none."""
    splits: dict[Path, list[Path]] = {}
    for pattern in ("*", "*/*", "*/*/*"):
        for path in folder.glob(pattern):
            inside = path.relative_to(folder)
            # Dataset.map leaves its results in cache files beside the data.
            is_stray = any(part.startswith((".", "cache-")) for part in inside.parts)
            if path.suffix in _SUFFIXES and not is_stray:
                shards = _SHARD_NUMBER.sub("*", path.name, 1) + path.suffix
                splits.setdefault(inside.with_name(shards), []).append(path)
    named = [name for name in splits if split in re.split(r"[\W_]", str(name))]
    if len(splits) > 1 and len(named) != 1:
        choices = ", ".join(sorted(f"'{folder / name}'" for name in splits)[:8])
        raise InputError(f"{folder} holds several sets of rows. Name one of them: {choices}.")
    return splits[named[0]] if named else next(iter(splits.values()), [])
