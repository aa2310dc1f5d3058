"""The pass of learners: they go through the stream together, so that it is read once."""

import time
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import closing
from functools import partial

from threadpoolctl import ThreadpoolController

from evaluators.driver.kept import Checkpoints, TrialKeys
from evaluators.driver.neighbourhood import HeldGraph
from evaluators.driver.ordered_stream import OrderedStream
from evaluators.driver.reader import Reader
from evaluators.driver.trial import Predictions, Trial, recent_accuracy
from evaluators.driver.turns import Turns
from stream.neighbours.budget import thread_pool
from stream.runtime.progress import progress

STEP_ROWS = 2048


class _Learners:
    """A pass's learners. Those of a sweep, one built-in head many times, run side by side.

    Unlike heads would wait for the slowest, which does better with all of BLAS's threads. Users'
    heads may share state, so they run in turn on the calling thread.
    """

    def __init__(self, every: list[Turns], threads: int, pool: Executor) -> None:
        self.every, self._threads, self._pool = every, threads, pool
        self._blas = ThreadpoolController().select(user_api="blas")
        self._sweeps: dict[object, list[Turns]] = {}
        for learner in every:
            name = None if learner.mostly_python else learner.trial.head.built_in
            self._sweeps.setdefault(name or learner, []).append(learner)

    @property
    def unfailed(self) -> list[Turns]:
        return [learner for learner in self.every if not learner.out.error]

    def each(self, work: Callable[[Turns], None]) -> None:
        for sweep in self._sweeps.values():
            active = [learner for learner in sweep if not learner.out.error]
            if (together := min(len(active), self._threads)) > 1:
                with self._blas.limit(limits=self._threads // together):
                    list(self._pool.map(work, active))
            else:
                for learner in active:
                    work(learner)


def _go_through_stream(
    stream: OrderedStream, learners: _Learners, reader: Reader, checkpoints: Checkpoints | None
) -> None:
    labels, saved = stream.labels, time.monotonic()
    done, total = min(learner.position for learner in learners.every), len(labels.learned)
    with progress("Learners", total - done) as task:
        while done < total and (active := learners.unfailed):
            stop = min(done + STEP_ROWS, total)
            learners.each(partial(Turns.advance, position=stop))
            reader.forget_before(min(learner.learned for learner in active))
            if checkpoints and time.monotonic() - saved >= checkpoints.seconds:
                stream.check_unchanged()
                checkpoints.save(learners.unfailed)
                saved = time.monotonic()
            passed = max(stop - labels.warm_rows, 0)
            task.status = recent_accuracy(stream, active[0].trial, active[0].out, passed)
            task.advance(stop - done)
            done = stop


def learner_pass(
    stream: OrderedStream,
    trials: list[Trial],
    threads: int,
    keys: TrialKeys,
    checkpoints: Checkpoints | None,
    graph: HeldGraph | None = None,
) -> dict[Trial, Predictions]:
    """With a `graph`, the trials are of hybrids."""
    reader = Reader(stream.rows, threads, cosine=stream.protocol.metric == "cosine")
    limit = ThreadpoolController().limit(limits=threads)
    with closing(reader), limit, thread_pool(threads) as pool:
        learners = _Learners([Turns(t, stream, reader, graph) for t in trials], threads, pool)
        if checkpoints:
            for learner in learners.unfailed:
                checkpoints.resume(learner, keys)
        _go_through_stream(stream, learners, reader, checkpoints)
        learners.each(Turns.finish_stream)
        for start, x in reader.test(len(stream.labels.learned)):
            learners.each(partial(Turns.predict_test, start=start, x=x))
    stream.check_unchanged()
    if checkpoints:
        checkpoints.finished(learners.unfailed)
    return {learner.trial: learner.out for learner in learners.every}
