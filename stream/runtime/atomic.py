"""Files that appear whole or not at all, and locks that keep a folder to one writer.

A lock ends with its process, however that ends.
"""

import fcntl
import glob
import os
import re
import shutil
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stream.errors import InputError
from stream.runtime.progress import log

PARTIAL = ".partial"


def partial_name(path: Path) -> Path:
    """A name beside `path` that no other writer has and no reader opens."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:12]}{PARTIAL}")


def final_names(path: str) -> str:
    """`path` with final names in place of temporary ones, for a message."""
    return re.sub(rf"\.([^/]+)\.[0-9a-f]{{12}}\{PARTIAL}", r"\1", path)


def discard_partials(path: Path) -> None:
    """Remove what killed writers of `path` have left. A writer still at work would fail."""
    for left in path.parent.glob(f".{glob.escape(path.name)}.*{PARTIAL}"):
        _discard(left)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_folder(folder: Path) -> None:
    with suppress(OSError):  # Some network file systems cannot sync a folder.
        sync(folder)


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yields a temporary name, which replaces `path` once the block has finished."""
    temporary = partial_name(path)
    try:
        yield temporary
        if durable:
            sync(temporary)
        temporary.replace(path)
        if durable:
            sync_folder(path.parent)
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(path)
        raise
    finally:
        _discard(temporary)


def remove(path: Path) -> None:
    """Remove a file, or a folder with all that it holds."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()


def _discard(temporary: Path) -> None:
    with suppress(OSError):  # A read-only disk refuses even if it is absent, hiding the cause.
        remove(temporary)


def _publish(steps: deque[tuple[Path, Path | None]]) -> None:
    """Remove each path, or put its temporary in its place. It can resume after an interrupt."""
    folders = {path.parent for path, _ in steps}
    while steps:
        path, temporary = steps[0]
        if len(steps) == 1:  # The last file vouches for the others, so they must be on disk first.
            for folder in folders:
                sync_folder(folder)
        if temporary is None:
            path.unlink(missing_ok=True)
        elif temporary.exists():
            temporary.replace(path)
        steps.popleft()


@contextmanager
def replacing_together(stale: Iterable[Path] = ()) -> Iterator[Callable[[Path], Path]]:
    """Yields a function that gives each path a temporary name. The caller holds their folder.

    Once all are written and synced, `stale` is removed and they appear, each in the order given.
    So a file that is first to go and last to come vouches for the rest.
    """
    temporaries: dict[Path, Path] = {}

    def staged(path: Path) -> Path:
        path.parent.mkdir(parents=True, exist_ok=True)
        discard_partials(path)
        return temporaries.setdefault(path, partial_name(path))

    try:
        yield staged
        for temporary in temporaries.values():
            sync(temporary)
        steps = deque([*((path, None) for path in stale), *temporaries.items()])
        try:
            _publish(steps)
        except KeyboardInterrupt:  # There is no way back, and the rest takes a moment.
            _publish(steps)
            raise
        sync_folder(next(reversed(temporaries)).parent)
    finally:
        for temporary in temporaries.values():
            _discard(temporary)


@contextmanager
def locked(folder: Path, *, shared: bool = False, wait: bool = False) -> Iterator[None]:
    """Keep other writers out of `folder`, but for those that also ask to share it."""
    descriptor, kind = os.open(folder, os.O_RDONLY), fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    try:
        try:
            fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            if not wait:
                raise InputError(f"Another process is writing to {folder}. Wait for it.") from None
            log.info("Waiting for another process that is writing to %s.", folder)
            fcntl.flock(descriptor, kind)
        except OSError:  # This file system has no locks.
            pass
        yield
    finally:
        os.close(descriptor)


@contextmanager
def claimed(folder: Path, *, shared: bool = False, wait: bool = False) -> Iterator[None]:
    """Creates and locks a folder. Folders made for it or in it go again if they stay empty."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, not a folder. Choose another name.")
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder, shared=shared, wait=wait):
        before = set(folder.iterdir())
        try:
            yield
        except OSError as error:
            if error.errno and not error.filename:
                error.filename = str(folder)
            raise
        finally:
            if not shared:  # Others may be about to use a shared one.
                for path in (*set(folder.glob("*")) - before, *created):
                    with suppress(OSError):  # Only an empty folder goes.
                        path.rmdir()
