"""One writer to a folder. A lock ends with its process, however that ends."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stream.errors import InputError
from stream.progress import log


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
            # Others may be about to use a shared one.
            for path in () if shared else (*set(folder.glob("*")) - before, *created):
                with suppress(OSError):  # Only an empty folder goes.
                    path.rmdir()
