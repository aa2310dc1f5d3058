"""Learners' results and checkpoints on disk, each under a key of all that decides it."""

import hashlib
import inspect
import json
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluators.driver.neighbourhood import HybridNeighbours
from evaluators.driver.ordered_stream import OrderedStream
from evaluators.driver.resources import Resources
from evaluators.driver.trial import Predictions, Trial
from evaluators.driver.turns import Turns
from stream.neighbours.cache import GraphCache
from stream.neighbours.digests import Digests
from stream.neighbours.graph import BLOCK_ROWS
from stream.runtime.atomic import discard_partials, replacing
from stream.runtime.formats import DAMAGE, Arrays, NewerFormat, read_arrays, write_arrays
from stream.runtime.hashing import digest_of, source_digest
from stream.runtime.progress import log
from stream.store.features import InputChanged

FORMAT = 1
_KEPT_ARRAYS = ("online", "test", "tallies", "top_online", "top_test")


def _code_version() -> str:
    """Our source and numpy's version, either of which may round a learner's sums otherwise."""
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


def _hashes(*arrays: NDArray[Any]) -> list[str]:
    return [hashlib.sha256(array.data).hexdigest() for array in arrays]


class TrialKeys:
    """The keys of learners' trials on one stream. Nothing is hashed until a key is asked for."""

    def __init__(self, stream: OrderedStream, digests: Digests) -> None:
        self._stream, self._digests = stream, digests

    @cached_property
    def _of_stream(self) -> str:
        stream, labels, points = self._stream, self._stream.labels, self._stream.points
        rules = asdict(stream.protocol)
        del rules["batch"], rules["score"]  # A head has its own batch, and scoring comes later.
        segments = stream.rows.segments.values()
        features = [self._digests.chain(one, len(one), BLOCK_ROWS)[-1] for one in segments]
        truth: list[NDArray[Any]] = [labels.learned]
        if points:  # The tallies of the test points are kept too.
            truth += [points.every, points.truth, points.tasks]
        if stream.protocol.top and labels.test is not None:
            truth.append(labels.test)
        data = features, _hashes(*truth), len(labels.classes)
        return digest_of(FORMAT, _code_version(), rules, data)

    def of(self, trial: Trial) -> str:
        head = trial.head
        what = head.built_in or head.name, repr(sorted(head.options.items())), head.batch, head.cost
        return digest_of(self._of_stream, what, trial.delay, trial.seed, asdict(trial.storage))

    def of_unfinished(self, trial: Trial, neighbours: HybridNeighbours | None) -> str:
        """With what tells a user's head from another of the same name, and a hybrid's graph."""
        head, digest = trial.head, hashlib.sha256()
        if neighbours is not None:
            digest.update(neighbours.block.rows.data)
        if not head.built_in and head.code is None:
            # An object's settings cannot be read, but they show in what a copy of it learns.
            learner, rng, dim = (
                head.build(trial.seed),
                np.random.default_rng(0),
                self._stream.rows.dim,
            )
            for _ in range(4):
                x = rng.standard_normal((4, dim), np.float32) / dim**0.5
                learner.learn(x, np.arange(4) % 2)
            for _, value in sorted(learner.state_dict().items()):
                digest.update(np.asarray(value).tobytes())
            with suppress(OSError, TypeError):  # A class from a notebook has no file.
                digest.update(Path(inspect.getfile(type(learner))).read_bytes())
        return digest_of(self.of(trial), head.code, digest.hexdigest())


class KeptResults:
    """Finished trials of built-in learners, beside the graphs. A user's head is never kept."""

    def __init__(self, cache: GraphCache | None, keys: TrialKeys) -> None:
        self._cache, self._keys = cache or GraphCache([]), keys

    def load(self, trial: Trial, stream: OrderedStream) -> Predictions | None:
        if not trial.head.built_in:
            return None
        for folder in self._cache.folders:
            if saved := _load(folder / f"{self._keys.of(trial)}.result"):
                out = Predictions.blank(stream)
                for name in _KEPT_ARRAYS:
                    if name in saved:
                        getattr(out, name)[:] = saved[name]
                out.seconds, out.updates, out.idle_options = json.loads(saved["facts"].item())
                out.reused = True
                return out
        return None

    def save(self, trial: Trial, made: Predictions) -> None:
        if not trial.head.built_in or made.error or not (folder := self._cache.writable):
            return
        arrays = {"facts": np.array(json.dumps([made.seconds, made.updates, made.idle_options]))}
        for name in _KEPT_ARRAYS:
            if (array := getattr(made, name)) is not None:
                arrays[name] = array.astype(np.int16) if array.max(initial=0) < 2**15 else array
        try:
            _save(folder / f"{self._keys.of(trial)}.result", arrays)
        except OSError as error:
            log.warning("%s: %s. The result is not kept for reuse.", folder, error.strerror)


class Checkpoints:
    """Unfinished trials, saved every so many `seconds`."""

    def __init__(self, folder: Path, seconds: float) -> None:
        self._folder, self.seconds = folder, seconds
        self._paths: dict[Trial, Path] = {}  # Of the pass under way.
        self._finished: list[Path] = []
        self._alike: Counter[str] = Counter()

    @classmethod
    def of(cls, resources: Resources) -> "Checkpoints | None":
        folder = resources.checkpoint
        return None if folder is None else cls(folder, resources.checkpoint_seconds)

    def resume(self, learner: Turns, keys: TrialKeys) -> None:
        trial, name = learner.trial, learner.trial.head.name
        if not learner.resumable:
            log.warning("'%s' has no state_dict and load_state_dict, so it cannot resume.", name)
            return
        self._folder.mkdir(parents=True, exist_ok=True)
        with learner.out.running():
            try:
                with learner.out.off_the_clock():
                    key = keys.of_unfinished(trial, learner.neighbours)
                self._alike[key] += 1
                self._paths[trial] = self._folder / f"{key}-{self._alike[key]}.checkpoint"
                if saved := _load(self._paths[trial]):
                    learner.restore(saved)
                    log.info("'%s' resumes at row %d.", name, learner.position)
            except (NewerFormat, InputChanged):
                raise
            except (Exception, SystemExit) as error:
                raise trial.failure(error, "while resuming") from None

    def save(self, learners: list[Turns]) -> None:
        for learner in learners:
            if path := self._paths.get(learner.trial):
                try:
                    _save(path, learner.state())
                except Exception as error:  # Not worth the run that it was meant to protect.
                    cause = getattr(error, "strerror", None) or error
                    log.warning("No checkpoint of '%s': %s", learner.trial.head.name, cause)

    def finished(self, learners: list[Turns]) -> None:
        """End a pass. These learners' files may go once the whole run is done."""
        self._finished += filter(None, (self._paths.get(learner.trial) for learner in learners))
        self._paths = {}

    def remove(self) -> None:
        for path in self._finished:
            with suppress(OSError):  # The results are not saved yet, and matter more.
                discard_partials(path)
                path.unlink()
