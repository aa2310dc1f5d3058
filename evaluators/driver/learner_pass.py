"""The pass of learners: they go through the stream side by side, so that it is read once."""

import time
from contextlib import closing

from threadpoolctl import threadpool_limits

from evaluators.driver.kept import Checkpoints, TrialKeys
from evaluators.driver.ordered_stream import OrderedStream
from evaluators.driver.reader import Reader
from evaluators.driver.trial import Predictions, Trial, recent_accuracy
from evaluators.driver.turns import Turns
from stream.runtime.progress import progress

STEP_ROWS = 2048


def _unfailed(learners: list[Turns]) -> list[Turns]:
    return [learner for learner in learners if not learner.out.error]


def _go_through_stream(
    stream: OrderedStream, learners: list[Turns], reader: Reader, checkpoints: Checkpoints | None
) -> None:
    labels, saved = stream.labels, time.monotonic()
    done, total = min(learner.position for learner in learners), len(labels.learned)
    with progress("Learners", total - done) as task:
        while done < total and (active := _unfailed(learners)):
            stop = min(done + STEP_ROWS, total)
            for learner in active:
                learner.advance(stop)
            reader.forget_before(min(learner.learned for learner in active))
            if checkpoints and time.monotonic() - saved >= checkpoints.seconds:
                stream.check_unchanged()
                checkpoints.save(_unfailed(learners))
                saved = time.monotonic()
            rows = slice(max(done - labels.warm_rows, 0), max(stop - labels.warm_rows, 0))
            shown = active[0]
            task.status = recent_accuracy(shown.trial, shown.out.online[rows], labels.stream[rows])
            task.advance(stop - done)
            done = stop


def learner_pass(
    stream: OrderedStream,
    trials: list[Trial],
    threads: int,
    keys: TrialKeys,
    checkpoints: Checkpoints | None,
) -> dict[Trial, Predictions]:
    reader = Reader(stream.rows, cosine=stream.protocol.metric == "cosine")
    with closing(reader), threadpool_limits(threads):
        learners = [Turns(trial, stream, reader) for trial in trials]
        if checkpoints:
            for learner in _unfailed(learners):
                checkpoints.resume(learner, keys)
        _go_through_stream(stream, learners, reader, checkpoints)
        for learner in _unfailed(learners):
            learner.finish_stream()
        for start, x in reader.test(len(stream.labels.learned)):
            for learner in _unfailed(learners):
                learner.predict_test(start, x)
    stream.check_unchanged()
    if checkpoints:
        checkpoints.finished(_unfailed(learners))
    return {learner.trial: learner.out for learner in learners}
