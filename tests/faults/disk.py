"""A stand-in for a disk that fails: it stops at each change to the files under one folder."""

import io
import os
import shutil
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

_CHANGES = {
    **dict.fromkeys(["replace", "rename", "link"], "rename"),
    **dict.fromkeys(["unlink", "rmdir"], "remove"),
    "mkdir": "create",
}


@contextmanager
def watched(folder, before):
    """Calls `before(kind, path)` on the main thread ahead of each change, and lets it raise.

    The kinds are create, write (to a file that was just opened), sync, rename and remove. Like the
    system, it names no path for a write or a sync.
    """
    folder, busy, real_open = folder.absolute(), [], io.open

    def stop(kind, path=None):
        if not busy and threading.current_thread() is threading.main_thread():
            busy.append(kind)
            try:
                before(kind, path and os.fspath(path))
            finally:
                busy.clear()

    def inside(path):
        return not isinstance(path, int) and Path(path).absolute().is_relative_to(folder)

    def changing(change, kind):
        def changed(path, *others, **options):
            if inside(path) and not (kind == "create" and Path(path).exists()):
                stop(kind, path)
            return change(path, *others, **options)

        return changed

    def opening(path, mode="r", *others, **options):
        if "w" not in mode or not inside(path):
            return real_open(path, mode, *others, **options)
        stop("create", path)
        file = real_open(path, mode, *others, **options)
        try:
            stop("write")
        except BaseException:
            file.close()
            raise
        return file

    with pytest.MonkeyPatch.context() as patch:
        for name, kind in _CHANGES.items():
            patch.setattr(os, name, changing(getattr(os, name), kind))
        patch.setattr(io, "open", opening)
        patch.setattr(os, "fsync", lambda _: stop("sync"))
        yield


def state_of(folder):
    """What a kill would leave: each file's bytes, and None for a folder."""
    return {p: p.read_bytes() if p.is_file() else None for p in sorted(folder.rglob("*"))}


def restore(folder, state):
    shutil.rmtree(folder)
    folder.mkdir()
    for path, content in state.items():
        path.mkdir() if content is None else path.write_bytes(content)
