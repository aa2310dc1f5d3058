"""The one loop: for each piece of a trial's queries, learn up to it, and then predict."""

import heapq
import math
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, closing, contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from evaluators.core import kept
from evaluators.core.asking import (
    PREDICTED_AT_ONCE,
    Asker,
    FromLabels,
    Learning,
    Reached,
    Rule,
    Vote,
)
from evaluators.core.graphs import Plan, Watch
from evaluators.core.guard import Guard, HeadFailure, Wary
from evaluators.core.neighbourhood import Gatherer
from evaluators.core.queries import TEST, Piece
from evaluators.core.reader import Reader
from evaluators.core.reads import unchanged
from evaluators.core.trial import Answers, Trial
from evaluators.heads.apart import state_bytes
from evaluators.heads.interface import Resumable
from evaluators.options import USUAL_SAMPLE
from stream.neighbours.budget import thread_pool
from stream.runtime.compiler import work_clock
from stream.runtime.formats import Arrays
from stream.runtime.progress import log, progress

STEP_ROWS = 2048  # Learners keep within about so many rows of each other.
LABELS_AT_ONCE = 2**18
LONG_SECONDS, SECONDS_TO_JUDGE = 600, 1
_FEW_ROWS, _SETTLING_TURNS = 32, 3
NoteInputs = Callable[[Answers], None]  # Adds the packages and files that the head has used so far.


class Sitting:
    """A trial under way."""

    def __init__(self, asker: Asker, earlier: Reached | None) -> None:
        self.asker, self.trial, self.out = asker, asker.trial, asker.out
        self._latest: tuple[Piece, NDArray[Any]] | None = None  # Of its online answers.
        with self.running():
            asker.begin(earlier)

    @contextmanager
    def running(self, *, timed: bool = True) -> Iterator[None]:
        """Wraps the head's work: counts its time, and turns its failure into `error`."""
        started, guard = work_clock() - self.asker.guard.seconds, self.asker.guard
        try:
            yield
        except HeadFailure as failure:
            if self.trial.stream.options.debug and failure.__cause__:
                raise failure.__cause__ from None
            self.out.error = self.trial.failed(self.asker.doing, failure)
        finally:
            self.out.seconds += max(work_clock() - guard.seconds - started, 0) * timed

    def answer(self, piece: Piece) -> None:
        with self.running(timed=piece.queries.main):
            labels, hits = self.asker.answer(piece)
            self.out.record(piece, labels, hits)
            if not piece.queries.aside:
                self.out.idle_options = self.asker.idle_options(piece)
                recent = slice(max(len(piece) - STEP_ROWS, 0), len(piece))
                self._latest = piece.part(recent), labels[recent].copy()
        if piece.queries.name == TEST and self.trial.stream.options.test_scores:
            with self.running(timed=False):
                for span, scores in () if self.out.error else self.asker.test_scores(piece):
                    self.out.record_scores(piece, span, scores)

    @property
    def status(self) -> str:
        """For the progress line."""
        if not self._latest:
            return ""
        piece, labels = self._latest
        return f"{self.trial.head.name} now at {np.mean(labels == piece.truth):.4f}"

    def turns(self, pieces: Iterable[tuple[int, Piece]]) -> Iterator[None]:
        """Each piece comes with where learning must stand for it. It yields after each turn."""
        asker = self.asker
        for start, piece in pieces:
            while asker.learned < start and not self.out.error:
                with self.running():
                    asker.learn_towards(start, _stride(asker))
                yield
            if self.out.error:
                return
            self.answer(piece)
            yield


def _stride(asker: Asker) -> int:
    """The rows of a turn. The first are short, so that a slow head soon shows its pace."""
    return min(max(asker.learned, 1), STEP_ROWS)


def _in_order_of_horizon(learner: Learning) -> Iterator[Piece]:
    """What is left of a learner's queries. No piece passes another, or cuts a block in two."""
    trial, done = learner.trial, learner.out.done
    most = max(PREDICTED_AT_ONCE, 2 * trial.head.block_rows)
    waiting: list[tuple[int, bool, int]] = []  # Where each `Queries` goes on. Those aside go first.

    def next_piece(index: int, count: float) -> Piece:
        queries = trial.queries[index]
        first = done.get(queries.name, 0)
        return Piece(queries, slice(first, min(first + count, len(queries))), trial.schedule)

    def wait(index: int) -> None:
        if piece := next_piece(index, 1):
            heapq.heappush(waiting, (learner.start(piece), not piece.queries.aside, index))

    for index in range(len(trial.queries)):
        wait(index)
    while waiting:
        start, online, index = heapq.heappop(waiting)
        count = math.inf
        if online:
            starts = learner.starts(next_piece(index, most + 1))
            limit = min(start + _stride(learner), waiting[0][0] if waiting else math.inf)
            if (count := int(starts.searchsorted(limit))) > most:
                count = int(starts.searchsorted(starts[most])) or most
        yield next_piece(index, count)
        wait(index)


