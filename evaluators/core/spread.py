"""Where each trial is answered: from the cache, here, in a process of its own, or on a cluster.

Built-in heads share this process, and so each read of the rows and of the graph. A user's trial is
a `Unit`, and so is any learner's on a cluster.
"""

import os
import pickle
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from evaluators.core import kept, loop, reads
from evaluators.core.graphs import Plan, Searched, Searching, Watch, plans
from evaluators.core.reader import Reader
from evaluators.core.stream import Stream
from evaluators.core.trial import Answers, Trial
from evaluators.heads.apart import seeded
from evaluators.heads.source import versions_of
from stream.neighbours.budget import thread_pool
from stream.neighbours.cache import GraphCache
from stream.neighbours.shares import search_on
from stream.rows import StreamRows
from stream.runtime.cluster import Cluster, unit_threads
from stream.runtime.processes import Died, Tell, each_alone, pickled
from stream.runtime.progress import Task, log, progress
from stream.runtime.scratch import Scratch

_THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_SECONDS_BETWEEN_NEWS = 0.2


@dataclass(frozen=True)
class Unit:
    """One trial, with all that it takes to answer it anywhere. Its neighbours are in the cache."""

    trial: Trial
    searching: Searching | None = None

    @property
    def graph(self) -> str:
        return self.searching.graph if self.searching else ""

    def answer(
        self, threads: int, watch: Watch = progress, marks: reads.Marks | None = None
    ) -> Answers:
        """`marks` grows as the head opens files, where those are watched."""
        trial, before = self.trial, set(sys.modules)

        def note_inputs(answers: Answers) -> None:
            """What a resumed trial noted before it was stopped still counts."""
            if not trial.head.own:
                return
            imports = versions_of({*sys.modules.keys() - before, *trial.head.packages})
            answers.imports |= imports
            if marks is not None:
                packages = (getattr(sys.modules[name], "__file__", None) for name in imports)
                answers.reads = marks | reads.marks_of(filter(None, packages)) | answers.reads

        with thread_pool(threads) as pool, seeded(trial.seed):
            plan = self.searching and Plan([trial], self.searching, pool, threads)
            return loop.run([trial], threads, plan, watch, note_inputs=note_inputs)[trial]

    def alone(self, threads: int, tell: Tell) -> Answers:
        """In a process of its own. Its news is the share of its first pass that is done."""
        os.environ.update(dict.fromkeys(_THREAD_COUNTS, str(threads)))  # For what it may import.
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(threads)
        told = 0.0

        def show(share: float, _text: str) -> None:
            nonlocal told
            if time.monotonic() - told > _SECONDS_BETWEEN_NEWS:
                told = time.monotonic()
                tell(share)

        @contextmanager
        def watch(_label: str, work: float) -> Iterator[Task]:
            yield Task(work, show)

        stream = self.trial.stream
        is_kept = stream.options.reuse or stream.machine.checkpoints
        return self.answer(
            threads, watch, reads.watched(self.trial.head.files) if is_kept else None
        )


def _of_process(trial: Trial, found: Answers | Died) -> Answers:
    if isinstance(found, Died):
        return Answers(error=trial.failed("with no exception", found))
    return found.moved_to(trial.stream.machine.scratch)


