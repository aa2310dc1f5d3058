"""Results and checkpoints on disk, each under the key of its trial.

A kill just after a result is kept leaves its checkpoint behind, until the user removes it.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from evaluators.core.reads import unchanged
from evaluators.core.trial import Answers, Trial, code_version
from stream.neighbours.cache import GraphCache
from stream.runtime.atomic import PARTIAL, replacing
from stream.runtime.formats import DAMAGE, Arrays, NewerFormat, read_arrays, write_arrays
from stream.runtime.hashing import digest_of
from stream.runtime.progress import log

FORMAT = 1


def save(path: Path, arrays: Arrays) -> None:
    with replacing(path) as temporary:
        write_arrays(temporary, FORMAT, arrays)


def load(path: Path) -> Arrays | None:
    """None for a file that is absent or damaged. Other releases use other names."""
    try:
        return read_arrays(path, FORMAT)
    except NewerFormat:
        raise
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None
    except (OSError, *DAMAGE):
        log.warning("%s is damaged, and is not used.", path)
        return None


def _found(cache: GraphCache, name: str) -> Arrays | None:
    return next(filter(None, (load(folder / name) for folder in cache.folders)), None)


def remembered(cache: GraphCache, key: object, make: Callable[[], Arrays]) -> Arrays:
    """What `make` returns, kept among the results. `key` is all that decides it but the code."""
    name = f"{digest_of(FORMAT, code_version(), key)}.result"
    if saved := _found(cache, name):
        return saved
    made = make()
    if folder := cache.writable:
        with suppress(OSError):
            save(folder / name, made)
    return made


def _place(trial: Trial, graph: str) -> tuple[GraphCache, str] | None:
    """Built-in votes are quick to repeat. A user's files are watched only in its own process."""
    head, options, cache = trial.head, trial.stream.options, trial.stream.machine.cache
    wanted = options.reuse and not options.debug if head.own else head.form == "learner"
    if not (wanted and cache and trial.key):
        return None
    return cache, f"{digest_of(trial.key, graph)}.result"


def reused(trial: Trial, graph: str = "") -> Answers | None:
    """`graph` tells apart those that a head with neighbours may have."""
    if not (place := _place(trial, graph)) or not (saved := _found(*place)):
        return None
    answers = Answers.unpacked(saved, trial.stream.machine.scratch)
    answers.reused = True
    return answers if unchanged(answers.reads) else None


def keep(trial: Trial, answers: Answers, graph: str = "") -> None:
    if (place := _place(trial, graph)) and not answers.error and (folder := place[0].writable):
        try:
            save(folder / place[1], answers.packed())
        except OSError as error:
            log.warning("%s: %s. The result is not kept for reuse.", folder, error.strerror)


def checkpoint_of(trial: Trial, graph: str) -> Path | None:
    """Where a learner is saved, if it is."""
    if not (folder := trial.stream.machine.checkpoints) or not trial.key:
        return None
    return folder / f"{trial.key}-{digest_of(graph)[:8]}.checkpoint"


def remove_checkpoints(folder: Path, keys: Iterable[str], *, only_partial: bool = False) -> None:
    """With whatever was left half written when the trials of these keys were stopped."""
    for key in keys:
        whole = () if only_partial else folder.glob(f"{key}-*.checkpoint")
        for path in (*whole, *folder.glob(f".{key}-*{PARTIAL}")):
            with suppress(OSError):
                path.unlink()
