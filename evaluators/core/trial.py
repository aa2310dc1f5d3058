"""A trial is one head under one schedule, at one seed. What comes of it are its answers."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluators.core.queries import Piece, Queries, queries_of
from evaluators.core.schedule import Schedule, Storage
from evaluators.core.stream import Stream
from evaluators.heads.interface import NONE
from evaluators.heads.spec import Recipe
from stream.runtime.hashing import digest_of, source_digest
from stream.runtime.scratch import Scratch

SCORES = "test scores"  # (test rows, classes), under --test-scores.


def code_version() -> str:
    """Our source and numpy's version, either of which may round a learner's sums otherwise."""
    return digest_of(np.__version__, source_digest())


@dataclass(frozen=True, eq=False)
class Trial:
    head: Recipe
    schedule: Schedule
    seed: int = 0

    @property
    def stream(self) -> Stream:
        return self.schedule.stream

    @cached_property
    def queries(self) -> list[Queries]:
        return queries_of(self.head, self.schedule)

    @cached_property
    def key(self) -> str | None:
        """A digest of all that decides its answers. None if its head cannot be identified.

        The stream's rules decide the queries. A user's fixed options are part of its source.
        """
        head, schedule = self.head, self.schedule
        if head.source is None or head.attempt is None:
            return None
        which = head.source, head.attempt if head.own else head.options, head.offline, self.seed
        timing = schedule.batch, schedule.delay, schedule.cost, asdict(schedule.storage)
        return digest_of(code_version(), self.stream.digest, timing, which)

    def failed(self, doing: str, cause: object) -> str:
        return f"'{self.head.name}' (delay {self.schedule.delay}) failed {doing}:\n{cause}"


@dataclass(frozen=True, eq=False)
class Entrant:
    """One head at one delay and capacity. It has a trial for each order and seed."""

    head: Recipe
    delay: int
    storage: Storage
    tuning: dict[str, Any] | None = None  # How its options were chosen.

    def trials(self, stream: Stream, seeds: int = 1) -> list[Trial]:
        """All heads share the storage's seeds, so that they learn and hold the same rows."""
        head, random, trials = self.head, self.storage.random, []
        for step in range(seeds if random or head.seed is not None else 1):
            storage = replace(self.storage, seed=step * random)
            schedule = Schedule(stream, head.batch, self.delay, storage, head.cost)
            trials.append(Trial(head, schedule, (head.seed or 0) + step))
        return trials


def stand_ins(trials: list[Trial]) -> list[Trial]:
    """For each trial of one stream, the first that must give the same answers.

    No delay matters to a head that takes all rows at once, and is asked only at the end.
    """
    firsts: dict[object, Trial] = {}

    def first(trial: Trial) -> Trial:
        head = trial.head
        if not (head.offline and head.mergeable and head.cost == 1):
            return trial
        return firsts.setdefault((head, trial.schedule.storage, trial.seed), trial)

    return list(map(first, trials))


def top_name(name: str) -> str:
    return f"{name} top"


@dataclass(eq=False)
class Answers:
    """A prediction is an index into the sorted classes, or NONE.

    `arrays` has the predictions or the tally of each `Queries` under its name. Under --top, and for
    a head with scores, `top_name` has whether each row's class is among the highest.
    """

    arrays: dict[str, NDArray[Any]] = field(default_factory=dict)
    done: dict[str, int] = field(default_factory=dict)  # How many of each are answered.
    seconds: float = 0.0
    search_seconds: float | None = None  # What its graphs took when they were made, if known.
    updates: int | None = None
    unlearned: int = 0  # Predictions of classes that had not been learned, which became NONE.
    idle_options: dict[str, str] = field(default_factory=dict)
    unranked: bool = False  # The head has no scores.
    unscored: int = 0  # An imported file may have no predictions for the first rows.
    imports: dict[str, str] = field(default_factory=dict)  # The versions that a user's head used.
    reads: dict[str, str | None] = field(default_factory=dict)  # And the marks of its files.
    state_bytes: int | None = None
    reused: bool = False
    error: str | None = None

    def _array(self, name: str, piece: Piece, blank: int, dtype: Any) -> NDArray[Any]:
        if name not in self.arrays:
            scratch = piece.schedule.stream.machine.scratch
            self.arrays[name] = scratch.full(len(piece.queries), blank, dtype)
        return self.arrays[name][piece.span]

    def record(self, piece: Piece, labels: NDArray[Any], hits: NDArray[np.bool_] | None) -> None:
        name, tally = piece.queries.name, piece.queries.tally
        if tally:
            self.arrays[name] = self.arrays.get(name, 0) + tally(piece.span.start, labels)
        else:
            self._array(name, piece, NONE, np.int32)[:] = labels
        if hits is not None:
            self._array(top_name(name), piece, 0, np.bool_)[:] = hits
        self.done[name] = int(piece.span.stop)

    def record_scores(self, piece: Piece, span: slice, scores: NDArray[Any]) -> None:
        if SCORES not in self.arrays:
            shape = len(piece.queries), scores.shape[1]
            self.arrays[SCORES] = piece.schedule.stream.machine.scratch.empty(shape, np.float32)
        with np.errstate(over="ignore"):
            self.arrays[SCORES][piece.span][span] = scores

    def packed(self) -> dict[str, NDArray[Any]]:
        """As arrays alone, in few bytes, for a file."""
        facts = {f.name: getattr(self, f.name) for f in fields(self) if f.name != "arrays"}
        packed = {"facts": np.array(json.dumps(facts))}
        for name, array in self.arrays.items():
            short = array.dtype == np.int32 and array.max() < 2**15
            packed[f"answers/{name}"] = array.astype(np.int16) if short else array
        return packed

    @classmethod
    def unpacked(cls, packed: Mapping[str, NDArray[Any]], scratch: Scratch) -> "Answers":
        answers = cls(**json.loads(packed["facts"].item()))
        for key, array in packed.items():
            if (name := key.removeprefix("answers/")) != key:
                answers.arrays[name] = array
        return answers.moved_to(scratch)

    def moved_to(self, scratch: Scratch) -> "Answers":
        """Tallies stay: they are small and many, and an array on disk holds a file open."""
        for name, array in self.arrays.items():
            if array.dtype != np.int64:
                dtype = np.int32 if array.dtype == np.int16 else array.dtype
                self.arrays[name] = scratch.empty(array.shape, dtype)
                self.arrays[name][:] = array
        return self