def _each_in_a_process(units: list[Unit], stream: Stream) -> Iterator[tuple[Trial, Answers]]:
    machine, shares = stream.machine, [0.0] * len(units)
    # What is made here first, the processes inherit: the ordered rows, and the compiled reader.
    with closing(Reader(stream.features, 1, cosine=True, retested=False)) as reader:
        reader.rows(0, 1)
    keys = [unit.trial.key or "" for unit in units if machine.checkpoints]
    at_once = min(len(units), machine.threads)
    works = [partial(unit.alone, machine.threads // at_once) for unit in units]
    with ExitStack() as stack:
        task = stack.enter_context(progress("Your heads", len(units) * stream.total))

        def told(index: int, share: float) -> None:
            if (more := share - shares[index]) > 0:
                shares[index] = share
                task.advance(round(more * stream.total))

        if machine.checkpoints:
            stack.callback(kept.remove_checkpoints, machine.checkpoints, keys, only_partial=True)
        for index, found in stack.enter_context(closing(each_alone(works, at_once, told))):
            told(index, 1.0)
            yield units[index].trial, _of_process(units[index].trial, found)


class _Parcel(NamedTuple):
    """A unit on its way to a worker. Its answers are large, and come back through a file."""

    name: str
    own: bool
    unit: bytes
    handover: Path
    folder: Path  # The command's working one, where the paths in a user's head start.

    def __str__(self) -> str:
        return f"head '{self.name}'"


def _open_parcel(parcel: _Parcel, threads: int, tell: Tell | None = None) -> bool:
    """False if the head cannot be rebuilt here."""
    if parcel.own:
        with suppress(OSError):
            os.chdir(parcel.folder)
    try:
        unit: Unit = pickle.loads(parcel.unit)  # The command's own, as the parcel itself is.
    except (ImportError, AttributeError):
        return False
    answers = unit.alone(threads, tell) if tell else unit.answer(threads)
    kept.save(parcel.handover, answers.packed())
    return True


def _on_worker(parcel: _Parcel) -> bool | Died:
    """A worker keeps its modules from one client to the next, so a user's head gets new ones."""
    if not parcel.own:
        return _open_parcel(parcel, unit_threads())
    return dict(each_alone([partial(_open_parcel, parcel, unit_threads())], 1, fresh=True))[0]


def _on_cluster(cluster: Cluster, trials: list[Trial]) -> Iterator[tuple[Trial, Answers]]:
    """As they finish. Heads that cannot travel are left out."""
    machine, parcels = trials[0].stream.machine, {}
    assert machine.cache
    folder = machine.cache.reserve(0).absolute()
    for trial in trials:
        if unit := pickled(Unit(replace(trial))):
            handover = folder / f".learner.handover.{uuid.uuid4().hex[:12]}.partial"
            parcels[_Parcel(trial.head.name, trial.head.own, unit, handover, Path.cwd())] = trial
    try:
        with progress("Learners, on the cluster", len(parcels)) as task:
            for parcel, done in cluster.run(_on_worker, parcels):
                if isinstance(done, Died):
                    yield parcels[parcel], _of_process(parcels[parcel], done)
                elif done and (saved := kept.load(parcel.handover)):
                    yield parcels[parcel], Answers.unpacked(saved, machine.scratch)
                task.advance(0, 1)
    finally:
        for parcel in parcels:
            parcel.handover.unlink(missing_ok=True)


def _features_of(stream: bytes, _scratch: Scratch) -> StreamRows:
    return pickle.loads(stream).features  # type: ignore[no-any-return]


def answer(
    trials: list[Trial], searching: Searching, cluster: Cluster | None, *, explained: bool
) -> tuple[dict[Trial, Answers], list[Searched]]:
    """The answers of trials that share a stream, and what their searches did."""
    stream, threads = trials[0].stream, trials[0].stream.machine.threads
    done = {trial: found for trial in trials if not trial.head.k and (found := kept.reused(trial))}
    searches, units = [], {trial: Unit(trial) for trial in trials if trial.head.own}

    def note(trial: Trial, answers: Answers) -> None:
        done[trial] = answers
        kept.keep(trial, answers, units[trial].graph if trial in units else "")
        if answers.error:
            log.error("%s", answers.error)

    with ExitStack() as stack:
        if not searching.cache and any(trial.head.k for trial in units):
            folder = tempfile.TemporaryDirectory(
                prefix=".graphs-", dir=stream.machine.scratch.folder
            )
            searching = searching._replace(cache=GraphCache([Path(stack.enter_context(folder))]))
        with thread_pool(threads) as pool:
            waiting = plans(trials, searching, pool)
            for plan in waiting:  # Any lack of disk or memory shows before the work.
                plan.join.reserve(plan.whole)
            learners = [t for t in trials if t.head.form == "learner" and not t.head.k]
            if cluster and (learners := [trial for trial in learners if trial not in done]):
                for trial, answers in _on_cluster(cluster, learners):
                    note(trial, answers)
                for trial in (trial for trial in learners if trial not in done):
                    log.warning(
                        "'%s' cannot be sent to a worker, so it runs here.", trial.head.name
                    )
            here = [t for t in trials if not (t in done or t in units or t.head.k)]
            for trial, answers in loop.run(here, threads).items():
                note(trial, answers)
            while waiting:  # Each is let go when it is done, with what its search holds.
                plan = waiting.pop(0)
                if explained:
                    plan.explain(searching.search)
                if cluster and plan.join.lifetimes is None and plan.shareable:
                    opened = partial(_features_of, pickle.dumps(stream))
                    search_on(cluster, plan.join, plan.shareable, opened)
                voting = [trial for trial in plan.trials if trial not in units]
                for trial, answers in loop.run(voting, threads, plan).items():
                    note(trial, answers)
                for trial in filter(units.__contains__, plan.trials):
                    units[trial] = Unit(trial, plan.searching)
                    if found := kept.reused(trial, units[trial].graph):
                        done[trial] = found
                searches.append(plan.searched())
                del plan
        left = [unit for trial, unit in units.items() if trial not in done]
        if stream.options.debug:
            for unit in left:
                note(unit.trial, unit.answer(threads))
        elif left:
            for trial, answers in stack.enter_context(closing(_each_in_a_process(left, stream))):  # type: ignore[type-var]
                note(trial, answers)
    stream.check_unchanged()
    return done, searches
