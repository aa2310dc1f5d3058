"""What a run may use. None of it changes a result."""

import os
import re
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

from evaluators.options import Location, MachineOptions
from stream import InputError, Store
from stream.errors import real_number, whole_number
from stream.neighbours.budget import row_scratch
from stream.neighbours.cache import GraphCache
from stream.runtime.machine import usable_memory, usable_threads
from stream.runtime.scratch import Scratch, gigabytes

LEAST_MEMORY = 10**9
_SIZE = re.compile(r"([0-9]{1,18}(?:\.[0-9]{1,9})?) *(?:([kmgt])(i?))?b?")


@dataclass(frozen=True)
class Resources:
    threads: int = 1
    cache: GraphCache | None = None
    checkpoint: Path | None = None
    checkpoint_seconds: float = 300
    memory: int = field(default_factory=usable_memory)
    scratch: Scratch = field(default_factory=Scratch)
    scheduler: str | None = None

    def for_workers(self) -> "Resources":
        """A worker has another working folder, and its results are cached by the command."""
        checkpoint = self.checkpoint and self.checkpoint.absolute()
        scratch = Scratch(self.scratch.folder.absolute())
        return replace(self, cache=None, scheduler=None, checkpoint=checkpoint, scratch=scratch)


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


def checked_resources(store: Store, asked: MachineOptions) -> Resources:
    memory = max(usable_memory(), LEAST_MEMORY) if asked.memory is None else _bytes(asked.memory)
    threads = usable_threads() if asked.threads is None else asked.threads
    cache = _graph_cache(store, asked.cache)
    if asked.scheduler is not None and store.path is None:
        raise InputError("Workers read the stream from files. Save the arrays as a store first.")
    if asked.scheduler is not None and cache is None:
        raise InputError("Workers hand their results over through the cache. Drop --no-cache.")
    return Resources(
        threads=whole_number("threads", threads, 1),
        cache=cache,
        checkpoint=None if asked.checkpoint is None else Path(asked.checkpoint),
        checkpoint_seconds=real_number("checkpoint_every", asked.checkpoint_every, 0),
        memory=memory,
        scratch=row_scratch(_scratch_folder(asked.scratch, cache), memory),
        scheduler=asked.scheduler,
    )
