"""Learners' results and checkpoints on disk, each under a key of all that decides it."""

import hashlib
import inspect
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from evaluators.driver.labels import Labels
from evaluators.driver.learners import Learning
from evaluators.driver.trial import Trial
from evaluators.protocol import Protocol
from stream.neighbours.cache import GraphCache
from stream.runtime.atomic import discard_partials, replacing
from stream.runtime.formats import DAMAGE, Arrays, NewerFormat, read_arrays, write_arrays
from stream.runtime.hashing import digest_of, source_digest
from stream.runtime.progress import log

FORMAT = 1


@cache
def _code_version() -> str:
    """The release and its source, since an install from git can change under one number."""
    return digest_of(np.__version__, source_digest())


def _save(path: Path, arrays: Arrays) -> None:
    with replacing(path) as temporary:
        write_arrays(temporary, FORMAT, arrays)


def _load(path: Path) -> Arrays | None:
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


def remembered(cache: GraphCache, key: object, make: Callable[[], Arrays]) -> Arrays:
    """What `make` returns, kept among the results. `key` is all that decides it but the code."""
    name = f"{digest_of(FORMAT, _code_version(), key)}.result"
    if saved := next(filter(None, (_load(folder / name) for folder in cache.folders)), None):
        return saved
    made = make()
    if folder := cache.writable:
        with suppress(OSError):
            _save(folder / name, made)
    return made


class Keys:
    def __init__(self, protocol: Protocol, labels: Labels, features: Callable[[], object]) -> None:
        self._protocol, self._labels, self._features = protocol, labels, features

    @cached_property
    def _of_run(self) -> str:
        labels = hashlib.sha256(self._labels.learned.data).hexdigest(), len(self._labels.classes)
        rules = {k: v for k, v in asdict(self._protocol).items() if k not in ("batch", "score")}
        return digest_of(FORMAT, _code_version(), rules, labels, self._features())

    def of(self, trial: Trial, *more: object) -> str:
        plan = trial.plan
        head = plan.built_in or plan.name, repr(sorted(plan.options.items()))
        return digest_of(self._of_run, head, plan.batch, plan.cost, trial.delay, trial.seed, more)


class Results:
    """Finished trials of built-in learners, beside the graphs. A user's head is never kept."""

    def __init__(self, cache: GraphCache, keys: Keys) -> None:
        self._cache, self._keys = cache, keys

    def restore(self, trial: Trial) -> bool:
        for folder in self._cache.folders if trial.plan.built_in else ():
            if saved := _load(folder / f"{self._keys.of(trial)}.result"):
                trial.online[:] = saved["online"]
                trial.test = None if trial.test is None else saved["test"].astype(np.int32)
                trial.updates = int(saved["updates"]) if trial.plan.gradient else None
                trial.seconds, trial.reused = float(saved["seconds"]), True
                trial.score(len(trial.online))
                return True
        return False

    def keep(self, trial: Trial) -> None:
        if not trial.plan.built_in or trial.error or not (folder := self._cache.writable):
            return
        arrays = {
            "online": trial.online,
            "test": trial.online[:0] if trial.test is None else trial.test,
        }
        arrays = {
            k: v.astype(np.int16) if v.max(initial=0) < 2**15 else v for k, v in arrays.items()
        }
        arrays |= {"updates": np.array(trial.updates or 0), "seconds": np.array(trial.seconds)}
        try:
            _save(folder / f"{self._keys.of(trial)}.result", arrays)
        except OSError as error:
            log.warning("%s: %s. The result is not kept for reuse.", folder, error.strerror)


def _identity(trial: Trial, dim: int) -> str:
    """What tells a user's head from another of the same name and options."""
    digest = hashlib.sha256()
    if trial.plan.source:
        digest.update(trial.plan.source.read_bytes())
    elif not trial.plan.built_in:
        # An object's settings cannot be read, but they show in what a copy of it learns.
        head, rng = trial.plan.build(trial.seed), np.random.default_rng(0)
        for _ in range(4):
            head.learn(rng.standard_normal((4, dim), np.float32) / dim**0.5, np.arange(4) % 2)
        for _, value in sorted(head.state_dict().items()):
            digest.update(np.asarray(value).tobytes())
        with suppress(OSError, TypeError):  # A class from a notebook has no file.
            digest.update(Path(inspect.getfile(type(head))).read_bytes())
    return digest.hexdigest()


class Checkpoints:
    """Unfinished trials."""

    def __init__(self, folder: Path, keys: Keys, dim: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._keys, self._dim = folder, keys, dim
        self._paths: dict[Learning, Path] = {}
        self._alike: Counter[str] = Counter()

    def resume(self, learning: Learning) -> None:
        trial = learning.trial
        if not learning.resumable:
            log.warning(
                "'%s' has no state_dict and load_state_dict, so it cannot resume.", trial.plan.name
            )
            return
        with trial.running():
            try:
                key = self._keys.of(trial, _identity(trial, self._dim))
                self._alike[key] += 1
                self._paths[learning] = self._folder / f"{key}-{self._alike[key]}.checkpoint"
                if saved := _load(self._paths[learning]):
                    learning.restore(saved)
                    log.info("'%s' resumes at row %d.", trial.plan.name, learning.position)
            except NewerFormat:
                raise
            except (Exception, SystemExit) as error:
                raise trial.failure(error, "while resuming") from None

    def save(self) -> None:
        for learning, path in self._paths.items():
            if not learning.trial.error:
                try:
                    _save(path, learning.state())
                except Exception as error:  # Not worth the run that it was meant to protect.
                    cause = getattr(error, "strerror", None) or error
                    log.warning("No checkpoint of '%s': %s", learning.trial.plan.name, cause)

    def remove(self) -> None:
        for learning, path in self._paths.items():
            if not learning.trial.error:
                with suppress(OSError):  # The results are not saved yet, and matter more.
                    discard_partials(path)
                    path.unlink()
