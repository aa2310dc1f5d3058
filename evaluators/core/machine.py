"""What a run may use. None of it changes a result."""

import os
import re
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from evaluators.options import Location, Options
from stream import InputError, Store
from stream.neighbours.budget import row_scratch
from stream.neighbours.cache import GraphCache
from stream.neighbours.digests import Digests
from stream.runtime.machine import usable_memory, usable_threads
from stream.runtime.scratch import Scratch, gigabytes

LEAST_MEMORY = 10**9
_SIZE = re.compile(r"([0-9]{1,18}(?:\.[0-9]{1,9})?) *(?:([kmgt])(i?))?b?")


@dataclass(frozen=True)
class Machine:
    threads: int
    memory: int
    cache: GraphCache | None
    scratch: Scratch
    checkpoints: Path | None

    @cached_property
    def digests(self) -> Digests:
        """Of the stored features."""
        return Digests(self.cache, self.threads)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process may have another working folder, and less memory."""
        folders = self.cache and [folder.absolute() for folder in self.cache.folders]
        return _elsewhere, (self.memory, folders, self.scratch.folder.absolute(), self.checkpoints)


def _elsewhere(
    memory: int, folders: list[Path] | None, scratch: Path, checkpoints: Path | None
) -> Machine:
    memory, cache = min(memory, usable_memory()), GraphCache(folders) if folders else None
    scratch.mkdir(parents=True, exist_ok=True)
    return Machine(usable_threads(), memory, cache, row_scratch(scratch, memory), checkpoints)


def _bytes(memory: int | str) -> int:
    if not (match := _SIZE.fullmatch(str(memory).strip().lower())):
        raise InputError(f"--memory {memory} is not understood. Give a size such as 12G or 1500M.")
    number, prefix, binary = match.groups()
    size = int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))
    if size < LEAST_MEMORY:
        raise InputError(
            f"--memory {memory} is too little: a replay needs {gigabytes(LEAST_MEMORY)}. "
            "Give a size with its unit, such as 12G."
        )
    return size


def _scratch_folder(scratch: Location | None, cache: GraphCache | None) -> Path | None:
    """By default beside the cache, since the system's temporary folder is often held in memory."""
    if scratch is None:
        places = (cache.folders[0], *cache.folders[0].absolute().parents) if cache else ()
        nearest = next(filter(Path.is_dir, places), None)
        return nearest if nearest and os.access(nearest, os.W_OK) else None
    try:
        Path(scratch).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=scratch).close()
    except OSError as error:
        raise InputError(
            f"{scratch} cannot be written ({error.strerror}). Change --scratch."
        ) from None
    return Path(scratch)


def _graph_cache(store: Store, cache: bool | Location) -> GraphCache | None:
    if not isinstance(cache, bool):
        return GraphCache([Path(cache)])
    return GraphCache.of_store(store.path) if cache and store.path else None


def checked_machine(store: Store, asked: Options) -> Machine:
    memory = max(usable_memory(), LEAST_MEMORY) if asked.memory is None else _bytes(asked.memory)
    cache = _graph_cache(store, asked.cache)
    if asked.scheduler is not None and store.path is None:
        raise InputError("Workers read the stream from files. Save the arrays as a store first.")
    if asked.scheduler is not None and cache is None:
        raise InputError("Workers hand their results over through the cache. Drop --no-cache.")
    scratch = row_scratch(_scratch_folder(asked.scratch, cache), memory)
    checkpoints = None if asked.checkpoint is None else Path(asked.checkpoint).absolute()
    return Machine(asked.threads or usable_threads(), memory, cache, scratch, checkpoints)