def _in_stretches(trial: Trial, rows: int) -> Iterator[Piece]:
    """For a head that does not learn: the queries among so many rows at a time."""
    for queries in trial.queries:
        edges = queries.before(np.arange(0, int(queries.rows[-1]) + 1 + rows, rows)).tolist()
        spans = filter(lambda span: span.start < span.stop, map(slice, edges, edges[1:]))
        yield from (Piece(queries, span, trial.schedule) for span in spans)


class _Learner(Sitting):
    """It can be stopped between two turns, for the others and for a checkpoint."""

    asker: Learning

    def __init__(
        self, asker: Learning, earlier: Reached | None, plan: Plan | None, note_inputs: NoteInputs
    ) -> None:
        super().__init__(asker, earlier)
        self._note_inputs = note_inputs
        self._checkpoint: Path | None = None
        self._lack = ""  # Why it has no checkpoint, until that is said.
        if self.trial.stream.machine.checkpoints and not self.out.error:
            self._resume(plan.searching.graph if plan else "")
        pieces = _in_order_of_horizon(asker)
        pieces = plan.attached(pieces) if plan else pieces
        self._turns = self.turns((asker.start(piece), piece) for piece in pieces)
        self._marks: list[tuple[int, float]] | None = []  # Of the first turns: rows and seconds.

    def _resume(self, graph: str) -> None:
        stream, path = self.trial.stream, kept.checkpoint_of(self.trial, graph)
        if not isinstance(self.asker.head, Resumable):
            self._lack = "has no state_dict and load_state_dict"
        elif not path:
            self._lack = "holds what cannot be told from another's"
        elif self.trial.head.own and stream.options.debug:
            self._lack = "runs under --debug, where the files that it reads are not watched"
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._checkpoint = path
            if saved := kept.load(path):
                self._restore(saved)

    def _restore(self, saved: Arrays) -> None:
        name, answers = (
            self.trial.head.name,
            Answers.unpacked(saved, self.trial.stream.machine.scratch),
        )
        if not unchanged(answers.reads):
            log.info("A file that '%s' read has changed, so it starts again.", name)
            return
        vars(self.out).update(vars(answers))
        with self.running():
            self.asker.restore(saved)
            log.info("'%s' resumes at row %d.", name, self.asker.learned)

    def close(self) -> None:
        """Its turns and its head's `past` refer back to it, and would hold on to all its memory."""
        self._turns, self.asker.head = iter(()), None

    def save(self) -> None:
        if self._lack:
            log.warning("'%s' %s, so it cannot resume.", self.trial.head.name, self._lack)
            self._lack = ""
        try:
            if self._checkpoint and not self.out.error:
                self._note_inputs(self.out)
                kept.save(self._checkpoint, self.out.packed() | self.asker.state())
        except Exception as error:  # Not worth the run that it was meant to protect.
            cause = getattr(error, "strerror", None) or error
            log.warning("No checkpoint of '%s': %s", self.trial.head.name, cause)

    def advance(self, stop: float) -> None:
        """Take turns until so many rows are learned, or all is answered."""
        while self.asker.learned < stop and next(self._turns, True) is None:
            if self._marks is not None:
                self._judge_pace(self._marks)

    def _judge_pace(self, marks: list[tuple[int, float]]) -> None:
        """The first turns may import a library, or set the head up."""
        learned, seconds, head = self.asker.learned, self.out.seconds, self.trial.head
        if len(marks) <= _SETTLING_TURNS:
            marks.append((learned, seconds))
        rows, taken = learned - marks[-1][0], seconds - marks[-1][1]
        if taken <= SECONDS_TO_JUDGE or not rows:
            return
        if (left := (self.trial.stream.total - learned) * taken / rows) <= LONG_SECONDS:
            return
        self._marks, taking = None, timedelta(seconds=round(left))
        advice = [f"'{head.name}' will take {taking} or more at batch {head.batch}."]
        if head.batch == 1 and not (self.asker.in_blocks or self.asker.merges):
            advice.append("A larger batch, such as batch=128, is quicker.")
        if not self.trial.stream.options.sample:
            saving = (
                "far sooner" if head.mergeable else "from fewer predictions, but learns all rows"
            )
            advice.append(f"--sample {USUAL_SAMPLE} estimates a_T {saving}.")
        if head.own and not head.mergeable:
            advice.append(
                "If it learns the same from two batches at once, give it `mergeable = True`, and "
                "--sample feeds it large blocks."
            )
        log.warning("%s", " ".join(advice))

    @property
    def sweep(self) -> object:
        """Learners of one sweep take as long as each other, and so run side by side.

        Unlike heads would wait for the slowest, which does better with all of BLAS's threads. With
        turns of a few rows, a second thread would only contend for the GIL.
        """
        brief = self.trial.head.batch < _FEW_ROWS and not (
            self.asker.in_blocks or self.asker.merges
        )
        return self if brief else self.trial.head.source


