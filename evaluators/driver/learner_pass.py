"""One pass over the stream and the test split, which all of a run's learners share."""

import time
from contextlib import closing
from dataclasses import dataclass

from threadpoolctl import threadpool_limits

from evaluators.driver.labels import Labels
from evaluators.driver.learners import PREDICTED_AT_ONCE, Learning
from evaluators.driver.reader import Reader, seen_by_heads
from evaluators.driver.resources import Resources
from evaluators.driver.saving import Checkpoints, Keys
from evaluators.driver.trial import Trial
from evaluators.protocol import Protocol
from stream.neighbours.digests import Digests
from stream.neighbours.graph import BLOCK_ROWS
from stream.rows import StreamRows
from stream.runtime.progress import progress

STEP_ROWS = 2048


@dataclass(frozen=True)
class LearnerPass:
    inputs: StreamRows
    protocol: Protocol
    labels: Labels
    resources: Resources

    def keys(self, digests: Digests) -> Keys:
        inputs = self.inputs

        def features() -> list[str]:
            segments = inputs.segments.values()
            return [digests.chain(segment, len(segment), BLOCK_ROWS)[-1] for segment in segments]

        return Keys(self.protocol, self.labels, features)

    def _stream(
        self, learnings: list[Learning], reader: Reader, checkpoints: Checkpoints | None
    ) -> None:
        total, saved = len(self.labels.learned), time.monotonic()
        done = min(learning.position for learning in learnings)
        with progress("Learners", total - done) as task:
            while active := [one for one in learnings if not one.trial.error]:
                stop = min(done + STEP_ROWS, total)
                for learning in active:
                    learning.advance(stop)
                reader.forget_before(min(learning.learned for learning in active))
                if checkpoints and time.monotonic() - saved >= self.resources.checkpoint_seconds:
                    checkpoints.save()
                    saved = time.monotonic()
                task.status = active[0].trial.status
                task.advance(stop - done)
                if (done := stop) == total:
                    break

    def _test(self, learnings: list[Learning]) -> None:
        for learning in learnings:
            if not learning.trial.error:
                learning.learn_the_rest()
        view = self.inputs.test(self.protocol.rows)
        for start in range(0, len(view), PREDICTED_AT_ONCE):
            rows = view.read(start, min(start + PREDICTED_AT_ONCE, len(view)))
            x = seen_by_heads(rows, self.protocol.metric == "cosine")
            for learning in learnings:
                if not learning.trial.error:
                    learning.predict_test(start, x)

    def run(self, trials: list[Trial], keys: Keys) -> Checkpoints | None:
        """The checkpoints are the caller's to remove, once the results are safe."""
        dim, folder = self.inputs.dim, self.resources.checkpoint
        checkpoints = Checkpoints(folder, keys, dim) if folder else None
        reader = Reader(self.inputs.learned, dim, self.protocol.metric == "cosine")
        with closing(reader), threadpool_limits(self.resources.threads):
            learnings = [Learning(trial, self.labels, reader) for trial in trials]
            for learning in learnings:
                if checkpoints and not learning.trial.error:
                    checkpoints.resume(learning)
            self._stream(learnings, reader, checkpoints)
            if self.labels.test is not None:
                self._test(learnings)
        return checkpoints