def _in_step(
    learners: list[_Learner], reader: Reader, pool: Executor, threads: int, watch: Watch
) -> None:
    """The learners go through the stream together, so that it is read once."""
    stream, saved = learners[0].trial.stream, time.monotonic()
    blas, sweeps = ThreadpoolController().select(user_api="blas"), dict[object, list[_Learner]]()
    for learner in learners:
        sweeps.setdefault(learner.sweep, []).append(learner)

    def advance(stop: float) -> None:
        for sweep in sweeps.values():
            if (together := min(len(sweep), threads)) > 1:
                with blas.limit(limits=threads // together):
                    list(pool.map(partial(_Learner.advance, stop=stop), sweep))
            else:
                for learner in sweep:
                    learner.advance(stop)

    done = min(learner.asker.learned for learner in learners)
    with watch("Learners", stream.total - done) as task:
        while done < stream.total and (active := [one for one in learners if not one.out.error]):
            advance(stop := min(done + STEP_ROWS, stream.total))
            reader.forget_before(min(learner.asker.learned for learner in active))
            if (
                stream.machine.checkpoints
                and time.monotonic() - saved >= stream.options.checkpoint_every
            ):
                stream.check_unchanged()
                for learner in active:
                    learner.save()
                saved = time.monotonic()
            task.status = active[0].status
            task.advance(stop - done)
            done = stop
    advance(math.inf)
    stream.check_unchanged()  # Before their answers are kept.


def run(
    trials: list[Trial],
    threads: int,
    plan: Plan | None = None,
    watch: Watch = progress,
    guard: Callable[[], Guard] | None = None,
    reached: list[Reached] | None = None,
    note_inputs: NoteInputs = lambda _: None,
) -> dict[Trial, Answers]:
    """Answer trials of one stream in this process. `plan` has any neighbours that they need.

    It is searched to its end even for no trial, so that others find it in the cache. A single
    trial goes on from the head in `reached`, if there is one, and leaves its own there.
    """
    answers = {trial: Answers() for trial in trials}

    earlier = reached[-1] if reached else None

    def finish(sittings: Iterable[Sitting]) -> None:
        for sitting in sittings:
            note_inputs(sitting.out)
            sitting.out.state_bytes = state_bytes(sitting.asker.head)
            if reached is not None:
                reached[:] = [sitting.asker.reached]

    def of(*forms: str) -> list[tuple[Trial, Answers, Guard]]:
        own = [trial for trial in trials if trial.head.form in forms]
        return [(t, answers[t], (guard or (Wary if t.head.own else Guard))()) for t in own]

    for sitting in (Sitting(FromLabels(*parts), earlier) for parts in of("labels")):
        rows = max(LABELS_AT_ONCE // (sitting.trial.stream.options.top or 1), 1)
        rows = max(rows, getattr(sitting.asker.head, "window", 0))
        for _ in sitting.turns((0, piece) for piece in _in_stretches(sitting.trial, rows)):
            pass
        finish([sitting])
    with ExitStack() as stack:
        pool = plan.join.place.pool if plan else stack.enter_context(thread_pool(threads))
        if learning := of("learner"):
            stream = learning[0][0].stream
            how = {"cosine": stream.options.metric == "cosine"}
            how["retested"] = len(learning) > 1 or bool(stream.points)
            reader = stack.enter_context(closing(Reader(stream.features, threads, **how)))
            stack.enter_context(ThreadpoolController().limit(limits=threads))
            learners = [
                _Learner(Learning(*parts, reader), earlier, plan, note_inputs) for parts in learning
            ]
            for learner in learners:
                stack.callback(learner.close)
            _in_step(learners, reader, pool, threads, watch)
            finish(learners)
        elif plan:
            k = max((trial.head.k for trial in trials), default=0)
            gathered = Gatherer(plan.trials[0].stream, k, pool)
            askers = [Rule(*parts) for parts in of("rule")]
            askers += [Vote(*parts, pool, gathered) for parts in of("vote")]  # type: ignore[misc]
            sittings = {asker.trial: Sitting(asker, earlier) for asker in askers}
            for trial, piece, task in plan.pieces(
                lambda t: t in sittings and not answers[t].error, watch
            ):
                if trial.head.form == "vote":
                    gathered(piece)  # It serves them all, so it is no one head's time.
                sittings[trial].answer(piece)
                if trial is trials[0]:
                    task.status = sittings[trial].status
            finish(sittings.values())
    if plan:
        for trial in trials:
            answers[trial].search_seconds = plan.search_seconds(trial)
    return answers
